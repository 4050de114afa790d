"""New tensors. Unless told otherwise they are float32, and on the CPU."""

from typing import Any

import numpy as np

from tinyflux import _C
from tinyflux.backend.discovery import resolve_device
from tinyflux.core import dtypes
from tinyflux.core.copying import assign
from tinyflux.core.dtypes import DTypeLike
from tinyflux.core.tensor import Tensor, TensorLike
from tinyflux.ops.axes import as_shape
from tinyflux.ops.conversion import asarray, operand, tensor, to_device


def empty(shape: Any, dtype: DTypeLike = None, *, device: str | None = None) -> Tensor:
    """A tensor whose elements are whatever the memory held."""
    dtype = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
    return _C.empty(as_shape(shape), dtype, resolve_device(device))


def zeros(shape: Any, dtype: DTypeLike = None, *, device: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return assign(empty(shape, dtype, device=device), 0)


def ones(shape: Any, dtype: DTypeLike = None, *, device: str | None = None) -> Tensor:
    """A tensor of ones."""
    return assign(empty(shape, dtype, device=device), 1)


def full(
    shape: Any, fill_value: TensorLike, dtype: DTypeLike = None, *, device: str | None = None
) -> Tensor:
    """A tensor filled with `fill_value`, whose dtype and device it takes by default."""
    value = operand(fill_value)
    if dtype is None:
        dtype = dtypes.promote(getattr(value, "dtype", type(value)))
    return _filled(empty(shape, dtype, device=device or getattr(value, "device", None)), value)


def empty_like(
    x: TensorLike, /, dtype: DTypeLike = None, *, shape: Any = None, device: str | None = None
) -> Tensor:
    """As `empty`, with the shape, dtype, device and layout of `x`."""
    x = asarray(x)
    dtype = x.dtype if dtype is None else dtypes.as_dtype(dtype)
    if shape is None and device is None:
        return _C.empty_like(x, dtype)
    return empty(x.shape if shape is None else shape, dtype, device=device or x.device)


def zeros_like(
    x: TensorLike, /, dtype: DTypeLike = None, *, shape: Any = None, device: str | None = None
) -> Tensor:
    """As `zeros`, with the shape, dtype, device and layout of `x`."""
    return assign(empty_like(x, dtype, shape=shape, device=device), 0)


def ones_like(
    x: TensorLike, /, dtype: DTypeLike = None, *, shape: Any = None, device: str | None = None
) -> Tensor:
    """As `ones`, with the shape, dtype, device and layout of `x`."""
    return assign(empty_like(x, dtype, shape=shape, device=device), 1)


def full_like(
    x: TensorLike,
    /,
    fill_value: TensorLike,
    dtype: DTypeLike = None,
    *,
    shape: Any = None,
    device: str | None = None,
) -> Tensor:
    """As `full`, with the shape, dtype, device and layout of `x`."""
    return _filled(empty_like(x, dtype, shape=shape, device=device), operand(fill_value))


def _filled(target: Tensor, value: Any) -> Tensor:
    return assign(target, to_device(value, target.device) if isinstance(value, Tensor) else value)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced values from `start` up to, but without, `stop`; or from 0 up to `start`."""
    if step == 0:
        raise ValueError("arange: the step cannot be zero.")
    bounds: list[Any] = [0, start, step] if stop is None else [start, stop, step]
    values = np.arange(*(np.asarray(bound).item() for bound in bounds))
    if dtype is None and values.dtype.kind == "f":
        dtype = dtypes.float32
    return tensor(values, dtype, device)
