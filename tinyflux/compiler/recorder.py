"""Turns the launches of one eager call into a `Recording`."""

import gc
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

from tinyflux import _C
from tinyflux.compiler.recording import (
    WRITES,
    Buffer,
    HostFunction,
    Origin,
    Recording,
    Step,
    View,
    new,
)
from tinyflux.core.callers import user_line
from tinyflux.core.dtypes import uint8
from tinyflux.core.launch import copy_kernel, duplicate
from tinyflux.core.observers import Observer, observed_by
from tinyflux.core.tensor import Tensor


class Unrepeatable(Exception):
    """A call returned something that a replay cannot make."""


class Recorder(Observer):
    def __init__(self, guarded: Container[int]) -> None:
        self.recording = Recording()
        self.obstacle: str | None = None
        """The first thing that happened that a replay could not repeat."""
        self.used_host_data = False
        self.host_functions: list[object] = []
        self._guarded = guarded
        self._first_id = _C.empty((), uint8, "cpu")._id
        self._made: dict[int, weakref.ref[_C.Storage]] = {}

    def refuse(self, what: str) -> None:
        self.obstacle = self.obstacle or f"{what}, at {user_line()}"

    def launched(
        self, kernel: Any, operands: tuple[Any, ...], variant: str, seconds: float
    ) -> None:
        if self.obstacle:
            return
        known, views = self.recording.buffers, _C.as_views(operands, View)
        for i, view in enumerate(views):
            if type(view) is View and view.buffer not in known and not self._admit(operands[i]):
                if kernel.access[i] in WRITES:
                    self.refuse("it writes to a NumPy array that it made; make that a tensor")
                views = (*views[:i], self._constant(operands[i]), *views[i + 1 :])
        self.recording.steps.append(new(Step, (kernel, views)))

    def host_step(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Any],
        outputs: Sequence[Tensor],
        seconds: float,
    ) -> None:
        self.host_functions += [function, *(x for x in inputs if type(x) is not Tensor)]
        kernel = HostFunction(name, "w" * len(outputs) + "r" * len(inputs), function)
        self.launched(kernel, (*outputs, *inputs), "", seconds)

    def read(self, tensor: Tensor) -> None:
        self.refuse("it reads a tensor's value, or makes a shape that depends on one")

    def uploaded(self, tensor: Tensor) -> None:
        # The call may go on to change it, so each replay starts from a copy.
        self._admit(tensor)
        operands = _view_of(tensor), self._constant(tensor)
        self.recording.steps.append(Step(copy_kernel(tensor.dtype), operands))

    def view_of_result(self, x: Tensor) -> View:
        if x._id not in self.recording.buffers and not self._admit(x):
            raise Unrepeatable("it returns a tensor over a NumPy array that it made; use fx.tensor")
        view = _view_of(x)
        if (buffer := self.recording.buffers[view.buffer]).origin is Origin.TEMPORARY:
            buffer.origin = Origin.RESULT
        return view

    def left_tensors_behind(self) -> bool:
        """Whether something made by the call outlives it, other than by being returned."""
        buffers = self.recording.buffers
        alive = [
            ref
            for key, ref in self._made.items()
            if ref() is not None and buffers[key].origin is Origin.TEMPORARY
        ]
        for generation in range(3):
            if not (alive := [ref for ref in alive if ref() is not None]):
                return False
            gc.collect(generation)
        return any(ref() is not None for ref in alive)

    def _admit(self, x: Tensor) -> bool:
        """Gives `x` a buffer, unless it lies in a NumPy array that the call made.

        NumPy may change such an array between launches, so each use takes its own copy.
        """
        key, storage = x._id, x._storage
        if key < self._first_id or key in self._guarded:
            buffer = Buffer(Origin.OUTSIDE, storage.size, x.dtype, x.device, storage)
        elif storage.owner is None:
            buffer = Buffer(Origin.TEMPORARY, storage.size, x.dtype, x.device)
            self._made[key] = weakref.ref(storage)
        else:
            return False
        self.recording.buffers[key] = buffer
        return True

    def _constant(self, x: Tensor) -> View:
        """A copy of `x` with the same strides, for which the same plans serve."""
        self.used_host_data = True
        begin, end = x._span
        with observed_by():
            storage = duplicate(x._storage.view((end - begin,), (1,), begin))._storage
        self.recording.buffers[storage.id] = Buffer(
            Origin.CONSTANT, storage.size, x.dtype, x.device, storage
        )
        return _view_of(x).moved(storage.id, -begin)


def _view_of(x: Tensor) -> View:
    view: View = _C.as_views((x,), View)[0]
    return view
