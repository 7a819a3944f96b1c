"""`make demo` and `make test` name what the machine lacks, before they install anything."""

import sys
from pathlib import Path

import pytest
from programs import run

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def python_without(folder, breakage):
    """A stand-in for a Python of which a distribution ships a part separately."""
    (folder / "sitecustomize.py").write_text(f"import sys, sysconfig\n{breakage}")
    return {"PYTHON": sys.executable, "PYTHONPATH": str(folder)}


@pytest.mark.parametrize("target", ["demo", "test"])
@pytest.mark.parametrize(
    ("lack", "package"),
    [
        (lambda _: {"CXX": "absent-compiler"}, "g++"),
        (lambda _: {"PYTHON": "absent-python"}, "python3"),
        (lambda at: python_without(at, "sys.modules['ensurepip'] = None"), "python3-venv"),
        (lambda at: python_without(at, "sysconfig.get_path = lambda _: '/absent'"), "python3-dev"),
    ],
)
def test_a_missing_package_is_named(tmp_path, target, lack, package):
    venv = tmp_path / "venv"
    status, output = run(
        "make", "-C", CHECKOUT, target, f"VENV={venv}", MAKEFLAGS="", **lack(tmp_path)
    )
    assert status == 2
    assert output.count("Missing:") == 1
    assert f"Install {package} (Debian" in output
    assert not venv.exists()
