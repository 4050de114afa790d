"""What a call did, as the passes see it: steps over views of numbered buffers."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinyflux import _C
from tinyflux.core.dtypes import DType
from tinyflux.core.tensor import Shape

new = tuple.__new__
"""Makes a named tuple twice as quickly as its constructor does."""

READS, WRITES, ANY = "reas", "was", "rewas"
"""Access letters. An update in place both reads and writes."""


class View(NamedTuple):
    """Offsets and strides count elements, and `begin` to `end` covers them all."""

    buffer: int
    offset: int
    shape: Shape
    strides: Shape
    begin: int
    end: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def moved(self, buffer: int, distance: int) -> "View":
        """The same layout in another buffer, `distance` further on."""
        _, offset, shape, strides, begin, end = self
        parts = buffer, offset + distance, shape, strides, begin + distance, end + distance
        return new(View, parts)

    def is_laid_out_as(self, other: "View") -> bool:
        if self.shape != other.shape:
            return False
        return self.strides == other.strides or all(
            n == 1 or a == b
            for n, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )


class Origin(enum.Enum):
    OUTSIDE = enum.auto()
    """It existed before the call, which may write to it."""
    CONSTANT = enum.auto()
    """It holds host data that the call used."""
    TEMPORARY = enum.auto()
    RESULT = enum.auto()
    """It is made by the call and returned."""


@dataclasses.dataclass(slots=True)
class Buffer:
    origin: Origin
    size: int
    dtype: DType
    device: str
    storage: _C.Storage | None = None
    """For those that the call does not make."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def is_covered_by(self, view: View) -> bool:
        """For a view that is written, and so holds no element twice."""
        return view.end - view.begin == self.size == math.prod(view.shape)


class HostFunction(NamedTuple):
    """Takes the place of a kernel in a host step. Its operands are its outputs, then its inputs."""

    name: str
    access: str
    function: Callable[..., Sequence[Any]]
    program: None = None


class Step(NamedTuple):
    kernel: Any
    """A `Kernel` or a `HostFunction`."""
    operands: tuple[Any, ...]
    """Views, numbers and Nones."""

    @property
    def is_host(self) -> bool:
        return type(self.kernel) is HostFunction


@dataclasses.dataclass
class Recording:
    steps: list[Step] = dataclasses.field(default_factory=list)
    buffers: dict[int, Buffer] = dataclasses.field(default_factory=dict)

    def temporaries(self) -> dict[int, Buffer]:
        temporary = Origin.TEMPORARY
        return {key: buffer for key, buffer in self.buffers.items() if buffer.origin is temporary}

    def accesses(self, letters: str) -> _C.Accesses:
        return _C.index_accesses(self.steps, letters)

    def can_fail(self, step: Step) -> bool:
        """Whether the step may raise or have other effects, and so must run when it did."""
        if step.kernel.program is not None:
            return False
        return step.is_host or any(
            type(x) is View and letter == "r" and self.buffers[x.buffer].dtype.kind in "iu"
            for letter, x in zip(step.kernel.access, step.operands, strict=True)
        )  # Integers that a kernel reads are indices or labels, which it checks.
