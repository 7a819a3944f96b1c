"""Builds the native modules and bundles UCX. The rest of the package is in pyproject.toml."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.__file__).parent
UCX = Path(importlib.util.find_spec("libucx").origin).parent
BUNDLED_UCX = Path("pdxfer/transport/data/bundled_ucx")
# nanobind can keep to the stable ABI from Python 3.12 on, so one wheel serves all later versions.
STABLE_ABI = sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")
COMMON_FLAGS = [
    *("-std=c++20", "-O3", "-g1", "-fvisibility=hidden", "-DNDEBUG", "-pthread"),
    *("-isystem", str(NANOBIND / "include"), "-isystem", str(NANOBIND / "ext/robin_map/include")),
    *(["-DPy_LIMITED_API=0x030C0000"] if STABLE_ABI else []),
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
        py_limited_api=STABLE_ABI,
        **options,
    )


def bundle_ucx(folder: Path) -> None:
    """Copies UCX from the libucx wheel, under names that no other UCX in a process has.

    To depend on that wheel instead would damage an environment that has the one for another CUDA,
    since both own the same files. The CUDA modules stay behind: pdxfer uses them only with verbs,
    which the wheel lacks.
    """
    # make runs this Python without putting its venv on the PATH.
    folders = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    patchelf = shutil.which("patchelf", path=folders) or "patchelf"
    renamed = {f"lib{name}.so.0": f"lib{name}-pdxfer.so.0" for name in ("ucm", "ucs", "uct", "ucp")}
    replace_needed = [word for pair in renamed.items() for word in ("--replace-needed", *pair)]

    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(UCX / "etc", folder / "etc")  # UCX's tuning for each kind of CPU
    (folder / "lib/ucx").mkdir(parents=True)
    for original, name in {**renamed, "ucx/libuct_cma.so.0": "ucx/libuct_cma.so.0"}.items():
        copy = folder / "lib" / name
        search_path = "$ORIGIN/.." if name.startswith("ucx/") else "$ORIGIN"
        subprocess.run(["strip", "--strip-debug", "-o", copy, UCX / "lib" / original], check=True)
        for change in (replace_needed, ["--set-soname", copy.name], ["--set-rpath", search_path]):
            subprocess.run([patchelf, *change, copy], check=True)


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
    # conda's toolkit has its headers and libraries only under `targets`.
    roots = [toolkit, *toolkit.glob("targets/*")]
    return module(
        "_cuda",
        files("cuda/*.cpp"),
        tuple(f"-isystem{root}/include" for root in roots),
        library_dirs=[str(root / name) for root in roots for name in ("lib64", "lib")],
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
        bundled = Path(self.build_lib, BUNDLED_UCX)
        bundle_ucx(bundled)
        self.link_forwarder(bundled / "forwarder.so")
        self.compiler.add_library_dir(str(bundled / "lib"))
        self.compiler.compile = compile_in_parallel
        self.parallel = True
        super().build_extensions()

    def link_forwarder(self, target: Path) -> None:
        """An empty library that has the bundled UCX's name, and depends on an ordinary UCX.

        pdxfer/transport/data/loader.py loads it to have `_ucx` run on a UCX of the system's.
        """
        flags = ["-Wl,-soname,libucp-pdxfer.so.0", "-Wl,--no-as-needed", f"{UCX}/lib/libucp.so"]
        self.compiler.link_shared_object([], str(target), extra_postargs=flags)

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        shutil.rmtree(BUNDLED_UCX, ignore_errors=True)
        shutil.copytree(Path(self.build_lib, BUNDLED_UCX), BUNDLED_UCX)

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
            py_limited_api=STABLE_ABI,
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
            # UCX's other libraries come in through this one, whichever UCX it stands for.
            libraries=[":libucp-pdxfer.so.0"],
            runtime_library_dirs=[f"$ORIGIN/{BUNDLED_UCX.name}/lib"],
        ),
        *([cuda_module(TOOLKIT)] if TOOLKIT else []),
    ],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp312"}} if STABLE_ABI else {},
)
