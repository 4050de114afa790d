"""Table entries for reductions."""

from tests.ops.entry import Input, op

X, SMALL = Input(3, 4, 19), Input(3, 2, 5, low=-2, high=2)
AXES = [{}, {"axis": 0}, {"axis": -1, "keepdims": True}, {"axis": (0, 2)}]

ENTRIES = [
    *[op(name, X, **axes) for name in ("sum", "mean", "max", "min") for axes in AXES],
    *[op(name, SMALL, **axes) for name in ("prod", "any", "all") for axes in AXES],
    *[op(name, X, **axes) for name in ("argmax", "argmin") for axes in AXES[:3]],
    *[op(name, Input()) for name in ("sum", "mean", "max", "prod", "argmax")],
]
