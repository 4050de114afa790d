"""Places temporaries in one arena for each device, reusing memory after each one's last use."""

import bisect
from typing import NamedTuple

from tinyflux.compiler.recording import ANY, Recording, View


class MemoryPlan(NamedTuple):
    offsets: dict[int, int]
    """In bytes, for each temporary that is in an arena. Those that Python sees are not."""
    sizes: dict[str, int]
    """In bytes, by device."""


class _Arena:
    def __init__(self, alignment: int) -> None:
        self.size = 0
        self._alignment = alignment
        self._gaps: list[tuple[int, int]] = []  # sorted, and never adjacent

    def take(self, size: int) -> int:
        """The start of the smallest gap that fits, or else of more room at the end."""
        size, gaps = self._rounded(size), self._gaps
        fits = [
            (end - begin, i)
            for i, (begin, end) in enumerate(gaps[-_SEARCHED:])
            if end - begin >= size
        ]
        if not fits:
            begin = gaps.pop()[0] if gaps and gaps[-1][1] == self.size else self.size
            self.size = begin + size
            return begin
        i = min(fits)[1] + max(len(gaps) - _SEARCHED, 0)
        begin, end = gaps[i]
        gaps[i : i + 1] = [(begin + size, end)] if begin + size < end else []
        return begin

    def give_back(self, begin: int, size: int) -> None:
        end, gaps = begin + self._rounded(size), self._gaps
        first = last = bisect.bisect(gaps, (begin, end))
        if last < len(gaps) and gaps[last][0] == end:
            end, last = gaps[last][1], last + 1
        if first and gaps[first - 1][1] == begin:
            begin, first = gaps[first - 1][0], first - 1
        gaps[first:last] = [(begin, end)]

    def _rounded(self, size: int) -> int:
        return -(-max(size, 1) // self._alignment) * self._alignment


_SEARCHED = 64  # gaps, which keeps a long recording linear


def plan_memory(recording: Recording) -> MemoryPlan:
    buffers = recording.temporaries()
    for step in recording.steps:
        if step.is_host:
            for key in {x.buffer for x in step.operands if type(x) is View} & buffers.keys():
                del buffers[key]

    # A step's outputs are placed before its inputs are freed, so that the two never overlap.
    events = [
        event
        for key, (first, last) in recording.accesses(ANY).lifetimes().items()
        if key in buffers
        for event in ((first, False, key), (last, True, key))
    ]
    arenas = {
        device: _Arena(64 if device == "cpu" else 256)
        for device in {b.device for b in recording.buffers.values()}
    }
    offsets: dict[int, int] = {}
    for _, frees, key in sorted(events):
        buffer = buffers[key]
        if frees:
            arenas[buffer.device].give_back(offsets[key], buffer.nbytes)
        else:
            offsets[key] = arenas[buffer.device].take(buffer.nbytes)
    return MemoryPlan(offsets, {device: arena.size for device, arena in arenas.items()})
