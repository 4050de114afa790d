"""Putting loaded Python scalars back into the containers of a tree."""

from typing import Any

from tinyflux.io import limits
from tinyflux.io.flat import SCALARS, Entries, join, under
from tinyflux.tree.structure import Node, children, unwrap


def _is_record(tree: Any) -> bool:
    """Whether it is a scalar, or lists and dicts of nothing else."""
    if isinstance(tree, list | dict):
        return all(_is_record(child) for _, child in children(tree) or ())
    return isinstance(tree, SCALARS)


def resized(tree: Any, source: Entries, prefix: str = "") -> dict[str, Any]:
    """The source's version of each list of scalars or records, and each empty dict, by its key.

    Those are histories, whose size a fresh run cannot know.
    """
    tree = unwrap(tree)
    if (type(tree) is list and _is_record(tree)) or (
        isinstance(tree, dict) and not tree and prefix
    ):
        own = under(f"{prefix}." if prefix else "", source)
        saved = _nested(own) if own and all(isinstance(x, SCALARS) for x in own.values()) else None
        if isinstance(tree, dict) and isinstance(saved, list):
            saved = dict(enumerate(saved))
        if isinstance(saved, list if type(tree) is list else dict):
            return {prefix: saved}
    found: dict[str, Any] = {}
    if not isinstance(tree, Node):
        for key, child in children(tree) or ():
            found |= resized(child, source, join(prefix, key))
    return found


def _nested(entries: Entries, depth: int = 0) -> Any:
    """Lists where the keys count from 0, and dicts elsewhere."""
    groups: dict[Any, Entries] = {}
    for key, value in entries.items():
        first, _, rest = key.partition(".") if depth < limits.MAX_DEPTH else (key, "", "")
        is_index = first.isdecimal() and len(first) < 19 and first == str(int(first))
        groups.setdefault(int(first) if is_index else first, {})[rest] = value
    items = {
        key: group[""] if list(group) == [""] else _nested(group, depth + 1)
        for key, group in groups.items()
    }
    counted = items.keys() == set(range(len(items)))
    return [items[i] for i in range(len(items))] if counted else items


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
    if prefix in values and isinstance(inner, dict):
        inner.update(values[prefix])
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
