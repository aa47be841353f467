"""Scripted models, which are free and need no server. They are admitted and recorded like any other."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from episweep.authoring.reply import Message
from episweep.authoring.task import Baseline, Task
from episweep.errors import unknown
from episweep.providers.answers import split_thoughts
from episweep.providers.codecs.parts import tool_call
from episweep.providers.wire import Answer
from episweep.worker import values

PREFIX = "scripted/"


def echo(messages: Sequence[Message], sampling: Mapping[str, Any], rng: random.Random) -> str:
    return str(messages[-1].get("content") or "")[-2000:]


def baseline(task: Task[Any], model: str) -> Baseline:
    known = {PREFIX + name: play for name, play in {"echo": echo, **task.baselines}.items()}
    if model not in known:
        raise unknown(f"scripted model for {task.name}:", model, known)
    return known[model]


def answer(task: Task[Any], model: str, messages: Sequence[Message], sampling: Mapping[str, Any], seed: str) -> Answer:
    try:
        said = baseline(task, model)([dict(each) for each in messages], sampling, random.Random(seed))
        text, calls = (values.text(said), []) if isinstance(said, str) else _text_and_calls(said, len(messages))
    except Exception as error:
        return Answer("bad_request", values.text(f"{model} raised {type(error).__name__}: {error}"))
    size = sum(len(str(message.get("content") or "")) for message in messages)
    written = len(text) + sum(len(call["function"]["arguments"]) for call in calls)
    # Four characters stand in for a token, so that a dry run shows about how large a real one is.
    tokens = {"input_tokens": size // 4 + 1, "output_tokens": written // 4 + 1}
    ending = "tool_calls" if calls else "stop"
    reply = Answer(text=text, tool_calls=calls or None, finish_reason=ending, served_model=model, **tokens)  # type: ignore[arg-type]
    split_thoughts(reply)
    return reply


def _text_and_calls(said: Any, serial: int) -> tuple[str, list[dict[str, Any]]]:
    """Read an assistant message, or tool calls alone. A call is its `name` and `arguments`, or has OpenAI's shape."""
    text, given = "", values.plain(said)
    if isinstance(given, dict) and given.keys() & {"content", "tool_calls"}:
        text, given = given.get("content") or "", given.get("tool_calls") or []
    calls = []
    for place, call in enumerate(given if isinstance(given, list) else [given]):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise TypeError(f"Return text, or a tool call as {{'name': ..., 'arguments': ...}}, not {said!r:.80}.")
        calls.append(tool_call(call.get("id") or f"call_{serial}_{place}", function["name"], function.get("arguments")))
    return values.text(text), calls
