"""Rearranging a tensor's axes. These give views, which record nothing, wherever NumPy does."""

from collections.abc import Sequence
from typing import Any

from tinyflux.core.tensor import Tensor, TensorLike
from tinyflux.ops import conversion
from tinyflux.ops.axes import Axes, as_shape, many_axes, one_axis
from tinyflux.ops.conversion import asarray


def reshape(x: TensorLike, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order under a new shape, in which one size may be -1."""
    x, shape = asarray(x), as_shape(shape)
    view = x._reshape(shape)
    if view is not None and not copy:
        return view
    if copy is False:
        raise ValueError(f"reshape: this layout cannot be viewed as {shape}; leave out copy=False.")
    return reshape(conversion.copy(x, "C"), shape)


def ravel(x: TensorLike) -> Tensor:
    """The elements as a contiguous vector, which is a view if `x` is row-major."""
    return reshape(conversion.ascontiguousarray(x), -1)


def transpose(x: TensorLike, /, axes: Sequence[int] | None = None) -> Tensor:
    """A view with the axes in the given order, by default reversed."""
    x = asarray(x)
    return x._permute(range(x.ndim)[::-1] if axes is None else many_axes("transpose", axes, x.ndim))


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged."""
    x = asarray(x)
    order = list(range(x.ndim))
    first, second = one_axis("swapaxes", axis1, x.ndim), one_axis("swapaxes", axis2, x.ndim)
    order[first], order[second] = second, first
    return x._permute(order)


def moveaxis(x: TensorLike, source: Axes, destination: Axes) -> Tensor:
    """A view with some axes moved to new positions, and the rest in their order."""
    x = asarray(x)
    sources, destinations = (
        many_axes("moveaxis", source, x.ndim),
        many_axes("moveaxis", destination, x.ndim),
    )
    if len(sources) != len(destinations):
        raise ValueError(
            f"moveaxis: got {len(sources)} sources but {len(destinations)} destinations."
        )
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return x._permute(order)


def expand_dims(x: TensorLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    """A view with axes of size 1 at the given positions of the result."""
    x = asarray(x)
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    added = many_axes("expand_dims", axis, ndim)
    return x[(*(None if i in added else slice(None) for i in range(ndim)), ...)]


def squeeze(x: TensorLike, /, axis: Axes = None) -> Tensor:
    """A view without the given axes, or without every axis, of size 1."""
    x = asarray(x)
    axes = many_axes("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have size 1.")
    return reshape(x, [n for i, n in enumerate(x.shape) if n != 1 or i not in axes])


def flip(x: TensorLike, /, axis: Axes = None) -> Tensor:
    """A view with the given axes, or all, reversed."""
    x = asarray(x)
    axes = many_axes("flip", axis, x.ndim)
    return x[(*(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)), ...)]


def broadcast_to(x: TensorLike, /, shape: Any) -> Tensor:
    """A read-only view that repeats `x` to fill `shape`."""
    return asarray(x)._broadcast(as_shape(shape))


def diagonal(x: TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A writable view of `x[i, i + offset]` over two axes, which become one axis at the end."""
    x = moveaxis(x, many_axes("diagonal", (axis1, axis2), asarray(x).ndim), (-2, -1))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    shape, strides = (*x.shape[:-2], min(x.shape[-2:])), (*x._strides[:-2], sum(x._strides[-2:]))
    return x._storage.view(shape, strides, x._offset, x._readonly)
