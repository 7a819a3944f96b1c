"""Builds the native modules. Everything else about the package is in pyproject.toml."""

import importlib.util
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.__file__).parent
UCX = Path(importlib.util.find_spec("libucx").origin).parent
COMMON_FLAGS = [
    *("-std=c++20", "-O3", "-g1", "-fvisibility=hidden", "-DNDEBUG", "-pthread"),
    *("-isystem", str(NANOBIND / "include"), "-isystem", str(NANOBIND / "ext/robin_map/include")),
]
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", *(["-Werror"] if os.getenv("PDXFER_WERROR") else [])]
NVCC_FLAGS = [
    *("-std=c++20", "-O3", "-Xcompiler=-fvisibility=hidden"),
    *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (80, 90, 100)),
    "-gencode=arch=compute_80,code=compute_80",  # PTX, for every other card since Ampere
    *(["-Werror=all-warnings"] if os.getenv("PDXFER_WERROR") else []),
]


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


def module(name: str, sources: list[str], flags: tuple[str, ...] = (), **options) -> Extension:
    return Extension(
        f"pdxfer.{name}",
        sources,
        depends=files("**/*.h"),
        include_dirs=["csrc"],
        extra_compile_args=[*COMMON_FLAGS, *WARNINGS, *flags],
        language="c++",
        **options,
    )


def find_toolkit() -> Path | None:
    """The root of a CUDA toolkit, unless there is none that will do or PDXFER_CUDA is 0."""
    folders = [Path(os.getenv("CUDA_HOME", "/"), "bin"), *os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))
    if os.getenv("PDXFER_CUDA") == "0" or not nvcc:
        return None
    # nvcc may be a wrapper, so ask it where it lives.
    steps = subprocess.run(
        [nvcc, "--dryrun", "-arch=sm_100", "-c", "csrc/cuda/kernel.cu"],
        capture_output=True,
        text=True,
    )
    if steps.returncode:
        print(f"warning: no CUDA kernels, since they need nvcc 12.8 or newer: {steps.stderr}")
        return None
    return Path(re.search(r"_HERE_=(.*)", steps.stderr)[1]).resolve().parent


def cuda_module(toolkit: Path) -> Extension:
    return module(
        "_cuda",
        files("cuda/*.cpp"),
        ("-isystem", str(toolkit / "include")),
        library_dirs=[str(toolkit / "lib64"), str(toolkit / "lib")],
        # Neither torch nor a shared runtime, so it imports with any torch and with no driver.
        libraries=["cudart_static", "rt", "dl", "pthread"],
        extra_link_args=["-Wl,--exclude-libs,ALL"],
    )


def torch_tools(toolkit: Path):
    """torch's build tools, unless the build is isolated or they would refuse the toolkit."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch
    from torch.utils import cpp_extension

    version = subprocess.check_output([toolkit / "bin/nvcc", "--version"], text=True)
    major = (torch.version.cuda or "").split(".")[0]
    if torch.version.hip or f"release {major}" not in version:
        return None
    cpp_extension.CUDA_HOME = str(toolkit)  # a CPU torch leaves it unset
    return cpp_extension


class Build(build_ext):
    """Compiles nanobind's runtime once for all modules, and the sources on every core."""

    def build_extensions(self) -> None:
        compile_all = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
                return list(threads.map(lambda one: compile_all([one], **options)[0], sources))

        runtime = Path(self.build_temp, f"nanobind-{nanobind.__version__}.o")
        if not runtime.exists():
            (built,) = compile_all(
                [str(NANOBIND / "src/nb_combined.cpp")],
                output_dir=self.build_temp,
                extra_postargs=[*COMMON_FLAGS, "-O2", "-fno-strict-aliasing"],
            )
            Path(built).rename(runtime)
        for extension in self.extensions:
            extension.extra_objects.append(str(runtime))
        self.compiler.compile = compile_in_parallel
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        if extension.name != "pdxfer._cuda":
            super().build_extension(extension)
        elif tools := torch_tools(TOOLKIT):
            self.build_with_torch(extension, tools)
        else:
            kernel = str(Path(self.build_temp, "kernel.o"))
            nvcc = [TOOLKIT / "bin/nvcc", *NVCC_FLAGS, "-Xcompiler=-fPIC", "-Icsrc"]
            subprocess.run([*nvcc, "-c", "csrc/cuda/kernel.cu", "-o", kernel], check=True)
            extension.extra_objects.append(kernel)
            super().build_extension(extension)

    def build_with_torch(self, plain: Extension, tools) -> None:
        kept = ("include_dirs", "library_dirs", "extra_objects", "extra_link_args", "depends")
        extension = tools.CUDAExtension(
            plain.name,
            [*plain.sources, "csrc/cuda/kernel.cu"],
            extra_compile_args={"cxx": plain.extra_compile_args, "nvcc": NVCC_FLAGS},
            **{name: list(getattr(plain, name)) for name in kept},
        )
        extension.libraries = plain.libraries
        # A command of its own, since it rewires its compiler for each file.
        command = tools.BuildExtension(Distribution({"ext_modules": [extension]}), use_ninja=False)
        command.build_lib, command.build_temp = self.build_lib, self.build_temp
        command.ensure_finalized()
        command.run()


TOOLKIT = find_toolkit()

setup(
    ext_modules=[
        module("_native", files("*.cpp", "cpu/*.cpp")),
        module("_index", files("index/*.cpp")),
        module("_store", files("store/*.cpp")),
        module(
            "transport.data._ucx",
            files("ucx/*.cpp", "transfer/*.cpp"),
            flags=("-isystem", str(UCX / "include")),
            # No rpath: transport/data/loader.py chooses a UCX and loads it first.
            library_dirs=[str(UCX / "lib")],
            libraries=["ucp", "ucs"],
        ),
        *([cuda_module(TOOLKIT)] if TOOLKIT else []),
    ],
    cmdclass={"build_ext": Build},
)
