"""Initialisers: functions from a shape to a tensor, which layers take as `init=`.

Weights are laid out (out, in, *kernel). Bind options with `functools.partial`.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from tinyflux.core.tensor import Shape, Tensor
from tinyflux.ops import random

Initializer: TypeAlias = Callable[[Shape], Tensor]


def fans(shape: Shape) -> tuple[int, int]:
    """How many inputs each output has, and how many outputs each input has."""
    if len(shape) < 2:
        return 1, math.prod(shape)
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


def glorot_uniform(shape: Shape, gain: float = 1.0) -> Tensor:
    """Uniform, with variance `gain**2 * 2 / (fan_in + fan_out)`."""
    bound = gain * math.sqrt(6 / max(sum(fans(shape)), 1))
    return random.uniform(shape, -bound, bound)
