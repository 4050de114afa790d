"""Makes the arguments of a differentiated function into variables of a level."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinyflux import _C
from tinyflux.core import dtypes
from tinyflux.core.copying import assign, copy, deliver
from tinyflux.core.op import Level
from tinyflux.core.shadows import Shadows
from tinyflux.core.tensor import Tensor
from tinyflux.transforms.annotations import Duplicated, constant, pair_up
from tinyflux.tree.identity import elements, is_frozen, is_trainable
from tinyflux.tree.structure import FREE, Leaf, Node, Path, leaves, rebuild


def number(value: Any) -> Tensor:
    """A differentiated number, as a new tensor: float64, unless it has a float dtype already."""
    dtype = getattr(value, "dtype", dtypes.float64)
    dtype = dtypes.as_dtype(dtype) if dtype in dtypes.FLOATS else dtypes.float64
    device = value.device if isinstance(value, Tensor) else "cpu"
    return assign(_C.empty((), dtype, device), value if isinstance(value, Tensor) else float(value))


def _as_it_is(path: Path, x: Any, role: object) -> Any:
    return x


class Variable:
    """A plain argument. Make it before the level is entered, so that outer levels see its copies.

    A float tensor outside any layer reaches the function as a private copy. That keeps it apart
    from the same tensor reached in another way: as another argument, or through a closure.
    """

    def __init__(self, argument: Any, in_place: bool = False) -> None:
        self._copies: list[tuple[Tensor, Tensor, int]] = []
        self._nodes: list[tuple[Path, Node]] = []
        self._in_place = in_place or isinstance(argument, Duplicated)
        self.value = argument if type(argument) is Tensor else constant(argument)
        """What the function receives."""
        if not (self._in_place or isinstance(self.value, Node)):
            self.value = self._privatised(self.value)
        self.leaves = [x for x in leaves(self.value, self._nodes) if is_trainable(x[1], x[2])]
        # The function may rebind attributes and items, but the result has the structure on entry.
        self._structure = None if type(self.value) is Tensor else rebuild(self.value, _as_it_is)

    def enter(self, level: Level) -> None:
        if self._nodes or self._in_place:
            level.nodes.update([id(node) for _, node in self._nodes])
            level.shared.update(
                [x._id for _, x, role in self.leaves if self._in_place or role is not FREE]
            )

    def copy_back(self) -> None:
        for original, private, version in self._copies:
            if private._storage.version != version and not original._readonly:
                assign(original, private)

    def derivative(self, of: Callable[[Tensor], Tensor]) -> Any:
        """A tree like the argument, with `of(x)` for each differentiated tensor and else None."""
        if type(self.value) is Tensor:
            return of(self.value) if self.leaves else None
        derivatives = {path: of(x) for path, x, _ in self.leaves}
        return rebuild(self._structure, lambda path, _, __: derivatives.get(path))

    def _privatised(self, tree: Any) -> Any:
        if type(tree) is Tensor:
            return self._copy_together([tree])[0] if is_trainable(tree, FREE) else tree
        private: dict[Path, Tensor] = {}
        by_storage: dict[int, list[Leaf]] = {}
        found = leaves(tree)
        owned = {x._id for _, x, role in found if role is not FREE}
        for leaf in found:
            path, x, role = leaf
            if isinstance(x, float | np.floating):
                private[path] = number(x)
            elif is_trainable(x, role) and x._id not in owned:
                by_storage.setdefault(x._id, []).append(leaf)
        for group in by_storage.values():
            copies = self._copy_together([leaf.value for leaf in group])
            private.update(zip([leaf.path for leaf in group], copies, strict=True))
        if not private:  # The function may then append to a list that it was given.
            return tree
        return rebuild(tree, lambda path, x, _: private.get(path, x), into_nodes=False)

    def _copy_together(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Copies of views of one storage, which overlap each other just as those do."""
        if len(views) == 1:
            private = copy(views[0])
            self._copies.append((views[0], private, private._storage.version))
            return [private._broadcast(private.shape) if views[0]._readonly else private]
        begin, end = min(x._span[0] for x in views), max(x._span[1] for x in views)
        storage = copy(views[0]._storage.view((end - begin,), (1,), begin))._storage
        copies = [storage.view(x.shape, x._strides, x._offset - begin, x._readonly) for x in views]
        self._copies += [(x, c, c._storage.version) for x, c in zip(views, copies, strict=True)]
        return copies


def call(f: Callable[..., Any], variables: Sequence[Variable], level: Level) -> Any:
    """`f` of the variables, seen by `level`. Its writes reach the arguments even if it raises."""
    try:
        with level:
            return f(*[variable.value for variable in variables])
    finally:
        for variable in variables:
            variable.copy_back()


class Shadowed:
    """The `Duplicated` arguments of a call, whose derivatives go to memory that the user holds."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._nodes: list[tuple[Path, Node]] = []
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self._frozen: list[Tensor] = []
        for argument in arguments:
            if isinstance(argument, Duplicated):
                for leaf, shadow in pair_up(argument.val, argument.dval, self._nodes):
                    if is_frozen(leaf.value):
                        self._frozen.append(shadow)
                    else:
                        self.pairs.append((leaf.value, shadow))
        storages = {x._id for pair in self.pairs if _is_usual(*pair) for x in pair}
        self._usual = len(storages) == 2 * len(self.pairs)
        """Whether every tensor and shadow has a storage to itself, which leaves little to do."""
        if not self._usual:
            self._check_shadows_are_distinct()
        self._versions = [x._storage.version for x, _ in self.pairs]

    def was_written(self) -> bool:
        return self._versions != [x._storage.version for x, _ in self.pairs]

    def enter(self, level: Level) -> None:
        level.nodes.update([id(node) for _, node in self._nodes])
        level.shared.update([x._id for x, _ in self.pairs])

    def distinct(self) -> list[tuple[Tensor, Tensor]]:
        """One pair for each parameter, however many names it has."""
        return list({elements(x): (x, shadow) for x, shadow in reversed(self.pairs)}.values())

    def seed(self, shadows: Shadows, zero: bool) -> None:
        """Starts a reverse pass from the user's shadows, or from zeros."""
        pairs = self.pairs if self._usual else self.distinct()
        whole = () if self._usual else {x._id for x, _ in pairs if x._covers_storage}
        for x, shadow in pairs:
            if self._usual or _is_usual(x, shadow):
                shadows.supply(x, shadow, not zero)
            elif not zero and (x._covers_storage or x._id not in whole):
                assign(shadows.writable(x), shadow)
        for shadow in self._frozen if zero else ():
            assign(shadow, 0)

    def collect(self, of: Callable[[Tensor], Tensor], accumulate: bool = False) -> None:
        """Writes or adds `of(x)` to each user's shadow, unless it was computed there."""
        pairs = self.pairs if self._usual else {elements(p[1]): p for p in self.pairs}.values()
        for x, shadow in pairs:
            derivative = of(x)
            if derivative._id != shadow._id:
                deliver(derivative, shadow, accumulate)

    def _check_shadows_are_distinct(self) -> None:
        owners: dict[Any, Any] = {elements(x): None for x, _ in self.pairs}
        for x, shadow in self.pairs:
            own = elements(x)
            if owners.setdefault(elements(shadow), own) != own or shadow._readonly:
                raise ValueError(
                    "each Duplicated tensor needs writable memory of its own as a shadow, but one "
                    f"of shape {shadow.shape} is shared or read-only. Make it with make_zero."
                )


def _is_usual(x: Tensor, shadow: Tensor) -> bool:
    """Whether a reverse pass can work in `shadow` itself. It sums half precision in float32."""
    return fits(x, shadow) and x.dtype.itemsize > 2 and not shadow._readonly


def fits(x: Tensor, shadow: Tensor) -> bool:
    """Whether the storage of `shadow` can mirror that of `x` as it is."""
    return x._covers_storage and shadow._mirrors(x)
