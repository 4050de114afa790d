"""Holding Ctrl-C back until the model is in a consistent state."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from tinyflux.compiler.compiled import Compiled
from tinyflux.optim.optimiser import update

_UPDATING = (update.__code__, Compiled.__call__.__code__)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers Ctrl-C after the block. A second one comes at once, unless an update is running."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = False

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal held
        if held and not any(f.f_code in _UPDATING for f, _ in traceback.walk_stack(frame)):
            held = False
            previous(number, frame)
        else:
            held = True

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            previous(signal.SIGINT, None)
