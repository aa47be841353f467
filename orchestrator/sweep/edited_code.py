"""This module tells what an edit to a task's files may have changed, for the work that a replay skips.

It goes by names alone, whichever file they are in, and so errs towards finding too much.
"""

import ast
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from types import FunctionType, MethodType

from episweep.sweep.imports import is_library

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MOST_LEVELS, _MOST_ITEMS = 4, 50


def is_cosmetic(old: Sequence[bytes], new: Sequence[bytes]) -> bool:
    """Whether only comments and layout differ. Code that reads its own source could tell even those."""
    try:
        before, after = (sorted(ast.dump(_parsed(text)) for text in texts) for texts in (old, new))
    except SyntaxError:
        return False
    return before == after and not any(b"getsource" in text for text in new)


def _parsed(text: bytes) -> ast.Module:
    # The source of a function that was defined inside another is indented.
    return ast.parse(textwrap.dedent(text.decode()) if text[:1] in (b" ", b"\t") else text)


class EditedCode:
    """This holds the `names` that an edit has changed, or that use one of those. None stands for all the user's."""

    def __init__(self, old: Sequence[bytes] | None, new: Sequence[bytes]) -> None:
        self._names = None if old is None else _edited_names(_statements(old), _statements(new))

    def reaches(self, value: object, level: int = 0) -> bool:
        """Whether a function or object, or one that it holds, may now do something else."""
        own = value if isinstance(value, FunctionType | type) else type(value)
        if self._names is None:
            if isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
                return True
            if own.__module__ == "__main__" or own.__module__.startswith("episweep_task_"):
                return True
        elif own.__qualname__.partition(".")[0] in self._names:
            return True
        inner = islice(_held_by(value), _MOST_ITEMS) if level < _MOST_LEVELS else ()
        return any(self.reaches(each, level + 1) for each in inner)


def _held_by(value: object) -> Iterator[object]:
    if isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
    elif isinstance(value, list | tuple | dict):
        yield from value.values() if isinstance(value, dict) else value
    elif wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):
        yield wrapped


def _statements(texts: Iterable[bytes]) -> list[ast.stmt]:
    """The top-level statements of some files, without docstrings. Those of tools are in requests, which are checked."""
    found = []
    for module in map(_parsed, texts):
        for node in ast.walk(module):
            if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
                del node.body[0]
        found += module.body
    return found


def _edited_names(old: Sequence[ast.stmt], new: Sequence[ast.stmt]) -> set[str]:
    before, after = ({ast.dump(statement): statement for statement in each} for each in (old, new))
    names = {name for text in before.keys() ^ after.keys() for name in _defined(before.get(text) or after[text])}
    users = [(_defined(statement), _used(statement)) for statement in new]
    while more := {name for defined, used in users if used & names for name in defined} - names:
        names |= more
    return names


def _defined(statement: ast.stmt) -> set[str]:
    """The names whose meaning a statement can change. A lambda outside a function goes by `<lambda>`."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    outside: Sequence[ast.AST] = statement.decorator_list if isinstance(statement, _DEFINITIONS) else [statement]
    lambdas = {"<lambda>" for part in outside for node in ast.walk(part) if isinstance(node, ast.Lambda)}
    if isinstance(statement, _DEFINITIONS):
        return lambdas | {statement.name}
    # Any other statement, such as a call, may change whatever it names.
    targets: Sequence[ast.AST] = statement.targets if isinstance(statement, ast.Assign) else [statement]
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else targets
    nodes = [node for target in targets for node in ast.walk(target)]
    inner = {node.name for node in nodes if isinstance(node, _DEFINITIONS)}
    return lambdas | inner | {node.id for node in nodes if isinstance(node, ast.Name)}


def _used(statement: ast.stmt) -> set[str]:
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
    return {getattr(node, fields[type(node)]) for node in ast.walk(statement) if type(node) in fields}
