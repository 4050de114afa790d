"""Drops launches whose writes nothing reads."""

import functools
import math

from tinyflux.compiler.recording import READS, WRITES, Origin, Recording, View

_EVERYTHING = (-math.inf, math.inf)


def drop_dead_launches(recording: Recording) -> None:
    buffers = recording.buffers
    lasting = buffers.keys() - recording.temporaries().keys()
    needed: dict[int, tuple[float, float]] = dict.fromkeys(lasting, _EVERYTHING)
    """Going backwards, the range of each buffer that covers what is yet to be read."""
    outside = {key for key in lasting if buffers[key].origin is Origin.OUTSIDE}
    replaced: dict[int, set[View]] = {}
    """The views that are overwritten before anything reads their buffer."""

    kept = []
    for step in reversed(recording.steps):
        kernel, operands = step
        written, overwritten, read = _positions(kernel.access)
        if kernel.program is None and recording.can_fail(step):
            for key in outside.intersection(replaced):  # An error would expose what was there.
                del replaced[key]
        else:
            for i in written:
                if (x := operands[i]) and _matters(x, needed, replaced):
                    break
            else:
                continue
        kept.append(step)

        for i in overwritten:
            if x := operands[i]:
                if (key := x.buffer) not in outside and buffers[key].is_covered_by(x):
                    needed.pop(key, None)
                else:
                    replaced.setdefault(key, set()).add(x)
        for i in read:
            if type(x := operands[i]) is View:
                if (key := x.buffer) in replaced:
                    del replaced[key]
                if (span := needed.get(key)) is None:
                    needed[key] = x.begin, x.end
                elif x.begin < span[0] or span[1] < x.end:
                    needed[key] = min(span[0], x.begin), max(span[1], x.end)
    recording.steps = kept[::-1]


@functools.cache
def _positions(access: str) -> list[list[int]]:
    """Which operands are written, which are wholly replaced, and which are read."""
    return [[i for i, a in enumerate(access) if a in letters] for letters in (WRITES, "w", READS)]


def _matters(
    x: View, needed: dict[int, tuple[float, float]], replaced: dict[int, set[View]]
) -> bool:
    span = needed.get(x.buffer)
    return (
        span is not None
        and span[0] < x.end
        and x.begin < span[1]
        and x not in replaced.get(x.buffer, ())
    )
