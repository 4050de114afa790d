"""Differentiable copies and fills: what logs, shadows and tangents are made with."""

from tinyflux import _C
from tinyflux.core import dtypes
from tinyflux.core.dtypes import DType
from tinyflux.core.elementwise import Elementwise, identity
from tinyflux.core.op import Derivative, apply
from tinyflux.core.tensor import Operand, Place, Tensor


def _fill_op(dtype: DType) -> Elementwise:
    # A number on its own would be taken as float32, whatever it is to be stored in.
    return Elementwise("fill", identity.expr, 1, lambda _: (dtype, dtype))


_FILLS = {dtype: _fill_op(dtype) for dtype in dtypes.ALL}


def assign(target: Tensor, value: Operand) -> Tensor:
    """`target[...] = value`, broadcasting and casting as NumPy does."""
    if type(value) is Tensor:
        return apply(identity, (value,), target)
    dtype = target.dtype
    return apply(_FILLS[dtype], (bool(value) if dtype is dtypes.bool else value,), target)


def copy(x: Tensor) -> Tensor:
    """A dense copy with its axes in the same order in memory."""
    return apply(identity, (x,))


def cast(x: Tensor, dtype: DType) -> Tensor:
    """`x` if it has this dtype, and otherwise a converted copy."""
    return x if x.dtype is dtype else apply(identity, (x,), _C.empty_like(x, dtype))


def zeros_like(like: Place) -> Tensor:
    return assign(_C.empty_like(like), 0)


def whole(storage: _C.Storage) -> Tensor:
    """All of a storage, as a vector."""
    return storage.view((storage.size,), (1,), 0)


def deliver(derivative: Derivative, target: Tensor, accumulate: bool) -> None:
    """Writes or adds a derivative to `target`, summing over the axes it was broadcast along."""
    if isinstance(derivative, Tensor):
        identity.deliver((derivative,), target, accumulate)
    elif derivative is not None:
        derivative(target, accumulate)
    elif not accumulate:
        assign(target, 0)


def evaluate(derivative: Derivative, like: Place) -> Tensor:
    """A derivative as a tensor with the shape and dtype of `like`."""
    if isinstance(derivative, Tensor) and derivative.shape == like.shape:
        return cast(derivative, like.dtype)
    result = _C.empty_like(like)
    deliver(derivative, result, False)
    return result
