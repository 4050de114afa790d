"""The passes together, on random programs that use buffers in the ways that they rewrite."""

import numpy as np
import pytest

import tinyflux as fx

VIEWS = [
    lambda t, k: t[k % 4],
    lambda t, k: t[k % 4, ::-1],
    lambda t, k: t[:, k % 4],
    lambda t, k: t.reshape(-1)[k % 13 : k % 13 + 4],
    lambda t, k: t.reshape(-1)[k % 9 :: 2][:4],
]
WHOLE = [lambda t: t, lambda t: t, lambda t: t.T, lambda t: t[::-1]]


def program(seed):
    """A function of two 4×4 tensors and an index, which may be out of range."""
    moves = np.random.default_rng(seed).integers(0, 10_000, (16, 6)).tolist()

    def f(x, y, index):
        squares, rows = [x, y, fx.zeros((4, 4))], []

        def pick(whole, a, k):
            if whole:
                return WHOLE[k % 4](squares[a % len(squares)])
            if rows and a % 3 == 0:
                return rows[-1 - k % len(rows)]
            return VIEWS[a // 3 % 5 if k % 3 == 0 else 0](squares[a % len(squares)], k)

        for kind, a, b, i, j, size in moves:
            whole = size % 3 == 0
            source, target = pick(whole, a, i), pick(whole, b, j)
            made = squares if whole else rows
            match kind % 14:
                case 0 | 1 | 2:
                    target[...] = source
                case 3:
                    made.append(source.copy())
                case 4:
                    made.append(source.cumsum(0))
                case 5:
                    made.append(source - pick(False, j, b))
                case 6:
                    target += source
                case 7:
                    target[...] = i % 7
                case 8:
                    fx.multiply(source, -1, out=target)
                case 9:
                    rows.append((pick(True, a, i) + target).sum(j % 2) % 64)
                case 10:
                    target[...] = fx.matmul(pick(True, j, a) % 4, source % 4)
                case 11:
                    target += source[index]
                case 12:
                    made.append(fx.sort(source) if i % 2 else fx.where(source > 0, target, 2))
                case _:
                    target[index] = source[:1]
        return [squares[-1] + 1, *rows[-1:], squares[2][1].sum()]

    return f


def outcome(f, scale, index):
    x, y = (fx.arange(16.0).reshape(4, 4) * k + scale for k in (scale, -3))
    try:
        return f(x, y, fx.tensor([index])), x, y
    except IndexError:
        return None, x, y


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_results_arguments_and_what_an_error_leaves(first):
    for seed in range(first, first + 100):
        f = program(seed)
        compiled = fx.compile(f, strict=True)
        for call in ((1, 0), (2, 3), (3, 9)):
            assert fx.tree_equal(outcome(compiled, *call), outcome(f, *call)), (seed, call)
        assert compiled.recordings == 1
