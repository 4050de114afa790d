"""Finds the Python values that a call can depend on, and writes the checks that they still hold.

The walk starts from the arguments and the function. It goes through containers, objects, closures,
defaults, classes and the globals that code names, and stops at installed libraries.
"""

import array
import collections
import contextvars
import dis
import enum
import functools
import gc
import logging
import os
import pathlib
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, MappingView, Set
from typing import Any, NamedTuple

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
ATOMS = _VALUES + _OPAQUE
"""The types that are not looked into."""
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_COLLECTIONS = (set, bytearray, collections.deque, array.array, MappingView)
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
        self._classes: set[tuple[type, bool]] = set()
        self._modules: list[tuple[types.ModuleType, set[str]]] = []
        """The user's own, each with the names that have been looked for in it."""
        self._function = function
        self._pending = collections.deque([(0, True), (1, True)])
        self._load("load", 0, function, function, getattr(function, "__name__", "f"))
        self._visit_pending()

    def make_live(self, register: int) -> None:
        """Has a NumPy array checked, and read, as the tensor over it."""
        self._visit_array(register, True)
        self._visit_pending()

    def pin_what_is_held_by(self, holders: Iterable[object]) -> None:
        """Requires the very objects, not just equal ones, that `holders` refer to.

        A replay calls the host functions that were recorded, with whatever they closed over.
        """
        pending, seen = list(holders), set()
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen.add(id(value))
            register = self.registers.get(id(value))
            if register is None and type(value) is Tensor:
                register = self.tensors.get(value._id)
            if register is not None:
                self.add_check("same", register, self.values[register])
            elif isinstance(value, types.FunctionType):  # Globals are looked up on each call.
                pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            elif isinstance(value, np.ndarray):
                pending.append(value.base)
            elif not isinstance(value, type | types.ModuleType | types.FrameType):
                pending += gc.get_referents(value)

    def _visit_pending(self) -> None:
        while self._pending:
            self._visit(*self._pending.popleft())
            if len(self.checks) > _MOST_CHECKS:
                raise TooManyValues
            if not self._pending:
                self._visit_modules()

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
        if isinstance(value, type):
            self._visit_class(value, constructed=True)
            return self.add_check("same", register, value)
        if isinstance(value, types.ModuleType):
            if not _is_library(value):
                self._modules.append((value, set()))
            return self.add_check("same", register, value)
        self.add_check("type", register, type(value))
        if isinstance(value, np.ndarray):
            self._visit_array(register, is_argument)
        elif isinstance(value, list | tuple | dict):
            self._visit_container(register, is_argument)
            if type(value) not in (list, tuple, dict):
                self._visit_fields(register, _fields_of(value))
        elif isinstance(value, types.FunctionType):
            self._visit_function(register)
        else:
            self._visit_object(register)

    def _visit_array(self, register: int, is_argument: bool) -> None:
        if is_argument and can_be_live(self.values[register]):
            self.add_check("holds", register, can_be_live)
            self._derive(register, host.share)
        else:
            self.arrays.append(register)

    def _visit_container(self, register: int, is_argument: bool) -> None:
        value, path = self.values[register], self.paths[register]
        if isinstance(value, collections.OrderedDict):  # It has an order of its own.
            self._derive(register, tuple)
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
            names = _names_in(function.__code__)
            self.names |= names.all
            self._look_up(function.__globals__, names.globals, "")
            self._look_up(sys.modules, names.imports & sys.modules.keys(), "")
            if not names.all.isdisjoint(("environ", "getenv")):
                self._load("load", 0, os.environ, os.environ, "os.environ")

    def _visit_modules(self) -> None:
        """Any function may have been handed any module, so each is searched for every name."""
        for module, searched in self._modules:
            found = (self.names - searched) & vars(module).keys()
            self._look_up(vars(module), found, f"{module.__name__}.")
            searched |= found

    def _look_up(self, namespace: dict[str, Any], names: Set[str], prefix: str) -> None:
        if names:
            register = self._load("load", 0, namespace, namespace, prefix)
            self._pending.pop()
            for name in sorted(names):
                self._load("lookup", register, name, namespace.get(name, _C.MISSING), prefix + name)

    def _visit_class(self, kind: type, constructed: bool) -> None:
        """Constructors count only for a class that code can name, and so call."""
        if (kind, constructed) in self._classes:
            return
        self._classes.add((kind, constructed))
        owners = [c for c in kind.__mro__ if not _is_library(sys.modules.get(c.__module__))]
        if not owners:
            return
        register = self._load("load", 0, kind, kind, kind.__name__)
        self._pending.pop()
        seen = {"_abc_impl"}
        for owner in owners:
            for name, member in vars(owner).items():
                is_method = isinstance(member, types.FunctionType | staticmethod | classmethod)
                if name == "__repr__" or (name in _CONSTRUCTORS and not constructed):
                    continue
                if name not in seen and not isinstance(member, classmethod):
                    if is_method or not name.startswith("__"):
                        self._attribute(register, name)
                elif is_method or isinstance(member, property):  # `super()` can reach it.
                    self._load("load", 0, member, member, f"{owner.__name__}.{name}")
                seen.add(name)

    def _visit_fields(self, register: int, names: Iterable[str]) -> None:
        for name in names:
            self._attribute(register, name)
        self._visit_class(type(self.values[register]), constructed=False)

    def _visit_object(self, register: int) -> None:
        value = self.values[register]
        if isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, Iterator):
            self.iterators.append(self.paths[register])
        elif isinstance(value, _COLLECTIONS):
            self._derive(register, tuple)
        elif isinstance(value, types.MappingProxyType):
            self._derive(register, dict)
        elif isinstance(value, weakref.ref):
            self._derive(register, lambda reference: reference())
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
            self._visit_fields(register, names)
        else:
            self._visit_fields(register, ())
            self.add_check("same", register, value)
            if isinstance(value, types.BuiltinFunctionType):
                self.names.add(value.__name__)  # It may have been imported under another.


_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


def can_be_live(x: host.NDArray) -> bool:
    """Whether a tensor can be made over the array, which a replay then reads where it lies."""
    return x.dtype in dtypes.ALL and host.can_share(x)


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


class _Names(NamedTuple):
    all: set[str]
    globals: set[str]
    imports: set[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    names = _Names(set(code.co_names), set(), set())
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")):
            names.globals.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.imports.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(names, _names_in(constant), strict=True):
                own |= inner
    return names
