"""Runs the steps that its arguments name, and prints what the process has of UCX after each."""

import ctypes
import json
import os
import re
import sys
from pathlib import Path

import libucx

import pdxfer


def load_other():
    libucx.load_library()


def transfer():
    spec = pdxfer.KVSpec("test", 1, 1, 8, block_size=16)
    source, target = pdxfer.KVPool(spec, 1), pdxfer.KVPool(spec, 1)
    source.layer(0)["k"][:] = 7
    with pdxfer.Decode(target, lane="put") as decode, pdxfer.Prefill(source) as prefill:
        incoming = decode.expect("r", target.alloc(1), tokens=16)
        with prefill.send("r", source.alloc(1), tokens=16, to=[decode.address]) as out:
            out.layer(0)
        pdxfer.blocking(incoming.done())
        assert (target.layer(0)["k"] == 7).all()


def libc_code():
    """The first bytes of the functions that UCX may patch."""
    libc = ctypes.CDLL("libc.so.6")
    return [ctypes.string_at(libc[name], 16) for name in ("mmap", "munmap", "madvise", "shmat")]


def is_loaded(name):
    try:
        return bool(ctypes.CDLL(name, os.RTLD_NOLOAD))
    except OSError:
        return False


if __name__ == "__main__":
    original, seen = libc_code(), []
    for step in sys.argv[1:]:
        globals()[step]()
        files = re.findall(r"/(libucs|libucs-pdxfer)\.so", Path("/proc/self/maps").read_text())
        seen.append(
            {
                "loaded": sorted(set(files)),
                "usual name taken": is_loaded("libucp.so.0"),
                "libc patched": libc_code() != original,
            }
        )
    print(json.dumps(seen))
