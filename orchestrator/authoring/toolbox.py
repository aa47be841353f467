"""Answers the tool calls of one reply, in the order in which the model wrote them."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from os import PathLike, fspath
from typing import Any, NoReturn

import msgspec

from episweep.authoring.reply import Message
from episweep.authoring.schemas import Json, Misfit
from episweep.authoring.tools import Tool
from episweep.errors import ToolError

# `Host.tool` for one agent: (name, arguments, run, render, once) -> what `render` made of the result.
RunTool = Callable[[str, str, Callable[[], Any], Callable[[Any], Any], bool], Awaitable[Any]]
MAX_RESULT_CHARACTERS = 100_000


class Toolbox:
    """An agent's tools. `schemas` has an entry for each, and `functions` only those that Episweep can run."""

    def __init__(self, tools: Iterable[Any], run: RunTool, max_result: int) -> None:
        self.schemas: list[Mapping[str, Any]] = []
        self.functions: dict[str, Tool] = {}
        self._run, self._max_result = run, max_result
        self._names: list[str] = []
        for given in tools:
            if callable(given):
                tool = Tool(given)
                self.functions[tool.name], given = tool, tool.schema
            elif not isinstance(given, Mapping):
                raise TypeError(f"A tool is a function, or a schema as a mapping, not {given!r:.80}.")
            if (name := given.get("function", given).get("name")) in self._names:
                raise ValueError(f"Two tools are named '{name}'. Rename one.")
            self._names += [name] if name else []
            self.schemas.append(given)

    async def answer(self, calls: list[Json], turn: list[Message]) -> bool:
        """Add the results to `turn` as they come. Gives False if a call is left for the task, which gave its schema."""
        images: list[Json] = []
        own = [call for call in calls if not self._is_schema_only(call["function"]["name"])]
        for call in own:
            content = await self._result(**call["function"])
            if not isinstance(content, str):
                images += [part for part in content if part["type"] != "text"]
                content = "\n".join(part.get("text", "(The image follows.)") for part in content)
            turn.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        if images:  # Chat Completions takes them only from the user.
            turn.append({"role": "user", "content": images})
        return len(own) == len(calls)

    def _is_schema_only(self, name: str) -> bool:
        return name not in self.functions and name in self._names

    async def _result(self, name: str, arguments: str) -> Any:
        run: Callable[[], Any]
        runs_once = False
        if not (tool := self.functions.get(name)):
            run = partial(_refuse, f"There is no tool {name!r:.80}. The tools are: {', '.join(self._names)}.")
        else:
            try:
                run, runs_once = tool.bind(arguments), tool.runs_once
            except Misfit as misfit:
                run = partial(_refuse, f"The arguments of {name} are wrong. {misfit}")
        try:
            return await self._run(name, arguments, run, self._render, runs_once)
        except ToolError as error:
            return self._cut(f"Error: {error}")

    def _render(self, value: Any) -> str | list[Json]:
        if isinstance(value, str):
            return self._cut(str.__str__(value))
        parts = value if isinstance(value, list | tuple) else [value]
        if any(map(_is_image, parts)):
            return [part if _is_image(part) else {"type": "text", "text": self._text(part)} for part in parts]
        return self._cut(json.dumps(msgspec.to_builtins(value, enc_hook=_as_data, str_keys=True), ensure_ascii=False))

    def _text(self, part: Any) -> Any:
        return self._render(part["text"] if isinstance(part, dict) and part.get("type") == "text" else part)

    def _cut(self, text: str) -> str:
        """Both ends are kept, since a log has its error at the end."""
        if (excess := len(text) - self._max_result) <= 0:
            return text
        head = self._max_result // 2
        return f"{text[:head]}\n[... {excess:,} characters were cut ...]\n{text[head + excess :]}"


def well_formed(calls: list[Json], serial: int) -> list[Json]:
    """The calls, each with an id, a name and arguments as text, which not every server gives."""
    mended = []
    for place, call in enumerate(calls):
        function = call["function"] if isinstance(call.get("function"), dict) else {}
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
        name = str(function.get("name") or "unnamed")
        function = {"name": name, "arguments": arguments if arguments.strip() else "{}"}
        id = call.get("id") or f"call_{serial}_{place}"
        mended.append(call | {"id": id, "type": "function", "function": function})
    return mended


def sendable(call: Json) -> Json:
    """The call for the history. Servers that parse its arguments refuse a prompt in which they are no JSON object."""
    try:
        _decode_object(written := call["function"]["arguments"])
    except (ValueError, RecursionError):
        return call | {"function": call["function"] | {"arguments": json.dumps({"arguments": written})}}
    return call


_decode_object = msgspec.json.Decoder(dict).decode


async def _refuse(reason: str) -> NoReturn:
    raise ToolError(reason)


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and "image_url" in part and part.get("type") == "image_url"


def _as_data(value: Any) -> Any:
    """What stands for a value that msgspec does not know. Never its `repr`, whose address would differ in a replay."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "keys"):
        return dict(value)
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"A tool returned a {type(value).__name__}, which JSON cannot hold. Return text or plain data.")
