"""Builds pdxfer for the installed torch, tries it on a GPU, and writes one report."""

import contextlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

WORK, WHEELS = Path("build/gpu-check").resolve(), Path("build/gpu-wheels")
REPORT = Path("build/gpu-report.json")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
ENVIRONMENT = os.environ | {
    # The build comes before the checkout, and installed plugins of pytest stay out.
    "PYTHONPATH": os.pathsep.join(
        [f"{WORK}/lib", f"{WORK}/site", os.getenv("PYTHONPATH", "")]
    ).rstrip(":"),
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPYCACHEPREFIX": f"{WORK}/bytecode",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_asyncio.plugin,pytest_timeout",
}


def describe_machine() -> dict:
    try:
        import torch
    except ImportError:
        sys.exit(f"gpu-check: {sys.executable} has no torch. Name one that has, with PYTHON=.")
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: there is no GPU here that torch {torch.__version__} can use.")
    return {
        "gpus": [
            str(torch.cuda.get_device_properties(i)) for i in range(torch.cuda.device_count())
        ],
        "driver": subprocess.getoutput(
            "nvidia-smi --query-gpu=driver_version --format=csv,noheader"
        ),
        "nvcc": subprocess.getoutput("nvcc --version").splitlines()[-2:],
        "torch": torch.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
    }


def run(command: list, seconds: int, **environment: str) -> dict:
    """Ends the command's children too, also at its time limit."""
    started, log = time.monotonic(), WORK / "step.log"
    with log.open("w") as output:
        child = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            env=ENVIRONMENT | environment,
            start_new_session=True,
        )
        try:
            outcome = "failed" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return {
        "outcome": outcome,
        "seconds": round(time.monotonic() - started, 1),
        "output": log.read_text(errors="replace")[-20_000:],
    }


def build() -> dict:
    for wheel in WHEELS.glob("*.whl"):  # not with pip, which the machine may lack
        zipfile.ZipFile(wheel).extractall(WORK / "site")
    setup = [sys.executable, "setup.py", "--quiet", "egg_info", "--egg-base", WORK]
    step = run([*setup, "build", "--build-base", WORK, "--build-lib", WORK / "lib"], 150)
    if "ModuleNotFoundError" in step["output"]:
        step["output"] += f"\nRun `make gpu-wheels` where there is a network, and bring {WHEELS}."
    elif step["outcome"] == "passed" and not list(WORK.glob("lib/pdxfer/_cuda*.so")):
        step |= {"outcome": "failed", "output": "No kernels were built: nvcc 12.8+ was not found."}
    return step


def test() -> dict:
    return run([*PYTEST, "tests/gpu"], 160)


def sanitize() -> dict:
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if not tool:
        return {"outcome": "skipped", "output": "compute-sanitizer is not installed."}
    # Without torch's cache each tensor is an allocation, so that an overrun leaves it.
    command = [tool, "--error-exitcode=1", "--report-api-errors=no", *PYTEST]
    command += ["tests/gpu/test_executor.py", "-k", "touches_nothing_else or staged_write_back"]
    step = run(command, 80, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    if "Device not supported" in step["output"]:
        step["outcome"] = "skipped"
    return step


def benchmark() -> dict:
    figures = WORK / "benchmark.json"
    step = run([sys.executable, "benchmarks/gpu_copies.py", "--json", figures], 60)
    return step | (json.loads(figures.read_text()) if figures.exists() else {})


def main() -> None:
    report = {"machine": describe_machine(), "steps": {}}
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    for action in (build, test, sanitize, benchmark):
        print(f"gpu-check: {action.__name__}", flush=True)
        step = report["steps"][action.__name__] = action()
        REPORT.write_text(json.dumps(report, indent=1))
        shown = 3 if step["outcome"] == "passed" and action is not benchmark else 40
        print(*step["output"].splitlines()[-shown:], sep="\n")
        if action is build and step["outcome"] != "passed":
            break
    outcomes = {name: step["outcome"] for name, step in report["steps"].items()}
    print(", ".join(f"{name} {outcome}" for name, outcome in outcomes.items()), f"- see {REPORT}")
    sys.exit(not set(outcomes.values()) <= {"passed", "skipped"})


if __name__ == "__main__":
    main()
