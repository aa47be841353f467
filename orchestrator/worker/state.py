"""Notices when a step changes its episode's state. A replay skips the step, and so would leave that state stale.

The state is what the step's function holds (its arguments, its object and its closure), and the temporary files that
the episode has made. What all episodes share is left out, since a replay does not rebuild that anyway.
"""

import io
import os
import random
import sqlite3
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from episweep.worker.waits import is_third_party

# A change beyond this many values from one variable, or this many files, goes unseen.
_MOST_VALUES, _MOST_FILES = 5000, 2000
_ATOMS = (str, bytes, int, float, complex, bool, type(None), PurePath)
# Connections, locks and logs change with every use, and a task's results do not depend on how.
_PLUMBING = frozenset(
    {"_asyncio", "_thread", "aiohttp", "anthropic", "anyio", "asyncio", "botocore", "concurrent", "google"}
    | {"http", "httpcore", "httpx", "logging", "openai", "requests", "socket", "ssl", "threading", "urllib3", "uvloop"}
)
_OWN_PLUMBING = ("episweep.worker", "episweep.sandbox", "episweep.authoring.endpoint")
# Where the paths of an episode's temporary files and folders are noted. It is None within a step.
temporary: ContextVar[list[str] | None] = ContextVar("temporary", default=None)


@cache
def watch_temporary_files() -> None:
    def note(event: str, args: tuple[Any, ...]) -> None:
        if event.startswith("tempfile.mk") and (paths := temporary.get()) is not None:
            paths.append(os.fsdecode(args[0]))

    sys.addaudithook(note)


def variables(function: Any, args: Iterable[Any] = ()) -> dict[str, Any]:
    """What a function holds, by the name that a message gives it."""
    found = {f"its argument {number}": value for number, value in enumerate(args, 1)}
    if isinstance(function, partial):
        return variables(function.func, [*function.args, *function.keywords.values(), *args])
    if isinstance(function, types.FunctionType):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                found[f"`{name}`"] = cell.cell_contents
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return found | {f"its default {number}": value for number, value in enumerate(defaults, 1)}
    owner = getattr(function, "__self__", function)
    return found | {f"its {type(owner).__name__}": owner}


def globals_of(function: Any) -> dict[str, Any]:
    return getattr(function.func if isinstance(function, partial) else function, "__globals__", {})


def reaches(roots: Iterable[Any], wanted: object) -> bool:
    seen: set[int] = set()
    return any(each is wanted for root in roots for each in _walk(root, seen))


def holds_sqlite(function: Any) -> bool:
    """Whether it can reach an SQLite connection, which only works in the thread that opened it."""
    inner = function.func if isinstance(function, partial) else function
    code, scope = getattr(inner, "__code__", None), globals_of(function)
    roots = [*variables(function).values(), *(scope[name] for name in (code.co_names if code else ()) if name in scope)]
    return any(isinstance(each, sqlite3.Connection | sqlite3.Cursor) for root in roots for each in _walk(root, set()))


def fingerprints(roots: dict[str, Any], shared: Iterable[Any], paths: Iterable[str]) -> dict[str, int]:
    skipped = {id(each) for each in shared}
    found = {name: hash(tuple(map(_own_state, _walk(value, set(skipped))))) for name, value in roots.items()}
    return found | {"the episode's temporary files": hash(tuple(islice(_files(paths), _MOST_FILES)))}


def _walk(root: Any, seen: set[int]) -> Iterator[Any]:
    """The values that can be reached from `root`, nearest first."""
    queue, room = deque([root]), _MOST_VALUES
    while queue:
        if isinstance(value := queue.popleft(), _ATOMS):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            yield value
            with suppress(Exception):  # Another thread may be changing it.
                queue += (parts := list(islice(_parts(value), room)))
                room -= len(parts)


def _parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    is_plumbing = kind.__module__.partition(".")[0] in _PLUMBING or kind.__module__.startswith(_OWN_PLUMBING)
    if is_plumbing or isinstance(value, type | types.ModuleType):
        return
    if isinstance(value, dict):
        for pair in dict.items(value):
            yield from pair
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from value
    elif isinstance(value, types.FunctionType | types.MethodType | types.BuiltinMethodType | partial):
        yield from variables(value).values()
        return
    attributes = getattr(value, "__dict__", {}) if kind.__dictoffset__ else {}
    yield from (part for name, part in attributes.items() if not _is_cache(kind, name))
    for base in kind.__mro__:
        slots = vars(base).get("__slots__", ())
        yield from (getattr(value, name, None) for name in ([slots] if isinstance(slots, str) else slots))


def _is_cache(kind: type, name: str) -> bool:
    """Whether a library fills this attribute when the object is only read, as pandas and NetworkX do."""
    is_lazy = "cache" in name.lower() or isinstance(getattr(kind, name, None), cached_property)
    return is_lazy and is_third_party(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _own_state(value: Any) -> Any:
    """What a value holds apart from its parts."""
    with suppress(Exception):
        if isinstance(value, _ATOMS):
            return repr(value) if isinstance(value, int | float) else value  # -1 and -2 have one hash.
        if isinstance(value, dict | list | set | deque):
            return len(value)
        if isinstance(value, random.Random):
            return hash(value.getstate())
        if isinstance(value, sqlite3.Connection):
            return value.total_changes
        if isinstance(value, io.StringIO | io.BytesIO | bytearray):
            return bytes(value) if isinstance(value, bytearray) else value.getvalue()
        if type(value).__module__.startswith("numpy"):
            return value.flat[:100_000].tobytes() if hasattr(value, "flat") else _numpy_state(value)
    return type(value).__name__


def _numpy_state(generator: Any) -> str:
    return repr(generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state())


def _files(paths: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    for top in paths:
        below = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
        for path in below if Path(top).is_dir() else [top]:
            with suppress(OSError):
                facts = os.lstat(path)
                yield path, facts.st_size, facts.st_mtime_ns
