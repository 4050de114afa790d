"""Hands a function its NumPy arguments as tensors, so that all it does to them is recorded."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinyflux.compiler.kinds import can_be_live
from tinyflux.core import host
from tinyflux.tree.structure import children, refill


def call_with_live_arrays(
    f: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Calls `f` with tensors over the arrays in the lists, tuples and dicts that it is given."""
    stand_ins: dict[int, tuple[Any, Any]] = {}
    """By `id()` of each value that is replaced: that value, and what replaces it."""

    def live(value: Any) -> Any:
        if id(value) in stand_ins:
            return stand_ins[id(value)][1]
        if isinstance(value, np.ndarray) and can_be_live(value):
            stand_in = host.share(value)
        elif isinstance(value, list | tuple | dict):
            before = dict(children(value) or ())
            after = {key: live(item) for key, item in before.items()}
            if all(after[key] is before[key] for key in before):
                return value
            stand_in = refill(value, after)
        else:
            return value
        stand_ins[id(value)] = value, stand_in
        return stand_in

    try:
        return f(*live(args), **live(options))
    finally:
        _write_back(list(stand_ins.values()))


def _write_back(pairs: list[tuple[Any, Any]]) -> None:
    """Does to the caller's lists and dicts what the function did to their stand-ins."""
    originals = {id(stand_in): value for value, stand_in in pairs}
    for value, stand_in in pairs:
        if isinstance(value, list):
            items = [originals.get(id(x), x) for x in stand_in]
            if [*map(id, items)] != [*map(id, value)]:
                value[:] = items
        elif isinstance(value, dict):
            entries = {key: originals.get(id(x), x) for key, x in stand_in.items()}
            if [*entries, *map(id, entries.values())] != [*value, *map(id, value.values())]:
                value.clear()
                value.update(entries)
