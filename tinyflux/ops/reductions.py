"""Sums, products and extremes over axes."""

import builtins
import functools
import math
from collections.abc import Sequence
from typing import Any

from tinyflux import _C
from tinyflux.core import dtypes
from tinyflux.core.copying import cast
from tinyflux.core.dtypes import DType, DTypeLike
from tinyflux.core.elementwise import SumTo, identity, same
from tinyflux.core.op import Derivative, Op, apply, is_active
from tinyflux.core.program import Expr
from tinyflux.core.tensor import Shape, Tensor, TensorLike
from tinyflux.ops.axes import Axes, many_axes, one_axis
from tinyflux.ops.conversion import asarray, store
from tinyflux.ops.creation import arange
from tinyflux.ops.joining import concatenate
from tinyflux.ops.logic import equal, isnan, logical_not, logical_or
from tinyflux.ops.ufunc import fuse, predicate, select
from tinyflux.ops.views import moveaxis, ravel, reshape


def reduced_shapes(name: str, shape: Shape, axis: Axes) -> tuple[Shape, Shape]:
    """The shape after reducing `axis`: with those axes kept at size 1, and without them."""
    if axis is None:
        return (1,) * len(shape), ()
    axes = many_axes(name, axis, len(shape))
    kept = tuple([1 if i in axes else n for i, n in enumerate(shape)])
    return kept, tuple([n for i, n in enumerate(shape) if i not in axes])


def sum_to(x: Tensor, shape: Shape, dtype: DType | None = None) -> Tensor:
    """Sums over the axes along which `shape` would have to broadcast to that of `x`."""
    return apply(SumTo(shape, x.dtype if dtype is None else dtype), (x,))


def _total_type(x: Tensor, dtype: DTypeLike) -> tuple[Tensor, DType]:
    if dtype is None:
        return x, x.dtype if x._is_float else dtypes.int64
    dtype = dtypes.as_dtype(dtype)
    return x if dtype in dtypes.FLOATS else cast(x, dtype), dtype


def sum(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
) -> Tensor:
    """The sum over `axis`, or over all axes. Integers and booleans are summed as int64."""
    x, dtype = _total_type(asarray(x), dtype)
    if axis is None and not keepdims:
        return store("sum", sum_to(x, (), dtype), out)
    kept, dropped = reduced_shapes("sum", x.shape, axis)
    total = sum_to(x, kept, dtype)
    return store("sum", total if keepdims else reshape(total, dropped), out)


def mean(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
) -> Tensor:
    """The mean over `axis`, or over all axes. That of integers or booleans is float64."""
    x = asarray(x)
    if dtype is None:
        dtype = x.dtype if x._is_float else dtypes.float64
    dtype = dtypes.as_dtype(dtype)
    count = math.prod([x.shape[i] for i in many_axes("mean", axis, x.ndim)])
    total = sum(x, axis, dtypes.widened(dtype), keepdims=keepdims)
    return store("mean", cast(total / count, dtype), out)


@fuse(predicate)
def _attains(x: Expr, extreme: Expr) -> Expr:
    return logical_or(equal(x, extreme), isnan(x))


@fuse(same)
def _share(x: Expr, extreme: Expr, portion: Expr) -> Expr:
    return select(_attains(x, extreme), portion, 0)


class _Fold(Op):
    """The reduction `name` over the axes along which `shape` has size 1."""

    def __init__(self, name: str, shape: Shape, dtype: DType) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype

    def run(self, args: tuple[Any, ...], out: Tensor | None) -> Tensor:
        return identity.reduce(self.name, args, _C.empty(self.shape, self.dtype, args[0].device))


class _Extreme(_Fold):
    """Elements that tie share the derivative equally."""

    def saves(self, active: tuple[bool, ...]) -> tuple[int, ...]:
        return 0, 1

    def pullback(
        self, dy: Tensor, values: Sequence[Any], active: tuple[bool, ...]
    ) -> list[Derivative]:
        x, y = values
        portion = (dy / self._ties(x, y))._broadcast(x.shape)
        return [functools.partial(_share.deliver, (x, y, portion))]

    def pushforward(self, tangents: Sequence[Any], values: Sequence[Any]) -> Derivative:
        x, y = values
        return sum_to(_share(x, y, tangents[0]), self.shape) / self._ties(x, y)

    def _ties(self, x: Tensor, y: Tensor) -> Tensor:
        return _attains.reduce("sum", (x, y), _C.empty_like(y, dtypes.widened(y.dtype)))


def _extreme(name: str, x: Tensor, axis: Axes, out: Any, keepdims: bool) -> Tensor:
    kept, dropped = reduced_shapes(name, x.shape, axis)
    if builtins.any(n == 0 and k == 1 for n, k in zip(x.shape, kept, strict=True)):
        raise ValueError(
            f"{name}: there is no element to take along an empty axis of shape {x.shape}."
        )
    result = apply(_Extreme(name, kept, x.dtype), (x,))
    return store(name, result if keepdims else reshape(result, dropped), out)


def max(x: TensorLike, /, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Elements that tie share the gradient equally."""
    return _extreme("max", asarray(x), axis, out, keepdims)


def min(x: TensorLike, /, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Elements that tie share the gradient equally."""
    return _extreme("min", asarray(x), axis, out, keepdims)


@fuse(same)
def _position_if_attains(x: Expr, extreme: Expr, position: Expr, end: Expr) -> Expr:
    return select(_attains(x, extreme), position, end)


def _first_extreme(name: str, x: Tensor, axis: int | None, out: Any, keepdims: bool) -> Tensor:
    kept, dropped = reduced_shapes(f"arg{name}", x.shape, axis)
    rows = ravel(x) if axis is None else moveaxis(x, one_axis(f"arg{name}", axis, x.ndim), -1)
    extreme, length = _extreme(name, rows, -1, None, True), rows.shape[-1]
    exact = dtypes.float32 if rows.dtype == dtypes.float32 and length <= 2**24 else dtypes.int64
    args = rows, extreme, arange(length, dtype=exact, device=x.device), length
    first = _position_if_attains.reduce(
        "min", args, _C.empty(extreme.shape, dtypes.int64, x.device)
    )
    return store(f"arg{name}", reshape(first, kept if keepdims else dropped), out)


def argmax(
    x: TensorLike, /, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tensor:
    """The index of the first largest element along `axis`, or in the flattened tensor."""
    return _first_extreme("max", asarray(x), axis, out, keepdims)


def argmin(
    x: TensorLike, /, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tensor:
    """The index of the first smallest element along `axis`, or in the flattened tensor."""
    return _first_extreme("min", asarray(x), axis, out, keepdims)


def prod(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
) -> Tensor:
    """The product over `axis`, or over all axes. Its derivatives are exact at zeros too."""
    x, dtype = _total_type(asarray(x), dtype)
    kept, dropped = reduced_shapes("prod", x.shape, axis)
    if is_active(x) and x.size:
        result = cast(
            _product_of_pairs(cast(x, dtypes.widened(dtype)), many_axes("prod", axis, x.ndim)),
            dtype,
        )
    else:
        result = apply(_Product("prod", kept, dtype), (x,))
    return store("prod", reshape(result, kept if keepdims else dropped), out)


class _Product(_Fold):
    """Active only when it has no factors, and is then the constant 1."""

    def pullback(
        self, dy: Tensor, values: Sequence[Any], active: tuple[bool, ...]
    ) -> list[Derivative]:
        return [None]

    def pushforward(self, tangents: Sequence[Any], values: Sequence[Any]) -> Derivative:
        return None


def _product_of_pairs(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Multiplying halves together needs no division, so derivatives of every order are right."""
    rows = moveaxis(x, axes, range(-len(axes), 0))
    rows = reshape(rows, (*rows.shape[: x.ndim - len(axes)], -1))
    if rows.shape[-1] == 1:
        return rows.copy()
    while (length := rows.shape[-1]) > 1:
        half = length // 2
        pairs = rows[..., :half] * rows[..., half : 2 * half]
        rows = concatenate([pairs, rows[..., -1:]], -1) if length % 2 else pairs
    return rows


def any(x: TensorLike, /, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Tensor:
    """Whether any element along `axis`, or at all, is nonzero."""
    return store("any", sum(asarray(x, dtypes.bool), axis, keepdims=keepdims) > 0, out)


def all(x: TensorLike, /, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis`, or at all, is nonzero."""
    return store("all", sum(logical_not(x), axis, keepdims=keepdims) == 0, out)
