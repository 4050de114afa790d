"""Hands an optimised recording to the replay engine."""

import functools
from typing import Any

from tinyflux import _C
from tinyflux.compiler.guards import Snapshot
from tinyflux.compiler.memory import MemoryPlan
from tinyflux.compiler.recording import Recording, Step, View
from tinyflux.compiler.results import Results
from tinyflux.core.launch import copy_into
from tinyflux.core.tensor import Tensor


def lower(
    recording: Recording, plan: MemoryPlan, guards: _C.Guards, snapshot: Snapshot, results: Results
) -> _C.Replay:
    replay = _C.Replay(guards)
    homes = _add_slots(replay, recording, plan, snapshot, results)

    def lowered(x: View) -> tuple[Any, ...]:
        slot, start, itemsize, dtype = homes[x[0]]
        return slot, start + x[1] * itemsize, dtype, x[2], x[3]

    for step in recording.steps:
        kernel, operands = step
        if step.is_host:
            views = [lowered(x) for x in operands if type(x) is View]
            replay.add_host_step(functools.partial(_run_host_step, step), views)
        else:
            device = next(recording.buffers[x[0]].device for x in operands if type(x) is View)
            replay.add_launch(
                kernel, device, [lowered(x) if type(x) is View else x for x in operands]
            )
    for part in results.parts:
        replay.add_result(part if isinstance(part, int) else (*lowered(part[0]), part[1]))
    return replay


def _add_slots(
    replay: _C.Replay, recording: Recording, plan: MemoryPlan, snapshot: Snapshot, results: Results
) -> dict[int, tuple[int, int, int, Any]]:
    """For each buffer in use: its slot, its start there in bytes, its item size and its dtype."""
    uses: dict[int, list[View]] = {}
    written = set()
    for kernel, operands in recording.steps:
        for letter, x in zip(kernel.access, operands, strict=True):
            if type(x) is View:
                uses.setdefault(x[0], []).append(x)
                if letter in "was":
                    written.add(x[0])
    for part in results.parts:
        if not isinstance(part, int):
            uses.setdefault(part[0].buffer, []).append(part[0])

    arenas = {device: replay.add_arena(size, device) for device, size in plan.sizes.items()}
    homes = {}
    for key, views in uses.items():
        buffer, start = recording.buffers[key], 0
        if key in plan.offsets:
            slot, start = arenas[buffer.device], plan.offsets[key]
        elif (register := snapshot.tensors.get(key)) is not None:
            origin = snapshot.values[register]._offset
            spans = [(x.begin - origin, x.end - origin) for x in views if x.begin < x.end] or [
                (0, 0)
            ]
            slot = replay.add_input(
                register, min(spans)[0], max(end for _, end in spans), key in written
            )
            start = -origin * buffer.dtype.itemsize
        elif buffer.storage is not None:
            slot = replay.add_fixed(buffer.storage, key in written)
        else:
            slot = replay.add_fresh(buffer.size, buffer.dtype, buffer.device)
        homes[key] = slot, start, buffer.dtype.itemsize, buffer.dtype
    return homes


def _run_host_step(step: Step, *tensors: Tensor) -> None:
    supplied = iter(tensors)
    operands = [next(supplied) if type(x) is View else x for x in step.operands]
    count = step.kernel.access.count("w")
    for target, result in zip(
        operands[:count], step.kernel.function(*operands[count:]), strict=True
    ):
        if target is None:
            continue
        if (result.shape, result.dtype) != (target.shape, target.dtype):
            raise RuntimeError(
                f"{step.kernel.name} gave {result.dtype}{list(result.shape)}, but gave "
                f"{target.dtype}{list(target.shape)} when it was recorded. A compiled function "
                "needs shapes that follow from those of its inputs; call this one uncompiled."
            )
        copy_into(target, result)
