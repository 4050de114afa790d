"""What a call did, as the passes see it: steps over views of numbered buffers."""

import bisect
import dataclasses
import enum
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinyflux import _C
from tinyflux.core.dtypes import DType
from tinyflux.core.tensor import Shape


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
        return View(buffer, offset + distance, shape, strides, begin + distance, end + distance)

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
        return view.end - view.begin == self.size == view.size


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

    def can_fail(self, step: Step) -> bool:
        """Whether the step may raise or have other effects, and so must run when it did."""
        if step.kernel.program is not None:
            return False
        return step.is_host or any(
            type(x) is View and letter == "r" and self.buffers[x.buffer].dtype.kind in "iu"
            for letter, x in zip(step.kernel.access, step.operands, strict=True)
        )  # Integers that a kernel reads are indices or labels, which it checks.


class Accesses:
    """When some steps touch one buffer, and where."""

    __slots__ = ("_hulls", "times", "views")

    def __init__(self) -> None:
        self.times: list[int] = []
        self.views: list[View] = []
        self._hulls: list[tuple[int, int]] = []

    def touches(self, view: View, after: int, until: int) -> bool:
        """Whether any in `(after, until]` may overlap `view`."""
        first, last = bisect.bisect_right(self.times, after), bisect.bisect_right(self.times, until)
        begin, end = view.begin, view.end
        if last - first > _SCANNED:
            # Exact for a buffer that is filled in order, and never quadratic.
            low, high = self._hull_from(first)
            return low < end and begin < high
        return any(other.begin < end and begin < other.end for other in self.views[first:last])

    def _hull_from(self, first: int) -> tuple[int, int]:
        if not self._hulls:
            low, high = self.views[-1].begin, self.views[-1].end
            for view in reversed(self.views):
                low, high = min(low, view.begin), max(high, view.end)
                self._hulls.append((low, high))
        return self._hulls[-1 - first]


_SCANNED = 24


def index_accesses(steps: Sequence[Step]) -> tuple[dict[int, Accesses], dict[int, Accesses]]:
    """The reads and the writes of each buffer. An update in place is both."""
    reads: dict[int, Accesses] = defaultdict(Accesses)
    writes: dict[int, Accesses] = defaultdict(Accesses)
    for time, (kernel, operands) in enumerate(steps):
        for letter, x in zip(kernel.access, operands, strict=True):
            if type(x) is View:
                if letter != "w":
                    accesses = reads[x[0]]
                    accesses.times.append(time)
                    accesses.views.append(x)
                if letter in "was":
                    accesses = writes[x[0]]
                    accesses.times.append(time)
                    accesses.views.append(x)
    return reads, writes
