"""Reverse mode: a record of the ops on active values, and the pass that walks it backwards."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, Protocol, TypeAlias

from tinyflux.core.copying import copy
from tinyflux.core.journal import Restore, Rewind, Saved, restore_for_good, save
from tinyflux.core.op import Level, Op, innermost, levels, seen_from
from tinyflux.core.shadows import Shadows
from tinyflux.core.tensor import Tensor

Entry: TypeAlias = tuple[Op, list[Any], tuple[bool, ...], list[Any], Any, bool]
"""The op; its values, each `Saved`, a place or a number; which arguments were active; their
places; the output's place, or a tuple of them; and whether that storage was inactive until then."""


class Postponed(Protocol):
    """Stands on a tape for entries that are completed only when the reverse pass gets to them."""

    def saves(self, op: Op, args: tuple[Any, ...], active: tuple[bool, ...]) -> Container[int]: ...
    def append(self, entry: Entry, out: Tensor | None) -> None: ...
    def entries(self, restore: Restore) -> list[Entry]: ...


class Tape(Level):
    """Records while it is entered; `reverse` then propagates gradients."""

    differentiates = True

    def __init__(self, reusable: bool = False) -> None:
        super().__init__()
        self.entries: list[Entry | Postponed] = []
        self.reusable = reusable
        """Whether it outlives its call, and may be reversed often and from anywhere."""
        self.postponed: Postponed | None = None
        """What takes the entries for now, if anything does."""

    def watch(self, x: Tensor) -> None:
        self.active[x._id] = None

    def apply(self, op: Op, args: tuple[Any, ...], out: Tensor | None) -> Any:
        storages, outer = self.active, self.outer
        active = tuple([type(x) is Tensor and x._id in storages for x in args])
        first = out is None or out._id not in storages
        if first and True not in active:
            return op.run(args, out) if outer is None else outer.apply(op, args, out)

        postponed, nested = self.postponed, outer if self.nested else None
        saved = op.saves(active) if postponed is None else postponed.saves(op, args, active)
        places = [x._place() if type(x) is Tensor else x for x in args]
        values = places
        if saved:
            # A rewind holds one state of a storage at a time, but this rule may read two.
            both = out._id if out is not None and len(args) in saved else None
            values = [
                save(x, nested, x._id == both) if i in saved and type(x) is Tensor else places[i]
                for i, x in enumerate(args)
            ]
        result = op.run(args, out) if outer is None else outer.apply(op, args, out)

        if type(result) is Tensor:
            if not result._is_float:
                return result
            storages[result._id] = None
            target: Any = result._place()
            values.append(save(result, nested) if len(args) in saved else target)
        else:
            target = tuple([None if y is None else y._place() for y in result])
            for i, y in enumerate(result):
                if y is not None and y._is_float:
                    storages[y._id] = None
                values.append(
                    save(y, nested) if y is not None and len(args) + i in saved else target[i]
                )
        if outer is not None:
            op = outer.annotate(op)
        if postponed is None:
            self.entries.append((op, values, active, places, target, first))
        else:
            postponed.append((op, values, active, places, target, first), out)
        return result

    def reverse(self, shadows: Shadows) -> None:
        """Turns cotangents of the final contents of storages into those of the initial ones."""
        pending = list(self.entries) if self.reusable else self.entries
        rewind = Rewind()
        restore = (
            rewind.restore if innermost() in (self.outer, None) else self._as_constants(rewind)
        )
        while pending:
            entry = pending.pop()
            if type(entry) is tuple:
                _reverse_step(entry, shadows, restore)
            else:
                pending += entry.entries(restore)  # type: ignore[union-attr]
            del entry

    def _as_constants(self, rewind: Rewind) -> Restore:
        """To a differentiation that began after this tape did, what the tape saved is constant."""
        later = []
        for level in levels():
            if level is self.outer:
                break
            later.append(level)

        def restore(saved: Saved) -> Tensor:
            x = rewind.restore(saved)
            if not any(x._id in level.active for level in later):
                return x
            with seen_from(self.outer):
                return copy(x)

        return restore


def _reverse_step(entry: Entry, shadows: Shadows, restore: Restore) -> None:
    op, values, active, places, target, first = entry
    dy: Any
    if type(target) is tuple:
        dy = tuple([None if place is None else shadows.release(place) for place in target])
        if all(part is None for part in dy):
            return
    elif op.updates:
        dy = shadows.writable(target) if shadows.holds(target) else None
    elif first:
        dy = shadows.release(target)
    elif True in active:
        dy = shadows.take(target)
    else:
        return shadows.clear(target)
    if dy is None:
        return
    if op.opaque:
        values = [restore_for_good(v, restore) if type(v) is tuple else v for v in values]
    gradients = op.pullback(dy, [restore(v) if type(v) is tuple else v for v in values], active)
    for wanted, place, gradient in zip(active, places, gradients, strict=False):
        if wanted and gradient is not None:
            shadows.add(place, gradient)
