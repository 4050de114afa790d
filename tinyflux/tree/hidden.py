"""Finds layers that a model uses but that no walk of it reaches, which would never train."""

import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tinyflux.core.callers import is_library_file
from tinyflux.tree.identity import elements, is_frozen
from tinyflux.tree.mapping import parameters
from tinyflux.tree.structure import Leaf, Node, leaves


def hidden_layers(tree: Any) -> Iterator[tuple[Leaf, Node]]:
    """Each function or other object in `tree` that holds a layer from outside it, with that layer.

    Layers that are frozen, or that share a parameter with the tree, are taken to be meant so.
    """
    own = set(map(elements, parameters(tree).values()))
    for leaf in leaves(tree, options=True):
        for held in _held_by(leaf.value):
            found = parameters(held).values() if isinstance(held, Node) else ()
            if own.isdisjoint(map(elements, found)) and not all(map(is_frozen, found)):
                yield leaf, held


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return (value.__self__,)
    if isinstance(value, types.FunctionType):
        if is_library_file(value.__code__.co_filename):
            return ()
        try:
            variables = inspect.getclosurevars(value)
        except ValueError:  # One of them has no value yet.
            return ()
        return *variables.nonlocals.values(), *variables.globals.values()
    if isinstance(value, set | frozenset):
        return value
    return () if isinstance(value, types.ModuleType) else getattr(value, "__dict__", {}).values()
