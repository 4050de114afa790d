"""Which devices there are, and what they hold."""

from typing import NamedTuple

from tinyflux import _C
from tinyflux.backend import cpu as cpu


def devices() -> list[str]:
    """The names of the devices that tensors can be put on."""
    return ["cpu"]


def resolve_device(device: str | None) -> str:
    """The full name of a device, ready for use. None means the CPU."""
    if device is None or device == "cpu":
        return "cpu"
    raise ValueError(f"there is no device {device!r}; the devices are {devices()}.")


def synchronize(device: str | None = None) -> None:
    """Waits until the work queued on `device`, or on every device in use, has finished."""
    _C.synchronize(resolve_device(device))


class MemoryStats(NamedTuple):
    """Bytes of one device's memory."""

    allocated: int
    """Held by live tensors."""
    peak: int
    """The most that has been allocated at once."""
    reserved: int
    """Taken from the system, including what is cached for reuse."""


def memory_stats(device: str | None = None, *, reset_peak: bool = False) -> MemoryStats:
    """How much memory tensors use on `device`. `reset_peak` then starts the peak afresh."""
    name = resolve_device(device)
    stats = MemoryStats(*_C.memory_stats(name))
    if reset_peak:
        _C.reset_peak(name)
    return stats


def empty_cache(device: str | None = None) -> None:
    """Gives the memory that is cached for reuse back to the system."""
    _C.empty_cache(resolve_device(device))
