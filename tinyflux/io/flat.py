"""A checkpoint in memory: one flat dict of arrays and scalars, with keys like "model.0.weight"."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from tinyflux.core.tensor import Tensor
from tinyflux.io.limits import CheckpointError
from tinyflux.tree.structure import leaves

Entries: TypeAlias = dict[str, Any]

ARRAYS = (Tensor, np.ndarray)
SCALARS = (bool, int, float, str, type(None))


def join(*parts: object) -> str:
    """A key from its parts, of which empty ones are left out."""
    return ".".join(filter(None, map(str, parts)))


def unique(items: Iterable[tuple[str, Any]]) -> Entries:
    """`dict(items)`, except that no entry may replace another."""
    entries: Entries = {}
    for key, value in items:
        if key in entries:
            raise CheckpointError(f"two entries have the key {key!r}.")
        entries[key] = value
    return entries


def entries_of(tree: Any) -> Entries:
    """The live tensors of a tree and its scalars. Functions, and layers' options, are not state."""
    items = []
    for leaf in leaves(tree):
        value = leaf.value.item() if isinstance(leaf.value, np.generic) else leaf.value
        if isinstance(value, ARRAYS + SCALARS):
            items.append((leaf.name, value))
        elif not callable(value):
            raise TypeError(
                "a checkpoint holds tensors, arrays, numbers, strings and None, but "
                f"{leaf.name or 'the tree'!r} is a {type(value).__name__}. "
                "Convert it or leave it out."
            )
    return unique(items)
