"""Finds the lines of Python outside minidl that run during a recording, and the names that those lines mention."""

from __future__ import annotations

import dis
import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias

from minidl.backend.core import recording

Line: TypeAlias = tuple[str, int]  # A file's name, and a line's number.

_LIBRARIES = {"numpy", "ml_dtypes", "pycuda", "cuda", "nvmath", "llvmlite", "mpi4py"}
_REFLECTIVE = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "getmembers", "__getattribute__", "format"}
_LAYOUT = ("shape", "ndim", "size", "dtype")
_ALL, _NOTHING = object(), object()


class Origin(enum.Enum):
    """Who wrote a module. A library's code counts only where the user's code calls it."""

    MINIDL, LIBRARY, USER = range(3)


@functools.cache
def origin(module: str | None) -> Origin:
    """Who wrote the module of this name."""
    package = str(module).partition(".")[0]
    if package == "minidl":
        return Origin.MINIDL
    path = getattr(sys.modules.get(package), "__file__", None) or dis.__file__
    standard = package in sys.stdlib_module_names and path.startswith(dis.__file__.removesuffix("dis.py"))
    built_in = package in sys.stdlib_module_names and not path.endswith(".py")
    library = standard or built_in or package in _LIBRARIES or package.startswith("namedtuple_")
    return Origin.LIBRARY if library else Origin.USER


class Ran(NamedTuple):
    """Code that ran, and which of its lines. `caller` is the user's line that led to an installed package's code."""

    code: CodeType
    scope: dict[str, Any]
    lines: set[int]
    caller: Line | None


class Watcher:
    """Watches one thread through Python's trace hook, or beside a debugger or coverage tool through its profile hook.

    Attributes:
        line: The latest of the user's lines to start.
        complete: Whether the hook saw everything. A debugger can remove or suspend it.
    """

    def __init__(self) -> None:
        self.ran: dict[int, Ran] = {}  # By the code's id.
        self.line: Line | None = None
        self.complete = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block."""
        spare = sys.gettrace() is not None and sys.getprofile() is None
        hooks: Any = (sys.getprofile, sys.setprofile) if spare else (sys.gettrace, sys.settrace)
        installed, install = hooks
        previous, by_line, called = installed(), sys.gettrace() is None, False

        def hook(frame: FrameType, event: Any, argument: Any) -> Any:
            nonlocal called
            called, follower = True, None
            if event == "call" and origin(frame.f_globals.get("__name__")) is not Origin.MINIDL:
                follower = self._enter(frame, by_line)
            if previous is not None:
                follower = previous(frame, event, argument)
                install(hook)  # A tracer written in C puts itself back when it is called.
            return follower

        install(hook)
        try:
            yield
        finally:
            if installed() is hook:
                install(previous)
                self.complete = called

    def _enter(self, frame: FrameType, by_line: bool) -> Any:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        asked_for = origin(module) is Origin.USER
        users = asked_for and not (self.line and "-packages" in code.co_filename)
        asked_for = asked_for or (frame.f_back is not None and id(frame.f_back.f_code) in self.ran)
        if not asked_for or recording.current.recorder is None or str(module).startswith("importlib"):
            return None
        ran = self.ran.setdefault(id(code), Ran(code, frame.f_globals, set(), None if users else self.line))

        def follow(frame: FrameType, *_: Any) -> Any:
            ran.lines.add(frame.f_lineno)
            if users:
                self.line = code.co_filename, frame.f_lineno
            return follow

        if not by_line:
            ran.lines.update(_mentions(code))
        return follow(frame)

    def ran_only_what(self, other: Watcher) -> bool:
        """Whether `other` saw every line that this one did."""
        seen = {(ran.code, line) for ran in other.ran.values() for line in ran.lines}
        return all((ran.code, line) in seen for ran in self.ran.values() for line in ran.lines)


class Names:
    """The variables, attributes and keys on the lines that ran. It is not known which object each belongs to.

    Attributes:
        lines: The first of the user's lines that mentions each name.
        scopes: Each global variable and imported module: the dict that holds it, and its name there.
        optional: The names that a line asks for with `getattr` or `hasattr`, so that their absence matters too.
        tested: The names on the user's lines that call `isinstance`.
        reflective: Whether a line may read attributes that it does not spell out.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.lines: dict[Any, Line] = {}
        self.scopes: list[tuple[dict[str, Any], str, Line]] = []
        self.optional: set[str] = set()
        self.tested: dict[Any, Line] = {}
        self.reflective = False
        self._variables: set[str] = set()  # Unlike an attribute, a variable is read only by its name.
        self._keys: dict[Any, dict[Any, None]] = defaultdict(dict)
        for code, scope, numbers, caller in watcher.ran.values():
            mentions = _mentions(code)
            module = scope.get("__name__")
            reflects = origin(module) is Origin.USER or module in ("dataclasses", "copy")
            for number in sorted(numbers & mentions.keys()):
                line = caller or (code.co_filename, number)
                called = {name for _, name, _ in mentions[number]} if caller is None else set()
                for operation, name, key in mentions[number]:
                    if operation == "LOAD_CONST" and called & {"getattr", "hasattr"}:
                        self.optional.add(name)
                    if "isinstance" in called:
                        self.tested.setdefault(name, line)
                    self.lines.setdefault(name, line)
                    self._keys[name][key] = None
                    self.reflective |= reflects and operation == "reflect"
                    if operation.endswith(("_GLOBAL", "_NAME")) and operation != "IMPORT_NAME":
                        self.scopes.append((scope, name, line))
                        self._variables.add(name)
                    elif operation == "LOAD_DEREF":
                        self._variables.add(name)
                    elif operation == "IMPORT_NAME":
                        relative = f"{scope.get('__package__')}.{name}".rstrip(".")
                        modules = {name, name.partition(".")[0], relative} & sys.modules.keys()
                        self.scopes += [(sys.modules, one, line) for one in sorted(modules)]

    def keys(self, name: Any) -> list[Any] | None:
        """The constant keys with which the value of this name is indexed; None if it is used in any other way.

        The list is empty if only its length or layout is read.
        """
        keys = self._keys.get(name, {_ALL: None})
        mixed = _NOTHING in keys and len(keys) > 1
        return (
            None
            if _ALL in keys or mixed or (self.reflective and name not in self._variables)
            else [key for key in keys if key is not _NOTHING]
        )


@functools.lru_cache(maxsize=4096)
def _mentions(code: CodeType) -> dict[int, list[tuple[str, Any, Any]]]:
    """For each line, every use of a name: the operation, the name, and the key that is taken from its value."""
    ignored = ("EXTENDED_ARG", "LOAD_CLOSURE", "MAKE_CELL", "PUSH_NULL")
    instructions = [one for one in dis.get_instructions(code) if one.opname not in ignored]
    found: dict[int, list[tuple[str, Any, Any]]] = defaultdict(list)
    for place, one in enumerate(instructions):
        line = (one.positions and one.positions.lineno) or code.co_firstlineno
        following = instructions[place + 1 : place + 7]
        if one.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree):
            *others, name = one.argval if isinstance(one.argval, tuple) else [one.argval]
            found[line] += [(one.opname, other, _ALL) for other in others]
            called = bool(following) and following[0].opname.endswith("CALL")
            measured = called and not others and instructions[place - 1].argval == "len"
            found[line].append((one.opname, name, _NOTHING if measured else _key_taken(following)))
            if name in _REFLECTIVE and not (name.endswith("attr") and _names_a_constant(following)):
                found[line].append(("reflect", name, _ALL))
        elif one.opname == "MATCH_CLASS":
            found[line].append(("reflect", "__match_args__", _ALL))
        elif one.opname == "LOAD_CONST" and isinstance(one.argval, str):
            looks_up = bool(following) and _is_subscript(following[0])
            found[line].append((one.opname, one.argval, _key_taken(following[1:]) if looks_up else _ALL))
    return dict(found)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname.endswith("_SUBSCR") or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _key_taken(following: list[dis.Instruction]) -> Any:
    """The constant in `value["key"]` or `value.get("key")`, given the instructions after the value's."""
    if len(following) < 3:
        return _ALL
    first, second, third = following[:3]
    if first.opname == "LOAD_CONST" and isinstance(first.argval, str) and _is_subscript(second):
        return first.argval
    if first.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return _ALL
    if first.argval == "get" and _names_a_constant([second, third, *following[3:4]]) and second.opname == "LOAD_CONST":
        return second.argval
    return _NOTHING if first.argval in _LAYOUT else _ALL


def _names_a_constant(arguments: list[dis.Instruction]) -> bool:
    """Whether a call's first constant is a whole argument, followed by at most one constant."""
    for place, one in enumerate(arguments):
        if one.opname == "LOAD_CONST":
            rest = [later.opname.endswith("CALL") for later in arguments[place + 1 : place + 3]]
            default = rest[1:] == [True] and arguments[place + 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            return isinstance(one.argval, str) and (rest[:1] == [True] or default)
        if not one.opname.startswith("LOAD_") or one.opname.startswith("LOAD_FAST_LOAD"):
            break
    return False
