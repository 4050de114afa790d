"""Notices what a call does, besides launching kernels, that a replay would leave out."""

import _thread
import contextlib
import os
import pickle
import random
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinyflux.compiler.kinds import can_be_live
from tinyflux.compiler.recorder import frames_of_the_call
from tinyflux.compiler.snapshot import Snapshot
from tinyflux.core import host
from tinyflux.core.observers import watching

_CLOCKS = [
    name
    for base in ("time", "monotonic", "perf_counter", "process_time")
    for name in (base, f"{base}_ns")
]
_IMPURE: dict[Any, str] = {
    print: "it prints",
    input: "it reads input",
    open: "it opens a file",
    os.urandom: "it draws from a host random generator",
    time.sleep: "it sleeps",
    _thread.allocate_lock: "it works with other threads",
    **{getattr(time, name): "it reads the clock" for name in _CLOCKS},
}
_IMPURE_METHODS = {
    "write": "it writes to a file",
    **dict.fromkeys(("now", "utcnow", "today"), "it reads the clock"),
}

# Watching calls slows a recording, so it is done only for code that mentions one of these.
_SUSPECTS = {function.__name__ for function in _IMPURE} | {
    *_IMPURE_METHODS,
    *("default_rng", "RandomState", "Random", "SystemRandom", "secrets", "uuid4"),
    *("exists", "glob", "is_file", "isfile", "iterdir", "listdir", "stat", "subprocess"),
    *("Thread", "ThreadPool", "ThreadPoolExecutor", "submit"),
    *("info", "exception", "critical", "warning", "error", "debug", "pprint"),
    *(
        "load",
        "loadmodel",
        "loadtxt",
        "save",
        "savez",
        "savetxt",
        "read_bytes",
        "read_text",
        "write_text",
    ),
}


def _state_of(generator: Any) -> bytes:
    state: object
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif hasattr(generator, "get_state"):
        state = generator.get_state(legacy=False)
    else:
        state = None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return pickle.dumps(state)


class HostState:
    """The random generators and NumPy arrays that a call can reach, as they were before it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._generators = [random, np.random, *snapshot.generators]
        self._states = [_state_of(generator) for generator in self._generators]
        self._arrays = {register: snapshot.guards.values[register] for register in snapshot.arrays}
        self._paths = snapshot.guards.paths
        self.contents = {register: Contents(x) for register, x in self._arrays.items()}
        self.tensors = {r: host.share(x) for r, x in self._arrays.items() if can_be_live(x)}
        """While these live, the call's own tensors over the same arrays have the same storages."""
        self._versions = {register: x._storage.version for register, x in self.tensors.items()}

    def obstacle(self) -> str | None:
        for register, x in self.tensors.items():
            # What the kernels wrote would hide anything that NumPy did.
            if x._storage.version != self._versions[register]:
                return f"it writes to the NumPy array {self._paths[register]}; make that a tensor"
        if self._states != [_state_of(generator) for generator in self._generators]:
            return "it draws from a host random generator; use fx.random"
        return None

    def first_change(self) -> str | None:
        """The path to an array whose contents are not what they were."""
        changed = (r for r, holds in self.contents.items() if not holds(self._arrays[r]))
        return next((self._paths[register] for register in changed), None)


class Contents:
    """A check that an array holds what another did."""

    def __init__(self, array: Any) -> None:
        self._like, self._bytes = (array.shape, array.dtype), array.tobytes()
        self.nbytes = array.nbytes

    def __call__(self, array: Any) -> bool:
        return (array.shape, array.dtype) == self._like and array.tobytes() == self._bytes


@contextlib.contextmanager
def watching_calls(snapshot: Snapshot, refuse: Callable[[str], None]) -> Iterator[None]:
    """Tells `refuse` of any use of a clock, a file, entropy, a thread or an opaque object."""
    if snapshot.mentions.names.isdisjoint(_SUSPECTS) and not snapshot.opaque:
        yield
        return
    if sys.getprofile() is not None:
        refuse("it may use a file or a clock, which cannot be watched for under a Python profiler")
        yield
        return

    def on_event(frame: Any, event: str, function: Any) -> None:
        if event != "c_call" or not watching.observers:  # Replays repeat what a host step does.
            return
        owner, name = function.__self__, function.__name__
        if isinstance(owner, types.ModuleType):
            is_system_call = owner.__name__ == os.name and name != "fspath"
            what = _IMPURE.get(function, f"it calls os.{name}" if is_system_call else None)
        elif id(owner) in snapshot.opaque:
            what = f"it calls {snapshot.opaque[id(owner)]}.{name}, whose state cannot be checked"
        else:
            what = _IMPURE_METHODS.get(name)
        if what and not _is_housekeeping(frame):
            refuse(what)

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


def _is_housekeeping(caller: types.FrameType) -> bool:
    """Whether the call is tinyflux's, but not for a checkpoint, or is an import's or a GPU's."""
    name = _module_of(caller)
    return (name.startswith("tinyflux.") and not name.startswith("tinyflux.io")) or any(
        _module_of(frame).startswith(("tinyflux.backend", "importlib", "_frozen_importlib"))
        for frame in frames_of_the_call()
    )


def _module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
