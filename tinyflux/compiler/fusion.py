"""Computes a map's result inside the maps and reductions that read it, instead of storing it.

The result must be a temporary that is written once, whole, and the map's inputs must not change
before its last reader. With several readers the map is repeated in each, which pays only when it
broadcasts small inputs to a large result.
"""

import functools
import math
from typing import Any

from tinyflux import _C
from tinyflux.compiler.recording import READS, WRITES, Recording, Step, View, new
from tinyflux.core import dtypes
from tinyflux.core.dtypes import DType
from tinyflux.core.program import REDUCTIONS, Expr, Program, inputs, subexpressions, substitute

_MOST_OPERANDS = 24
_MOST_VALUES = 96
_MOST_REPEATS = 4


def fuse_maps(recording: Recording) -> None:
    steps: list[Any] = recording.steps
    reads, writes = recording.accesses(READS), recording.accesses(WRITES)
    temporaries = recording.temporaries()
    for time, producer in enumerate(steps):  # It sees the steps that earlier rounds replace.
        kernel, operands = producer
        if kernel.name != "map" or len(kernel.program.results) != 1:
            continue
        out = operands[0]
        if writes.count(out.buffer) != 1 or (buffer := temporaries.get(out.buffer)) is None:
            continue
        times = reads.times(out.buffer)
        if not times or times[0] <= time:
            continue
        if times[0] != times[-1] and not (len(set(times)) <= _MOST_REPEATS and _expands(producer)):
            continue
        if _any_is_written(operands[1:], time, times[-1] - 1, writes):
            continue
        if not buffer.is_covered_by(out):
            continue
        fused = {}
        for reader in set(times):
            fused[reader] = step = _inline(producer, steps[reader], buffer.dtype)
            if step is None or _overwrites_an_input(step):
                break
        else:
            for reader, step in fused.items():
                steps[reader] = step
            steps[time] = None
    recording.steps = [step for step in steps if step is not None]


def _distinct_elements(x: View) -> int:
    if all(x.strides):
        return x.size
    return math.prod([n for n, stride in zip(x.shape, x.strides, strict=True) if stride])


def _expands(step: Step) -> bool:
    size = step.operands[0].size
    for x in step.operands[1:]:
        if type(x) is View and 2 * _distinct_elements(x) > size:
            return False
    return True


def _any_is_written(sources: tuple[Any, ...], after: int, until: int, writes: _C.Accesses) -> bool:
    return after < until and any(
        writes.touches(x, after, until) for x in sources if type(x) is View
    )


def _overwrites_an_input(fused: Step) -> bool:
    """A map may do that only element for element, and a reduction not at all."""
    count = len(fused.kernel.program.results)
    for out in fused.operands[:count]:
        for x in fused.operands[count:]:
            overlaps = (
                type(x) is View
                and x.buffer == out.buffer
                and x.begin < out.end
                and out.begin < x.end
            )
            if overlaps and (x != out or fused.kernel.name != "map"):
                return True
    return False


def _inline(producer: Step, consumer: Step, dtype: DType) -> Step | None:
    """`consumer` with the expression of `producer` for each of its reads of that one's result."""
    program = consumer.kernel.program
    if program is None or program.compute != producer.kernel.program.compute:
        return None
    count, out = len(program.results), producer.operands[0]
    positions: dict[Any, int] = {}
    operands: list[Any] = []

    def position(x: Any) -> int:
        key = x if type(x) is View else repr(x)  # 1 and 1.0, or 0.0 and -0.0, are not the same
        if key not in positions:
            positions[key] = len(operands)
            operands.append(x)
        return positions[key]

    wiring: list[int | tuple[int, ...]] = []
    for x in consumer.operands[count:]:
        if type(x) is not View or x.buffer != out.buffer:
            wiring.append(position(x))
        elif (sources := _sources_as_seen(producer, x, consumer)) is not None:
            wiring.append(tuple([position(source) for source in sources]))
        else:
            return None
    kernel = _fused_kernel(producer.kernel, consumer.kernel, tuple(wiring), len(operands), dtype)
    return None if kernel is None else new(Step, (kernel, (*consumer.operands[:count], *operands)))


def _sources_as_seen(producer: Step, seen: View, consumer: Step) -> list[Any] | None:
    """The producer's inputs, indexed as the consumer indexes `seen`, a view of its result."""
    out, *sources = producer.operands
    views = [x for x in sources if type(x) is View]
    if consumer.kernel.name == "map":
        if consumer.operands[0].size > out.size and producer.kernel.program.results[0].arguments:
            return None  # It would be computed again for each element that it is broadcast to.
        if seen == out:
            return sources
    elif not views:
        return None  # A reduction takes its extent from its inputs.
    if all(x.is_laid_out_as(out) for x in views):
        return [
            seen.moved(x.buffer, x.offset - out.offset) if type(x) is View else x for x in sources
        ]
    axes = _axes_of(seen, out)
    return (
        None
        if axes is None
        else [_along(x, out, seen, axes) if type(x) is View else x for x in sources]
    )


def _axes_of(seen: View, out: View) -> list[int | None] | None:
    """Which axis of `out` each of `seen` is, if that only permutes and broadcasts them."""
    own = {
        (n, stride): axis
        for axis, (n, stride) in enumerate(zip(out.shape, out.strides, strict=True))
        if n > 1
    }
    axes: list[int | None] = []
    for n, stride in zip(seen.shape, seen.strides, strict=True):
        if n != 1 and stride and (n, stride) not in own:
            return None
        axes.append(own.pop((n, stride)) if n != 1 and stride else None)
    return None if own or seen.offset != out.offset else axes


def _along(x: View, out: View, seen: View, axes: list[int | None]) -> View:
    missing = len(out.shape) - len(x.shape)
    strides = [0] * missing + [
        stride if n > 1 else 0 for n, stride in zip(x.shape, x.strides, strict=True)
    ]
    return x._replace(
        shape=seen.shape, strides=tuple([0 if a is None else strides[a] for a in axes])
    )


def _as_stored(value: Expr, compute: DType, dtype: DType) -> Expr | None:
    """What storing `value` as `dtype` and loading it again gives."""
    if dtype == compute:
        return value
    if dtype == dtypes.bool:
        is_truth = value.operator in ("less", "less_equal", "equal", "not_equal")
        return value if is_truth else Expr("not_equal", value, 0)
    if dtype in dtypes.HALVES and compute == dtypes.float32:
        return Expr(f"round_{dtype}", value)
    return None


@functools.lru_cache(maxsize=4096)
def _fused_kernel(
    producer: _C.Kernel,
    consumer: _C.Kernel,
    wiring: tuple[int | tuple[int, ...], ...],
    arity: int,
    dtype: DType,
) -> _C.Kernel | None:
    """`wiring` has, for each input of the consumer, its new position or the producer's ones."""
    inner, outer = producer.program, consumer.program
    value = _as_stored(inner.results[0], inner.compute, dtype)
    if value is None or arity + len(outer.results) > _MOST_OPERANDS:
        return None
    fresh = inputs(arity)
    replacements = {
        old: fresh[wire]
        if isinstance(wire, int)
        else substitute(
            value, dict(zip(inputs(inner.arity), [fresh[i] for i in wire], strict=True))
        )
        for old, wire in zip(inputs(outer.arity), wiring, strict=True)
    }
    results = tuple(substitute(result, replacements) for result in outer.results)
    if len(subexpressions(results)) > _MOST_VALUES:
        return None
    names = [name for name in (inner.name, outer.name) if name != "copy"]
    program = Program(", ".join(names) or "copy", results, arity, outer.compute)
    if consumer.name == "map":
        return program.map_kernel()
    (reduction,), (accumulate,) = (
        consumer.attributes["reduction"],
        consumer.attributes["accumulate"],
    )
    return program.reduce_kernel(REDUCTIONS[reduction], bool(accumulate))
