"""Comparisons, truth values and bits."""

import math
from typing import Any

from tinyflux.core import dtypes
from tinyflux.core.op import apply
from tinyflux.core.program import Expr
from tinyflux.core.tensor import Tensor, TensorLike
from tinyflux.ops.conversion import asarray, operands
from tinyflux.ops.ufunc import elementwise, fuse, integral, predicate, select

equal = elementwise("equal", [0, 0], predicate, "`a == b`")
not_equal = elementwise("not_equal", [0, 0], predicate, "`a != b`")
less = elementwise("less", [0, 0], predicate, "`a < b`")
less_equal = elementwise("less_equal", [0, 0], predicate, "`a <= b`")

bitwise_and = elementwise("bitwise_and", [0, 0], integral, "`a & b`")
bitwise_or = elementwise("bitwise_or", [0, 0], integral, "`a | b`")
bitwise_xor = elementwise("bitwise_xor", [0, 0], integral, "`a ^ b`")
left_shift = elementwise("left_shift", [0, 0], integral, "`a << b`")
right_shift = elementwise("right_shift", [0, 0], integral, "`a >> b`")


@fuse(predicate)
def greater(a: Expr, b: Expr) -> Expr:
    """`a > b`"""
    return a > b


@fuse(predicate)
def greater_equal(a: Expr, b: Expr) -> Expr:
    """`a >= b`"""
    return a >= b


@fuse(predicate)
def logical_not(x: Expr) -> Expr:
    """Whether `x` is zero."""
    return equal(x, 0)


@fuse(predicate)
def logical_and(a: Expr, b: Expr) -> Expr:
    """Whether both are nonzero."""
    return select(a, not_equal(b, 0), 0)


@fuse(predicate)
def logical_or(a: Expr, b: Expr) -> Expr:
    """Whether either is nonzero."""
    return select(a, 1, not_equal(b, 0))


@fuse(predicate)
def logical_xor(a: Expr, b: Expr) -> Expr:
    """Whether just one is nonzero."""
    return not_equal(equal(a, 0), equal(b, 0))


@fuse(predicate)
def isnan(x: Expr) -> Expr:
    """Whether `x` is NaN."""
    return not_equal(x, x)


@fuse(predicate)
def isfinite(x: Expr) -> Expr:
    """Whether `x` is neither infinite nor NaN."""
    return equal(x - x, 0)


@fuse(lambda dtype: predicate(dtypes.floating(dtype)))
def isinf(x: Expr) -> Expr:
    """Whether `x` is infinite."""
    return equal(abs(x), math.inf)


@fuse(integral)
def _invert(x: Expr) -> Expr:
    return bitwise_xor(x, -1)


def invert(x: TensorLike, /, out: Any = None, *, where: Any = True) -> Tensor:
    """`~x`: logical for booleans, and bitwise for integers."""
    x = asarray(x)
    return (logical_not if x.dtype == dtypes.bool else _invert)(x, out=out, where=where)


def where(condition: TensorLike, a: TensorLike, b: TensorLike, /) -> Any:
    """`a` where `condition` holds, and `b` elsewhere.

    The side that is not chosen gets a zero gradient, even if it is infinite or NaN there.
    """
    if Expr in (type(condition), type(a), type(b)):
        return select(condition, a, b)
    condition, a, b = operands((condition, a, b))
    mask = asarray(condition, dtypes.bool) if isinstance(condition, Tensor) else bool(condition)
    return apply(select, (mask, a, b))
