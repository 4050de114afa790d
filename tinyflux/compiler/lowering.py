"""Hands an optimised recording to the replay engine."""

import functools

from tinyflux import _C
from tinyflux.compiler.guards import Snapshot
from tinyflux.compiler.memory import MemoryPlan
from tinyflux.compiler.recording import ANY, WRITES, Recording, Step, View
from tinyflux.compiler.results import Results
from tinyflux.core.dtypes import DType
from tinyflux.core.launch import copy_into
from tinyflux.core.tensor import Tensor


def lower(
    recording: Recording, plan: MemoryPlan, guards: _C.Guards, snapshot: Snapshot, results: Results
) -> _C.Replay:
    replay = _C.Replay(guards)
    homes = _add_slots(replay, recording, plan, snapshot, results)
    for step in recording.steps:
        if step.is_host:
            views = [x for x in step.operands if type(x) is View]
            replay.add_host_step(functools.partial(_run_host_step, step), views, homes)
        else:
            replay.add_launch(step.kernel, step.operands, homes)
    for part in results.parts:
        if isinstance(part, int):
            replay.add_guarded_result(part)
        else:
            replay.add_result(*part, homes)
    return replay


def _add_slots(
    replay: _C.Replay, recording: Recording, plan: MemoryPlan, snapshot: Snapshot, results: Results
) -> dict[int, tuple[int, int, DType, str]]:
    """For each buffer in use: its slot, its start there in bytes, its dtype and its device."""
    uses, written = recording.accesses(ANY), recording.accesses(WRITES).lifetimes()
    returned: dict[int, list[tuple[int, int]]] = {}
    for part in results.parts:
        if not isinstance(part, int):
            returned.setdefault(part[0].buffer, []).append((part[0].begin, part[0].end))

    arenas = {device: replay.add_arena(size, device) for device, size in plan.sizes.items()}
    homes = {}
    for key in sorted(uses.lifetimes().keys() | returned.keys()):
        buffer, start = recording.buffers[key], 0
        if key in plan.offsets:
            slot, start = arenas[buffer.device], plan.offsets[key]
        elif (register := snapshot.tensors.get(key)) is not None:
            origin = snapshot.values[register]._offset
            spans = [(a, b) for a, b in (uses.span(key), *returned.get(key, ())) if a < b]
            ends = [end - origin for span in spans for end in span] or [0]
            slot = replay.add_input(register, min(ends), max(ends), key in written)
            start = -origin * buffer.dtype.itemsize
        elif buffer.storage is not None:
            slot = replay.add_fixed(buffer.storage, key in written)
        else:
            slot = replay.add_fresh(buffer.size, buffer.dtype, buffer.device)
        homes[key] = slot, start, buffer.dtype, buffer.device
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
