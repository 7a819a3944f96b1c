"""pdxfer uses only those parts of the standard library that every build of Python has.

A Python has a system call or a constant only if the headers that it was compiled with had it.
conda-forge and uv compile theirs for the C libraries of 2014, whatever they later run on.
"""

import ast
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import pdxfer

# What conda-forge's Python 3.11 lacks and Debian's has, and what else came after glibc 2.17 and
# Linux 3.10. Call these from native code, as csrc/memory_file.h does, or write the number.
ONLY_IN_SOME_BUILDS = {
    "fcntl": ["F_*SEAL*", "F_OFD_*", "F_*_RW_HINT", "RWH_*", "FICLONE*"],
    "mmap": ["MADV_FREE", "MADV_*ONFORK"],
    "os": [
        "memfd_create",
        "MFD_*",
        "RWF_*",
        "copy_file_range",
        "*pidfd*",
        "*PIDFD*",
        "getrandom",
        "GRND_*",
        "O_TMPFILE",
    ],
    "select": ["EPOLLEXCLUSIVE"],
    "signal": ["pidfd_send_signal"],
    "socket": [
        "*J1939*",
        "AF_QIPCRTR",
        "CAN_*",
        "IPPROTO_MPTCP",
        "IPV6_DONTFRAG",
        "IPV6_*PATHMTU",
        "SOL_RDS",
        "SO_INCOMING_*",
        "TCP_NOTSENT_LOWAT",
    ],
}


def names_taken_from_modules(source):
    nodes = list(ast.walk(ast.parse(source)))
    modules = {
        alias.asname or alias.name: alias.name
        for node in nodes
        if isinstance(node, ast.Import)
        for alias in node.names
    }
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield modules.get(node.value.id), node.attr


def unportable_names(source):
    return [
        f"{module}.{name}"
        for module, name in names_taken_from_modules(source)
        if any(fnmatchcase(name, pattern) for pattern in ONLY_IN_SOME_BUILDS.get(module, ()))
    ]


def test_the_package_uses_no_name_that_some_builds_lack():
    files = list(Path(pdxfer.__file__).parent.rglob("*.py"))
    assert files
    found = {str(file): names for file in files if (names := unportable_names(file.read_text()))}
    assert not found


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import os\nos.memfd_create('x', os.O_RDWR)", "os.memfd_create"),
        ("from fcntl import F_ADD_SEALS, flock", "fcntl.F_ADD_SEALS"),
        ("def f():\n    import os as system\n    return system.RWF_NOWAIT", "os.RWF_NOWAIT"),
    ],
)
def test_such_a_name_is_found_however_it_is_imported(source, name):
    assert unportable_names(source) == [name]
