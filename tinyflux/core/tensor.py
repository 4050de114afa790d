"""The Tensor type. Its operators and methods are attached by `tinyflux.ops.methods`."""

from typing import Any, TypeAlias

from tinyflux import _C
from tinyflux.backend import cpu as cpu
from tinyflux.core import dtypes as dtypes


class Tensor(_C.Array):
    """An n-dimensional array that behaves as NumPy's does, and can be differentiated through.

    Make one with `tensor`, `asarray` or a creation function such as `zeros`.
    """

    __slots__ = ("__weakref__",)
    __module__ = "tinyflux"


_C.set_tensor_type(Tensor)

Place = _C.Place
Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = Tensor | float
TensorLike: TypeAlias = Any
