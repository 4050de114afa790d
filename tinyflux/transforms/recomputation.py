"""`checkpoint`: trades time for memory by running a function's ops again in the reverse pass."""

from collections.abc import Callable
from typing import Any, TypeVar

from tinyflux import _C
from tinyflux.core.copying import assign, copy
from tinyflux.core.journal import save
from tinyflux.core.op import apply, as_tuple, innermost, levels
from tinyflux.core.tape import Entry, Restore, Tape
from tinyflux.core.tensor import Place, Tensor
from tinyflux.transforms.annotations import with_tensors

_Result = TypeVar("_Result")


def checkpoint(f: Callable[..., _Result], *args: Any) -> _Result:
    """`f(*args)`, keeping only what `f` reads from outside, and recomputing the rest when needed.

    What runs again is the recorded ops, not `f`. So random draws are the same, running statistics
    are updated once, and later changes to Python variables make no difference.
    """
    tapes = [level for level in levels() if type(level) is Tape and level.postponed is None]
    segments = [_Segment() for _ in tapes]
    for tape, segment in zip(tapes, segments, strict=True):
        tape.postponed = segment
    try:
        return f(*map(with_tensors, args))
    finally:
        for tape, segment in zip(tapes, segments, strict=True):
            tape.postponed = None
            tape.entries.append(segment)


class _Segment:
    """A run of entries that have saved every tensor from outside it, and none made within it."""

    def __init__(self) -> None:
        self._steps: list[tuple[Entry, bool]] = []
        """Each entry, and whether its op was given an `out`."""
        self._inner: set[int] = set()
        """The storages that were active from their first write, so that all writes were recorded."""

    def saves(self, args: tuple[Any, ...]) -> set[int]:
        return {i for i, x in enumerate(args) if type(x) is Tensor and x._id not in self._inner}

    def append(self, entry: Entry, out: Tensor | None) -> None:
        op, _, _, _, target, first = entry
        self._steps.append((entry, out is not None))
        if first and not op.updates and (out is None or not out._storage.aliases):
            places = [place for place in as_tuple(target) if place is not None]
            self._inner.update(p._id for p in places if p._is_float and p._covers_storage)

    def entries(self, restore: Restore) -> list[Entry]:
        # Saved values come back latest first, and each lasts only until an earlier one does.
        arguments = [
            [_lasting(value, restore) for value in values[: len(active)]]
            for (_, values, active, *_), _ in reversed(self._steps)
        ]
        storages: dict[int, _C.Storage] = {}
        return [self._rerun(*step, arguments.pop(), storages) for step in self._steps]

    def _rerun(
        self, entry: Entry, had_out: bool, arguments: list[Any], storages: dict[int, _C.Storage]
    ) -> Entry:
        op, _, active, places, target, first = entry
        args = tuple([storages[x._id].at(x) if type(x) is Place else x for x in arguments])
        wanted = op.saves(active)
        values = [_for_rule(x, i in wanted) for i, x in enumerate(args)]

        if had_out and target._id in storages:
            outputs = [apply(op, args, storages[target._id].at(target))]
        elif op.updates:
            outputs = [target]
        else:
            outputs = list(as_tuple(apply(op, args, _C.empty_like(target) if had_out else None)))
            for i, place in enumerate(as_tuple(target)):
                if place is not None and place._id in self._inner:
                    if not outputs[i]._mirrors(place):
                        outputs[i] = assign(_C.empty_like(place), outputs[i])
                    storages[place._id] = outputs[i]._storage
        values += [_for_rule(y, len(args) + i in wanted) for i, y in enumerate(outputs)]
        return op, values, active, places, target, first


def _lasting(value: Any, restore: Restore) -> Any:
    if type(value) is not tuple:
        return value
    x = restore(value)
    return x if x is value[0] else copy(x)


def _for_rule(x: Any, wanted: bool) -> Any:
    if type(x) is not Tensor:
        return x
    return save(x, innermost() is not None) if wanted else x._place()
