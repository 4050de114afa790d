"""Table entries for products and linear algebra."""

import numpy as np

import tinyflux as fx
from tests.ops.entry import FLOATS, NUMBERS, Input, each, op, program

WIDE = FLOATS[:2]
REGULAR = Input(2, 3, 3, low=-1, high=1, then=lambda a: a + 3 * np.eye(a.shape[-1]))
DEFINITE = Input(2, 3, 3, low=-1, high=1, then=lambda a: a @ a.mT + np.eye(a.shape[-1]))
TALL, SQUARE, FLAT = Input(2, 5, 3), Input(4, 4), Input(3, 5)


def einsum(subscripts, *shapes):
    return op("einsum", subscripts, *(Input(*shape, low=-2, high=2) for shape in shapes))


def linalg(names, *args, dtypes=FLOATS, **options):
    return [op(f"linalg.{name}", *args, dtypes=dtypes, **options) for name in names.split()]


# A vector's sign is arbitrary, and may differ between precisions; these results do not.
def eigh(xp, a):
    w, v = xp.linalg.eigh(a + a.mT)
    return w, v[..., :1, :] * v


def svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return u[..., :1, :] * u, s, u[..., :1, :] * vh.mT


ENTRIES = [
    op("matmul", Input(3, 4), Input(4, 5)),
    op("matmul", Input(2, 3), Input(3, 5)),
    op("matmul", Input(3), Input(3)),
    op("matmul", Input(4), Input(3, 4, 5)),
    op("matmul", Input(2, 3, 4), Input(4)),
    op("matmul", Input(2, 3, 4), Input(4, 5)),
    op("matmul", Input(3, 1, 2, 4), Input(5, 4, 2)),
    einsum("ij,jk->ik", (3, 4), (4, 5)),
    einsum("ij,jk->ki", (2, 3), (3, 5)),
    einsum("ij,ji->", (3, 4), (4, 3)),
    einsum("ba", (3, 4)),
    einsum("ii", (3, 3)),
    einsum("iji->ji", (3, 2, 3)),
    einsum("i,j", (3,), (4,)),
    einsum(",ij->j", (), (3, 4)),
    einsum("bi,bi->b", (3, 4), (3, 4)),
    einsum("bhqd,bkhd->bqhk", (3, 2, 4, 5), (3, 6, 2, 5)),
    einsum("...ij,...jk", (3, 1, 2, 4), (5, 4, 2)),
    einsum("i...i,a...->a...", (2, 4, 2), (3, 1)),
    einsum("ij,jk->ik", (3, 1), (4, 2)),
    einsum("iij,jkl,km,mi->l", (2, 2, 4), (4, 5, 3), (5, 2), (2, 2)),
    einsum("i,i,i,j->j", (4,), (4,), (4,), (3,)),
    op("einsum", Input(3, 4), [..., 1], Input(4, 2), [1, 30], [30, ...]),
    op("tensordot", Input(3, 4, 2), Input(4, 2, 5)),
    op("tensordot", Input(3, 4, 2), Input(2, 5, 3), ((0, 2), (2, 0))),
    op("tensordot", Input(3), Input(2), 0),
    *each("dot inner outer vecdot kron", Input(3), Input(3)),
    *each("dot inner kron outer", Input(), Input(3, 2)),
    *each("dot inner kron", Input(3, 2, 4), Input(2, 4, 4)),
    op("dot", Input(3, 4), Input(4, 2)),
    op("vecdot", Input(4, 3), Input(2, 4, 1), axis=-2),
    op("trace", Input(3, 4)),
    op("trace", Input(3, 2, 4), 1, 0, 2),
    *linalg("inv det slogdet", REGULAR),
    *linalg("inv det", SQUARE, dtypes=(fx.float64, fx.int32)),
    *linalg("solve", REGULAR, Input(3)),
    *linalg("solve", REGULAR, Input(4, 1, 3, 2)),
    program("linalg.cholesky", lambda xp, a: xp.linalg.cholesky(a + a.mT), DEFINITE, dtypes=WIDE),
    *linalg("cholesky", DEFINITE, upper=True),
    *linalg("eigvalsh", SQUARE, "U"),
    *linalg("eigvalsh", DEFINITE),
    program("linalg.eigh", eigh, Input(2, 3, 3), dtypes=WIDE),
    *[program("linalg.svd", svd, x, dtypes=WIDE) for x in (TALL, SQUARE, FLAT)],
    *[entry for x in (TALL, SQUARE, FLAT) for entry in linalg("qr pinv svdvals", x, dtypes=WIDE)],
    *linalg("matrix_rank diagonal trace", TALL, dtypes=WIDE),
    *[op("linalg.matrix_power", REGULAR, n, dtypes=WIDE) for n in (-2, 0, 5)],
    *linalg("cross", Input(2, 3), Input(3), dtypes=NUMBERS),
    *linalg("norm vector_norm matrix_norm", TALL, dtypes=NUMBERS),
    *[op("linalg.norm", TALL, p, 1, dtypes=NUMBERS) for p in (0, 1, 2, 3, np.inf, -np.inf)],
    *[op("linalg.norm", TALL, p, (2, 1), True, dtypes=FLOATS) for p in ("nuc", 1, 2, -2, np.inf)],
]
