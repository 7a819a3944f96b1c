"""Builds the native code with sanitizers, into build/sanitized."""

import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind

ROOT = Path(__file__).parents[3]
CSRC, OUT = ROOT / "csrc", ROOT / "build/sanitized"
CXX = os.getenv("CXX", "g++")
NANOBIND = Path(nanobind.__file__).parent
UCX = Path(importlib.util.find_spec("libucx").origin).parent
SANITIZERS = {
    "asan": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "tsan": ["-fsanitize=thread"],
}
INCLUDES = [sysconfig.get_path("include"), UCX / "include", NANOBIND / "include"]
FLAGS = [
    *("-std=c++20", "-g1", "-fPIC", "-fvisibility=hidden", "-pthread", "-DNDEBUG", f"-I{CSRC}"),
    *(f"-isystem{folder}" for folder in [*INCLUDES, NANOBIND / "ext/robin_map/include"]),
]


def compile_all(folder, sources, flags):
    """Only what has changed."""
    (OUT / folder).mkdir(parents=True, exist_ok=True)
    newest_header = max(path.stat().st_mtime for path in [*CSRC.rglob("*.h"), Path(__file__)])

    def compile_one(source):
        built = OUT / folder / f"{source.parent.name}-{source.stem}.o"
        if not built.exists() or built.stat().st_mtime < max(source.stat().st_mtime, newest_header):
            partial = built.with_suffix(f".{os.getpid()}")  # another worker may build it too
            subprocess.run([CXX, *FLAGS, *flags, "-c", source, "-o", partial], check=True)
            partial.replace(built)
        return built

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(compile_one, sources))


def link(sanitizer, name, sources, *more):
    flags, target = SANITIZERS[sanitizer], OUT / sanitizer / name
    objects = compile_all(sanitizer, sources, flags)
    subprocess.run([CXX, "-pthread", *flags, *objects, *more, "-o", target], check=True)
    return target


def modules(sanitizer):
    """Returns the folder that has _native.so and _ucx.so."""
    shared = "-shared", *compile_all("nanobind", [NANOBIND / "src/nb_combined.cpp"], [])
    link(sanitizer, "_native.so", [*CSRC.glob("*.cpp"), *CSRC.glob("cpu/*.cpp")], *shared)
    sources = [*CSRC.glob("transfer/*.cpp"), *CSRC.glob("ucx/*.cpp")]
    return link(sanitizer, "_ucx.so", sources, *shared, f"-L{UCX}/lib", "-lucp", "-lucs").parent


def notice_fuzzer():
    sources = [Path(__file__).with_name("fuzz_notices.cpp"), *CSRC.glob("cpu/*.cpp")]
    sources += [
        CSRC / f"transfer/{name}.cpp" for name in ("checksum", "receiver", "socket_channel")
    ]
    return link("asan", "fuzz-notices", sources)


def environment(sanitizer):
    """For a Python that loads those modules."""
    runtimes = [
        subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip()
        for name in (f"lib{sanitizer}.so", "libstdc++.so")
    ]
    suppressions = Path(__file__).with_name("tsan-suppressions.txt")
    return {
        "LD_PRELOAD": " ".join(runtimes),
        # Python leaves much unfreed at exit. The soak test looks for leaks.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": f"halt_on_error=1:suppressions={suppressions}",
        "PDXFER_UCX": str(UCX),  # the one that the modules were linked against
        # UCX's hook on madvise runs after a thread has left TSan, which also cannot follow OpenMP.
        "UCX_MEM_EVENTS": "no",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests:{ROOT}/tests/support",
    }


if __name__ == "__main__":
    for name in SANITIZERS:
        modules(name)
    notice_fuzzer()
