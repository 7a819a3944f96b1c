"""Installs the last commit in each way that users do, without nvcc, and runs the demo from it."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
WAYS = ("wheel", "sdist", "git")


def without_nvcc(folder: Path) -> dict[str, str]:
    """An environment that knows nothing of the checkout, and in which nvcc does not run."""
    blocker = folder / "cuda/bin/nvcc"  # the build looks in CUDA_HOME first
    blocker.parent.mkdir(parents=True)
    blocker.write_text("#!/bin/sh\nexit 127\n")
    blocker.chmod(0o755)
    dropped = ("PYTHONPATH", "VIRTUAL_ENV", "PDXFER_CUDA")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    path = f"{blocker.parent}{os.pathsep}{os.environ['PATH']}"
    return kept | {"CUDA_HOME": str(folder / "cuda"), "PATH": path}


def check(way: str, python: str, folder: Path) -> None:
    environment = without_nvcc(folder)

    def run(*command: object) -> None:
        print("+", *command, flush=True)
        subprocess.run(list(map(str, command)), cwd=folder, env=environment, check=True)

    run(python, "-m", "venv", "venv")
    pip = folder / "venv/bin/pip"
    if way == "git":
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True)
        # Older releases of pip refuse `name @ URL` unless the URL has a host.
        source = f"git+{CHECKOUT.as_uri().replace('://', '://localhost')}@{commit.strip()}"
    else:
        # From a clone, so that no stale or uncommitted file can make up for a missing one.
        run("git", "-c", "advice.detachedHead=false", "clone", "--quiet", CHECKOUT, "clone")
        if way == "wheel":  # for the Python that will run it
            run(pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", "./clone")
        else:
            run(sys.executable, "-m", "build", "--quiet", "--sdist", "--outdir", "dist", "clone")
        (built,) = (folder / "dist").iterdir()
        source = built.as_uri()
    options = "--quiet", "--no-compile", "--constraint", CHECKOUT / "constraints.txt"
    run(pip, "install", *options, f"pdxfer[demo] @ {source}")
    if list(folder.glob("venv/lib/*/site-packages/pdxfer/_cuda.*.so")):
        sys.exit(f"The {way} install found an nvcc, so it does not show that none is needed.")
    run(folder / "venv/bin/pdxfer", "demo", "--model", "tiny", "--max-new-tokens", 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", action="append", choices=WAYS, help="the default is all three")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    args = parser.parse_args()
    for way in args.way or WAYS:
        with tempfile.TemporaryDirectory(prefix=f"pdxfer-{way}-") as folder:
            try:
                check(way, args.python, Path(folder))
            except subprocess.CalledProcessError as error:
                sys.exit(f"The {way} install FAILED: {error}")
        print(f"The {way} install works.\n", flush=True)


if __name__ == "__main__":
    main()
