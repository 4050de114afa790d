"""Finds the Python values that a call can depend on, and writes the checks that they still hold.

The walk starts from the arguments and the function. It goes through containers, objects, closures,
defaults, classes and the globals that code names, and stops at installed libraries.
"""

import collections
import contextvars
import enum
import functools
import logging
import pathlib
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinyflux import _C
from tinyflux.core import dtypes, host
from tinyflux.core.callers import is_library_file
from tinyflux.core.op import Op
from tinyflux.core.tensor import Tensor

_VALUES = (
    int,
    float,
    complex,
    str,
    bytes,
    range,
    frozenset,
    pathlib.PurePath,
    np.dtype,
    np.generic,
)
_OPAQUE = (type(None), bool, enum.Enum, Op, logging.Logger, types.CodeType, types.GenericAlias)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_CHECKS = 200_000

# The attributes that hold the state of things without a `__dict__` that says it all.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class TooManyValues(Exception):
    """Checking them all on each call would cost more than it could save."""


class Transparent:
    """Something that wraps a function, and whose other attributes make no difference to it."""

    __wrapped__: Callable[..., Any]


class Snapshot:
    """What is reachable from a call that is about to be made."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self.checks: list[tuple[str, int, object]] = []
        self.values: list[Any] = [args, options]
        """By register."""
        self.paths = ["args", "keywords"]
        self.tensors: dict[int, int] = {}
        """By storage id, the register of the first tensor over it."""
        self.arrays: list[int] = []
        """The registers of NumPy arrays that reach the function as they are, not as tensors."""
        self.generators: list[Any] = []
        self.iterators: list[str] = []
        self.names: set[str] = set()
        """Every global and attribute that the user's code mentions."""
        self.registers: dict[int, int] = {}
        """By `id()`, for values whose identity matters."""
        self._derived: set[int] = set()
        self._function = function
        self._pending = collections.deque([(0, True), (1, True)])
        self._load("load", 0, function, function, getattr(function, "__name__", "f"))
        self._visit_pending()

    def make_live(self, register: int) -> None:
        """Has a NumPy array checked, and read, as the tensor over it."""
        self._visit_array(register, True)
        self._visit_pending()

    def _visit_pending(self) -> None:
        while self._pending:
            self._visit(*self._pending.popleft())
            if len(self.checks) > _MOST_CHECKS:
                raise TooManyValues

    def add_check(self, kind: str, register: int, expected: object) -> None:
        self.checks.append((kind, register, expected))

    def first_change(self) -> str | None:
        """The path to something that is no longer the object that it was."""
        now = _C.Guards(self.checks).values(*self.values[:2])
        for register, (before, after) in enumerate(zip(self.values, now, strict=False)):
            same = before is after or register in self._derived
            if not same and not (
                isinstance(before, _VALUES) and type(after) is type(before) and after == before
            ):
                return self.paths[register]
        failure = _C.Guards(self.checks).first_failure(*self.values[:2])
        return (
            None
            if failure is None
            else self.paths[self.checks[min(failure, len(self.checks) - 1)][1]]
        )

    def _push(self, value: Any, path: str, is_argument: bool = False) -> int:
        self.values.append(value)
        self.paths.append(path)
        self._pending.append((len(self.values) - 1, is_argument))
        return len(self.values) - 1

    def _load(self, kind: str, register: int, key: object, value: Any, path: str) -> int:
        self.add_check(kind, register, key)
        return self._push(value, path)

    def _attribute(self, register: int, name: str) -> None:
        try:
            value = getattr(self.values[register], name)
        except (AttributeError, ValueError):  # An empty cell raises ValueError.
            value = _C.MISSING
        path = self.paths[register] + ("" if name in ("__dict__", "cell_contents") else f".{name}")
        self._load("attribute", register, name, value, path)

    def _derive(self, register: int, function: Callable[[Any], Any]) -> int:
        derived = self._load(
            "convert", register, function, function(self.values[register]), self.paths[register]
        )
        self._derived.add(derived)
        return derived

    def _visit(self, register: int, is_argument: bool) -> None:
        value = self.values[register]
        if value is _C.MISSING or isinstance(value, _OPAQUE):
            return self.add_check("same", register, value)
        if isinstance(value, _VALUES):
            return self.add_check("equal", register, value)
        if (
            type(value) is not tuple
            and (first := self.registers.setdefault(id(value), register)) != register
        ):
            return self.add_check("alias", register, first)
        if type(value) is Tensor:
            first = self.tensors.setdefault(value._id, register)
            like = (
                value._place(),
                value._readonly,
                value._storage.frozen,
                -1 if first == register else first,
            )
            return self.add_check("tensor", register, like)
        if isinstance(value, type | types.ModuleType):
            self.add_check("same", register, value)
            return self._visit_class(register) if isinstance(value, type) else None
        self.add_check("type", register, type(value))
        if isinstance(value, np.ndarray):
            self._visit_array(register, is_argument)
        elif isinstance(value, list | tuple | dict):
            self._visit_container(register, is_argument)
        elif isinstance(value, types.FunctionType):
            self._visit_function(register)
        else:
            self._visit_object(register)

    def _visit_array(self, register: int, is_argument: bool) -> None:
        array = self.values[register]
        if is_argument and can_be_live(array):
            self.add_check("holds", register, can_be_live)
            self._derive(register, host.share)
        else:
            self.arrays.append(register)

    def _visit_container(self, register: int, is_argument: bool) -> None:
        value, path = self.values[register], self.paths[register]
        if isinstance(value, dict):
            self.add_check("keys", register, tuple(dict.keys(value)))
            for key, item in dict.items(value):
                self._push(
                    item,
                    f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]",
                    is_argument,
                )
        else:
            self.add_check("items", register, len(value))
            for i, item in enumerate(value):
                self._push(item, f"{path}[{i}]", is_argument)

    def _visit_function(self, register: int) -> None:
        function = self.values[register]
        self._attribute(register, "__code__")
        # What a library's function closes over came from its caller, as a schedule's rate does.
        if function.__closure__:
            self._attribute(register, "__closure__")
            cells, _ = self._pending.pop()
            self.add_check("items", cells, len(function.__closure__))
            for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
                self._push(cell, name)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._attribute(register, name)
        if vars(function):
            self._attribute(register, "__dict__")
        if function is self._function or not is_library_file(function.__code__.co_filename):
            names = sorted(set(_names_in(function.__code__)))
            self.names.update(names)
            self._visit_namespace(function.__globals__, names, "", set())

    def _visit_namespace(
        self, namespace: dict[str, Any], names: list[str], prefix: str, seen: set[int]
    ) -> None:
        seen.add(id(namespace))
        register = len(self.values)
        self._load("load", 0, namespace, namespace, prefix)
        self._pending.pop()
        for name in names:
            if name in namespace:
                self._load("lookup", register, name, value := namespace[name], prefix + name)
                is_users = isinstance(value, types.ModuleType) and not _is_library(value)
                if is_users and id(vars(value)) not in seen:
                    self._visit_namespace(vars(value), names, f"{prefix}{name}.", seen)

    def _visit_class(self, register: int) -> None:
        for owner in self.values[register].__mro__:
            if _is_library(sys.modules.get(owner.__module__)):
                continue
            for name, member in vars(owner).items():
                if (
                    name.startswith("__") and not isinstance(member, types.FunctionType)
                ) or name in _CONSTRUCTION:
                    continue
                if isinstance(member, staticmethod | classmethod):
                    self._load("load", 0, member, member, f"{owner.__name__}.{name}")
                else:
                    self._attribute(register, name)

    def _visit_object(self, register: int) -> None:
        value = self.values[register]
        if isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, Iterator):
            self.iterators.append(self.paths[register])
        elif isinstance(value, set | bytearray | collections.deque):
            self._derive(register, tuple)
        elif isinstance(value, contextvars.ContextVar):
            self._derive(register, lambda variable: variable.get(None))
        elif isinstance(value, types.BuiltinFunctionType) and not isinstance(
            value.__self__, types.ModuleType
        ):
            self._attribute(register, "__name__")
            self._attribute(register, "__self__")
        elif isinstance(value, Transparent):
            self._attribute(register, "__wrapped__")
        elif names := _PARTS.get(type(value)) or _fields_of(value):
            for name in names:
                self._attribute(register, name)
            if id(kind := type(value)) not in self.registers and not _is_library(
                sys.modules.get(kind.__module__)
            ):
                self._load("load", 0, kind, kind, kind.__name__)
        else:
            self.add_check("same", register, value)


_CONSTRUCTION = ("__init__", "__post_init__", "__repr__", "__eq__", "_abc_impl")


def can_be_live(array: host.NDArray) -> bool:
    """Whether a tensor can be made over the array, which a replay then reads where it lies."""
    return array.dtype in dtypes.ALL and host.can_share(array)


def _is_library(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    path = getattr(module, "__file__", None)
    return module.__name__ in sys.builtin_module_names if path is None else is_library_file(path)


def _fields_of(value: object) -> list[str]:
    names = ["__dict__"] if isinstance(getattr(value, "__dict__", None), dict) else []
    for owner in type(value).__mro__:
        if "__slots__" in vars(owner):
            names += [
                name
                for name, member in vars(owner).items()
                if isinstance(member, types.MemberDescriptorType)
            ]
    return names


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
