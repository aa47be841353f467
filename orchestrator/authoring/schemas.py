"""Describes a Python type to a model as a JSON schema, and reads the model's JSON back as that type."""

import json
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, get_args, get_type_hints

import msgspec

Json = dict[str, Any]
_MOST_PROBLEMS = 10
_FENCED = re.compile(r"^ *```(?:json)?\s*(.*?)``` *$", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_SCHEMAS_BY_NAME = ("properties", "$defs")
_INNER_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
# What OpenAI's strict mode enforces. The model is told of any other constraint in the description.
_ENFORCED = {"type", "enum", "const", "description", "minimum", "maximum", "minItems", "maxItems"}
_IMPLIED = {"required", "additionalProperties", "default", "discriminator", "$defs"}


class Misfit(Exception):
    """The model's JSON does not fit the type. The message is written for the model."""


class _CannotBeEnforced(Exception):
    """Some provider refuses to hold a model to this schema."""


class Schema:
    """A type whose values are JSON objects. Pydantic handles it, unless it or its `fields` use msgspec."""

    def __init__(self, kind: Any, *fields: Any) -> None:
        self.name = kind.__name__
        self._validate: Callable[[str], Any]
        if any(map(_uses_msgspec, (kind, *fields))):
            schema = msgspec.json.schema(kind)
            self._validate = msgspec.json.Decoder(kind, strict=False).decode
        else:
            from pydantic import TypeAdapter  # It takes 0.1 s to import, which plain dialogue is spared.

            adapter = TypeAdapter(kind)
            schema, self._validate = adapter.json_schema(), partial(_validate_with_pydantic, adapter)
        self.json: Json = _without_titles(_with_root_in_place(schema))
        if "properties" not in self.json:
            raise TypeError("it has no fields")

    def read(self, text: str, takes_extras: bool) -> Any:
        """The value that `text` holds. Raises `Misfit`."""
        try:
            given = msgspec.json.decode(text)
        except (ValueError, RecursionError) as error:
            raise Misfit(f"This is not valid JSON ({error}).") from None
        if not isinstance(given, dict):
            raise Misfit("This is not a JSON object.")
        fields = self.json["properties"].keys()
        # Beside a missing field, an extra one is probably that field misspelt, whose default would then be scored.
        if (extras := [name for name in given if name not in fields]) and not (takes_extras and given.keys() >= fields):
            raise Misfit(f"There is no field {extras[0]!r:.80}. The fields are: {', '.join(fields) or 'none'}.")
        try:
            return self._validate(text)
        except msgspec.ValidationError as error:
            raise Misfit(f"{error}.") from None

    def read_answer(self, text: str) -> Any:
        """The value in a reply, which is either JSON or has exactly one block of it."""
        blocks = [] if text.lstrip().startswith("{") else _FENCED.findall(text)
        return self.read(blocks[0] if len(blocks) == 1 else text, takes_extras=True)

    @cached_property
    def request(self) -> str:
        """The words that ask for such an answer."""
        return f"Answer with only a JSON object that fits this schema: {json.dumps(self.json, ensure_ascii=False)}"

    @cached_property
    def response_format(self) -> Json:
        """The parameter that asks for such an answer. It is strict if every provider can enforce the schema."""
        name = re.sub(r"[^A-Za-z0-9_-]", "_", self.name)[:64]
        try:
            schema, is_strict = _strict(self.json, self.json.get("$defs", {})), True
        except _CannotBeEnforced:
            schema, is_strict = self.json, False
        return {"type": "json_schema", "json_schema": {"name": name, "schema": schema, "strict": is_strict}}

    @property
    def can_be_enforced(self) -> bool:
        return bool(self.response_format["json_schema"]["strict"])


def answer_schema(kind: Any) -> Schema:
    """The schema of a class that a task wants its answer in."""
    try:
        if not isinstance(kind, type):
            raise TypeError("it is not a class")
        return _cached_schema(kind)
    except (TypeError, NameError, RuntimeError) as error:
        raise TypeError(
            f"{kind!r:.80} cannot be a schema: {first_sentence(error)}. "
            "Give a dataclass, a msgspec struct or a pydantic model, with fields that JSON can hold."
        ) from error


_cached_schema = lru_cache(256)(Schema)


def first_sentence(error: Exception) -> str:
    """The rest of a library's message is advice on its own settings."""
    return re.split(r"\.\s|\n", str(error), maxsplit=1)[0].rstrip(".")


def _uses_msgspec(hint: Any, outer: tuple[Any, ...] = ()) -> bool:
    """Pydantic cannot describe a struct, and would ignore the bounds of a `Meta`."""
    if isinstance(hint, msgspec.Meta) or (isinstance(hint, type) and issubclass(hint, msgspec.Struct)):
        return True
    inner = list(get_args(hint))
    if isinstance(hint, type) and is_dataclass(hint) and hint not in outer:
        inner += get_type_hints(hint, localns={hint.__name__: hint}, include_extras=True).values()
    return any(_uses_msgspec(each, (*outer, hint)) for each in inner)


def _validate_with_pydantic(adapter: Any, text: str) -> Any:
    from pydantic import ValidationError

    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        raise Misfit(problems_in(error)) from None


def problems_in(error: Any) -> str:
    """What pydantic has found. Its own text names its version, so an upgrade would change a prompt that quotes it."""
    problems = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:_MOST_PROBLEMS]]
    return " ".join(f"{where and where + ': '}{what.rstrip('.')}." for where, what in problems)


def _with_root_in_place(schema: Json) -> Json:
    """Providers want an object at the root, and not a reference to one."""
    if "$ref" not in schema:
        return schema
    name, definitions = schema["$ref"].rpartition("/")[2], dict(schema["$defs"])
    is_recursive = json.dumps(schema["$ref"]) in json.dumps(definitions)
    root: Json = definitions[name] if is_recursive else definitions.pop(name)
    return root | {"$defs": definitions} if definitions else root


def _without_titles(schema: Any) -> Any:
    """Titles only repeat the names, and every request would pay for them."""
    if not isinstance(schema, dict):
        return list(map(_without_titles, schema)) if isinstance(schema, list) else schema
    kept = {name: value for name, value in schema.items() if name != "title"}
    for name in kept.keys() & _SCHEMAS_BY_NAME:
        kept[name] = {key: _without_titles(inner) for key, inner in kept[name].items()}
    return kept | {name: _without_titles(kept[name]) for name in kept.keys() & _INNER_SCHEMAS}


def _strict(schema: Json, definitions: Json) -> Json:
    """The schema without references, and with each object closed and all of its fields required."""
    if "$ref" in schema:
        name, others = schema["$ref"].rpartition("/")[2], dict(definitions)
        if name not in others:  # it contains itself
            raise _CannotBeEnforced
        return _strict(others.pop(name) | {key: value for key, value in schema.items() if key != "$ref"}, others)
    needed = {"object": "properties", "array": "items"}.get(str(schema.get("type")))
    is_open = schema.get("additionalProperties") or (needed and not schema.get(needed))
    if is_open or schema.keys().isdisjoint(("type", "enum", "const", "anyOf", "oneOf")):
        raise _CannotBeEnforced
    strict: Json = {}
    told = []
    for name, value in schema.items():
        if name == "properties":
            strict[name] = {key: _strict(inner, definitions) for key, inner in value.items()}
            strict |= {"required": list(value), "additionalProperties": False}
        elif name == "items":
            strict[name] = _strict(value, definitions)
        elif name in ("anyOf", "oneOf"):
            strict["anyOf"] = [_strict(inner, definitions) for inner in value]
        elif name in _ENFORCED:
            strict[name] = value
        elif name not in _IMPLIED:
            told.append(f"{name}: {value}")
    if told:
        strict["description"] = f"{strict.get('description', '')} ({', '.join(told)})".lstrip()
    if "type" not in strict and (values := strict.get("enum")) and all(isinstance(each, str) for each in values):
        strict["type"] = "string"  # msgspec leaves it out
    if "type" not in strict and "anyOf" not in strict:
        raise _CannotBeEnforced
    return strict
