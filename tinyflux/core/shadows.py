"""The gradient buffers of one reverse pass.

A shadow mirrors a whole storage, so the gradient of a view is the same view of the shadow, and
aliases agree without any record of how they were taken. Shadows are made lazily. A first gradient
that already has the right layout is adopted as it is, and copied only if it has to be changed
while something else can still see it.
"""

import numpy as np

from tinyflux import _C
from tinyflux.core import dtypes
from tinyflux.core.copying import assign, cast, copy, deliver, evaluate, whole
from tinyflux.core.host import upload
from tinyflux.core.op import Derivative
from tinyflux.core.scatter import scatter
from tinyflux.core.tensor import Place, Tensor


class Shadows:
    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}
        """By storage id, a tensor that covers the shadow's storage and is referred to only here."""
        self._private: set[int] = set()
        """The shadows that are known to be safe to add into."""
        self._supplied: dict[int, Tensor] = {}
        """Memory of the user's that serves as a shadow."""

    def supply(self, place: Place, memory: Tensor, holds_gradient: bool) -> None:
        """Keeps the shadow of `place` in `memory`, which must mirror it and cover its storage."""
        key = place._id
        self._supplied[key] = memory
        self._private.add(key)
        if holds_gradient:
            self._buffers[key] = memory

    def add(self, place: Place, gradient: Derivative) -> None:
        key = place._id
        if key in self._buffers or not place._covers_storage:
            if place._may_repeat:
                self._add_repeating(place, gradient)
            else:
                deliver(gradient, self.writable(place), True)
        elif key in self._supplied:
            self._buffers[key] = memory = self._supplied[key]
            deliver(gradient, memory._storage.at(place), False)
        elif (
            type(gradient) is Tensor and gradient._mirrors(place) and gradient.dtype is place.dtype
        ):
            self._buffers[key] = gradient._storage.at(place)
        else:
            self._buffers[key] = buffer = _C.empty_like(place)
            deliver(gradient, buffer._storage.at(place), False)

    def release(self, place: Place) -> Tensor | None:
        """The gradient at `place`, or None for zero. Its storage's shadow is dropped."""
        buffer = self._buffers.pop(place._id, None)
        if buffer is None:
            return None
        self._private.discard(place._id)
        gradient = buffer._storage.at(place)
        return gradient if gradient.dtype is place.dtype else cast(gradient, place.dtype)

    def take(self, place: Place) -> Tensor | None:
        """The gradient at `place`, or None for zero. It is zero there afterwards."""
        if place._id not in self._buffers:
            return None
        if place._covers_storage and place._id not in self._supplied:
            return self.release(place)
        view = self.writable(place)
        gradient = copy(view) if view.dtype is place.dtype else cast(view, place.dtype)
        assign(view, 0)
        return gradient

    def clear(self, place: Place) -> None:
        """Makes the gradient at `place` zero."""
        if place._covers_storage and place._id not in self._supplied:
            self._buffers.pop(place._id, None)
            self._private.discard(place._id)
        elif place._id in self._buffers:
            assign(self.writable(place), 0)

    def holds(self, place: Place) -> bool:
        return place._id in self._buffers

    def writable(self, place: Place) -> Tensor:
        """The shadow at `place`, to be changed in place. Half precision is held in float32."""
        key = place._id
        buffer = self._buffers.get(key)
        if buffer is None or key not in self._private:
            dtype = dtypes.widened(place.dtype)
            if buffer is None:
                supplied = self._supplied.get(key)
                buffer = assign(_C.empty_mirror(place, dtype) if supplied is None else supplied, 0)
            elif buffer.dtype is not dtype or not _is_unshared(buffer):
                buffer = assign(_C.empty_mirror(place, dtype), whole(buffer._storage))
            self._buffers[key] = buffer
            self._private.add(key)
        return buffer._storage.at(place)

    def result(self, place: Place) -> Tensor:
        """The finished gradient at `place`, in memory that only its aliases' gradients share."""
        key = place._id
        buffer = self._buffers.get(key)
        if buffer is None:
            supplied = self._supplied.get(key)
            buffer = assign(
                _C.empty_mirror(place, place.dtype) if supplied is None else supplied, 0
            )
        if buffer.dtype is not place.dtype or not (key in self._private or _is_unshared(buffer)):
            buffer = assign(_C.empty_mirror(place, place.dtype), whole(buffer._storage))
        self._buffers[key] = buffer
        self._private.add(key)
        return buffer._storage.at(place)

    def _add_repeating(self, place: Place, gradient: Derivative) -> None:
        """Adds to a view that holds elements repeatedly: a broadcast, or sliding windows."""
        values, storage = evaluate(gradient, place), self.writable(place)._storage
        shape = [
            1 if stride == 0 else n for n, stride in zip(place.shape, place._strides, strict=True)
        ]
        collapsed = storage.view(shape, place._strides, place._offset)
        if not collapsed._may_repeat:
            return deliver(values, collapsed, True)
        grids = np.indices(place.shape, sparse=True)
        offsets = sum(grid * stride for grid, stride in zip(grids, place._strides, strict=True))
        index = upload(np.asarray(offsets + place._offset), place.device)
        scatter(whole(storage), [index], values, accumulate=True)


def _is_unshared(buffer: Tensor) -> bool:
    storage = buffer._storage
    return storage.views == 1 and not storage.aliases
