"""Builds the native modules. Everything else about the package is in pyproject.toml."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.__file__).parent
UCX = Path(importlib.util.find_spec("libucx").origin).parent
COMMON_FLAGS = [
    *("-std=c++20", "-O3", "-g1", "-fvisibility=hidden", "-DNDEBUG", "-pthread"),
    *("-isystem", str(NANOBIND / "include"), "-isystem", str(NANOBIND / "ext/robin_map/include")),
]
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", *(["-Werror"] if os.getenv("PDXFER_WERROR") else [])]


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
        super().build_extensions()


setup(
    ext_modules=[
        module("_native", files("*.cpp", "cpu/*.cpp")),
        module(
            "transport._ucx",
            files("ucx/*.cpp", "transfer/*.cpp"),
            flags=("-isystem", str(UCX / "include")),
            # No rpath: transport/library.py chooses a UCX and loads it first.
            library_dirs=[str(UCX / "lib")],
            libraries=["ucp", "ucs"],
        ),
    ],
    cmdclass={"build_ext": Build},
)
