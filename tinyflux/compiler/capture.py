"""Runs a call once under the recorder, and makes what later calls like it can use."""

import dataclasses
import gc
from collections.abc import Callable
from typing import Any

from tinyflux import _C
from tinyflux.compiler.copies import drop_copies
from tinyflux.compiler.dead import drop_dead_launches
from tinyflux.compiler.effects import HostState, watching_calls
from tinyflux.compiler.fusion import fuse_maps
from tinyflux.compiler.guards import Snapshot, can_be_live
from tinyflux.compiler.lowering import lower
from tinyflux.compiler.memory import plan_memory
from tinyflux.compiler.recorder import Recorder, Unrepeatable
from tinyflux.compiler.recording import Origin, Recording
from tinyflux.compiler.report import Listing, describe
from tinyflux.compiler.results import Builder, Results
from tinyflux.core import host
from tinyflux.core.observers import observed_by
from tinyflux.core.tensor import Tensor
from tinyflux.ops import random
from tinyflux.ops.stand_ins import StandIns

# Fusion goes before copies so that it finds temporaries where they were written once, whole.
PASSES = (drop_dead_launches, fuse_maps, drop_copies)

_BYTES_PER_STEP = 400
_BYTES_PER_CHECK = 200


@dataclasses.dataclass
class Capture:
    """How to answer calls that pass `guards`: with `replay`, or eagerly because of `obstacle`."""

    guards: _C.Guards
    checks: list[tuple[str, str]]
    """The kind of each check, and the path to what it checks."""
    nbytes: int
    replay: _C.Replay | None = None
    build: Builder = list
    describe: Callable[[], str] = str
    draws: bool = False
    """Whether the replay advances a random generator."""
    obstacle: str | None = None
    changed_state: bool = False
    """Whether the obstacle might be a first call setting something up."""
    silent: bool = False
    """Whether that was state that no guard can see, as a library's cache is."""
    threads: int = dataclasses.field(default_factory=_C.thread_count)

    def mismatch(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[int, str]:
        """How many checks a call passes, and why it does not pass the next."""
        failure = self.guards.first_failure(args, options)
        if failure is None:
            same = self.threads == _C.thread_count()
            reason = "a view lies elsewhere" if same else "the number of threads changed"
            return len(self.checks), reason
        if failure == len(self.checks):
            return failure, "tensors that were separate now share memory"
        kind, path = self.checks[failure]
        changes = {
            "tensor": "has another shape, dtype, layout, sharing or freezing",
            "alias": "is no longer shared",
        }
        return failure, f"{path} {changes.get(kind, 'changed')}"


def capture(call: Callable[[], Any], snapshot: Snapshot) -> tuple[Any, Capture]:
    """The result of `call()`, which runs eagerly, and a capture of it."""
    # A recording is many small objects and no cycles. Searching those would double the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _capture(call, snapshot)
    finally:
        if collecting:
            gc.enable()


def _capture(call: Callable[[], Any], snapshot: Snapshot) -> tuple[Any, Capture]:
    state = HostState(snapshot)
    # While these live, the call's own tensors over the same arrays have the same storages.
    shared = {
        r: host.share(snapshot.values[r])
        for r in snapshot.arrays
        if can_be_live(snapshot.values[r])
    }
    versions = {register: x._storage.version for register, x in shared.items()}
    recorder = Recorder(snapshot.tensors)
    with observed_by(recorder), StandIns(), watching_calls(snapshot, recorder.refuse):
        value = call()

    changed = snapshot.first_change()
    obstacle = recorder.obstacle
    for register, contents in state.contents.items():
        path = snapshot.paths[register]
        if register in shared and shared[register]._storage.version != versions[register]:
            # What the kernels wrote would hide anything that NumPy did.
            obstacle = obstacle or f"it writes to the NumPy array {path}; make that a tensor"
        elif not contents(snapshot.values[register]):
            changed = changed or path
    if state.drew_random_numbers():
        obstacle = obstacle or "it draws from a host random generator; use fx.random"
    if obstacle or changed:
        return value, _eager(
            snapshot, obstacle or f"it changes Python state: {changed}", not obstacle
        )
    try:
        results = Results(value, snapshot, recorder)
    except Unrepeatable as error:
        return value, _eager(snapshot, str(error))
    if recorder.left_tensors_behind():
        eager = _eager(snapshot, "it keeps a tensor that it made, other than by returning it", True)
        return value, dataclasses.replace(eager, silent=True)
    extra = _guard_arrays(snapshot, state, shared, recorder)
    snapshot.pin_what_is_held_by(recorder.host_functions)
    return value, _optimised(recorder.recording, snapshot, results, extra)


def _guard_arrays(
    snapshot: Snapshot, state: HostState, shared: dict[int, Tensor], recorder: Recorder
) -> int:
    """Makes each reachable array a live input, or else checks its contents. Returns the bytes kept.

    NumPy is not watched. So once host data of unknown origin has been used, it may have been
    computed from any of these arrays; and one that no kernel used may have steered Python.
    """
    kept = 0
    for register, contents in state.contents.items():
        x = shared.get(register)
        if x is not None and x._id in recorder.recording.buffers:
            snapshot.make_live(register)
            if not recorder.used_host_data:
                continue
        snapshot.add_check("holds", register, contents)
        kept += contents.nbytes
    return kept


def _base(snapshot: Snapshot) -> Capture:
    checks = [(kind, snapshot.paths[register]) for kind, register, _ in snapshot.checks]
    return Capture(_C.Guards(snapshot.checks), checks, len(checks) * _BYTES_PER_CHECK)


def _eager(snapshot: Snapshot, obstacle: str, changed_state: bool = False) -> Capture:
    return dataclasses.replace(_base(snapshot), obstacle=obstacle, changed_state=changed_state)


def _optimised(
    recording: Recording, snapshot: Snapshot, results: Results, extra_bytes: int
) -> Capture:
    before = Listing(recording.steps, recording.buffers)
    for optimise in PASSES:
        optimise(recording)
    plan = plan_memory(recording)
    after, arena = Listing(recording.steps, recording.buffers), sum(plan.sizes.values())

    draws = any(kernel.name == "random" for kernel in {step[0] for step in recording.steps})
    if draws:
        stream = random.stream()
        snapshot.add_check("holds", 0, lambda _: random.stream() == stream)
    result = dataclasses.replace(_base(snapshot), draws=draws)
    result.replay = lower(recording, plan, result.guards, snapshot, results)
    result.build = results.build
    result.describe = lambda: describe(before, after, arena)
    constants = sum(b.nbytes for b in recording.buffers.values() if b.origin is Origin.CONSTANT)
    result.nbytes += len(recording.steps) * _BYTES_PER_STEP + constants + extra_bytes
    return result
