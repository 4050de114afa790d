"""Attaches operators, methods and protocols to Tensor. core/tensor.pyi declares them."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinyflux.core import host
from tinyflux.core.op import apply, require_constant
from tinyflux.core.tensor import Shape, Tensor
from tinyflux.ops import arithmetic, conversion, indexing, logic, products, reductions, views
from tinyflux.ops.ufunc import READY, Ufunc

_ARRAY_LIKE = (Tensor, float, int, np.ndarray, np.generic, list, tuple, range)


def _attach(**members: object) -> None:
    for name, member in members.items():
        setattr(Tensor, name, member)


def _operator(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def general(a: Tensor, b: Any) -> Tensor:
        return function(a, b) if isinstance(b, _ARRAY_LIKE) else NotImplemented

    if not isinstance(function, Ufunc):
        return general
    return lambda a, b: apply(function, (a, b)) if type(b) in READY else general(a, b)


def _reflected(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda b, a: function(a, b) if isinstance(a, _ARRAY_LIKE) else NotImplemented


def _in_place(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda a, b: function(a, b, out=a) if isinstance(b, _ARRAY_LIKE) else NotImplemented


_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": arithmetic.power,
    "matmul": products.matmul,
    "and": logic.bitwise_and,
    "or": logic.bitwise_or,
    "xor": logic.bitwise_xor,
    "lshift": logic.left_shift,
    "rshift": logic.right_shift,
}
for _name, _function in _ARITHMETIC.items():
    setattr(Tensor, f"__{_name}__", _operator(_function))
    setattr(Tensor, f"__r{_name}__", _reflected(_function))
    setattr(Tensor, f"__i{_name}__", _in_place(_function))

_attach(
    __eq__=_operator(logic.equal),
    __ne__=_operator(logic.not_equal),
    __lt__=_operator(logic.less),
    __le__=_operator(logic.less_equal),
    __gt__=_operator(logic.greater),
    __ge__=_operator(logic.greater_equal),
    __hash__=None,
    __neg__=lambda x: apply(arithmetic.negative, (x,)),
    __pos__=lambda x: apply(arithmetic.positive, (x,)),
    __abs__=lambda x: apply(arithmetic.absolute, (x,)),
    __invert__=logic.invert,
    __getitem__=indexing.getitem,
    __setitem__=indexing.setitem,
)


def _length(x: Tensor) -> int:
    if not x.ndim:
        raise TypeError("a tensor with no axes has no length, and cannot be iterated over.")
    return x.shape[0]


def _iterate(x: Tensor) -> Iterator[Tensor]:
    return (x[i] for i in range(_length(x)))


def _to_float(x: Tensor) -> float:
    require_constant(x, "Converting to a Python float")
    return float(conversion.item(x))


def _to_index(x: Tensor) -> int:
    if x.ndim or x._is_float:
        raise TypeError(
            f"only an integer tensor with no axes is an index, but got {x.dtype}{list(x.shape)}."
        )
    return operator.index(conversion.item(x)) + 0


def _represent(x: Tensor) -> str:
    values = np.array2string(host.download(x), separator=", ", prefix="tensor(")
    shape = f", shape={x.shape}" if x.size == 0 or "..." in values else ""
    device = "" if x.device == "cpu" else f", device={x.device!r}"
    return f"tensor({values}{shape}, dtype={x.dtype}{device})"


def _format(x: Tensor, spec: str) -> str:
    return format(conversion.item(x), spec) if spec else str(x)


_attach(
    __len__=_length,
    __iter__=_iterate,
    __contains__=lambda x, value: bool(reductions.any(x == value)),
    __bool__=lambda x: bool(conversion.item(x)),
    __int__=lambda x: int(conversion.item(x)),
    __float__=_to_float,
    __index__=_to_index,
    __repr__=_represent,
    __str__=lambda x: str(host.download(x)),
    __format__=_format,
    __array__=conversion.to_array,
    __array_priority__=100,
    __copy__=conversion.copy,
)


def _spread(sizes: tuple[Any, ...]) -> Any:
    """`f(2, 3)` and `f((2, 3))` mean the same."""
    return sizes[0] if len(sizes) == 1 else sizes


def _strides(x: Tensor) -> Shape:
    """The bytes between neighbours along each axis."""
    return tuple(stride * x.dtype.itemsize for stride in x._strides)


_attach(
    T=property(views.transpose, doc="A view with the axes reversed."),
    strides=property(_strides),
    itemsize=property(lambda x: x.dtype.itemsize, doc="The bytes in one element."),
    nbytes=property(lambda x: x.size * x.dtype.itemsize, doc="The bytes in all the elements."),
    item=conversion.item,
    numpy=host.download,
    tolist=lambda x: host.download(x).tolist(),
    copy=lambda x, order="C": conversion.copy(x, order),
    astype=conversion.astype,
    to=conversion.to_device,
    fill=lambda x, value: indexing.setitem(x, ..., value),
    reshape=lambda x, *shape, copy=None: views.reshape(x, _spread(shape), copy=copy),
    transpose=lambda x, *axes: views.transpose(x, _spread(axes) if axes else None),
    swapaxes=views.swapaxes,
    squeeze=views.squeeze,
    ravel=views.ravel,
    flatten=lambda x: views.reshape(x, -1, copy=True),
    diagonal=views.diagonal,
    sum=reductions.sum,
    prod=reductions.prod,
    mean=reductions.mean,
    max=reductions.max,
    min=reductions.min,
    any=reductions.any,
    all=reductions.all,
    argmax=reductions.argmax,
    argmin=reductions.argmin,
)
