"""Sorts Python's values and modules by how much of them a guard can see."""

import dataclasses
import enum
import logging
import pathlib
import struct
import sys
import types

import numpy as np

from tinyflux.core import dtypes, host
from tinyflux.core.callers import is_library_file
from tinyflux.core.op import Op
from tinyflux.tree.structure import Node

VALUES = (int, float, complex, str, bytes, range, pathlib.PurePath, np.dtype, np.generic)
"""The types that are compared by value."""
SINGLETONS = (type(None), bool, enum.Enum, Op, logging.Logger, types.CodeType, types.GenericAlias)
"""Those that are compared by identity."""
ATOMS = (*VALUES, *SINGLETONS)
"""Those that a result may hold as they are."""

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")
_POINTER = struct.calcsize("P")


def can_be_live(x: host.NDArray) -> bool:
    """Whether a tensor can be made over the array, which a replay then reads where it lies."""
    return x.dtype in dtypes.ALL and host.can_share(x)


def is_record(value: object) -> bool:
    """Whether it is an instance of a dataclass, and no layer."""
    return dataclasses.is_dataclass(type(value)) and not isinstance(value, Node)


def is_plain(value: object) -> bool:
    """Whether it is made of strings, integers and the like, for which `==` says everything."""
    if type(value) in (tuple, frozenset):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return value is None or type(value) in (str, int, bytes) or isinstance(value, np.dtype)


def slots_of(kind: type) -> list[str]:
    return [
        name
        for owner in kind.__mro__
        if "__slots__" in vars(owner)
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def fields_of(value: object) -> list[str]:
    """The attributes that hold what Python stores in an object."""
    has_dict = isinstance(getattr(value, "__dict__", None), dict)
    return ["__dict__"] * has_dict + slots_of(type(value))


def has_hidden_state(kind: type) -> bool:
    """Whether its instances hold more than their fields, as those of compiled types do."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def is_harmless(kind: type) -> bool:
    """Whether it is tinyflux's own, or is hashed by value, and so by convention does not change."""
    return kind.__module__.startswith("tinyflux") or kind.__hash__ not in (None, object.__hash__)


def offers_an_array(value: object) -> bool:
    if any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS):
        return True
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return False
    return True


class Ownership:
    """Tells the user's code, which includes packages that use tinyflux, from libraries'."""

    def __init__(self, function: object) -> None:
        own = _package_of(function.__globals__) if type(function) is types.FunctionType else ""
        self._packages = {own} - {"tinyflux", *sys.stdlib_module_names}
        self._libraries: set[int] = set()

    def owns(self, namespace: dict[str, object]) -> bool:
        """Whether the module with these globals is the user's."""
        package, path = _package_of(namespace), namespace.get("__file__")
        if package in self._packages or package == "__main__":
            return True
        if package == "tinyflux" or id(namespace) in self._libraries:
            return False
        if not (is_library_file(path) if type(path) is str else package in sys.stdlib_module_names):
            return True
        if any(map(_is_from_tinyflux, tuple(namespace.values()))):
            self._packages.add(package)
            return True
        self._libraries.add(id(namespace))
        return False

    def owns_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return module is None or self.owns(vars(module))


def _package_of(namespace: dict[str, object]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_from_tinyflux(value: object) -> bool:
    if type(value) is types.ModuleType:
        return _package_of(vars(value)) == "tinyflux"
    is_definition = type(value) in (type, types.FunctionType)
    return is_definition and str(value.__module__).partition(".")[0] == "tinyflux"
