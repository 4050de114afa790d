"""Layers made of other layers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from tinyflux.core.tensor import Tensor, TensorLike
from tinyflux.nn.layer import InputError, Layer
from tinyflux.ops.conversion import asarray


class Sequence(Layer):
    """A layer that holds callables by position or by name, so that its keys read "0.weight"."""

    def __init__(self, *layers: Callable[..., Any], **named: Callable[..., Any]) -> None:
        kind = type(self).__name__
        if layers and named:
            raise TypeError(f"{kind} takes its layers either all by position or all by name.")
        items = named or {str(i): layer for i, layer in enumerate(layers)}
        for name, layer in items.items():
            if not callable(layer):
                raise TypeError(
                    f"{kind} takes callables, but got {type(layer).__name__}. Unpack a list with *."
                )
            if isinstance(layer, type) and issubclass(layer, Layer):
                raise TypeError(
                    f"{kind} got the class {layer.__name__}; write {layer.__name__}(...)."
                )
            if hasattr(self, name):
                raise TypeError(
                    f"{kind} cannot name a layer {name!r}, which is one of its attributes."
                )
            setattr(self, name, layer)
        self._names = " ".join(items)  # One string, as a tree's walk need not look into that.

    def __len__(self) -> int:
        return len(self._names.split())

    def __iter__(self) -> Iterator[Any]:
        return map(vars(self).__getitem__, self._names.split())

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, self._name(key))

    def __setitem__(self, key: int | str, layer: Callable[..., Any]) -> None:
        setattr(self, self._name(key), layer)

    def _name(self, key: int | str) -> str:
        names = self._names.split()
        if isinstance(key, str):
            if key not in names:
                raise KeyError(f"{type(self).__name__} has no layer {key!r}; it has {names}.")
            return key
        if not -len(names) <= key < len(names):
            raise IndexError(
                f"{type(self).__name__} has {len(names)} layers, so there is no layer {key}."
            )
        return names[key]

    def _parts(self) -> list[tuple[str, Any]]:
        return [
            ("" if name.isdigit() else f"{name}=", getattr(self, name))
            for name in self._names.split()
        ]


class Chain(Sequence):
    """Calls its layers, which may be any callables, each on the result of the one before.

    It can be indexed by position or name, and sliced. A slice shares the layers.

    >>> from tinyflux import nn
    >>> Chain(nn.Dense(4, 8, nn.relu), nn.Dense(8, 2))
    Chain(
      Dense(4, 8, relu),  # 40 parameters
      Dense(8, 2),  # 18 parameters
    )  # 58 parameters
    """

    def __call__(self, x: Any) -> Any:
        layers = vars(self)
        for name in self._names.split():
            try:
                x = layers[name](x)
            except InputError as error:
                error.position = (f"[{name}]" if name.isdigit() else f".{name}") + error.position
                raise
        return x

    def __getitem__(self, key: int | str | slice) -> Any:
        if not isinstance(key, slice):
            return super().__getitem__(key)
        layers = {name: getattr(self, name) for name in self._names.split()[key]}
        return Chain(*layers.values()) if all(map(str.isdigit, layers)) else Chain(**layers)


class Flatten(Layer):
    """Joins every axis after the first, the batch, into one."""

    def __call__(self, x: TensorLike) -> Tensor:
        x = asarray(x)
        if not x.ndim:
            raise self._error("a batch axis", x)
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
