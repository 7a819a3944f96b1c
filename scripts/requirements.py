"""Prints what the development venv needs, so that it is in place before the native build.

With the argument `build` it prints only what compiling needs.
"""

import sys
import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text())
project = settings["project"]


def expand(requirements: list[str]) -> list[str]:
    found = []
    for requirement in requirements:
        if requirement.startswith("pdxfer["):
            for extra in requirement.removeprefix("pdxfer[").removesuffix("]").split(","):
                found += expand(project["optional-dependencies"][extra])
        else:
            found.append(requirement)
    return found


if sys.argv[1:] == ["build"]:
    print(*settings["build-system"]["requires"])
else:
    print(*expand([*project["dependencies"], "pdxfer[dev]"]))
