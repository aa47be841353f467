"""Scripted models, which are free and need no server. They are admitted and recorded like any other."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from episweep.authoring.reply import Message
from episweep.authoring.task import Baseline, Task
from episweep.errors import unknown
from episweep.providers.answers import split_thoughts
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
        text = values.text(baseline(task, model)([dict(each) for each in messages], sampling, random.Random(seed)))
    except Exception as error:
        return Answer("bad_request", values.text(f"{model} raised {type(error).__name__}: {error}"))
    size = sum(len(str(message.get("content") or "")) for message in messages)
    # Four characters stand in for a token, so that a dry run shows about how large a real one is.
    tokens = {"input_tokens": size // 4 + 1, "output_tokens": len(text) // 4 + 1}
    reply = Answer(text=text, finish_reason="stop", served_model=model, **tokens)  # type: ignore[arg-type]
    split_thoughts(reply)
    return reply
