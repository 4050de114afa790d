"""Takes apart what a recorded call returned, so that each replay can put a new one together."""

import operator
import types
from collections.abc import Callable
from typing import Any, TypeAlias

from tinyflux.compiler.guards import ATOMS, Snapshot
from tinyflux.compiler.recorder import Recorder, Unrepeatable
from tinyflux.compiler.recording import View
from tinyflux.core.tensor import Tensor
from tinyflux.tree.structure import Node, children, refill

Builder: TypeAlias = Callable[[list[Any]], Any]


class Results:
    def __init__(self, value: Any, snapshot: Snapshot, recorder: Recorder) -> None:
        self._snapshot, self._recorder = snapshot, recorder
        self._positions: dict[int, int] = {}
        self._ancestors: set[int] = set()
        self.parts: list[int | tuple[View, bool]] = []
        """What a replay must supply: a value's register, or a view and its read-only flag."""
        self.build = self._builder(value)
        """Makes the result from those."""

    def _builder(self, value: Any) -> Builder:
        register = self._snapshot.registers.get(id(value))
        if register is not None or type(value) is Tensor:
            if id(value) not in self._positions:
                self._positions[id(value)] = len(self.parts)
                self.parts.append(
                    (self._recorder.view_of_result(value), value._readonly)
                    if register is None
                    else register
                )
            return operator.itemgetter(self._positions[id(value)])
        if isinstance(value, (*ATOMS, type)) or (
            isinstance(value, types.FunctionType) and not value.__closure__
        ):
            return lambda _: value
        if (items := children(value)) is None:
            raise Unrepeatable(
                f"it returns a new {type(value).__name__}, which is neither a tensor nor a tree"
            )

        if id(value) in self._ancestors:
            raise Unrepeatable(f"it returns a new {type(value).__name__} that contains itself")
        self._ancestors.add(id(value))
        builders = {key: self._builder(item) for key, item in items}
        self._ancestors.remove(id(value))
        if type(value) is tuple:
            in_order = list(builders.values())
            return lambda parts: tuple([build(parts) for build in in_order])
        empty = type(value) if isinstance(value, Node) else refill(value, dict.fromkeys(builders))
        fill = _new_node if isinstance(value, Node) else refill
        return lambda parts: fill(empty, {key: build(parts) for key, build in builders.items()})


def _new_node(kind: Any, attributes: dict[str, Any]) -> Any:
    node = object.__new__(kind)
    vars(node).update(attributes)
    return node
