"""Lets `pickle` and `copy.deepcopy` copy tensors, keeping ties and freezing."""

import copyreg
from collections.abc import Sequence
from typing import Any

from tinyflux import _C
from tinyflux.core import copying, host
from tinyflux.core.tensor import Tensor
from tinyflux.ops.conversion import tensor
from tinyflux.tree.identity import is_frozen, set_frozen


def _reduce_tensor(x: Tensor) -> tuple[Any, ...]:
    """Views of all of a storage are pickled through it, which keeps their ties."""
    if x._covers_storage:
        return _view_of, (x._storage, x.shape, x._strides)
    return _from_values, (host.download(x), x.device, is_frozen(x))


def _reduce_storage(storage: _C.Storage) -> tuple[Any, ...]:
    x = copying.whole(storage)
    return _storage_from_values, (host.download(x), x.device, is_frozen(x))


def _view_of(storage: _C.Storage, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return storage.view(shape, strides, 0)


def _from_values(values: host.NDArray, device: str, frozen: bool) -> Tensor:
    x = tensor(values, device=device)
    set_frozen(x, frozen)
    return x


def _storage_from_values(values: host.NDArray, device: str, frozen: bool) -> _C.Storage:
    return _from_values(values, device, frozen)._storage


def _deep_copy(x: Tensor, memo: dict[Any, Any]) -> Tensor:
    """An ordinary op, so that a copy made during a differentiation carries its gradient."""
    if x._covers_storage:
        key = "storage", x._id
        if key not in memo:
            memo[key] = copying.copy(x)._storage
        result = memo[key].at(x)
    else:
        result = copying.copy(x)
    set_frozen(result, is_frozen(x))
    return result


Tensor.__deepcopy__ = _deep_copy  # type: ignore[attr-defined]
copyreg.pickle(Tensor, _reduce_tensor)
copyreg.pickle(_C.Storage, _reduce_storage)
