"""What the studies may take from a reply: never its thoughts, and never a broken-off text as a whole answer."""

import re

from episweep import Reply, Unscorable

# Every error about the output limit holds these words, so a report can tell it from a model's own failure.
CUT_OFF = "cut off"
_TAG = "(?:think|thinking|thought)"
_THOUGHT = re.compile(rf"<({_TAG})>.*?(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)
_THOUGHT_END = re.compile(rf"</{_TAG}>", re.IGNORECASE)


def without_thinking(text: str) -> str:
    """Remove the thoughts that the engine leaves in a text, since they do not open it with `<think>`.

    A thought that is never closed runs to the end. One that is never opened began in the chat template.
    """
    return _THOUGHT_END.split(_THOUGHT.sub("", text))[-1]


def cut_off_error(model: str, what: str, parameter: str | None = None) -> Unscorable:
    """`parameter` is the study's own name for this output limit, if it has one."""
    key = f"{parameter}, or sampling.max_tokens if that is set" if parameter else "sampling.max_tokens"
    return Unscorable(f"The output limit {CUT_OFF} {what} of {model}. Raise {key}.")


def visible_text(reply: Reply, model: str, parameter: str | None = None) -> str:
    """The answer, which may be broken off. The episode fails if the limit came before any of it."""
    text = without_thinking(reply.text)
    if reply.truncated and not text.strip():
        raise cut_off_error(model, "a still empty reply", parameter)
    return text


def whole_text(reply: Reply, model: str, parameter: str | None = None) -> str:
    """The answer. The episode fails if it is broken off."""
    text = visible_text(reply, model, parameter)
    if reply.truncated:
        raise cut_off_error(model, "a reply", parameter)
    return text
