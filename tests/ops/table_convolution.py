"""Table entries for convolution, and the plain definitions that its kernels are held to."""

import numpy as np

from tests.ops.entry import FLOATS, Input, op


def _options(rank, stride, pad, dilation):
    sides = [np.broadcast_to(each, 2) for each in (pad if isinstance(pad, tuple) else [pad] * rank)]
    return np.broadcast_to(stride, rank), np.array(sides), np.broadcast_to(dilation, rank)


def _grouped(array, axis, groups):
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def _cells(tap, sizes, stride, dilation):
    """The cells of a padded image that one tap meets, over a grid of windows."""
    starts = np.multiply(tap, dilation)
    return (..., *map(slice, starts, starts + np.multiply(sizes, stride), stride))


def _mix(matrices, images):
    """(groups, to, from) @ (N, groups, from, *sizes), with the groups' channels joined."""
    flat = images.reshape(*images.shape[:3], np.prod(images.shape[3:]))
    return (matrices @ flat).reshape(
        len(images), len(matrices) * matrices.shape[1], *images.shape[3:]
    )


def _biased(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def conv(x, weight, bias=None, stride=1, pad=0, dilation=1, groups=1):
    stride, pad, dilation = _options(x.ndim - 2, stride, pad, dilation)
    x, weight = _grouped(np.pad(x, [(0, 0), (0, 0), *pad]), 1, groups), _grouped(weight, 0, groups)
    kernel = np.array(weight.shape[3:])
    sizes = (x.shape[3:] - (kernel - 1) * dilation - 1) // stride + 1
    terms = (
        _mix(weight[(..., *tap)], x[_cells(tap, sizes, stride, dilation)])
        for tap in np.ndindex(*kernel)
    )
    return _biased(sum(terms), bias)


def conv_transpose(x, weight, bias=None, stride=1, pad=0, outpad=0, dilation=1, groups=1):
    stride, pad, dilation = _options(x.ndim - 2, stride, pad, dilation)
    sizes, kernel = np.array(x.shape[2:]), np.array(weight.shape[2:])
    full = (sizes - 1) * stride + (kernel - 1) * dilation + 1 + outpad
    y = np.zeros((len(x), weight.shape[1] * groups, *full), x.dtype)
    x, weight = _grouped(x, 1, groups), _grouped(weight, 0, groups)
    for tap in np.ndindex(*kernel):
        y[_cells(tap, sizes, stride, dilation)] += _mix(weight[(..., *tap)].mT, x)
    return _biased(y[(..., *map(slice, pad[:, 0], full - pad[:, 1]))], bias)


def _entry(reference, *inputs, **options):
    return op(f"nn.{reference.__name__}", *inputs, reference=reference, dtypes=FLOATS, **options)


ENTRIES = [
    _entry(conv, Input(3, 2, 7), Input(4, 2, 2), Input(4), stride=2, pad=((2, 1),)),
    _entry(conv, Input(2, 3, 5, 4), Input(2, 3, 2, 2), Input(2), dilation=(2, 1), pad=1),
    _entry(conv, Input(3, 4, 4, 2, 5), Input(2, 2, 2, 1, 4), groups=2),
    _entry(conv_transpose, Input(3, 2, 4), Input(2, 5, 4), Input(5), stride=2, pad=1, outpad=1),
    _entry(conv_transpose, Input(2, 2, 4, 2), Input(2, 3, 2, 2), dilation=2, groups=2),
]
