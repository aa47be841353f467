"""This module tells whether an edit to a task's files leaves alone the work that a replay skips.

It goes by names, whichever file they are in, and vouches only for what is written plainly.
"""

import ast
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# For the functions of asyncio that take a time, its place among their arguments.
_TIMED = {"wait_for": 1, "timeout": 0, "timeout_at": 0, "sleep": 0, "call_later": 0, "call_at": 0}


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
    """This compares a task's `old` files with its `new` ones. Without the old ones, it vouches for nothing."""

    def __init__(self, old: Sequence[bytes] | None, new: Sequence[bytes]) -> None:
        self.keeps_time_limits = self._keeps_all = False
        self._same_functions: set[str] = set()
        self._same_steps: set[str] = set()
        if old is None:
            return
        before, after = _statements(old), _statements(new)
        edited = _edited_names(before, after)
        # What a local variable holds is not known from its name.
        unsure = edited | _local_names(after) if edited else set()
        self._same_functions = {each.name for each in after if isinstance(each, _DEFINITIONS)} - edited
        self._same_steps = _same_step_functions(before, after, unsure)
        were, are = (list(_time_limits(each)) for each in (before, after))
        is_same = list(map(ast.dump, were)) == list(map(ast.dump, are))
        self.keeps_time_limits = is_same and not any(_used(limit) & unsure for limit in are)
        self._keeps_all = not edited

    def keeps_step(self, function: object) -> bool:
        """Whether a step has this function as it had before, and that does what it did."""
        return self._keeps(function, self._same_steps)

    def keeps_tool(self, function: object) -> bool:
        """The same for a tool. Requests hold its name, so a replay shows whether it is another."""
        return self._keeps(function, self._same_functions)

    def _keeps(self, function: object, names: set[str]) -> bool:
        is_plain = isinstance(function, BuiltinFunctionType) or (
            isinstance(function, FunctionType) and not function.__closure__ and "<" not in function.__qualname__
        )
        return self._keeps_all or (is_plain and getattr(function, "__name__", None) in names)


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
    """The top-level names whose statements differ, and those that use one of them, however indirectly."""
    before, after = ({ast.dump(statement): statement for statement in each} for each in (old, new))
    names = {name for text in before.keys() ^ after.keys() for name in _defined(before.get(text) or after[text])}
    if not names and list(map(ast.dump, old)) != list(map(ast.dump, new)):  # Their order or number has changed.
        names = {name for statement in new for name in _defined(statement)}
    users = [(_defined(statement), _used(statement)) for statement in new]
    while more := {name for defined, used in users if used & names for name in defined} - names:
        names |= more
    return names


def _defined(statement: ast.stmt) -> set[str]:
    """The names whose meaning a statement can change."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, _DEFINITIONS):
        declared = (node for node in ast.walk(statement) if isinstance(node, ast.Global))
        return {statement.name, *(name for node in declared for name in node.names)}
    # Any other statement, such as a call, may change whatever it names.
    targets: Sequence[ast.AST] = statement.targets if isinstance(statement, ast.Assign) else [statement]
    nodes = [node for target in targets for node in ast.walk(target)]
    inner = {node.name for node in nodes if isinstance(node, _DEFINITIONS)}
    return inner | {node.id for node in nodes if isinstance(node, ast.Name)}


def _used(tree: ast.AST) -> set[str]:
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
    return {getattr(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields}


def _local_names(statements: Iterable[ast.stmt]) -> set[str]:
    nodes = [node for each in statements if isinstance(each, _DEFINITIONS) for node in ast.walk(each)]
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _calls(statements: Iterable[ast.stmt]) -> Iterator[tuple[str, ast.Call]]:
    """Each call, with the last part of its function's name."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Call):
            yield _last_name(node.func), node


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _same_step_functions(old: Sequence[ast.stmt], new: Sequence[ast.stmt], unsure: set[str]) -> set[str]:
    """The functions that are given to `episode.step` by name, under step names that never had another function."""
    given: dict[str, set[str]] = defaultdict(set)
    sites = [[call.args for name, call in _calls(each) if name == "step" and len(call.args) > 1] for each in (old, new)]
    for name, function, *_ in sites[0] + sites[1]:
        given[ast.dump(name)].add(ast.dump(function))
    earlier, same, other = {ast.dump(name) for name, *_ in sites[0]}, set[str](), set[str]()
    for name, function, *_ in sites[1]:
        is_same = ast.dump(name) in earlier and len(given[ast.dump(name)]) == 1 and not _used(function) & unsure
        (same if is_same else other).add(_last_name(function))
    return same - other


def _time_limits(statements: Iterable[ast.stmt]) -> Iterator[ast.expr]:
    for name, call in _calls(statements):
        yield from call.args[_TIMED[name] :][:1] if name in _TIMED else ()
        yield from (keyword.value for keyword in call.keywords if keyword.arg in ("timeout", "delay", "when"))
