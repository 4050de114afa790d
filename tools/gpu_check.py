"""Everything that only a GPU can settle, in one run of under eight minutes, with no network.

It builds in place, runs each group of tests in a process of its own, runs compute-sanitizer on a
sample, races PyTorch and writes one report. It carries on past failures. Without a driver it is a
rehearsal: the tests run on the simulator, and the races on the CPU.
"""

import argparse
import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
HEADERS = ROOT / "build" / "headers"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider"]

# The files of tests/cuda, and how many processes share each. Most of the time goes on compiling.
GROUPS = {"table": 5, "kernels": 2, "layers": 2, "cudnn": 1, "training": 1, "library": 1}
SAMPLE = ["tests/cuda/test_kernels.py", "tests/cuda/test_layers.py", "-k", "float32 and not layout"]
REPLACEABLE = "convolution or attention or channel_norms"  # Our kernels do these if cuDNN does not.


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0
    output: str = ""


def fetch_headers() -> None:
    """Unpacks the headers that the build needs and that PyTorch's CUDA wheels do not bring."""
    pins = dict(re.findall(r'"([\w-]+)(?:\[.*\])?==(.+?)"', (ROOT / "pyproject.toml").read_text()))
    wanted = [
        f"cuda-toolkit[cccl,crt]=={pins['cuda-toolkit']}",
        f"nvidia-cudnn-frontend=={pins['nvidia-cudnn-frontend']}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:"]
        if subprocess.run([*download, "-d", folder, *wanted], check=False).returncode:
            sys.exit(f"error: pip could not download {' and '.join(wanted)}.")
        shutil.rmtree(HEADERS, ignore_errors=True)
        for path in Path(folder).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                # Of CCCL, only nv/target is included.
                names = [n for n in wheel.namelist() if "include/" in n and "/cccl/" not in n]
                wheel.extractall(HEADERS, names)
    print(f"The headers are in {HEADERS}. Take that folder to the GPU machine with the checkout.")


def environment() -> dict[str, str]:
    def before(name: str, *folders: Path) -> dict[str, str]:
        return {name: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))}

    return {
        **os.environ,
        **before("PYTHONPATH", ROOT, HEADERS),
        **before("CPLUS_INCLUDE_PATH", HEADERS / "nvidia" / "cu13" / "include"),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # Any warning from one would fail the tests.
    }


class Runner:
    def __init__(self, seconds: float, path: Path, on_gpu: bool) -> None:
        self.deadline, self.path, self.on_gpu = time.monotonic() + seconds, path, on_gpu
        self.lock = threading.Lock()
        self.outcomes: list[Outcome] = []

    def run(self, name: str, command: list[str], limit: float, **variables: str) -> None:
        start = time.monotonic()
        if (limit := min(limit, self.deadline - start)) < 1:
            return self.note(Outcome(name, "no time left"))
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment() | variables,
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
        """Writes the report afresh, so that a run which is cut short still leaves one."""
        with self.lock:
            print(f"{outcome.name}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
            self.outcomes.append(outcome)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(report(self.outcomes, self.on_gpu))


def has_driver() -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return False


def find_sanitizer() -> str | None:
    wheels = [str(Path(root, "nvidia", "cu13", "bin")) for root in sys.path]
    folders = [os.environ.get("PATH", ""), "/usr/local/cuda/bin", *wheels]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def group(name: str) -> list[str]:
    return [*PYTEST, f"tests/cuda/test_{name}.py"]


def check(runner: Runner, slack: float) -> None:
    python, on_gpu = sys.executable, runner.on_gpu
    build = [python, "setup.py", "-q", "build_ext", "--inplace"]
    runner.run("build", build, 150 * slack, TINYFLUX_CUDA="1")
    runner.run("info", [python, "-m", "tinyflux", "info"], 20 * slack)

    with ThreadPoolExecutor(os.cpu_count()) as pool:

        def start(name: str, command: list[str], **variables: str) -> None:
            variables["TINYFLUX_NUM_THREADS"] = "1"
            pool.submit(runner.run, name, command, 130 * slack, **variables)

        sanitizer = find_sanitizer() if on_gpu else None
        for tool in ("memcheck", "racecheck"):
            if sanitizer is None:
                runner.note(Outcome(tool, "skipped: it needs a GPU and compute-sanitizer"))
                continue
            command = [sanitizer, "--tool", tool, "--error-exitcode", "1", *PYTEST, *SAMPLE]
            start(tool, command, TINYFLUX_CUDA_CACHING="0", TINYFLUX_CUDNN="0")
        for name, count in GROUPS.items():
            for i in range(1, count + 1):
                start(f"{name} {i}/{count}", [*group(name), f"--share={i}/{count}"])
        start("exchange", group("exchange"))
        start("without cuDNN", [*group("layers"), "-k", REPLACEABLE], TINYFLUX_CUDNN="0")
    # These take most of the memory, so they run alone.
    runner.run("runtime", group("runtime"), 40 * slack)

    race = [python, "-m", "benchmarks.gpu", "--device", "cuda" if on_gpu else "cpu"]
    for name in ("mha", "tiny", "mlp", "cnn", "lstm", "gpt2", "resnet50"):
        runner.run(f"race {name}", [*race, "--no-torch-compile", name], 90 * slack)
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
    parser.add_argument(
        "--fetch-headers",
        action="store_true",
        help="only download, into build/headers, what a machine with PyTorch's wheels lacks",
    )
    options = parser.parse_args()
    if options.fetch_headers:
        fetch_headers()
        return 0
    runner = Runner(60 * options.minutes - 10, options.report, has_driver())
    check(runner, options.minutes / 8)
    print(f"The report is in {options.report}.")
    return any(not x.verdict.startswith(("passed", "skipped")) for x in runner.outcomes)


if __name__ == "__main__":
    sys.exit(main())
