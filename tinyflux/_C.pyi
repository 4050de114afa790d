"""The compiled core. Everything here is private, and offsets and strides count elements."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinyflux.core.tensor import Tensor

_Shape: TypeAlias = tuple[int, ...]
_Operand: TypeAlias = Tensor | float | None

OPERATORS: dict[str, tuple[int, int]]
"""The opcode and the arity of each map operator."""

class Storage:
    id: int
    size: int
    dtype: np.dtype[Any]
    device: str
    address: int
    owner: object
    """What keeps foreign memory alive; None for our own."""
    journal: weakref.ref[Any] | None
    """Its `before_write(view)` is called before any kernel writes here."""
    frozen: frozenset[Any] | None
    version: int
    """Counts writes."""
    aliases: int
    """How many things outside tinyflux can write to the memory."""
    views: int
    """How many tensors refer to this storage."""

    def view(
        self, shape: Sequence[int], strides: Sequence[int], offset: int, readonly: bool = ..., /
    ) -> Tensor: ...
    def at(self, place: Place, origin: int = ..., /) -> Tensor:
        """The writable view at `place`, if this storage stands for another from `origin` on."""

class Place:
    """Where a view lies in its storage. It does not keep the memory alive."""

    @property
    def shape(self) -> _Shape: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def device(self) -> str: ...
    _id: int
    """The storage's id, which is never reused."""
    _offset: int
    _strides: _Shape
    _order: _Shape
    """The axes from outermost to innermost in memory."""
    _span: tuple[int, int]
    """The range of offsets that covers the view."""
    _key: tuple[int, int, _Shape, _Shape, int, int]
    """The id, offset, shape, strides and span together."""
    _is_float: bool
    _is_row_major: bool
    _covers_storage: bool
    """Whether the view holds each element of its storage once, with positive strides."""
    _may_repeat: bool
    """False only if no two indices reach the same element."""

    def _mirrors(self, other: Place, /) -> bool:
        """Whether both lie at the same place in storages of one size, on one device."""

class Array(Place):
    _storage: Storage
    _readonly: bool
    @property
    def mT(self) -> Tensor: ...
    def _place(self) -> Place: ...
    def _index(self, key: object, /) -> Tensor | None:
        """The view, or None unless `key` is made of ints, slices, None and `...`."""
    def _permute(self, axes: Sequence[int], /) -> Tensor: ...
    def _reshape(self, shape: Sequence[int], /) -> Tensor | None:
        """The view, or None if it would take a copy."""
    def _broadcast(self, shape: Sequence[int], /) -> Tensor: ...
    def _item(self) -> Any: ...
    def _upload(self, source: np.ndarray[Any, Any], /) -> None:
        """Copies bytes from a row-major array into a new row-major tensor. No journal is told."""
    def _download(self, target: np.ndarray[Any, Any], /) -> None: ...

class Kernel:
    name: str
    access: str
    attributes: dict[str, _Shape]
    program: Any

    def run(self, *operands: _Operand) -> bool:
        """Launches the kernel. False, with nothing written, if it declines the operands."""
    def accepts(self, *operands: _Operand) -> bool: ...

class Guards:
    """Checks on a call's arguments and surroundings. csrc/bindings/guards.h lists them."""

    def __init__(self, checks: Sequence[tuple[str, int, object]]) -> None: ...
    def first_failure(self, args: tuple[Any, ...], options: dict[str, Any]) -> int | None: ...
    def values(self, args: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
        """Every value that the checks reach, up to the first that fails."""

class Replay:
    """A recording, ready to run. csrc/bindings/replay.cpp describes the parts."""

    def __init__(self, guards: Guards) -> None: ...
    def add_input(self, register: int, begin: int, end: int, written: bool) -> int: ...
    def add_fixed(self, storage: Storage, written: bool) -> int: ...
    def add_fresh(self, size: int, dtype: np.dtype[Any], device: str) -> int: ...
    def add_arena(self, size: int, device: str) -> int: ...
    def add_launch(self, kernel: Kernel, device: str, operands: Sequence[object]) -> None: ...
    def add_host_step(self, function: Callable[..., object], views: Sequence[object]) -> None: ...
    def add_result(self, view_or_register: object) -> None: ...
    def run(self, args: tuple[Any, ...], options: dict[str, Any], /) -> list[Any] | None:
        """The results, or None, with nothing done, if a guard fails."""

MISSING: object
"""What a guard loads for an attribute or a key that is not there."""

def new_kernel(
    name: str, access: str, attributes: dict[str, int | Iterable[int]], program: object
) -> Kernel: ...
def map(
    kernels: Mapping[bytes, tuple[Kernel, np.dtype[Any]]],
    inputs: tuple[Any, ...],
    out: Tensor | None,
    /,
) -> Tensor:
    """Runs `kernels[signature(*inputs)]` over the broadcast inputs, into `out` or a new tensor."""

def signature(*inputs: _Operand) -> bytes:
    """Each input's position among the dtypes followed by Python's bool, int and float."""

def broadcast_shapes(*shapes: Sequence[int]) -> _Shape | None: ...
def empty(
    shape: Sequence[int], dtype: np.dtype[Any], device: str, order: Sequence[int] | None = ..., /
) -> Tensor:
    """`order` lists the axes from outermost to innermost; (0, 2, 3, 1) is channels-last."""

def empty_like(like: Place, dtype: np.dtype[Any] = ..., /) -> Tensor:
    """Dense, with the axes in the same order in memory."""

def empty_mirror(like: Place, dtype: np.dtype[Any], /) -> Tensor:
    """A vector as long as the storage of `like`."""

def wrap_memory(
    address: int, size: int, dtype: np.dtype[Any], device: str, owner: object
) -> Storage: ...
def swap_observer(
    observer: Callable[[Kernel, tuple[_Operand, ...], str, float], None] | None,
) -> Any: ...
def set_dtypes(dtypes: tuple[np.dtype[Any], ...]) -> None: ...
def set_tensor_type(tensor: type) -> None: ...
def unmark_as_sequence() -> None:
    """Makes C code stop taking tensors for sequences. Indexing and iteration are not affected."""

def set_copy_function(copy: Callable[[Tensor], Tensor]) -> None: ...
def add_device(capsule: object) -> None: ...
def synchronize(device: str) -> None: ...
def empty_cache(device: str) -> None: ...
def reset_peak(device: str) -> None: ...
def memory_stats(device: str) -> tuple[int, int, int]: ...
def load_cpu_kernels(path: str) -> None: ...
def cpu_instruction_sets() -> list[str]: ...
def thread_count() -> int: ...
def set_thread_count(count: int) -> None: ...
