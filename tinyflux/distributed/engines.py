"""Starts collectives on a vector, in place: through MPI on the CPU, and through NCCL on a GPU.

Each gives a function that tells whether it has finished. Keep the vector alive until it has.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from tinyflux.backend import cuda
from tinyflux.backend.extras import require
from tinyflux.core.tensor import Tensor
from tinyflux.distributed.world import world

Done: TypeAlias = Callable[[], bool]


class Engine(Protocol):
    def all_reduce(self, vector: Tensor, op: str) -> Done:
        """`op` is "sum", "prod", "max" or "min". The vector is float32, float64 or int64."""

    def broadcast(self, vector: Tensor, root: int) -> Done: ...


def _address(vector: Tensor) -> int:
    return vector._storage.address + vector._offset * vector.dtype.itemsize


class _MPI:
    def all_reduce(self, vector: Tensor, op: str) -> Done:
        mpi = world.mpi
        operation = getattr(mpi, op.upper())
        return world.comm.Iallreduce(mpi.IN_PLACE, self._message(vector), operation).Test

    def broadcast(self, vector: Tensor, root: int) -> Done:
        return world.comm.Ibcast(self._message(vector), root).Test

    def _message(self, vector: Tensor) -> list[Any]:
        memory = world.mpi.buffer.fromaddress(_address(vector), vector.nbytes)
        return [memory, vector.dtype.char]


class _NCCL:
    """Works on a stream of its own, so that kernels launched meanwhile overlap with it."""

    def __init__(self, device: str) -> None:
        runtime = require("cupy.cuda", "nccl", "Communicating GPU tensors")
        self._nccl = nccl = require("cupy.cuda.nccl", "nccl", "Communicating GPU tensors")
        if not nccl.available:
            raise ImportError(
                "Communicating GPU tensors needs NCCL, which CuPy could not load. Install the "
                "'nccl' extra: run pip install \".[nccl]\" in a checkout of tinyflux."
            )
        self._gpu, self._device = cuda.opened[device], runtime.Device(cuda.index_of(device))
        with self._device:
            key = world.comm.bcast(nccl.get_unique_id() if world.rank == 0 else None)
            self._comm = nccl.NcclCommunicator(world.size, key, world.rank)
            self._stream = runtime.Stream(non_blocking=True)

    def all_reduce(self, vector: Tensor, op: str) -> Done:
        return self._start(self._comm.allReduce, vector, getattr(self._nccl, f"NCCL_{op.upper()}"))

    def broadcast(self, vector: Tensor, root: int) -> Done:
        return self._start(self._comm.broadcast, vector, root)

    def _start(self, collective: Callable[..., None], vector: Tensor, option: int) -> Done:
        self._gpu.order(self._gpu.stream, self._stream.ptr)  # after the kernels that fill it
        dtype = getattr(self._nccl, f"NCCL_{vector.dtype.name.upper()}")
        address = _address(vector)
        with self._device:
            collective(address, address, vector.size, dtype, option, self._stream.ptr)
            event = self._stream.record()
        return lambda: bool(event.done)


@functools.cache
def engine_for(device: str) -> Engine:
    """The first call for a GPU is collective."""
    return _MPI() if device == "cpu" else _NCCL(device)
