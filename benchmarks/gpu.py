"""The GPU table, against PyTorch: `python -m benchmarks.gpu [NAME ...]`."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import timing
from benchmarks.timing import against, duration, print_header, print_row
from benchmarks.workloads import Arrays, inputs

OURS, TORCH = "benchmarks.entrants.gpu_tinyflux", "benchmarks.entrants.gpu_torch"


class Race(NamedTuple):
    eager_target: float
    """PyTorch's eager time over ours."""
    compiled_target: float
    """The peer's time over our compiled time."""
    large: bool = False
    """In bfloat16, with torch.compile as the peer. Otherwise that is eager PyTorch."""


RACES = {
    "mha": Race(1, 1),
    **dict.fromkeys(("tiny", "mlp", "cnn", "lstm"), Race(1, 3)),
    **dict.fromkeys(("resnet50", "gpt2"), Race(0.9, 1, large=True)),
}


def large_inputs(name: str, rehearsal: bool) -> Arrays:
    rng = np.random.default_rng(0)
    if name == "gpt2":
        return {key: rng.integers(50257, size=(1, 4) if rehearsal else (16, 1024)) for key in "xy"}
    # One step half memorises a smaller batch, and bfloat16 noise then decides the second loss.
    shape = (32, 3, 16, 16) if rehearsal else (128, 3, 224, 224)
    return {"x": rng.standard_normal(shape, np.float32), "y": rng.integers(1000, size=shape[0])}


def queued(step: Callable[[], Any], steps: int, wait: Callable[[], None]) -> Callable[[], Any]:
    """For an entrant: a call that queues `steps` steps, and then waits for the device.

    The first two calls take one step each. Their results are compared, and training runs that
    round differently soon drift apart.
    """
    counts = itertools.chain((1, 1), itertools.repeat(steps))

    def call() -> Any:
        for _ in range(next(counts) - 1):
            step()
        result = step()
        wait()
        return result

    return call


def measure(name: str, device: str, compiles_torch: bool) -> dict[str, float]:
    """Seconds for a step."""
    large, rehearsal = RACES[name].large, device == "cpu"
    arrays = large_inputs(name, rehearsal) if large else inputs(name)
    steps = 1 if rehearsal else 3 if large else 20
    field = {"eager": (OURS, False), "compiled": (OURS, True), "torch": (TORCH, False)}
    if large and compiles_torch:
        field["torch.compile"] = (TORCH, True)
    with timing.entrants(*field) as entrants:
        weights = entrants["eager"](timing.call_in, OURS, "weights", name)
        summaries = {
            who: entrants[who](
                timing.prepare,
                module,
                name,
                arrays,
                weights if module == TORCH else {},
                compiled,
                device,
                steps,
            )[1]
            for who, (module, compiled) in field.items()
        }
        timing.check_agreement(name, summaries, 0.1 if large else 0.02)
        times = timing.race(entrants, 1 if rehearsal else 5, 0.1)
    return {who: seconds / steps for who, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(RACES)}")
    parser.add_argument("--device", default="cuda", help="cpu rehearses, with small inputs")
    parser.add_argument("--no-torch-compile", action="store_true", help="it can take minutes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(RACES):
        parser.error(f"there is no race {', '.join(sorted(unknown))}")
    columns = "eager", "compiled", "torch", "torch.compile"
    print_header("Workload", *columns, "PyTorch / eager", "Peer / compiled")
    for name in options.names or RACES:
        race, times = RACES[name], measure(name, options.device, not options.no_torch_compile)
        peer = times.get("torch.compile" if race.large else "torch")
        print_row(
            name,
            *(duration(times[who]) if who in times else "" for who in columns),
            against(times["torch"] / times["eager"], race.eager_target),
            against(peer / times["compiled"], race.compiled_target) if peer else "",
        )


if __name__ == "__main__":
    main()
