"""Prints what the development venv needs, so that it is in place before the native build."""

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


print(*expand([*settings["build-system"]["requires"], *project["dependencies"], "pdxfer[dev]"]))
