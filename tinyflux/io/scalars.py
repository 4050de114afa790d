"""Putting loaded Python scalars back into the containers of a tree."""

import itertools
from typing import Any

from tinyflux.io.flat import SCALARS, Entries, join
from tinyflux.tree.structure import Node, children, unwrap


def _holds_only_scalars(tree: Any) -> bool:
    return type(tree) is list and all(isinstance(item, SCALARS) for item in tree)


def resized_lists(tree: Any, source: Entries, prefix: str = "") -> dict[str, list[Any]]:
    """The source's version of each list of scalars, such as a history, whatever its length."""
    tree = unwrap(tree)
    if _holds_only_scalars(tree):
        keys = itertools.takewhile(
            source.__contains__, (join(prefix, i) for i in itertools.count())
        )
        values = [source[key] for key in keys]
        return {prefix: values} if values and _holds_only_scalars(values) else {}
    found: dict[str, list[Any]] = {}
    if not isinstance(tree, Node):
        for key, child in children(tree) or ():
            found |= resized_lists(child, source, join(prefix, key))
    return found


def restore(tree: Any, values: Entries, prefix: str = "") -> Any:
    """`tree` with new scalars, changed in place except for tuples, which are made again."""
    inner = unwrap(tree)
    if isinstance(inner, Node):
        return tree
    if (items := children(inner)) is None:
        return values.get(prefix, tree)
    if prefix in values and isinstance(inner, list):
        inner[:] = values[prefix]
        return tree
    before = dict(items)
    after = {key: restore(child, values, join(prefix, key)) for key, child in before.items()}
    changed = {key: child for key, child in after.items() if child is not before[key]}
    if changed and isinstance(inner, tuple):
        return getattr(inner, "_make", type(inner))(after.values())
    for key, child in changed.items():
        if isinstance(inner, list | dict):
            inner[key] = child
        else:
            object.__setattr__(inner, key, child)
    return tree
