"""Fits a task's default sampling to a model, from what is known of it and from what its replies have shown."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from episweep.providers import traits as known
from episweep.providers.charges import LIMITS, Terms, terms_of
from episweep.providers.wire import Answer, Traits
from episweep.storage.records import Asked

# Tokens that a thinking model gets on top of a default output limit, and the same for a higher reasoning effort.
ROOM = 16_384
_ROOM_BY_EFFORT = {"high": 32_768, "xhigh": 65_536, "max": 65_536}
# An unlisted model gets less at first, since a local server's context window may be small.
_FIRST_ROOM = 2048
# Only these defaults may be left out. Without its tools or its schema, a request would ask another question.
_OPTIONAL = re.compile(
    r"temperature|top_[pk]|min_p|\w+_penalty|logit_bias|seed|stop|(top_)?logprobs|reasoning_effort|verbosity"
)
_CHARACTERS_PER_TOKEN = 3
_NAMES_LIMIT = re.compile(r"max_?(completion_|output_?|new_)?tokens|the completion|output tokens", re.IGNORECASE)
_NEEDS_NEWER_LIMIT = re.compile(r"[Uu]se .?max_completion_tokens")
_TOO_HIGH = re.compile(r"too (large|high)|at most|maximum|less than|exceed|range|<=|>", re.IGNORECASE)
# Names of open models whose chat template may begin the thought, so that one that is cut off has no tag at all.
_MAY_OPEN_THOUGHTS = re.compile(r"\br1\b|qwq|think|reason", re.IGNORECASE)
_LOWEST_LIMIT, _NO_LIMIT = 256, 2**62


@dataclass(frozen=True, slots=True)
class Fitted:
    """The sampling to send, as JSON. `visible_limit` is the task's default output limit, if that is what applies."""

    sampling: str
    terms: Terms
    visible_limit: int | None
    left_out: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Adjustment:
    """What one call changes of the task's defaults, after errors that seemed to blame them.

    The `ceiling` of the output limit `is_for_all` prompts, unless this one left no more of the context window.
    """

    without: frozenset[str] = frozenset()
    ceiling: int = _NO_LIMIT
    is_for_all: bool = False


class Fitter:
    """Fits the requests to one model. The user's own sampling is never changed."""

    def __init__(self, traits: Traits, model: str = "") -> None:
        self._traits = traits
        self._opens_thoughts = False
        self._may_open_thoughts = not traits.is_known and bool(_MAY_OPEN_THOUGHTS.search(model))
        self._refused: set[str] = set()
        self._room = 0
        self._max_output = traits.max_output or _NO_LIMIT
        self._needs_newer_limit = False
        # Bounded, since a task may give every call sampling of its own.
        self.fit = lru_cache(1000)(self._fit)

    def _fit(self, wanted: str, defaults: tuple[str, ...], adjustment: Adjustment | None = None) -> Fitted:
        """`wanted` is the JSON that the task asks for, and `defaults` names the keys that are only its defaults."""
        sampling, adjustment = msgspec.json.decode(wanted), adjustment or Adjustment()
        asked = sampling | (sampling["extra_body"] if isinstance(sampling.get("extra_body"), dict) else {})
        unfit = {*known.refused(self._traits, asked), *self._refused}
        left_out = {name: sampling.pop(name) for name in defaults if name in unfit and _OPTIONAL.fullmatch(name)}
        sampling = {name: value for name, value in sampling.items() if name not in adjustment.without}
        limits = {name: sampling.pop(name) for name in defaults if name in LIMITS}
        visible = None
        # The user's limit replaces the default, under whichever name it is given.
        if limits and not terms_of(sampling, self._traits.format).max_tokens:
            name, visible = max(limits.items(), key=lambda limit: limit[1])
            room = self._room_for({key: value for key, value in asked.items() if key not in left_out})
            sampling[name] = min(visible + room, self._max_output, adjustment.ceiling)
        if self._needs_newer_limit and "max_tokens" in sampling:
            sampling["max_completion_tokens"] = sampling.pop("max_tokens")
        sent = msgspec.json.encode(dict(sorted(sampling.items()))).decode()
        return Fitted(sent, terms_of(sampling, self._traits.format), visible, left_out)

    def _room_for(self, sampling: dict[str, Any]) -> int:
        if not known.will_think(self._traits, sampling):
            return self._room
        if isinstance(thinking := sampling.get("thinking"), dict) and type(thinking.get("budget_tokens")) is int:
            return int(thinking["budget_tokens"])
        return _ROOM_BY_EFFORT.get(str(known.effort_of(sampling)), ROOM)

    def adjust(self, asked: Asked, answer: Answer, before: Adjustment | None) -> Adjustment | None:
        """What the call should try next, if its error blames one of the task's defaults."""
        if answer.cause not in ("context_overflow", "bad_request"):
            return None
        before, error = before or Adjustment(), _without_echo(answer.error or "")
        if _NEEDS_NEWER_LIMIT.search(error):
            return None
        is_overflow = answer.cause == "context_overflow"
        if _blames_limit(asked, error) and (is_overflow or _TOO_HIGH.search(error)):
            return Adjustment(before.without, (asked.max_tokens or 0) // 2, is_for_all=not is_overflow)
        sampling = msgspec.json.decode(asked.sampling)
        sent = (name for name in asked.defaults if name in sampling and _OPTIONAL.fullmatch(name))
        error = error.replace("reasoning.effort", "reasoning_effort")  # as the Responses API spells it
        named = {name for name in sent if not is_overflow and re.search(rf"\b{name}\b", error, re.IGNORECASE)}
        return Adjustment(before.without | named, before.ceiling, before.is_for_all) if named else None

    def confirm(self, adjustment: Adjustment) -> bool:
        """A call succeeded once it was adjusted, so later ones are fitted alike. Gives whether that is news."""
        ceiling = min(self._max_output, adjustment.ceiling) if adjustment.is_for_all else self._max_output
        if is_news := not (adjustment.without <= self._refused and ceiling == self._max_output):
            self._refused |= adjustment.without
            self._max_output = ceiling
            self.fit.cache_clear()
        return is_news

    def with_thoughts_apart(self, answer: Answer) -> Answer:
        """If the model's chat template opens the thought, a cut-off reply that never closed it is all thought."""
        self._opens_thoughts |= answer.opens_thought
        return (
            replace(answer, text="", reasoning=answer.text) if self._opens_thoughts and _is_untagged(answer) else answer
        )

    def learn(self, asked: Asked, answer: Answer) -> bool:
        """Learn what the answer to a fitted request shows for certain. Gives whether a new fit might do better."""
        if answer.cause == "bad_request":
            if not ('"max_tokens"' in asked.sampling and _NEEDS_NEWER_LIMIT.search(answer.error or "")):
                return False
            self._needs_newer_limit = True
            self.fit.cache_clear()
            return True
        if is_starved := answer.cause is None and answer.finish_reason == "length" and self._is_starved(asked, answer):
            self.give_room(asked.max_tokens or 0)
        return is_starved

    def give_room(self, starved_at: int) -> None:
        """The model's thoughts used up an output limit of this many tokens, in this command or an earlier one."""
        self._room = max(self._room, ROOM if starved_at > _FIRST_ROOM or self._traits.can_think else _FIRST_ROOM)
        self.fit.cache_clear()

    def _is_starved(self, asked: Asked, answer: Answer) -> bool:
        """Whether thoughts took part of a default limit that was meant for the visible answer."""
        if not (asked.visible_limit and asked.max_tokens):
            return False
        room = asked.max_tokens - asked.visible_limit
        if answer.reasoning_tokens:
            shown = (answer.output_tokens or 0) - answer.reasoning_tokens
        elif answer.reasoning or answer.is_empty:
            shown = len((answer.text or "").strip()) // _CHARACTERS_PER_TOKEN
        else:
            return self._may_open_thoughts and 0 <= room < ROOM
        return shown < asked.visible_limit and 0 <= room < ROOM


def _is_untagged(answer: Answer) -> bool:
    is_cut = answer.cause is None and answer.finish_reason == "length"
    return is_cut and bool(answer.text) and answer.reasoning is None and not answer.opens_thought


def _without_echo(error: str) -> str:
    """Some servers repeat the request in their error. A key that stands there with its value is not blamed."""
    return re.sub(r"""\\?["']\w+\\?["']\s*:\s*(?=[-\d\[]|true|false)""", "", error)


def _blames_limit(asked: Asked, error: str) -> bool:
    """Whether the error is about a default output limit that can still be halved."""
    can_halve = asked.visible_limit and (asked.max_tokens or 0) >= 2 * _LOWEST_LIMIT
    return bool(can_halve and _NAMES_LIMIT.search(error))
