"""Builds pdxfer for the installed torch, tries it on a GPU, and writes one report."""

import argparse
import contextlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

os.chdir(Path(__file__).resolve().parents[1])
WORK, WHEELS = Path("build/gpu-check").resolve(), Path("build/gpu-wheels/site.tar.xz")
REPORT = Path("build/gpu-report.json")
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
# A hang inside CUDA never returns to Python, so the stacks are printed before a test's limit.
PYTEST += ["--capture=sys", "--timeout=40", "-o", "faulthandler_timeout=35", "--maxfail=4"]
ENVIRONMENT = os.environ | {
    # The build comes before the checkout, and installed plugins of pytest stay out.
    "PYTHONPATH": os.pathsep.join(
        [f"{WORK}/lib", f"{WORK}/site", os.getenv("PYTHONPATH", "")]
    ).rstrip(":"),
    "PATH": os.pathsep.join([*os.get_exec_path(), f"{WORK}/site/bin"]),  # for patchelf
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPYCACHEPREFIX": f"{WORK}/bytecode",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_asyncio.plugin,pytest_timeout",
}


@dataclass(frozen=True)
class Step:
    name: str
    command: list
    seconds: int
    environment: dict = field(default_factory=dict)


def describe_machine(rehearse: bool) -> dict:
    try:
        import torch
    except ImportError:
        sys.exit(f"gpu-check: {sys.executable} has no torch. Name one that has, with PYTHON=.")
    if not torch.cuda.is_available() and not rehearse:
        sys.exit(f"gpu-check: there is no GPU here that torch {torch.__version__} can use.")
    return {
        "gpus": [
            str(torch.cuda.get_device_properties(i)) for i in range(torch.cuda.device_count())
        ],
        "driver": subprocess.getoutput(
            "nvidia-smi --query-gpu=driver_version --format=csv,noheader"
        ),
        "topology": subprocess.getoutput("nvidia-smi topo -m"),
        "nvcc": subprocess.getoutput("nvcc --version").splitlines()[-2:],
        "torch": torch.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
    }


def steps(device: str) -> Iterator[Step]:
    """Those that tell the most come first, in case the machine is taken away."""
    setup = [sys.executable, "setup.py", "--quiet"]
    yield Step("build", [*setup, "build", "--build-base", WORK, "--build-lib", WORK / "lib"], 300)
    pdxfer = [sys.executable, "-c", "from pdxfer.cli import main; main()"]
    yield Step("doctor", [*pdxfer, "doctor"], 90)

    # A fault on the GPU spoils its process, so each group has its own.
    tests = sorted(Path("tests/gpu").glob("test_*.py"))
    own = {"executor", "transfer", "links", "endings"}
    alone = [test for test in tests if test.stem.removeprefix("test_") in own]
    for test in alone:
        yield Step(test.stem, [*PYTEST, test], 120)
    yield Step("test_others", [*PYTEST, *(test for test in tests if test not in alone)], 120)

    lanes = [sys.executable, "benchmarks/gpu_lanes.py", "--device", device]
    lanes += ["--layers=4", "--seconds=0.02"] if device == "cpu" else []
    yield Step("lanes", [*lanes, "--json", WORK / "lanes.json"], 150)
    yield Step("demo", [*pdxfer, "demo", "--model", "tiny", "--device", device], 120)
    yield Step("sweep", [*lanes, "--sweep", "--json", WORK / "sweep.json"], 150)
    if device == "cpu":
        return
    copies = [sys.executable, "benchmarks/gpu_copies.py", "--json", WORK / "copies.json"]
    yield Step("copies", copies, 120)
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    command = [tool, "--error-exitcode=1", "--report-api-errors=no", *PYTEST]
    # The first test also waits while the tool takes in torch's kernels.
    command += ["--timeout=120", "-o", "faulthandler_timeout=115"]
    command += ["tests/gpu/test_executor.py", "-k", "touches_nothing_else or staged_write_back"]
    # Without torch's cache each tensor is an allocation, so that an overrun leaves it.
    yield Step("sanitize", command, 180, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def run(step: Step, record: Callable[[dict], None]) -> None:
    """Records the step every second. Ends the command's children too, also at its time limit."""
    if not shutil.which(step.command[0]):
        return record({"outcome": "skipped", "output": f"{step.command[0]} is not installed."})
    started, log, figures = time.monotonic(), WORK / "step.log", WORK / f"{step.name}.json"

    def state(outcome: str) -> dict:
        found = {
            "outcome": outcome,
            "seconds": round(time.monotonic() - started, 1),
            "output": log.read_text(errors="replace")[-60_000:],
        }
        with contextlib.suppress(OSError, ValueError):  # It may be absent, or half written.
            found |= json.loads(figures.read_text())
        return found

    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, number)

    def has_ended(within: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(within)
        return child.returncode is not None

    with log.open("w") as output:
        child = subprocess.Popen(
            step.command,
            stdout=output,
            stderr=output,
            env=ENVIRONMENT | step.environment,
            start_new_session=True,
        )
    try:
        while not has_ended(within=1) and time.monotonic() < started + step.seconds:
            record(state("running"))
        outcome = {None: "timed out", 0: "passed"}.get(child.returncode, "failed")
        # pytest reports its failures at the first, and Python prints every stack at the second.
        for number in (signal.SIGINT, signal.SIGABRT) if outcome == "timed out" else ():
            send(number)
            has_ended(within=3)
    finally:
        send(signal.SIGKILL)
    record(state(outcome))


def explain(name: str, result: dict, device: str) -> None:
    """Corrects an outcome that the exit status alone gets wrong."""
    if name == "sanitize" and "Device not supported" in result["output"]:
        result["outcome"] = "skipped"
    if "ModuleNotFoundError" in result["output"]:
        result["output"] += f"\nRun `make gpu-wheels` where there is a network; bring {WHEELS}."
    has_kernels = any(WORK.glob("lib/pdxfer/_cuda*.so"))
    if name == "build" and result["outcome"] == "passed" and device != "cpu" and not has_kernels:
        result |= {
            "outcome": "failed",
            "output": "No kernels were built: nvcc 12.8+ was not found.",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="steps to run; an earlier build is kept")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with no GPU")
    parser.add_argument("--report", type=Path, default=REPORT)
    given = parser.parse_args()
    device = "cpu" if given.rehearse else "cuda:0"
    chosen = {step.name: step for step in steps(device)}
    if unknown := set(given.only) - set(chosen):
        parser.error(f"{', '.join(unknown)} is not among the steps: {', '.join(chosen)}")
    report = {"machine": describe_machine(given.rehearse), "device": device, "steps": {}}
    if given.only:
        wanted = given.only if (WORK / "built").exists() else ["build", *given.only]
        chosen = {name: step for name, step in chosen.items() if name in wanted}
    if "build" in chosen:
        shutil.rmtree(WORK, ignore_errors=True)
        (WORK / "lib").mkdir(parents=True)
        if WHEELS.exists():  # This needs no pip, which the machine may lack.
            with tarfile.open(WHEELS) as archive:
                archive.extractall(WORK, filter="data")

    for name, step in chosen.items():

        def record(result: dict, name: str = name) -> None:
            explain(name, result, device)
            report["steps"][name] = result
            (part := given.report.with_suffix(".part")).write_text(json.dumps(report, indent=1))
            part.replace(given.report)

        print(f"gpu-check: {name}", flush=True)
        (WORK / f"{name}.json").unlink(missing_ok=True)
        run(step, record)
        result = report["steps"][name]
        is_brief = result["outcome"] == "passed" and name not in ("doctor", "lanes", "copies")
        print(*result["output"].splitlines()[-1 if is_brief else -40 :], sep="\n", flush=True)
        if name == "build":
            if result["outcome"] != "passed":
                break
            (WORK / "built").touch()
    outcomes = {name: step["outcome"] for name, step in report["steps"].items()}
    summary = ", ".join(f"{name} {outcome}" for name, outcome in outcomes.items())
    print(f"{summary} - see {given.report}")
    sys.exit(not set(outcomes.values()) <= {"passed", "skipped"})


if __name__ == "__main__":
    main()
