"""Keeps the values that rules have saved, by logging whatever overwrites them.

A rule saves a view, not a copy. Saved views own their storage's journal, and the storage knows it
only weakly, so it costs nothing once they are gone. A write that touches the range that covers
them first logs the values that it replaces. When the log would be as large as that range, the
range is copied instead, once, and the journal is sealed. So the extra memory is proportional to
what was written, and the reverse pass never changes a user's tensor.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tinyflux import _C
from tinyflux.core.copying import assign, copy
from tinyflux.core.launch import duplicate
from tinyflux.core.op import Level, innermost, seen_from
from tinyflux.core.scatter import Axes, gather, scatter
from tinyflux.core.tensor import Place, Tensor

# What a log entry is charged beyond its elements, for the objects that hold it.
_ENTRY_OVERHEAD = 64


class _Overwritten(NamedTuple):
    place: Place
    indices: Sequence[Tensor]  # if only these elements of the place were
    values: Tensor


class Journal:
    __slots__ = ("__weakref__", "begin", "end", "log", "logged", "nested", "snapshot")

    def __init__(self, begin: int, end: int) -> None:
        self.begin, self.end = begin, end
        self.log: list[_Overwritten] = []
        self.logged = 0
        self.snapshot: Tensor | None = None
        self.nested = False
        """Whether a rule that reads these values may itself be differentiated."""

    def before_write(self, target: Tensor, indices: Sequence[Tensor] = (), axes: Axes = ()) -> None:
        """Preserves `target`, or `target[indices]`, if a saved view may hold any of it."""
        begin, end = target._span
        if end <= self.begin or begin >= self.end:
            return
        size = target.size
        if indices:
            size = indices[0].size
            for length in target.shape[len(indices) :]:
                size *= length
        if self.logged + size + _ENTRY_OVERHEAD >= self.end - self.begin:
            return self.seal(target._storage)
        with seen_from(innermost() if self.nested else None):
            values = gather(target, indices, axes) if indices else copy(target)
            self.log.append(_Overwritten(target._place(), [copy(i) for i in indices], values))
        self.logged += size + _ENTRY_OVERHEAD
        self.begin, self.end = min(begin, self.begin), max(end, self.end)

    def seal(self, storage: _C.Storage) -> None:
        """Takes a copy of the range, after which the storage is free to change."""
        if self.nested:
            self.snapshot = copy(self.range_of(storage))
        else:
            self.snapshot = duplicate(self.range_of(storage))
        storage.journal = None

    def range_of(self, storage: _C.Storage) -> Tensor:
        return storage.view((self.end - self.begin,), (1,), self.begin)


Saved: TypeAlias = tuple[Tensor, Journal, int]
"""A view, its journal, and how long the log was when the view was saved."""

Restore: TypeAlias = Callable[[Saved], Tensor]


def save(x: Tensor, outer: Level | None, apart: bool = False) -> Saved:
    """Keeps the present values of `x` for a `Rewind` to give back; with `apart`, in a copy.

    `outer` is the level that will differentiate the rule that reads them, if one will.
    """
    storage = x._storage
    if apart or storage.aliases:  # Another library could write to it unannounced.
        with seen_from(outer):
            x = copy(x)
        storage = x._storage
    begin, end = x._span
    reference = storage.journal
    if reference is None or (journal := reference()) is None:
        journal = Journal(begin, end)
        own = weakref.ref(journal)
        if storage.journal is not reference:  # Another thread has just made one.
            return save(x, outer)
        storage.journal = own
    elif begin < end:
        if begin < journal.begin:
            journal.begin = begin
        if end > journal.end:
            journal.end = end
    if outer is not None:
        journal.nested = True
    return x, journal, len(journal.log)


def restore_for_good(saved: Saved, restore: Restore) -> Tensor:
    """The saved values, in memory that restoring others does not change."""
    _, journal, position = saved
    return restore(saved) if position == len(journal.log) else copy(restore(saved))


class Rewind:
    """Gives saved values back to one reverse pass, by undoing each log on a private copy."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Journal, tuple[_C.Storage, int, int]] | None = None

    def restore(self, saved: Saved) -> Tensor:
        """The values as they were saved. They last until an earlier state is restored."""
        x, journal, position = saved
        if position == len(journal.log):
            snapshot = journal.snapshot
            return x if snapshot is None else snapshot._storage.at(x, journal.begin)

        if self._copies is None:
            self._copies = weakref.WeakKeyDictionary()
        state = self._copies.get(journal)
        if state is None or state[2] < position:
            latest = journal.range_of(x._storage) if journal.snapshot is None else journal.snapshot
            state = copy(latest)._storage, journal.begin, len(journal.log)
        private, origin, reached = state
        for place, indices, values in reversed(journal.log[position:reached]):
            if indices:
                scatter(private.at(place, origin), indices, values)
            else:
                assign(private.at(place, origin), values)
        self._copies[journal] = private, origin, position
        return private.at(x, origin)
