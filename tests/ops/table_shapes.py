"""Table entries for making, viewing, joining and indexing tensors."""

import numpy as np

from tests.ops.entry import Input, index, mask, op, program

X, MATRIX = Input(3, 4, 5), Input(3, 4)


def read(key, *indices, **options):
    return program("Tensor.__getitem__", lambda _, x, *i: x[key(*i)], X, *indices, **options)


def write(key, value, *indices, **options):
    def body(_, x, value, *indices):
        y = x.copy()
        y[key(*indices)] = value
        return y

    return program("Tensor.__setitem__", body, X, value, *indices, **options)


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
]
