"""Whether a line of an earlier public-names.txt is still served by the current list."""

import ast
import re


def subject(line):
    """What a line is about: a name, "role options", or a command with its subcommands."""
    return re.match(r"(?:await )?(.*?)(?:\(| is | --|$)", line)[1]


def broken_promises(released, current):
    """One sentence for each released line that `current` does not keep."""
    by_subject = {subject(line): line for line in current}
    for line in released:
        if line.startswith("pdxfer "):
            kept = any(_command_serves(line, now) for now in current)
            now = "its commands"
        else:
            now = by_subject.get(subject(line))
            kept = now is not None and _serves(line, now, by_subject)
        if not kept:
            yield f"{line} is not served by {now}"


def _command_serves(then, now):
    """The same words in the same order, and at least the same flags."""
    words_then, words_now = ([w for w in line.split() if w[0] != "-"] for line in (then, now))
    return words_then == words_now and set(then.split()) <= set(now.split())


def _serves(then, now, by_subject):
    if " is " in then:
        return set(_bases(then)) <= _ancestors(now, by_subject)
    if then.startswith("await ") != now.startswith("await ") or ("(" in then) != ("(" in now):
        return False
    if then.startswith("load options"):
        return set(re.findall(r"\w+", then)) <= set(re.findall(r"\w+", now))
    return "(" not in then or _takes_every_call(_arguments(then), _arguments(now))


def _bases(line):
    return line.partition(" is ")[2].split(", ")


def _ancestors(line, by_subject):
    """An error may get a new base, as long as that is caught by the old one."""
    found = set(_bases(line))
    for base in _bases(line):
        if f"pdxfer.{base}" in by_subject:
            found |= _ancestors(by_subject[f"pdxfer.{base}"], by_subject)
    return found


def _arguments(line):
    return ast.parse(f"def call{line[line.index('(') :]}: pass").body[0].args


def _defaults(arguments):
    """Each named argument's default as source text, or None if it is required."""
    positional = [*arguments.posonlyargs, *arguments.args]
    values = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(positional + arguments.kwonlyargs, values + arguments.kw_defaults, strict=True)
    return {argument.arg: value and ast.unparse(value) for argument, value in pairs}


def _takes_every_call(then, now):
    old, new = _defaults(then), _defaults(now)
    old_order, new_order = ([one.arg for one in a.posonlyargs + a.args] for a in (then, now))
    return (
        new_order[: len(old_order)] == old_order
        and len(now.posonlyargs) <= len(then.posonlyargs)
        and all(name in new and default in (None, new[name]) for name, default in old.items())
        and all(default is not None for name, default in new.items() if name not in old)
        and not (then.vararg and (not now.vararg or new_order != old_order))
        and not (then.kwarg and not now.kwarg)
    )
