"""What programs may rely on. `python tests/test_public_names.py` prints public-names.txt."""

import importlib
import inspect
import re
from collections.abc import Coroutine
from pathlib import Path

import typer

from pdxfer.cache.tiered.cache import LoadOptions
from pdxfer.cli import app
from pdxfer.transport.options import Options

# The engines' adapters have the methods that their engines dictate.
MODULES = [
    "pdxfer",
    "pdxfer.kernels",
    "pdxfer.cache.storage",
    "pdxfer.integrations.prometheus",
    "pdxfer.integrations.transformers",
]


def arguments(function):
    signature = inspect.signature(function)
    kept = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if name not in ("self", "cls")
    ]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(kept)))


def describe(name, thing):
    if isinstance(thing, classmethod | staticmethod):
        thing = thing.__func__
    if inspect.isfunction(thing):
        yield "await " * inspect.iscoroutinefunction(thing) + name + arguments(thing)
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, Exception):
        yield f"{name} is {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        ours = [base for base in reversed(thing.__mro__) if base.__module__.startswith("pdxfer")]
        members = {}
        for base in ours:
            members |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
        if issubclass(thing, Coroutine):  # these are for the event loop
            members = {key: value for key, value in members.items() if not hasattr(Coroutine, key)}
        yield name + (arguments(thing) if is_made_by_users(name) else "")
        for member in sorted(members):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", members[member])


def is_made_by_users(name):
    only_returned = ("Incoming", "Load", "Offer", "Outgoing", "Pending", "TransferStats")
    return name.rpartition(".")[2] not in only_returned


def commands(name, command):
    yield " ".join([name, *(flag for parameter in command.params for flag in parameter.opts)])
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{name} {word}", subcommand)


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield "role options" + arguments(Options)
    yield f"load options({', '.join(inspect.get_annotations(LoadOptions))})"
    yield from commands("pdxfer", typer.main.get_command(app))


def test_public_names_change_only_on_purpose():
    listed = Path(__file__).with_name("public-names.txt").read_text().splitlines()
    assert list(public_names()) == listed, "A line may only gain optional arguments."


if __name__ == "__main__":
    print(*public_names(), sep="\n")
