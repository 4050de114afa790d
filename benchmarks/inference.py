"""Races decoding, ResNet-18 inference and checkpoint loading against PyTorch with transformers.

Run `python -m benchmarks.inference`. It downloads distilgpt2. Keep the machine otherwise idle.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import timing
from tinyflux.backend.cpu import usable_cores

OURS, THEIRS = "benchmarks.entrants.inference_tinyflux", "benchmarks.entrants.inference_torch"
LANGUAGE_MODEL = "distilbert/distilgpt2"


def race(name: str, entries: dict[str, tuple], seconds: float) -> dict[str, float]:
    """Each entry is a module, followed by the arguments of its `build`."""
    with timing.entrants(*entries) as field:
        results = {key: field[key](timing.prepare, *entries[key])[1] for key in entries}
        timing.check_agreement(name, results)
        return timing.race(field, 3, seconds / 3)


def decoding(_: Path, seconds: float) -> None:
    timing.print_header("Greedy decoding", "transformers", "tinyflux", "Ratio")
    task = "decode", LANGUAGE_MODEL, list(range(100, 108)), 30
    times = race("decoding", {"theirs": (THEIRS, *task), "ours": (OURS, *task)}, seconds)
    timing.print_row(
        "distilgpt2, 8 + 30 tokens",
        *map(timing.duration, times.values()),
        timing.against(times["theirs"] / times["ours"], 1.3),
    )


def resnet(folder: Path, seconds: float) -> None:
    with timing.entrants("writer") as field:
        field["writer"](timing.call_in, THEIRS, "save_resnet", folder)
    timing.print_header("ResNet-18 at 224 pixels", "PyTorch", "Eager", "Ratio", "Compiled", "Ratio")
    for batch in (1, 16):
        task = "classify", folder, batch
        entries = {"theirs": (THEIRS, *task), "eager": (OURS, *task, False)}
        theirs, *ours = race(
            "resnet", entries | {"compiled": (OURS, *task, True)}, seconds
        ).values()
        cells = [c for t in ours for c in (timing.duration(t), timing.against(theirs / t, 1.3))]
        timing.print_row(f"batch {batch}", timing.duration(theirs), *cells)


def loading(folder: Path, seconds: float) -> None:
    """PyTorch maps its files too. Memory is the peak of building the model and loading it."""
    sizes = 16384, 4096, 4096, 4096, 4096  # One tensor is over half of the model.
    with timing.entrants("writer") as field:
        size = field["writer"](timing.call_in, THEIRS, "save_dense", folder, sizes)
    heading = f"Loading {size / 1e6:.0f} MB"
    timing.print_header(heading, "PyTorch", "tinyflux", "Ratio", "Its memory", "Our memory")
    for name in ("dense.safetensors", "dense.pt"):
        with timing.entrants(THEIRS, OURS) as field:
            results, memory = {}, {}
            for module, entrant in field.items():
                before = entrant(timing.start_measuring_memory, module)
                results[module] = entrant(timing.prepare, module, "load", folder / name, sizes)[1]
                memory[module] = (entrant(timing.resident) - before) / size
            timing.check_agreement(name, results)
            times = timing.race(field, 3, seconds / 3)
        timing.print_row(
            name,
            *map(timing.duration, times.values()),
            timing.against(times[THEIRS] / times[OURS], 1),
            f"{memory[THEIRS]:.2f}",
            timing.against(memory[OURS], 1.2, at_most=True),
        )


def main() -> None:
    parts = {part.__name__: part for part in (decoding, resnet, loading)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inference", description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts], help=f"any of {', '.join(parts)}")
    parser.add_argument("--seconds", type=float, default=3.0, help="spent timing each entrant")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {[*parts]}")
    for variable in ("TINYFLUX_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = str(usable_cores())
    with tempfile.TemporaryDirectory() as folder:
        for name in args.parts:
            parts[name](Path(folder), args.seconds)


if __name__ == "__main__":
    main()
