"""Tells the user's code from libraries', to say where something happened."""

import functools
import inspect
import sysconfig
from pathlib import Path

_LIBRARIES = (
    Path(__file__).parent.parent,
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")),
)


@functools.cache
def is_library_file(filename: str) -> bool:
    """Whether a source file is part of tinyflux, of Python or of an installed package."""
    path = Path(filename)
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or filename.startswith("<frozen") or any(map(path.is_relative_to, _LIBRARIES))


def user_line() -> str:
    """The innermost line of the user's code that is running, as "file:line"."""
    frame = inspect.currentframe()
    while frame and frame.f_back and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
