"""Table entries for the functions that are reached only through NumPy's dispatch."""

import numpy as np

from tests.ops.entry import FLOATS, Input, index, mask, program

X, VECTOR, SHORT = Input(4, 5), Input(7), Input(4)
POSITIVE = Input(4, 5, low=0.5)


def numpy(name, body, *inputs, dtypes=FLOATS[:2], **options):
    return program(f"numpy.{name}", lambda _, *xs: body(*xs), *inputs, dtypes=dtypes, **options)


def plain(names, *inputs):
    return [numpy(name, getattr(np, name), *inputs) for name in names.split()]


def writing(name, write, *inputs):
    def body(x, *others):
        y = x.copy()
        write(y, *others)
        return y

    return numpy(name, body, *inputs)


def with_nan(function):
    return lambda x, missing: function(np.where(missing, np.nan, x), 1)


def in_every_mode(function):
    modes = ("full", "same", "valid")
    return lambda a, v: [function(*pair, mode) for pair in ((a, v), (v, a)) for mode in modes]


def ufunc_methods(ufunc):
    return lambda x: (ufunc.reduce(x), ufunc.accumulate(x, 1), ufunc.outer(x, x[0]))


ENTRIES = [
    *plain("fliplr flipud rot90 ptp median atleast_3d sinc cbrt fabs degrees deg2rad", X),
    *plain("average trapezoid gradient nan_to_num", X),
    *plain("diagflat atleast_2d", SHORT),
    *plain("append vdot fmax fmin heaviside", X, X),
    *plain("polyval", SHORT, X),
    *plain("cross", Input(2, 3), Input(3)),
    *[
        numpy(f.__name__, with_nan(f), Input(4, 9), mask(4, 9))
        for f in (np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nanmax, np.nanmin)
    ],
    *[
        numpy(f"{ufunc.__name__}.reduce", ufunc_methods(ufunc), X)
        for ufunc in (np.add, np.multiply, np.maximum, np.minimum)
    ],
    numpy("logaddexp.reduce", np.logaddexp.reduce, X),
    numpy("float_power", np.float_power, POSITIVE, X, dtypes=FLOATS[:1]),
    numpy(
        "cov",
        lambda x: (np.cov(x), np.cov(x[0], x[1], ddof=0), np.corrcoef(x, rowvar=False)),
        X,
        dtypes=FLOATS[:1],
    ),
    numpy("hsplit", lambda x: [*np.hsplit(x, [2]), *np.vsplit(x, 2)], X),
    numpy("dstack", lambda x, v: (np.dstack([x, x]), np.column_stack([x, v])), X, SHORT),
    numpy("block", lambda x, v: np.block([[x, v[:, None]], [x[0], v[0]]]), X, SHORT),
    numpy("delete", lambda x: np.delete(x, [0, 2], 1), X),
    numpy("select", lambda x: np.select([x > 1, x > -1], [x * x, -x], 2), X),
    numpy("average", lambda x, w: np.average(x, 0, w), X, Input(4, low=1)),
    numpy("quantile", lambda x: np.quantile(x, [0.1, 1], 1, keepdims=True), X, dtypes=FLOATS[:1]),
    numpy("percentile", lambda x: np.percentile(x, 30), X),
    numpy("trapezoid", lambda y, x: np.trapezoid(y, x, axis=0), X, SHORT),
    numpy("gradient", lambda x, h: np.gradient(x, h, axis=1), X, Input(low=1)),
    numpy(
        "interp", np.interp, X, Input(7, low=-3, high=3, then=np.sort), VECTOR, dtypes=FLOATS[:1]
    ),
    numpy("convolve", in_every_mode(np.convolve), VECTOR, SHORT),
    numpy("correlate", in_every_mode(np.correlate), VECTOR, SHORT),
    numpy(
        "bincount",
        lambda i, w: np.bincount(abs(i), w, 6),
        index(7, size=4),
        VECTOR,
        dtypes=FLOATS[:1],
        reads_values=True,
    ),
    numpy("linalg.multi_dot", lambda x: np.linalg.multi_dot([x, x.T, x]), X),
    numpy("linalg.eigvalsh", np.linalg.eigvalsh, Input(4, 4)),
    numpy("linalg.cholesky", np.linalg.cholesky, Input(4, 4, then=lambda a: a + 15 * np.eye(4))),
    numpy("clip", lambda x: (np.clip(a=x, a_min=-1, a_max=1), np.sum(a=x, axis=None)), X),
    writing(
        "add.at", lambda y, i, v: np.add.at(y, (slice(None), i), v), X, index(7, size=5), VECTOR
    ),
    writing("subtract.at", np.subtract.at, VECTOR, index(4, size=2), SHORT),
    writing("copyto", lambda y, x, m: np.copyto(y, x, where=m), X, Input(5), mask(4, 5)),
    writing("multiply", lambda y, x, m: np.multiply(y, x, out=y, where=m), X, X, mask(5)),
    writing("fill_diagonal", np.fill_diagonal, X, SHORT),
    writing(
        "put_along_axis",
        lambda *args: np.put_along_axis(*args, 1),
        X,
        index(4, 1, size=5),
        Input(4, 1),
    ),
]
