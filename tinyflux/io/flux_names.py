"""From what `Flux.state` holds to our names and layouts, led by the layers being loaded.

An array arrives with Julia's axes reversed, which already suits whatever is laid out like data.
"""

from collections.abc import Iterator
from typing import Any

from tinyflux import nn
from tinyflux.io.flat import ARRAYS, Entries, join
from tinyflux.nn.containers import Sequence
from tinyflux.tree.structure import children, unwrap

_FIELDS = {
    "weight": ("γ", "scale", "diag.scale"),  # noqa: RUF001
    "bias": ("β", "diag.bias"),
    "running_mean": ("μ",),
    "running_var": ("σ²",),  # noqa: RUF001
    "layer": ("layers",),
}


def from_flux(tree: Any, entries: Entries) -> Entries:
    """`entries` under our names. A key that `rename` has already made ours is laid out too."""
    known = {key.rsplit(".", depth)[0] for key in entries for depth in range(key.count(".") + 1)}
    result, left = {}, dict(entries)
    pairs = list(_pairs(tree, None, "", "", known, ()))
    spoken_for = {theirs for _, _, theirs in pairs}  # Flux's item 1 is not our item 1.
    for owner, ours, theirs in pairs:
        if (key := theirs if theirs in entries or ours in spoken_for else ours) in entries:
            left.pop(key, None)
            result[ours] = _laid_out(owner, key, entries)
    return left | result


def _pairs(
    tree: Any, owner: Any, ours: str, theirs: str, known: set[str], ancestors: tuple[int, ...]
) -> Iterator[tuple[Any, str, str]]:
    """For each leaf, what holds it, its key, and its key in Flux."""
    tree = unwrap(tree)
    if (items := children(tree)) is None:
        if isinstance(tree, ARRAYS) or not isinstance(owner, nn.Layer):
            yield owner, ours, theirs
    elif id(tree) not in ancestors:
        for key, child in items:
            options = [join(theirs, name) for name in _names(tree, key)]
            inner = next((name for name in options if name in known), options[0])
            yield from _pairs(child, tree, join(ours, key), inner, known, (*ancestors, id(tree)))


def _names(parent: Any, key: Any) -> tuple[str, ...]:
    if isinstance(parent, Sequence) and key in parent._names.split():
        return (f"layers.{int(key) + 1 if key.isdigit() else key}",)
    if isinstance(parent, list | tuple) and isinstance(key, int):
        return (str(key + 1),)
    return (str(key), *_FIELDS.get(key, ()))


def _laid_out(owner: Any, key: str, entries: Entries) -> Any:
    x = entries[key]
    if not isinstance(x, ARRAYS) or x.ndim < 2:
        return x
    if isinstance(owner, nn.Conv | nn.ConvTranspose):
        parent = key.rpartition(".")[0]
        is_crosscor = join(parent, "stride.1") in entries and join(parent, "groups") not in entries
        return x if is_crosscor else x[(..., *[slice(None, None, -1)] * (x.ndim - 2))]
    like_data = isinstance(owner, nn.Embedding | nn.EmbeddingBag) or key.endswith(("scale", "bias"))
    return x if like_data else x.T
