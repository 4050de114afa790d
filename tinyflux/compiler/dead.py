"""Drops launches whose writes nothing reads."""

import math

from tinyflux.compiler.recording import Origin, Recording, View

_EVERYTHING = (-math.inf, math.inf)


def drop_dead_launches(recording: Recording) -> None:
    buffers = recording.buffers
    needed: dict[int, tuple[float, float]] = {
        key: _EVERYTHING for key, buffer in buffers.items() if buffer.origin is not Origin.TEMPORARY
    }
    """Going backwards, the range of each buffer that covers what is yet to be read."""
    outside = {key for key, buffer in buffers.items() if buffer.origin is Origin.OUTSIDE}
    replaced: dict[int, set[View]] = {}
    """The views that are overwritten before anything reads their buffer."""

    kept = []
    for step in reversed(recording.steps):
        kernel, operands = step
        views = [
            (letter, x)
            for letter, x in zip(kernel.access, operands, strict=True)
            if type(x) is View
        ]
        if kernel.program is None and recording.can_fail(step):
            for key in outside.intersection(replaced):  # An error would expose what was there.
                del replaced[key]
        elif not any(letter in "was" and _matters(x, needed, replaced) for letter, x in views):
            continue
        kept.append(step)

        for letter, x in views:
            if letter == "w":
                if (key := x.buffer) not in outside and buffers[key].is_covered_by(x):
                    needed.pop(key, None)
                else:
                    replaced.setdefault(key, set()).add(x)
        for letter, x in views:
            if letter != "w":
                replaced.pop(key := x.buffer, None)
                begin, end = needed.get(key) or (x.begin, x.end)
                needed[key] = min(begin, x.begin), max(end, x.end)
    recording.steps = kept[::-1]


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
