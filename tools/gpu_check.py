"""Everything that only a GPU can settle, in one run of under eight minutes, with no network.

It builds in place, runs each group of tests in a process of its own, runs compute-sanitizer on a
sample, races PyTorch and writes one report. It carries on past failures. Without a driver it is a
rehearsal: the tests run on the simulator, and the races on the CPU.
"""

import argparse
import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider"]

# The files of tests/cuda, and how many processes share each. Most of the time goes on compiling.
GROUPS = {"table": 6, "kernels": 2, "layers": 3, "cudnn": 1, "training": 1, "exchange": 1}
SAMPLE = ["tests/cuda/test_kernels.py", "tests/cuda/test_layers.py", "-k", "float32 and not layout"]


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0
    output: str = ""


class Runner:
    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.outcomes: list[Outcome] = []

    def run(self, name: str, command: list[str], limit: float, **variables: str) -> None:
        start = time.monotonic()
        if (limit := min(limit, self.deadline - start)) < 1:
            return self.note(Outcome(name, "no time left"))
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                verdict = "failed" if process.wait(limit) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "timed out"
            finally:  # Its own children may still hold the GPU.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            self.note(Outcome(name, verdict, time.monotonic() - start, log.read()[-12000:]))

    def note(self, outcome: Outcome) -> None:
        print(f"{outcome.name}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
        self.outcomes.append(outcome)


def has_driver() -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return False


def find_sanitizer() -> str | None:
    wheels = [str(Path(root, "nvidia", "cu13", "bin")) for root in sys.path]
    folders = [os.environ.get("PATH", ""), "/usr/local/cuda/bin", *wheels]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def check(runner: Runner, on_gpu: bool, slack: float) -> None:
    python = sys.executable
    build = [python, "setup.py", "-q", "build_ext", "--inplace"]
    runner.run("build", build, 150 * slack, TINYFLUX_CUDA="1")
    runner.run("info", [python, "-m", "tinyflux", "info"], 20 * slack)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, count in GROUPS.items():
            for i in range(1, count + 1):
                command = [*PYTEST, f"tests/cuda/test_{name}.py", f"--share={i}/{count}"]
                pool.submit(runner.run, f"{name} {i}/{count}", command, 130 * slack)
        sanitizer = find_sanitizer() if on_gpu else None
        for tool in ("memcheck", "racecheck"):
            if sanitizer is None:
                runner.note(Outcome(tool, "skipped: it needs a GPU and compute-sanitizer"))
                continue
            command = [sanitizer, "--tool", tool, "--error-exitcode", "1", *PYTEST, *SAMPLE]
            ours_alone = {"TINYFLUX_CUDA_CACHING": "0", "TINYFLUX_CUDNN": "0"}
            pool.submit(runner.run, tool, command, 130 * slack, **ours_alone)
    # These take most of the memory, so they run alone.
    runner.run("runtime", [*PYTEST, "tests/cuda/test_runtime.py"], 40 * slack)

    race = [python, "-m", "benchmarks.gpu", "--device", "cuda" if on_gpu else "cpu"]
    for name in ("mha", "tiny", "mlp", "cnn", "lstm", "resnet50", "gpt2"):
        runner.run(f"race {name}", [*race, "--no-torch-compile", name], 50 * slack)
    for name in ("gpt2", "resnet50") if on_gpu else ():
        runner.run(f"race {name} with torch.compile", [*race, name], 180 * slack)


def report(outcomes: list[Outcome], on_gpu: bool) -> str:
    lines = ["# GPU check" if on_gpu else "# GPU check: a rehearsal, with no GPU", ""]
    lines += ["| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {name} | {verdict} | {seconds:.0f} |" for name, verdict, seconds, _ in outcomes]
    for name, _, _, output in outcomes:
        if output.strip():
            lines += ["", f"## {name}", "", "```", output.strip(), "```"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "out" / "gpu-check.md")
    parser.add_argument("--minutes", type=float, default=8, help="scales every time limit")
    options = parser.parse_args()
    runner, on_gpu = Runner(60 * options.minutes - 10), has_driver()
    try:
        check(runner, on_gpu, options.minutes / 8)
    finally:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text(report(runner.outcomes, on_gpu))
        print(f"The report is in {options.report}.")
    return any(not x.verdict.startswith(("passed", "skipped")) for x in runner.outcomes)


if __name__ == "__main__":
    sys.exit(main())
