"""Programs that were written for the last release keep working."""

import pkgutil
import sys

import pytest
from programs import finish, read_until, run, started
from test_public_names import public_names

import pdxfer.integrations
from compat.signatures import broken_promises


def test_every_released_name_argument_and_flag_is_still_served(release):
    released = (release / "tests/public-names.txt").read_text().splitlines()
    assert not list(broken_promises(released, list(public_names())))


def test_every_released_adapter_keeps_its_import_path(release):
    def adapters(path):
        return {module.name for module in pkgutil.iter_modules(path) if module.name[0] != "_"}

    released = adapters([str(release / "pdxfer/integrations")])
    assert "vllm" in released
    assert released <= adapters(pdxfer.integrations.__path__)


def test_the_released_examples_run_on_the_current_code(release):
    python, examples = sys.executable, release / "examples"
    with started(python, examples / "decode.py", "--address", "127.0.0.1:0") as decode:
        address = read_until(decode, "Listening on").split("Listening on ")[1].split()[0]
        status, output = run(python, examples / "prefill.py", "--address", address)
        assert status == 0, output
        assert finish(decode) == (0, "1 of 1 rounds passed\n")


@pytest.mark.parametrize(
    ("then", "now", "is_kept"),
    [
        ("m.f(a, b=1)", "m.f(a, b=1, c=2, *, d=3)", True),
        ("m.f(a, *, b=1)", "m.f(a=None, b=1)", True),
        ("m.f(a, b=1)", "m.f(a, c=2, b=1)", False),
        ("m.f(a, b=1)", "m.f(a, *, b=1)", False),
        ("m.f(a, b=1)", "m.f(a, b=2)", False),
        ("m.f(a)", "m.f(a, *, b)", False),
        ("m.f(a)", "m.f(a, /)", False),
        ("m.f(a, **options)", "m.f(a)", False),
        ("m.f(a)", "m.g(a)", False),
        ("await m.f(a)", "m.f(a)", False),
        ("m.size", "m.size()", False),
        ("m.Late is PdxferError, TimeoutError", "m.Late is PdxferError", False),
        ("pdxfer cache stats url --json", "pdxfer cache stats url --all --json", True),
        ("pdxfer cache stats url --json", "pdxfer cache stats url", False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(then, now, is_kept):
    assert (not list(broken_promises([then], [now]))) == is_kept
