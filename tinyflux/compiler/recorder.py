"""Turns the launches of one eager call into a `Recording`."""

import gc
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

from tinyflux import _C
from tinyflux.compiler.recording import Buffer, HostFunction, Origin, Recording, Step, View
from tinyflux.core.callers import user_line
from tinyflux.core.dtypes import uint8
from tinyflux.core.launch import copy_kernel, duplicate
from tinyflux.core.observers import Observer, observed_by
from tinyflux.core.tensor import Tensor

_new = tuple.__new__  # Twice as quick as a named tuple's constructor.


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
        self, kernel: _C.Kernel, operands: tuple[Any, ...], variant: str, seconds: float
    ) -> None:
        self._add(kernel, operands)

    def host_step(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Any],
        outputs: Sequence[Tensor],
        seconds: float,
    ) -> None:
        self.host_functions += [function, *(x for x in inputs if type(x) is not Tensor)]
        self._add(
            HostFunction(name, "w" * len(outputs) + "r" * len(inputs), function),
            (*outputs, *inputs),
        )

    def read(self, tensor: Tensor) -> None:
        self.refuse("it reads a tensor's value, or makes a shape that depends on one")

    def uploaded(self, tensor: Tensor) -> None:
        # The call may go on to change it, so each replay starts from a copy.
        target, source = self._first_use(tensor, "w"), self._constant(tensor)
        self.recording.steps.append(Step(copy_kernel(tensor.dtype), (target, source)))

    def view_of_result(self, x: Tensor) -> View:
        if x._id not in self.recording.buffers and self._is_new_host_memory(x):
            raise Unrepeatable("it returns a tensor over a NumPy array that it made; use fx.tensor")
        view = _new(View, x._key) if x._id in self.recording.buffers else self._first_use(x, "w")
        if (buffer := self.recording.buffers[view.buffer]).origin is Origin.TEMPORARY:
            buffer.origin = Origin.RESULT
        return view

    def left_tensors_behind(self) -> bool:
        """Whether something made by the call outlives it, other than by being returned."""
        buffers = self.recording.buffers
        alive = [ref for key, ref in self._made.items() if buffers[key].origin is Origin.TEMPORARY]
        for generation in range(3):
            if not (alive := [ref for ref in alive if ref() is not None]):
                return False
            gc.collect(generation)
        return any(ref() is not None for ref in alive)

    def _add(self, kernel: Any, operands: Sequence[Any]) -> None:
        if self.obstacle:
            return
        known = self.recording.buffers
        views = [
            x
            if type(x) is not Tensor
            else _new(View, x._key)
            if x._id in known
            else self._first_use(x, letter)
            for letter, x in zip(kernel.access, operands, strict=True)
        ]
        self.recording.steps.append(_new(Step, (kernel, tuple(views))))

    def _first_use(self, x: Tensor, access: str) -> View:
        key, storage = x._id, x._storage
        buffer = Buffer(Origin.OUTSIDE, storage.size, x.dtype, x.device)
        if key < self._first_id or key in self._guarded:
            buffer.storage = storage
        elif storage.owner is not None:
            # NumPy may change this array between launches, so each use takes its own copy.
            if access in "was":
                self.refuse("it writes to a NumPy array that it made; make that a tensor")
            return self._constant(x)
        else:
            buffer.origin = Origin.TEMPORARY
            self._made[key] = weakref.ref(storage)
        self.recording.buffers[key] = buffer
        return _new(View, x._key)

    def _is_new_host_memory(self, x: Tensor) -> bool:
        is_new = x._id >= self._first_id and x._id not in self._guarded
        return is_new and x._storage.owner is not None

    def _constant(self, x: Tensor) -> View:
        """A copy of `x` with the same strides, for which the same plans serve."""
        self.used_host_data = True
        begin, end = x._span
        with observed_by():
            storage = duplicate(x._storage.view((end - begin,), (1,), begin))._storage
        self.recording.buffers[storage.id] = Buffer(
            Origin.CONSTANT, storage.size, x.dtype, x.device, storage
        )
        return View(*x._key).moved(storage.id, -begin)
