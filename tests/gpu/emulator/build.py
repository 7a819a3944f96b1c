"""Builds pdxfer._cuda on the fake runtime, under ASan and UBSan."""

import os
import re
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
OUT = ROOT / "build/fake-cuda"
CXX = os.getenv("CXX", "g++")
NANOBIND = Path(nanobind.__file__).parent
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def cuda_headers() -> Path | None:
    """The fake is compiled against the real declarations."""
    if not (nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")):
        return None
    steps = subprocess.run([nvcc, "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    return Path(re.search(r"_HERE_=(.*)", steps.stderr)[1]).parent / "include"


def build() -> Path:
    """Compiles only what has changed."""
    OUT.mkdir(parents=True, exist_ok=True)
    includes = [cuda_headers(), sysconfig.get_path("include"), NANOBIND / "include"]
    includes.append(NANOBIND / "ext/robin_map/include")
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", f"-I{ROOT}/csrc"]
    flags += [f"-isystem{folder}" for folder in includes]
    ours = [*SANITIZE, "-g1", "-Wall", "-Wextra", "-Werror"]
    sources = dict.fromkeys(ROOT.glob("csrc/cuda/*.cpp"), ours)
    sources[HERE / "fake_cuda.cpp"] = [*ours, "-O1"]
    sources[NANOBIND / "src/nb_combined.cpp"] = []
    headers = [*ROOT.glob("csrc/*.h"), *ROOT.glob("csrc/cuda/*.h"), Path(__file__)]

    def compile_one(source: Path) -> Path:
        built = OUT / f"{source.stem}.o"
        if _is_stale(built, [source, *headers] if sources[source] else [source]):
            subprocess.run([CXX, *flags, *sources[source], "-c", source, "-o", built], check=True)
        return built

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(threads.map(compile_one, sources))
    if _is_stale(module := OUT / "_cuda.so", objects):
        # -Bsymbolic keeps the fake's calls from a real runtime that torch may have loaded.
        link = [CXX, "-shared", "-Wl,-Bsymbolic", *SANITIZE, *objects, "-o", module]
        subprocess.run(link, check=True)
    return module


def environment() -> dict[str, str]:
    """For a Python process in which tests/gpu finds the fake GPU."""
    # ASan must come first, and must find C++'s exceptions already loaded.
    libraries = [
        subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "PDXFER_FAKE_CUDA": str(build()),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=64",
    }


def _is_stale(built: Path, inputs: list[Path]) -> bool:
    return not built.exists() or any(built.stat().st_mtime < f.stat().st_mtime for f in inputs)


if __name__ == "__main__" and cuda_headers():
    build()
