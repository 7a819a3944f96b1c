"""Installs pdxfer in each way that users do, and runs the demo from it.

The wheels and the sdist are those that `make wheels` left in dist/. Each install goes into a new
venv that has libucx-cu12, as an engine's may, and must leave that as it was.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
DIST = CHECKOUT / "dist"
WAYS = ("wheel", "sdist", "git")


class Venv:
    """A new venv, whose commands know nothing of the checkout."""

    def __init__(self, python: Path, folder: Path, with_cxx: bool) -> None:
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
        (self.packages,) = folder.glob("venv/lib/python3.*/site-packages")
        # The build looks for nvcc in CUDA_HOME first, and would else go on to /usr/local/cuda.
        blocker = folder / "cuda/bin/nvcc"
        blocker.parent.mkdir(parents=True)
        blocker.write_text("#!/bin/sh\nexit 127\n")
        blocker.chmod(0o755)
        path = [str(folder / "venv/bin"), *(os.get_exec_path() if with_cxx else [])]
        dropped = ("PYTHON", "PDXFER_", "VIRTUAL_ENV", "CC", "CXX")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(dropped)
        } | {"CUDA_HOME": str(folder / "cuda"), "PATH": os.pathsep.join(path)}

    def run(self, *command: object) -> None:
        print("+", *command, flush=True)
        subprocess.run(list(map(str, command)), cwd=self.folder, env=self.environment, check=True)

    def libucx_hashes(self) -> dict[Path, bytes]:
        files = (file for file in self.packages.glob("libucx*/**/*") if file.is_file())
        return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}


def source_for(way: str, venv: Venv) -> str:
    if way == "git":
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True)
        # Older releases of pip refuse `name @ URL` unless the URL has a host.
        return f"git+{CHECKOUT.as_uri().replace('://', '://localhost')}@{commit.strip()}"
    if way == "sdist":
        (sdist,) = DIST.glob("*.tar.gz")
        return sdist.as_uri()
    # pip chooses the wheel whose tags fit this Python.
    options = "--quiet", "--no-index", "--no-deps", "--only-binary=:all:", "--find-links", DIST
    venv.run("pip", "download", *options, "pdxfer")
    (wheel,) = venv.folder.glob("*.whl")
    return wheel.as_uri()


def check(way: str, python: Path, folder: Path) -> None:
    venv = Venv(python, folder, with_cxx=way != "wheel")
    install = "pip", "install", "--quiet", "--no-compile", "-c", CHECKOUT / "constraints.txt"
    venv.run(*install, "libucx-cu12")
    before = venv.libucx_hashes()
    venv.run(*install, f"pdxfer[demo] @ {source_for(way, venv)}")
    if not before or venv.libucx_hashes() != before:
        sys.exit(f"The {way} install did not leave libucx-cu12 as it was.")
    venv.run("pip", "uninstall", "--quiet", "--yes", "libucx-cu12")  # pdxfer must not need it

    if way == "wheel":
        venv.run("python", "-c", "import torch, pdxfer._cuda; print('torch', torch.__version__)")
    elif any(venv.packages.glob("pdxfer/_cuda.*.so")):
        sys.exit(f"The {way} install found an nvcc, so it does not show that none is needed.")
    venv.run("pdxfer", "--version")
    venv.run("pdxfer", "demo", "--model", "tiny", "--max-new-tokens", 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", type=Path, help="those to install a wheel for")
    parser.add_argument("--way", action="append", choices=WAYS, help="the default is all three")
    args = parser.parse_args()
    for way in args.way or WAYS:
        for python in args.pythons if way == "wheel" else [Path(sys.executable)]:
            with tempfile.TemporaryDirectory(prefix=f"pdxfer-{way}-") as folder:
                try:
                    check(way, python, Path(folder))
                except subprocess.CalledProcessError as error:
                    sys.exit(f"The {way} install for {python} FAILED: {error}")
            print(f"The {way} install works for {python}.\n", flush=True)


if __name__ == "__main__":
    main()
