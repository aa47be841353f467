"""Stores the exception of a step as JSON, and builds it again for a replay. No pickle: a run is data, not code."""

import base64
import builtins
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

_BYTES = "$bytes"
_MOST_CHARACTERS = 1 << 20
_MAX_NESTING = 8


class _Stored(msgspec.Struct):
    """`classes` has the module and the name of its class, and then of each base. Attributes that are no data go."""

    classes: list[tuple[str, str]]
    text: str
    args: list[Any] | None
    attributes: dict[str, Any]


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip().removeprefix("episweep.errors.")


def dump(error: Exception, hide_keys: Callable[[str], str]) -> str:
    def data(value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            return hide_keys(value[:_MOST_CHARACTERS])
        if isinstance(value, bytes):
            text = hide_keys(value[:_MOST_CHARACTERS].decode("latin-1"))
            return {_BYTES: base64.b64encode(text.encode("latin-1", "replace")).decode()}
        if value is None or type(value) in (bool, int, float):
            return value
        if depth < _MAX_NESTING and isinstance(value, list | tuple):
            return [data(item, depth + 1) for item in value]
        if depth < _MAX_NESTING and isinstance(value, dict):
            return {hide_keys(str(key)): data(item, depth + 1) for key, item in value.items()}
        raise TypeError

    classes = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    stored = _Stored(classes, data(str(error)), None, {})
    with suppress(TypeError):
        # An OSError has its file's name there, and not in `args`.
        stored.args = data(OSError.__reduce__(error)[1] if isinstance(error, OSError) else error.args)
    for name, value in vars(error).items():
        with suppress(TypeError):
            stored.attributes[name] = data(value)
    return msgspec.json.encode(stored).decode()


def rebuild(text: str, scope: Mapping[str, Any]) -> Exception:
    """`scope` has the globals of the task, whose module is named after its path and so may have another name now."""
    stored = msgspec.json.decode(text, type=_Stored)
    kind = next((found for module, name in stored.classes if (found := _find(module, name, scope))), Exception)
    name = stored.classes[0][1].rpartition(".")[2]
    error = _build(kind, stored)
    with suppress(Exception):
        if str(error) == stored.text and kind.__name__ == name:
            return error
    return _build(type(name, (kind,), {"__str__": lambda _: stored.text, "__module__": kind.__module__}), stored)


def _find(module: str, name: str, scope: Mapping[str, Any]) -> type[Exception] | None:
    first, *rest = name.split(".")
    found = getattr(sys.modules[module], first, None) if module in sys.modules else scope.get(first)
    for part in rest:
        found = getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def _build(kind: type[Exception], stored: _Stored) -> Exception:
    """A class's own constructor may take other arguments than those that it keeps, so only a built-in one runs."""
    args = _values(stored.args) if stored.args is not None else [stored.text]
    base = next(each for each in kind.__mro__ if getattr(builtins, each.__name__, None) is each)
    try:
        error: Exception = base.__new__(kind, *args)
        base.__init__(error, *args)
    except TypeError:
        return Exception(stored.text)
    vars(error).update(_values(stored.attributes))
    return error


def _values(data: Any) -> Any:
    if isinstance(data, list):
        return [_values(item) for item in data]
    if isinstance(data, dict):
        return base64.b64decode(data[_BYTES]) if _BYTES in data else {key: _values(v) for key, v in data.items()}
    return data
