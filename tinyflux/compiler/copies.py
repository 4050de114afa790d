"""Drops copies to and from temporaries, by putting the temporary where the other side is.

Only copies between equal layouts go, so every other launch keeps its plan, and its bits.
"""

import bisect

from tinyflux.compiler.recording import READS, WRITES, Recording, Step, View, new
from tinyflux.core.dtypes import widened


def drop_copies(recording: Recording) -> None:
    steps, temporaries = recording.steps, recording.temporaries()
    reads, writes = recording.accesses(READS), recording.accesses(WRITES)
    failures = [time for time, step in enumerate(steps) if recording.can_fail(step)]
    homes: dict[int, tuple[int, int]] = {}
    """For a temporary that is gone, the buffer and the offset where it now lies."""
    hosts: set[int] = set()
    """The buffers that others lie in. The index does not know of that, so these cannot move."""
    late: set[int] = set()
    """Those of them that are now read later than the index says."""
    early: dict[int, tuple[int, int, int]] = {}
    """Those that are now written earlier: over what range, and until when guests lie there."""
    dropped = set()

    def is_free(x: View) -> bool:
        return (
            (key := x.buffer) in temporaries
            and key not in hosts
            and writes.count(key) == 1
            and temporaries[key].is_covered_by(x)
        )

    def can_read_in_place(source: View, target: View, time: int) -> bool:
        """Whether those who read the copy could read its source instead."""
        last_read = reads.times(target.buffer)[-1:]
        if not last_read or source.buffer in early:
            return False
        return not writes.touches(source, time, last_read[0])

    def can_write_in_place(source: View, target: View, time: int) -> bool:
        """Whether what makes the source could write to the copy instead."""
        made, last_read = writes.times(source.buffer)[0], reads.times(source.buffer)[-1]
        key = target.buffer
        if (
            key in late
            or made > time
            or bisect.bisect(failures, time) != bisect.bisect_left(failures, made)
        ):
            return False
        begin, end, until = early.get(key, (0, 0, -1))
        return not (
            (made <= until and begin < target.end and target.begin < end)
            or reads.touches(target, made - 1, time)
            or writes.touches(target, made - 1, time - 1)
            or writes.touches(target, time, last_read)
        )

    for time, step in enumerate(steps):
        if step.kernel.access != "we" or not _is_plain_copy(step, recording):
            continue
        target, source = step.operands
        if source.buffer in homes or target.buffer in homes or source.buffer == target.buffer:
            continue
        if is_free(target) and can_read_in_place(source, target, time):
            guest, host = target, source
            late.add(source.buffer)
        elif is_free(source) and can_write_in_place(source, target, time):
            guest, host = source, target
            begin, end, until = early.get(target.buffer, (target.begin, target.end, 0))
            until = max(until, reads.times(source.buffer)[-1])
            early[target.buffer] = min(begin, target.begin), max(end, target.end), until
        else:
            continue
        homes[guest.buffer] = host.buffer, host.offset - guest.offset
        hosts.add(host.buffer)
        dropped.add(time)

    def relocated(step: Step) -> Step:
        operands = [
            x.moved(*homes[x.buffer]) if type(x) is View and x.buffer in homes else x
            for x in step.operands
        ]
        return new(Step, (step.kernel, tuple(operands)))

    if dropped:
        recording.steps = [
            relocated(step) for time, step in enumerate(steps) if time not in dropped
        ]


def _is_plain_copy(step: Step, recording: Recording) -> bool:
    program = step.kernel.program
    if program is None or program.results[0].operator != "input":
        return False
    target, source = step.operands
    dtype = recording.buffers[target.buffer].dtype
    return (
        type(source) is View
        and program.compute == widened(dtype)  # Anything else is a fused pair of casts.
        and source.is_laid_out_as(target)
        and source.end > source.begin
        and recording.buffers[source.buffer].dtype == dtype
    )
