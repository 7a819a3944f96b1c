"""Reads the machine code in pdxfer._cuda, which needs no GPU."""

import functools
import importlib.metadata
import os
import re
import subprocess

import pytest

_cuda = pytest.importorskip("pdxfer._cuda", reason="built without nvcc, or with PDXFER_CUDA=0")
ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]


def tool(name):
    return next(
        f.locate() for f in importlib.metadata.files(f"nvidia-cuda-{name}") if f.name == name
    )


@functools.cache
def cuobjdump(*options):
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    command = [tool("cuobjdump"), *options, _cuda.__file__]
    return subprocess.check_output(command, text=True, env=environment)


def kernels(text):
    """Each kernel's part of a listing, by its unroll."""
    parts = re.split(r"Function\s*:? \S*copy_kernelILj(\d)E", text)
    found = {int(unroll): part for unroll, part in zip(parts[1::2], parts[2::2], strict=True)}
    assert sorted(found) == [1, 2, 4, 8]
    return found.items()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_128_bit_accesses_bypass_l1_and_all_loads_precede_the_stores(architecture):
    for unroll, code in kernels(cuobjdump("-sass", "-arch", architecture)):
        accesses = re.findall(r"\b(?:LDG|STG)\S*\.128\S*", code)
        assert accesses == ["LDG.E.NA.128"] * unroll + ["STG.E.NA.128"] * unroll


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nothing_spills(architecture):
    for _, usage in kernels(cuobjdump("-res-usage", "-arch", architecture)):
        assert re.search(r"STACK:0 SHARED:0 LOCAL:0", usage), usage


def test_ptx_is_there_for_other_cards():
    assert "sm_80.ptx" in cuobjdump("-lptx")


def test_it_needs_no_cuda_library_and_exports_none_of_its_own():
    dynamic = subprocess.check_output(["objdump", "-pT", _cuda.__file__], text=True)
    assert "PyInit__cuda" in dynamic
    assert not re.search(r"NEEDED\s+lib(cuda|torch|c10)|\scuda[A-Z]\w+$", dynamic, re.MULTILINE)
