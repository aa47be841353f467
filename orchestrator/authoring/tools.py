"""Makes a Python function a tool: its schema for the model, and the call that the model's arguments stand for."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial, update_wrapper
from inspect import Parameter
from types import MethodType, SimpleNamespace
from typing import Annotated, Any, NotRequired, TypeVar, cast, get_type_hints

from episweep.authoring.schemas import Json, Schema, first_sentence

F = TypeVar("F", bound=Callable[..., Any])
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Once:
    """A function or method that `once` has marked. It can still be called as before."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.runs_once = True  # on the instance, so that a decorator around it copies the mark

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*args, **keywords)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        is_method = owner is not None and inspect.isfunction(self.__wrapped__)
        return _Once(MethodType(self.__wrapped__, owner)) if is_method else self


def once(function: F) -> F:
    """Mark a tool whose result is recorded and never computed again, such as a web search or a paid service.

    Any other tool runs again in a replay, to rebuild the state that it changes. So this one must change none.
    """
    if not callable(function):
        raise TypeError(f"Give `once` the function itself, as in once(search), not {function!r:.80}.")
    return cast(F, _Once(function))


@dataclass(frozen=True)
class _Declaration:
    """All that a tool's schema depends on. Episodes make their own closures and methods, but declare them alike."""

    name: str
    docstring: str
    text: str  # `Literal` and `Union` are equal in any order, which their schemas are not
    hints: dict[str, Any] = field(hash=False)
    defaults: dict[str, Any] = field(compare=False)


class Tool:
    """One function in an agent's `tools`. `schema` is its entry in a request."""

    def __init__(self, function: Callable[..., Any]) -> None:
        inner, fixed, self.runs_once = _unwrapped(function)
        self._function = function.__wrapped__ if isinstance(function, _Once) else function
        self.name: str = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
        if not _NAME.fullmatch(self.name):
            raise TypeError(
                f"{self.name!r:.80} cannot name a tool. Define it with `def`, and name it with at most 64 ASCII "
                "letters, digits and underscores."
            )
        try:
            parameters = inspect.signature(self._function).parameters.values()
            shown = [each for each in parameters if each.kind not in _VARIADIC and each.name not in fixed]
            self._positional = [each for each in shown if each.kind is Parameter.POSITIONAL_ONLY]
            self.schema, self._arguments = _described(_declaration(self.name, inner, shown))
        except (TypeError, ValueError, NameError, RuntimeError) as error:
            raise TypeError(
                f"'{self.name}' cannot be a tool: {first_sentence(error)}. Give its parameters types that JSON can "
                "hold, and bind any other with functools.partial."
            ) from error

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call that this JSON asks for. Raises `Misfit`."""
        values = self._arguments.read(arguments, takes_extras=False)
        return partial(self._function, *[values.pop(each.name, each.default) for each in self._positional], **values)


def _unwrapped(function: Any) -> tuple[Any, set[str], bool]:
    """The function inside any partials and marks, the keywords that those fix, and whether it runs once."""
    fixed: set[str] = set()
    runs_once = False
    while True:
        runs_once |= getattr(function, "runs_once", False) is True
        if isinstance(function, partial):
            fixed, function = fixed | function.keywords.keys(), function.func
        elif isinstance(function, _Once):
            function = function.__wrapped__
        else:
            return function, fixed, runs_once


def _declaration(name: str, function: Any, parameters: list[Parameter]) -> _Declaration:
    written = {each.name: Any if each.annotation is each.empty else each.annotation for each in parameters}
    source = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    scope = getattr(source, "__globals__", {})
    hints = get_type_hints(SimpleNamespace(__annotations__=written), scope, include_extras=True)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    docstring = inspect.cleandoc(function.__doc__ or source.__doc__ or "")
    return _Declaration(name, docstring, repr((hints, defaults)), hints, defaults)


@lru_cache(1024)
def _described(declared: _Declaration) -> tuple[Json, Schema]:
    """A tool's entry in a request, and the schema that reads its arguments."""
    # These take 0.1 s to import, which plain dialogue is spared. Before Python 3.12, pydantic needs this TypedDict.
    from pydantic.fields import FieldInfo
    from typing_extensions import TypedDict

    fields = dict(declared.hints)
    for name, default in declared.defaults.items():
        fields[name] = Annotated[fields[name], default] if isinstance(default, FieldInfo) else NotRequired[fields[name]]
    arguments = Schema(cast(Any, TypedDict)("Arguments", fields), *declared.hints.values())
    description, about = _read_docstring(declared.docstring)
    properties = {name: arguments.json["properties"][name] for name in fields if name in arguments.json["properties"]}
    for name, schema in properties.items():
        if name in about:
            schema.setdefault("description", about[name])
        if isinstance(default := declared.defaults.get(name), str | int | float):
            schema["default"] = default
    parameters = arguments.json | {"properties": properties | arguments.json["properties"]}
    function = {"name": declared.name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}, arguments


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """What a docstring says of the function, and of each parameter."""
    import docstring_parser

    parsed = docstring_parser.parse(docstring)
    if not (about := {each.arg_name: each.description for each in parsed.params if each.description}):
        return docstring, {}
    others = [each for each in parsed.meta if each not in parsed.params and each.description]
    sections = [f"{each.args[0].capitalize()}: {each.description}" for each in others]
    return "\n\n".join([(parsed.description or "").strip(), *sections]).strip(), about
