"""The activations that are operators of their own, and those that kernels apply as an epilogue."""

from collections.abc import Callable
from typing import Any, TypeAlias

from tinyflux.core.program import Expr
from tinyflux.core.tensor import Tensor
from tinyflux.ops.transcendental import exp, log1p, normal_cdf, tanh
from tinyflux.ops.ufunc import Ufunc, elementwise, floating, fuse, select

Activation: TypeAlias = Callable[[Tensor], Tensor] | None

relu = elementwise("relu", [lambda y: y > 0], doc="`max(x, 0)`. Its derivative at 0 is 0.")
sigmoid = elementwise("sigmoid", [lambda y: y * (1 - y)], floating, "`1 / (1 + exp(-x))`")


@fuse()
def gelu(x: Expr) -> Expr:
    """`x` times the standard normal distribution function at `x`."""
    return x * normal_cdf(x)


@fuse()
def softplus(x: Expr) -> Expr:
    """`log(1 + exp(x))`, without overflow."""
    # Both sides of each choice are smooth, so every derivative is right at 0 too.
    return select(x > 0, x, 0) + log1p(exp(select(x > 0, -x, x)))


EPILOGUES: tuple[Ufunc | None, ...] = (None, relu, tanh, sigmoid)
"""In the order of csrc/core/activation.h."""

_CODES = {id(activation): code for code, activation in enumerate(EPILOGUES)}


def split_epilogue(activation: Activation) -> tuple[int, Activation]:
    """The code of what a kernel can apply, and what is left to apply after it."""
    code = _CODES.get(id(activation))
    return (0, activation) if code is None else (code, None)


def through_epilogue(code: int, derivative: Tensor, y: Any) -> Tensor:
    """A cotangent or tangent times the derivative of the epilogue, whose result was `y`."""
    activation = EPILOGUES[code]
    return derivative if activation is None else activation.times_derivative(derivative, y)
