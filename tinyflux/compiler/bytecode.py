"""What a function's code mentions, and roughly what it does with it."""

import builtins
import dis
import functools
import types
from typing import NamedTuple

import numpy as np

_LAYOUT = {"shape", "ndim", "size", "dtype"}
_VIEWS = {"T", "reshape", "transpose", "ravel"}
_READERS = {name for name in dir(np.ndarray) if name[0] != "_"} - _LAYOUT - _VIEWS
_HOST_FUNCTIONS = {"np", "numpy", "math", *vars(builtins)} - {"len", "isinstance"}
_REFLECTION = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir"}
_IDLE = {"NOP", "RESUME", "EXTENDED_ARG", "KW_NAMES", "NOT_TAKEN", "COPY_FREE_VARS", "MAKE_CELL"}
_DATA_ERRORS = {"IndexError", "LookupError", "ValueError", "LinAlgError", "Exception"}
_VARIABLE = object()
LOCAL = "local "
"""What the name of a local variable starts with."""


class Mentions:
    """A value is known by the end of the expression that gives it: `w` for `self.w` or `d["w"]`."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """Every global and attribute."""
        self.globals: set[str] = set()
        self.imports: set[str] = set()
        self.assigned: set[str] = set()
        """The attributes that are set."""
        self.operands: set[str] = set()
        """What is used in arithmetic, or as an index."""
        self.calls: set[tuple[str, str]] = set()
        """Each function that is not Python's or NumPy's, with each of its arguments."""
        self.inspected: set[str] = set()
        """What is used in any other way."""
        self.inspected_parameters: set[str] = set()
        self.reflected: set[str] = set()
        """What has attributes looked up by computed names."""
        self.catching: set[types.CodeType] = set()
        """The code that catches an error of a kind that a tensor's values can cause."""

    def update(self, other: "Mentions") -> None:
        for name, found in vars(other).items():
            vars(self)[name] |= found


@functools.lru_cache(maxsize=1024)
def mentions_in(code: types.CodeType) -> Mentions:
    """Those of the code and of the functions defined in it. The result must not be changed."""
    mentions, stack = Mentions(), list[_Expression]()
    mentions.names.update(code.co_names)
    catches = "suppress" in code.co_names
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}

    def settle(names: set[str]) -> None:
        found = {x for x in names & parameters if not mentions.inspected.isdisjoint((x, LOCAL + x))}
        mentions.inspected_parameters |= found
        parameters.difference_update(names)

    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")):
            mentions.globals.add(instruction.argval)
        elif name == "IMPORT_NAME":
            mentions.imports.add(instruction.argval)
        elif name == "STORE_ATTR":
            mentions.assigned.add(instruction.argval)
        catches |= name.endswith("EXC_MATCH")
        if name not in _IDLE:
            _follow(instruction, stack, mentions)
        if name == "STORE_FAST":  # From here on it is not what the caller gave.
            settle({instruction.argval})
    if catches and not _DATA_ERRORS.isdisjoint(code.co_names):
        mentions.catching.add(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            mentions.update(mentions_in(constant))
    settle(set(parameters))
    return mentions


class _Expression(NamedTuple):
    start: str = ""
    end: str = ""
    constant: object = _VARIABLE


def _follow(instruction: dis.Instruction, stack: list[_Expression], mentions: Mentions) -> None:
    """Applies an instruction to a model of the stack, in which jumps are never taken."""
    name, argument = instruction.opname, instruction.argval
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    is_attribute = name in ("LOAD_ATTR", "LOAD_METHOD")
    if name.startswith(("LOAD_", "PUSH_NULL")) and not is_attribute:
        stack += [_loaded(name, argument)] * effect
        return
    count = max(1 - effect, 1)
    used = [stack.pop() if stack else _Expression() for _ in range(count)][::-1]
    first, last, result = used[0], used[-1], _Expression()
    ends = {x.end for x in used if x.constant is _VARIABLE}
    if is_attribute:
        result = _Expression(first.start, first.end if argument in _VIEWS else argument)
        if argument == "__dict__":
            mentions.reflected |= ends
        if argument in _READERS:
            mentions.inspected |= ends
    elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or instruction.argrepr == "[]":
        key = last.constant
        result = _Expression(first.start, key if type(key) is str else f"{first.end}[{key!r}]")
        if type(key) is not str:
            mentions.inspected.add(first.end)
        mentions.operands.add(last.end)
    elif name.startswith(("BINARY_", "INPLACE_", "UNARY_NEGATIVE")):
        result = _Expression("", *ends) if len(ends) == 1 else result  # as NumPy would compute it
        mentions.operands |= ends
    elif name.startswith(("CALL", "PRECALL")):
        callee = next((x for x in used if x.start or x.end), result)
        if callee.start in _REFLECTION:
            mentions.reflected |= ends
        if callee.start in _HOST_FUNCTIONS:
            mentions.inspected |= ends
        else:
            mentions.calls |= {(callee.end, end) for end in ends}
    elif name != "IS_OP" and not name.endswith("_NONE"):
        mentions.inspected |= ends
    stack += [result] * (count + effect)


def _loaded(name: str, argument: object) -> _Expression:
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return _Expression(constant=argument)
    if type(argument) is not str or name == "LOAD_CLOSURE":
        return _Expression()
    return _Expression(argument, LOCAL + argument if "FAST" in name else argument)
