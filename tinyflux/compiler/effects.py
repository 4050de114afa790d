"""Notices what a call does, besides launching kernels, that a replay would leave out."""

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

from tinyflux.compiler.guards import Snapshot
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
    **{getattr(time, name): "it reads the clock" for name in _CLOCKS},
}
_IMPURE_METHODS = {"write": "it writes to a file", "now": "it reads the clock"}

# Watching calls slows a recording, so it is done only for code that mentions one of these.
_SUSPECTS = {function.__name__ for function in _IMPURE} | {
    *_IMPURE_METHODS,
    *("default_rng", "RandomState", "Random", "SystemRandom", "secrets", "uuid4"),
    *("info", "warning", "error", "debug", "pprint"),
    *("load", "loadtxt", "save", "savez", "savetxt", "read_text", "write_text"),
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
        self.contents = {
            register: Contents(snapshot.values[register]) for register in snapshot.arrays
        }

    def drew_random_numbers(self) -> bool:
        return self._states != [_state_of(generator) for generator in self._generators]


class Contents:
    """A check that an array holds what another did."""

    def __init__(self, array: Any) -> None:
        self._like, self._bytes = (array.shape, array.dtype), array.tobytes()
        self.nbytes = array.nbytes

    def __call__(self, array: Any) -> bool:
        return (array.shape, array.dtype) == self._like and array.tobytes() == self._bytes


@contextlib.contextmanager
def watching_calls(snapshot: Snapshot, refuse: Callable[[str], None]) -> Iterator[None]:
    """Tells `refuse` of any use of a clock, a file or the system's entropy, and any iterator."""
    if snapshot.iterators:
        refuse(f"it can advance the iterator {snapshot.iterators[0]}")
    if snapshot.names.isdisjoint(_SUSPECTS):
        yield
        return
    if sys.getprofile() is not None:
        refuse("it may use a file or a clock, which cannot be watched for under a Python profiler")
        yield
        return

    def on_event(frame: Any, event: str, function: Any) -> None:
        if event != "c_call" or not watching.observers:  # Replays repeat what a host step does.
            return
        if not frame.f_globals.get("__name__", "").startswith(_OWN):
            is_function = isinstance(function.__self__, types.ModuleType)
            if (
                what := _IMPURE.get(function)
                if is_function
                else _IMPURE_METHODS.get(function.__name__)
            ):
                refuse(what)

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


_OWN = ("tinyflux.", "importlib", "_frozen_importlib")
