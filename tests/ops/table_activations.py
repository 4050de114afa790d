"""Table entries for the smooth activations, whose operators every back end must supply."""

import math

import numpy as np

from tests.ops.entry import FLOATS, Input, op

_erfc = np.vectorize(math.erfc, otypes=[float])

_FORMULAS = {
    "gelu": lambda x: x / 2 * _erfc(-x / math.sqrt(2)).astype(x.dtype),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}

ENTRIES = [
    op(f"nn.{name}", Input(3, 37), reference=formula, dtypes=FLOATS)
    for name, formula in _FORMULAS.items()
]
