"""Fits a task's default sampling to a model, from what is known of it and from what its replies have shown."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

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
_OPTIONAL = re.compile(r"temperature|top_[pk]|min_p|\w+_penalty|logit_bias|seed|stop|(top_)?logprobs|reasoning_effort")
_CHARACTERS_PER_TOKEN = 3
_NAMES_LIMIT = re.compile(r"max_?(completion_|output_?|new_)?tokens|the completion|output tokens", re.IGNORECASE)
_TOO_HIGH = re.compile(r"too (large|high)|at most|maximum|less than|exceed|range|<=|>", re.IGNORECASE)
_LOWEST_LIMIT, _NO_LIMIT = 256, 2**62


@dataclass(frozen=True, slots=True)
class Fitted:
    """The sampling to send, as JSON. `visible_limit` is the task's default output limit, if that is what applies."""

    sampling: str
    terms: Terms
    visible_limit: int | None
    left_out: dict[str, Any]


class Fitter:
    """Fits the requests to one model. The user's own sampling is never changed."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._refused: set[str] = set()
        self._room = 0
        self._max_output = traits.max_output or _NO_LIMIT
        self._needs_newer_limit = False
        # Bounded, since a task may give every call sampling of its own.
        self.fit = lru_cache(1000)(self._fit)

    def _fit(self, wanted: str, defaults: tuple[str, ...], ceiling: int | None = None) -> Fitted:
        """`wanted` is the JSON that the task asks for, and `defaults` names the keys that are only its defaults.

        A `ceiling` lowers a default output limit, for a prompt that leaves no more of the context window.
        """
        sampling = msgspec.json.decode(wanted)
        asked = sampling | (sampling["extra_body"] if isinstance(sampling.get("extra_body"), dict) else {})
        unfit = {*known.refused(self._traits, asked), *self._refused}
        left_out = {name: sampling.pop(name) for name in defaults if name in unfit and _OPTIONAL.fullmatch(name)}
        limits = {name: sampling.pop(name) for name in defaults if name in LIMITS}
        visible = None
        # The user's limit replaces the default, under whichever name it is given.
        if limits and not terms_of(sampling, self._traits.format).max_tokens:
            name, visible = max(limits.items(), key=lambda limit: limit[1])
            room = self._room_for({key: value for key, value in asked.items() if key not in left_out})
            sampling[name] = min(visible + room, self._max_output, ceiling or _NO_LIMIT)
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

    def learn(self, asked: Asked, answer: Answer) -> bool:
        """Learn from the answer to a fitted request. Gives whether a new fit might do better."""
        if answer.cause == "context_overflow":
            return _blames_limit(asked, answer)
        if answer.cause == "bad_request":
            has_learned = self._learn_from_error(asked, answer)
        else:
            has_learned = answer.cause is None and answer.finish_reason == "length" and self._learn_room(asked, answer)
        if has_learned:
            self.fit.cache_clear()
        return has_learned

    def _learn_from_error(self, asked: Asked, answer: Answer) -> bool:
        sampling, error = msgspec.json.decode(asked.sampling), answer.error or ""
        if "max_tokens" in sampling and re.search(r"[Uu]se .?max_completion_tokens", error):
            self._needs_newer_limit = True
            return True
        if _blames_limit(asked, answer) and _TOO_HIGH.search(error):
            self._max_output = min(self._max_output, (asked.max_tokens or 0) // 2)
            return True
        sent = (name for name in asked.defaults if name in sampling and _OPTIONAL.fullmatch(name))
        named = {name for name in sent if re.search(rf"\b{name}\b", error, re.IGNORECASE)}
        self._refused |= named
        return bool(named)

    def _learn_room(self, asked: Asked, answer: Answer) -> bool:
        if not (asked.visible_limit and asked.max_tokens):
            return False
        text, room = (answer.text or "").strip(), asked.max_tokens - asked.visible_limit
        if answer.reasoning_tokens:
            shown = (answer.output_tokens or 0) - answer.reasoning_tokens
        elif answer.reasoning or not (text or answer.tool_calls or answer.logprobs):
            shown = len(text) // _CHARACTERS_PER_TOKEN
        else:
            return False
        if shown >= asked.visible_limit or not 0 <= room < ROOM:
            return False
        self._room = max(self._room, ROOM if room or self._traits.can_think else _FIRST_ROOM)
        return True


def _blames_limit(asked: Asked, answer: Answer) -> bool:
    """Whether the error is about a default output limit that can still be halved."""
    can_halve = asked.visible_limit and (asked.max_tokens or 0) >= 2 * _LOWEST_LIMIT
    return bool(can_halve and _NAMES_LIMIT.search(answer.error or ""))
