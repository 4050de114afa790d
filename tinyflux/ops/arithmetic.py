"""Elementwise arithmetic, rounding and comparison of sizes."""

from typing import Any

from tinyflux.core import dtypes
from tinyflux.core.dtypes import DType
from tinyflux.core.elementwise import PARTIALS, same
from tinyflux.core.program import Expr
from tinyflux.core.tensor import Tensor, TensorLike
from tinyflux.ops.conversion import operands
from tinyflux.ops.logic import equal, isnan
from tinyflux.ops.transcendental import log, sqrt
from tinyflux.ops.ufunc import Ufunc, elementwise, floating, fuse, numeric, select


def _quotient(dtype: DType) -> tuple[DType, DType]:
    return same(dtype if dtype in dtypes.FLOATS else dtypes.float64)


def _share(a: Expr, b: Expr, y: Expr) -> Expr:
    """The part of the gradient of a maximum or minimum that `a` gets. A tie is split evenly."""
    return select(equal(a, b), 0.5, equal(a, y) + isnan(a))


add = elementwise("add", PARTIALS["add"], doc="`a + b`")
subtract = elementwise("subtract", [1, -1], numeric, "`a - b`")
multiply = elementwise("multiply", PARTIALS["multiply"], doc="`a * b`")
multiply_add = elementwise("multiply_add", [lambda b: b, lambda a: a, 1], doc="`a * b + c`")
negative = elementwise("negative", PARTIALS["negative"], numeric, "`-x`")
positive = elementwise("copy", PARTIALS["copy"], numeric, "`+x`, which is a copy.")
absolute = elementwise("absolute", [lambda a: sign(a)], doc="`|x|`. Its derivative at 0 is 0.")
sign = elementwise("sign", [0], numeric, "-1, 0 or 1, as `x` is negative, zero or positive.")
copysign = elementwise(
    "copysign",
    [lambda a, y: sign(a) * sign(y), 0],
    floating,
    "The size of `a` with the sign of `b`.",
)
nextafter = elementwise(
    "nextafter", [1, 0], floating, "The float next to `a` in the direction of `b`."
)

_divide = elementwise("divide", [lambda b: 1 / b, lambda a, b: -(a / b) / b], _quotient)
floor_divide = elementwise("floor_divide", [0, 0], doc="`a // b`")
remainder = elementwise(
    "remainder", [1, lambda a, b: -floor_divide(a, b)], doc="`a % b`, with the sign of `b`."
)
fmod = elementwise(
    "fmod", [1, lambda a, b, y: (y - a) / b], doc="The remainder that has the sign of `a`."
)

_EXTREMES = [lambda a, b, y: _share(a, b, y), lambda a, b, y: _share(b, a, y)]
maximum = elementwise("maximum", _EXTREMES, doc="The larger of `a` and `b`, or NaN if either is.")
minimum = elementwise("minimum", _EXTREMES, doc="The smaller of `a` and `b`, or NaN if either is.")

_power = elementwise(
    "power",
    [
        lambda a, b: Expr("chain", b, a ** (b - 1)),
        lambda a, y: Expr("chain", y, log(select(equal(a, 0), 1, a))),
    ],
)


@fuse(same)
def square(x: Expr) -> Expr:
    """`x * x`"""
    return x * x


@fuse(same)
def _cube(x: Expr) -> Expr:
    return x * x * x


@fuse(floating)
def reciprocal(x: Expr) -> Expr:
    """`1 / x`"""
    return 1 / x


_COMMON_POWERS: dict[float, Ufunc] = {2: square, 3: _cube, 0.5: sqrt, -1: reciprocal}


def divide(a: TensorLike, b: TensorLike, /, out: Any = None, **options: Any) -> Tensor:
    """`a / b`. Integer tensors give float64 with each other, and float32 with a Python number."""
    return _divide(
        float(a) if type(a) is int else a, float(b) if type(b) is int else b, out=out, **options
    )


def power(a: TensorLike, b: TensorLike, /, out: Any = None, **options: Any) -> Tensor:
    """`a ** b`"""
    a, b = operands((a, b))
    if isinstance(a, Tensor) and not isinstance(b, Tensor):
        if not a._is_float and type(b) is int and b < 0:
            raise ValueError(f"power: {a.dtype} cannot be raised to {b}. Convert it with .astype.")
        keeps_dtype = a._is_float or (type(b) is int and a.dtype != dtypes.bool)
        if keeps_dtype and (special := _COMMON_POWERS.get(b)):
            return special(a, out=out, **options)
    return _power(a, b, out=out, **options)
