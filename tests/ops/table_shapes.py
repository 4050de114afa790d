"""Table entries for making, viewing, joining and indexing tensors."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tinyflux as fx
from tests.ops.entry import NUMBERS, Input, each, index, mask, op, program

X, MATRIX = Input(3, 4, 5), Input(3, 4)
LABELS = Input(3, 2, low=0, high=5, dtype=fx.int64)


def read(key, *indices, **options):
    return program("Tensor.__getitem__", lambda _, x, *i: x[key(*i)], X, *indices, **options)


def write(key, value, *indices, **options):
    def body(_, x, value, *indices):
        y = x.copy()
        y[key(*indices)] = value
        return y

    return program("Tensor.__setitem__", body, X, value, *indices, **options)


def scatter_add(x, key, values):
    result = x.copy()
    np.add.at(result, key, values)
    return result


def through_flat(_, x, value):
    y = x.copy()
    y.flat[::5] = value
    y.T.flat[1::4] = value
    return y, x.T.flat[2:7]


def sorted_in_place(_, x):
    y = x.copy()
    y.T.sort(0)
    return y


PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap", "maximum", "minimum")

ENTRIES = [
    *[op(name, X) for name in ("zeros_like", "ones_like", "copy", "ravel")],
    op("full_like", X, Input()),
    op("tensor", [MATRIX, MATRIX], reference=np.array),
    op("asarray", X, reference=np.asarray),
    op("ascontiguousarray", X, reference=np.ascontiguousarray),
    program("astype", lambda xp, x: xp.astype(x, xp.int64), X),
    op("reshape", X, (-1, 10)),
    op("transpose", X),
    op("transpose", X, (1, 2, 0)),
    op("swapaxes", X, 0, -1),
    op("moveaxis", X, (0, 1), (-1, 0)),
    op("expand_dims", X, (0, -1)),
    op("squeeze", Input(1, 3, 1)),
    op("flip", X, (0, 2)),
    op("broadcast_to", Input(4, 1), (2, 4, 5)),
    op("diagonal", X),
    op("diagonal", X, -1, 2, 1),
    op("concatenate", [MATRIX, Input(3, 2)], axis=1),
    op("concatenate", [MATRIX, X], axis=None),
    op("stack", [MATRIX, MATRIX], axis=-1),
    read(lambda: np.s_[::-1, None, 1:, -2]),
    read(lambda: np.s_[1, 2, 3]),
    read(lambda i: np.s_[:, i], index(2, 6, size=4)),
    read(lambda i, j: np.s_[:, i, j], index(6, 1, size=4), index(2, size=5)),
    read(lambda i: np.s_[i, :, 1], index(3, size=2)),
    read(lambda m: m, mask(3, 4), reads_values=True),
    read(lambda m: np.s_[..., m], mask(5), reads_values=True),
    write(lambda: np.s_[:, ::-2], Input(2, 1)),
    write(lambda i: np.s_[:, i], Input(3, 6, 5), index(6, size=4)),
    write(lambda i, j: np.s_[i, :, j], Input(4), index(3, size=2), index(3, size=5)),
    write(lambda m: m, Input(5), mask(3, 4), reads_values=True),
    write(lambda m: m, Input(), mask(3, 4)),
    program("Tensor.flat", through_flat, MATRIX, Input()),
    program("Tensor.sort", sorted_in_place, X),
    op("reshape", X, (10, -1), order="F"),
    op("matrix_transpose", X),
    op("broadcast_arrays", Input(3, 1), Input(4)),
    op("unstack", X, axis=1),
    op("split", X, 2, 1),
    op("split", X, (1, 4, 9), -1),
    op("array_split", X, 3, 2),
    op("sliding_window_view", X, (2, 3), (1, 2), reference=sliding_window_view),
    op("sliding_window_view", Input(7), 4, reference=sliding_window_view),
    *each("hstack vstack", [MATRIX, MATRIX]),
    *each("hstack vstack", [Input(4), Input(4)]),
    op("roll", X, 7),
    op("roll", X, (1, -2), (0, 2)),
    op("tile", MATRIX, (2, 1, 2)),
    op("tile", X, 2),
    op("repeat", X, 2, 1),
    op("repeat", MATRIX, (2, 0, 1, 3), 1, reads_values=True),
    *[op(name, X, k) for name in ("tril", "triu") for k in (0, 1)],
    op("diag", Input(3), -1),
    op("diag", MATRIX, 1),
    op("meshgrid", Input(3), Input(4), Input(2)),
    op("meshgrid", Input(3), Input(4), indexing="ij", sparse=True),
    op("linspace", Input(3), Input(), 5, axis=-1, dtypes=(fx.float64, fx.float32)),
    *[op("pad", MATRIX, ((1, 0), (6, 9)), mode) for mode in PAD_MODES],
    op("pad", X, (2, 1), constant_values=(1, 2), dtypes=NUMBERS),
    op("pad", MATRIX, 2, "mean", dtypes=NUMBERS),
    op("pad", MATRIX, 2, "linear_ramp", end_values=1, dtypes=NUMBERS),
    op("take", X, index(3, 2, size=4), 1),
    op("take", X, index(7, size=99), mode="wrap"),
    op("take", X, index(7, size=9), 2, mode="clip"),
    op("take_along_axis", X, index(3, 6, 1, size=4), 1),
    op("scatter_add", Input(4, 3), index(9, size=4), Input(9, 3), reference=scatter_add),
    op("one_hot", LABELS, 5, fx.int8, reference=lambda i, n, dtype: np.eye(n, dtype=dtype)[i]),
]
