"""The text of `explain()`."""

from collections.abc import Sequence
from typing import Any

from tinyflux.compiler.recording import Buffer, Origin, Step, View

_MOST_LINES = 60
_PREFIXES = {Origin.OUTSIDE: "x", Origin.CONSTANT: "c", Origin.TEMPORARY: "t", Origin.RESULT: "y"}


class Listing:
    """The start of a list of steps, kept without the memory that they refer to."""

    def __init__(self, steps: Sequence[Step], buffers: dict[int, Buffer]) -> None:
        self.count = len(steps)
        self._steps = steps[:_MOST_LINES]
        shown = {x.buffer for step in self._steps for x in step.operands if type(x) is View}
        self._origins = {key: buffers[key].origin for key in shown}

    def lines(self, numbers: dict[int, int]) -> list[str]:
        """`numbers` gives buffers their names, and is extended with those that are new."""

        def show(x: Any) -> str:
            if type(x) is not View:
                return repr(x) if isinstance(x, int | float) else "_"
            name = (
                f"{_PREFIXES[self._origins[x.buffer]]}{numbers.setdefault(x.buffer, len(numbers))}"
            )
            return f"{name}{f'+{x.offset}' if x.offset else ''}{list(x.shape)}"

        lines = []
        for kernel, operands in self._steps:
            pairs = [
                (letter, x)
                for letter, x in zip(kernel.access, operands, strict=True)
                if x is not None
            ]
            read = ", ".join(show(x) for letter, x in pairs if letter in "re")
            written = ", ".join(show(x) for letter, x in pairs if letter not in "re")
            name = (
                kernel.name if kernel.program is None else f"{kernel.name}<{kernel.program.name}>"
            )
            lines.append(f"{written} = {name}({read})")
        return lines + [f"... and {self.count - len(lines)} more"] * (self.count > len(lines))


def describe(before: Listing, after: Listing, arena: int) -> str:
    numbers: dict[int, int] = {}
    lines = [
        f"{before.count} launches recorded, {after.count} replayed, in an arena of {arena:,} bytes"
    ]
    for title, listing in (("before", before), ("after", after)):
        lines += [f"  {title}:", *(f"    {line}" for line in listing.lines(numbers))]
    return "\n".join(lines)
