"""Gathers what `make gpu-check` needs beside torch and NumPy, for a machine with no network."""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

WHEELS = Path("build/gpu-wheels")
MOST_MIB = 60

settings = tomllib.loads(Path("pyproject.toml").read_text())
needed = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
needed = [name for name in needed if not re.match(r"torch|numpy", name)]
needed += settings["project"]["optional-dependencies"]["demo"]
needed += ["pytest", "pytest-asyncio", "pytest-timeout"]
# pip takes only the platforms that are spelled out.
platforms = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 35))]

shutil.rmtree(WHEELS, ignore_errors=True)
WHEELS.mkdir(parents=True)
with tempfile.TemporaryDirectory() as scratch:
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    install += ["--no-warn-conflicts", "--only-binary=:all:"]
    install += ["--target", f"{scratch}/site", "--python-version", sys.argv[1]]
    subprocess.run([*install, *(f"--platform={name}" for name in platforms), *needed], check=True)
    for folder in Path(scratch).glob("site/numpy*"):  # It would hide the one that torch came with.
        shutil.rmtree(folder)
    # One archive is far smaller than the wheels, which compress each file alone.
    with tarfile.open(packed := WHEELS / "site.tar.xz", "w:xz", preset=1) as archive:
        archive.add(f"{scratch}/site", "site")
mib = packed.stat().st_size / 2**20
print(f"{WHEELS} holds {mib:.1f} MiB of packages for Python {sys.argv[1]} on x86-64.")
if mib > MOST_MIB:
    sys.exit(f"That is more than {MOST_MIB} MiB.")
