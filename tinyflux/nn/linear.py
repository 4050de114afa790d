"""Layers that are a matrix product."""

from tinyflux.core.tensor import Tensor, TensorLike
from tinyflux.init import Initializer, glorot_uniform
from tinyflux.nn.layer import Layer
from tinyflux.ops.activations import Activation
from tinyflux.ops.creation import zeros
from tinyflux.ops.products import dense


class Dense(Layer):
    """`activation(x @ weight.T + bias)` over the last axis of `x`. `weight` is (out, in).

    >>> from tinyflux import nn, ones
    >>> Dense(2, 4, nn.relu)(ones((8, 2))).shape
    (8, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation = None,
        bias: bool = True,
        *,
        init: Initializer = glorot_uniform,
    ) -> None:
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.weight = init((out_features, in_features))
        self.bias = zeros(out_features, self.weight.dtype) if bias else None

    def __call__(self, x: TensorLike) -> Tensor:
        weight = self.weight
        x = self._input(x, weight)
        if x.shape[-1:] != weight.shape[1:]:
            fix = "Put Flatten() before it." if x.ndim > 2 else ""
            raise self._error(f"{weight.shape[1]} features on the last axis", x, fix)
        return dense(x, weight, self.bias, self.activation)
