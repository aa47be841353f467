"""This module hashes what a task that was handed over as a function can reach: helpers, globals, closures and defaults.

Such a task has no file that could be watched: its script also holds the sweep, which may change freely. Only hashes
leave this module, since a global may hold a key. Equal values give equal hashes in every process.
"""

import argparse
import dataclasses
import datetime
import decimal
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import string
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import msgspec

from episweep.authoring.task import Task, has_fields
from episweep.sweep import typed
from episweep.sweep.imports import files_of, is_library, started_at

# Compiled code differs between versions of Python, so its hashes are compared only within one.
_CODE = f"/code-{sys.implementation.cache_tag}"
_LITERALS = (type(None), numbers.Number, decimal.Decimal, bytes, bytearray, range, slice, PurePath, datetime.timedelta)
_RECORDS = (SimpleNamespace, argparse.Namespace, string.Template, msgspec.Struct)
# These depend on the layout of lines, or on what else was compiled along with the function.
_LAYOUT = {"NOP", "NOT_TAKEN", "PUSH_NULL", "PRECALL", "EXTENDED_ARG"}
_SECRET_VARIABLE = re.compile(r"(^|_|API)(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_PYDANTIC = "__pydantic_fields__"
_MAX_DEPTH = 50
_MAX_PARTS = 50
# An attribute's name, or a subscript's value, after a variable: `("attribute", "prompt")` for `CONFIG.prompt`.
Step = tuple[str, Any]


def hashes_of(task: Task[Any]) -> dict[str, str]:
    """A hash for each thing that shapes the task's episodes, under a name that `shown` makes readable.

    Cases, inputs and the defaults of parameters are left out, because they enter the episodes' ids.
    """
    return _Hasher(task).hashes


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    """The names with another hash. A name that comes or goes changes the hash of whatever holds it."""
    return {name for name in old.keys() & new.keys() if old[name] != new[name]}


def shown(name: str) -> str:
    return name.partition("/")[0]


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class _Hasher:
    """This visits and hashes all that a task can reach."""

    def __init__(self, task: Task[Any]) -> None:
        self.hashes: dict[str, str] = {}
        self._home = getattr(inspect.unwrap(task.play), "__globals__", {})
        self._seen: dict[int, tuple[object, str]] = {}
        self._pending: deque[tuple[str, object]] = deque([(task.name, task.play)])
        self._pending.append((f"{task.name}.baselines", dict(task.baselines)))
        self._secrets = {value: name for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
        self._parameters: set[object] = set()
        with suppress(Exception):  # Bad annotations get their own message, later.
            self._add_parameters(task.params_type)
        named: dict[str, object] = {}
        while self._pending:
            name, value = self._pending.popleft()
            # A task, a class and a variable can have one name.
            while named.setdefault(name, value) is not value:
                name += "/other"
            if name not in self.hashes:
                if name.isidentifier():
                    # A variable is watched under its own name, also if the task has put its value into a log.
                    self._seen.pop(id(value), None)
                self.hashes[name] = self._hash(value, name, 0)

    def _add_parameters(self, kind: Any) -> None:
        if has_fields(kind) and kind not in self._parameters:
            self._parameters.add(kind)
            self._pending.append((kind.__name__, kind))
            for inner in typed.hints(kind).values():
                self._add_parameters(inner)

    def _hash(self, value: Any, name: str, depth: int) -> str:
        if isinstance(value, str):
            # A key that is replaced changes no result.
            return _digest("variable", self._secrets[value]) if value and value in self._secrets else _digest(value)
        if isinstance(value, float | datetime.datetime) and self._is_clock_reading(value):
            return "clock"
        if isinstance(value, enum.Enum):
            return _digest(value.name, self._hash(value.value, name, depth + 1))
        if isinstance(value, (*_LITERALS, datetime.date)):
            return _digest(value)
        if depth > _MAX_DEPTH:
            return "deep"
        if id(value) not in self._seen:
            # The object is held, so that no other can take its id.
            self._seen[id(value)] = value, "cycle"
            self._seen[id(value)] = value, _digest(*self._contents(value, name, depth + 1))
        return self._seen[id(value)][1]

    def _is_clock_reading(self, value: float | datetime.datetime) -> bool:
        """A script often notes when it began, for its logs."""
        with suppress(ValueError, OverflowError, OSError):
            return started_at() - 1 <= (value if isinstance(value, float) else value.timestamp()) <= time.time()
        return False

    def _contents(self, value: Any, name: str, depth: int) -> Sequence[object]:
        def each(*items: object) -> list[str]:
            return [self._hash(item, f"{name}/{at}", depth) for at, item in enumerate(items)]

        kind = type(value)
        if isinstance(value, FunctionType) and (value.__globals__ is self._home or _is_own(value.__module__)):
            return self._function(value, name)
        if isinstance(value, type):
            return self._class(value, name, depth) if _is_own(value.__module__) else [value.__qualname__]
        if isinstance(value, ModuleType):
            return _module(value.__name__)
        if isinstance(value, Task):
            return each(value.play)
        if isinstance(value, MethodType):
            return each(value.__func__, value.__self__)
        if isinstance(value, functools.partial):
            return each(value.func, value.args, value.keywords)
        if isinstance(value, property):
            return each(value.fget, value.fset)
        if isinstance(value, functools.cached_property):
            return each(value.func)
        if isinstance(value, staticmethod | classmethod):
            return each(value.__func__)
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, dict):
            return self._parts(value, name, depth)
        if isinstance(value, list | tuple | deque):
            return each(*value)
        if isinstance(value, set | frozenset):
            return sorted(self._hash(item, f"{name}/item", depth) for item in value)
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return each(wrapped)
        if _has_own_data(value):
            self._pending.append((kind.__name__, kind))
            return [kind.__name__, *self._parts(_attributes(value), name, depth)]
        if isinstance(value, Mapping | Set) and kind.__module__ in ("builtins", "collections", "omegaconf.dictconfig"):
            with suppress(Exception):  # OmegaConf raises for a value that is missing.
                return each(dict(value) if isinstance(value, Mapping) else set(value))
        return _library_object(value)

    def _parts(self, parts: Mapping[Any, Any], name: str, depth: int) -> list[str]:
        """A small mapping's values are hashed apart, so that a counter in it does not hide the prompt beside it."""
        keyed = {self._hash(key, f"{name}/key", depth): value for key, value in list(parts.items())}
        if depth > 1 or name.count("/") > 1 or len(keyed) > _MAX_PARTS:
            return [key + self._hash(keyed[key], f"{name}/{key}", depth) for key in sorted(keyed)]
        self._pending.extend((f"{name}/{key}", keyed[key]) for key in sorted(keyed))
        return sorted(keyed)

    def _class(self, kind: type, name: str, depth: int) -> list[object]:
        members = {}
        for key, member in vars(kind).items():
            if kind in self._parameters and (key in typed.hints(kind) or key == "__init__"):
                continue
            # Python's own entries hold line numbers and caches, and generated methods list the fields.
            is_written = isinstance(member, FunctionType) and member.__qualname__.startswith(kind.__qualname__)
            is_written = is_written and (key == "__post_init__" or kind not in self._parameters)
            if not re.fullmatch(r"_\w+_|_abc_impl", key) or (is_written and "annotate" not in key):
                members[key] = member
        bases = [self._hash(base, base.__name__, depth) for base in kind.__bases__]
        fields = [] if kind in self._parameters else list(getattr(kind, "__annotations__", ()))
        return [kind.__name__, bases, fields, self._parts(members, name, 1)]

    def _function(self, function: FunctionType, name: str) -> list[object]:
        code, scope = function.__code__, function.__globals__
        self.hashes[name + _CODE] = _code_digest(code)
        self._pending.append((f"{name}/defaults", (function.__defaults__, function.__kwdefaults__, function.__doc__)))
        self._pending.append((f"{name}/attributes", dict(vars(function))))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        prefix = "" if scope is self._home else f"{scope.get('__name__')}."
        for source, variable, steps in _uses(code):
            if source == "import":
                self.hashes[f"{variable}/import"] = _digest(*_module(variable))
            elif source == "global" and variable in scope:
                self._pending.append(_follow(prefix + variable, scope[variable], steps))
            elif source == "cell" and variable in cells:
                with suppress(ValueError):  # The variable has no value yet.
                    self._pending.append(_follow(_dotted(name, variable), cells[variable].cell_contents, steps))
        return ["function"]


def _is_own(module: str | None) -> bool:
    """Whether a module is the user's. Installed packages are not watched."""
    if not module or module.partition(".")[0] in ("episweep", *sys.stdlib_module_names):
        return False
    return module == "__main__" or not is_library(getattr(sys.modules.get(module), "__file__", None) or "")


def _module(name: str) -> list[object]:
    """A module that is used as a whole, or imported only later, counts by its files."""
    top = name.partition(".")[0]
    spec = PathFinder.find_spec(top) if top != "__main__" and _is_own(top) else None
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    files = files_of(Path(place).parent, top) if place and not is_library(place) else []
    return [name, *(hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files))]


def _library_object(value: Any) -> list[object]:
    """Arrays, tables and templates count by content. A client, a lock or a generator has none that would repeat."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if package == "numpy" and hasattr(value, "tolist"):
        return [value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest(), value.shape]
    if package == "pandas" and hasattr(value, "to_csv"):
        return [value.to_csv()]
    if package == "jinja2" and hasattr(value, "root_render_func"):
        return [_code_digest(value.root_render_func.__code__)]
    return [value.__name__ if inspect.isroutine(value) and hasattr(value, "__name__") else kind.__name__]


def _attributes(value: object) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return found | dict(getattr(value, "__dict__", {}))


def _follow(name: str, value: Any, steps: Sequence[Step]) -> tuple[str, Any]:
    """The part of a value that the code reads. A task that uses `args.prompt` does not depend on `args.seeds`."""
    for how, key in steps:
        if how == "item" and isinstance(value, dict) and key in value:
            name, value = f"{name}/{_digest(key)}", value[key]
        elif how == "attribute" and _has_own_data(value) and key in _attributes(value):
            name, value = _dotted(name, key), _attributes(value)[key]
        else:
            break
    return name, value


def _has_own_data(value: object) -> bool:
    """Whether the attributes of a module or an object are what the user has put there."""
    if isinstance(value, ModuleType):
        return _is_own(value.__name__)
    is_record = isinstance(value, _RECORDS) or dataclasses.is_dataclass(value) or hasattr(type(value), _PYDANTIC)
    return not isinstance(value, type) and (is_record or _is_own(type(value).__module__))


def _dotted(name: str, attribute: str) -> str:
    return f"{shown(name)}.{attribute}{name.removeprefix(shown(name))}"


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _LAYOUT]


def _uses(code: CodeType) -> Iterator[tuple[str, str, list[Step]]]:
    """Each read of a global or a closure's variable, with the attributes and keys that follow it; and each import."""
    instructions = _instructions(code)
    for at, each in enumerate(instructions):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            yield "global", each.argval, _steps(instructions, at + 1)
        elif each.opname in ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
            yield "cell", each.argval, _steps(instructions, at + 1)
        elif each.opname == "IMPORT_NAME" and each.argval:
            yield "import", each.argval, []
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _uses(inner)


def _steps(instructions: Sequence[dis.Instruction], at: int) -> list[Step]:
    first, second = instructions[at], instructions[min(at + 1, len(instructions) - 1)]
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return [("attribute", first.argval), *_steps(instructions, at + 1)]
    is_subscript = second.opname == "BINARY_SUBSCR" or (second.opname, second.argrepr) == ("BINARY_OP", "[]")
    if first.opname == "LOAD_CONST" and isinstance(first.argval, str) and is_subscript:
        return [("item", first.argval), *_steps(instructions, at + 2)]
    return []


def _code_digest(code: CodeType) -> str:
    """A hash of what the code does, whichever lines it stands on."""
    instructions, parts = _instructions(code), list[object]([code.co_varnames, code.co_argcount])
    for at, each in enumerate(instructions):
        argument = each.argval
        if each.opcode in (*dis.hasjrel, *dis.hasjabs):
            argument = sum(other.offset < argument for other in instructions)
        elif at + 1 < len(instructions) and instructions[at + 1].argval == "__firstlineno__":
            continue
        parts.append((each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), _constant(argument)))
    return _digest(*parts)


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return _code_digest(value)
    if isinstance(value, tuple):
        return [_constant(item) for item in value]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else value
