"""Fits a task's default sampling to a model, from what is known of it and from what its replies have shown."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from episweep.providers import traits as known
from episweep.providers.charges import LIMITS, Terms, terms_of
from episweep.providers.wire import Answer, Traits

# Tokens that a thinking model gets on top of a default output limit, and the same for a higher reasoning effort.
ROOM = 16_384
_ROOM_BY_EFFORT = {"high": 32_768, "xhigh": 65_536, "max": 65_536}
# An unlisted model gets less at first, since a local server's context window may be small.
_FIRST_ROOM = 2048
# Only these defaults may be left out. Without its tools or its schema, a request would ask another question.
_OPTIONAL = re.compile(r"temperature|top_[pk]|min_p|\w+_penalty|logit_bias|seed|stop|(top_)?logprobs|reasoning_effort")
_CHARACTERS_PER_TOKEN = 3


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
        self._needs_newer_limit = False
        self._fitted: dict[tuple[str, tuple[str, ...]], Fitted] = {}

    def fit(self, sampling: str, defaults: tuple[str, ...]) -> Fitted:
        """`sampling` is the JSON that the task asks for, and `defaults` names the keys that are only its defaults."""
        if not (fitted := self._fitted.get((sampling, defaults))):
            if len(self._fitted) > 1000:  # a task may give every call sampling of its own
                self._fitted.clear()
            fitted = self._fitted[sampling, defaults] = self._fit(msgspec.json.decode(sampling), defaults)
        return fitted

    def _fit(self, sampling: dict[str, Any], defaults: tuple[str, ...]) -> Fitted:
        asked = sampling | (sampling["extra_body"] if isinstance(sampling.get("extra_body"), dict) else {})
        unfit = {*known.refused(self._traits, asked), *self._refused}
        left_out = {name: sampling.pop(name) for name in defaults if name in unfit and _OPTIONAL.fullmatch(name)}
        limits = {name: sampling.pop(name) for name in defaults if name in LIMITS}
        visible = None
        # The user's limit replaces the default, under whichever name it is given.
        if limits and not terms_of(sampling).max_tokens:
            name, visible = max(limits.items(), key=lambda limit: limit[1])
            whole = visible + self._room_for({k: v for k, v in asked.items() if k not in left_out})
            sampling[name] = min(whole, self._traits.max_output or whole)
        if self._needs_newer_limit and "max_tokens" in sampling:
            sampling["max_completion_tokens"] = sampling.pop("max_tokens")
        return Fitted(
            msgspec.json.encode(dict(sorted(sampling.items()))).decode(), terms_of(sampling), visible, left_out
        )

    def _room_for(self, sampling: dict[str, Any]) -> int:
        if not known.will_think(self._traits, sampling):
            return self._room
        if isinstance(thinking := sampling.get("thinking"), dict) and type(thinking.get("budget_tokens")) is int:
            return max(self._room, int(thinking["budget_tokens"]))
        return _ROOM_BY_EFFORT.get(str(known.effort_of(sampling)), ROOM)

    def learn(self, sent: str, defaults: tuple[str, ...], visible_limit: int | None, answer: Answer) -> bool:
        """Learn from the answer to a request with the sampling `sent`. Gives whether a new fit would do better."""
        sampling = msgspec.json.decode(sent)
        if answer.cause == "bad_request":
            is_better = self._learn_from_error(sampling, defaults, answer.error or "")
        else:
            is_better = bool(visible_limit) and self._learn_room(sampling, visible_limit or 0, answer)
        if is_better:
            self._fitted.clear()
        return is_better

    def _learn_from_error(self, sampling: dict[str, Any], defaults: tuple[str, ...], error: str) -> bool:
        if "max_tokens" in sampling and re.search(r"[Uu]se .?max_completion_tokens", error):
            self._needs_newer_limit = True
            return True
        sent = (name for name in defaults if name in sampling and _OPTIONAL.fullmatch(name))
        named = {name for name in sent if re.search(rf"\b{name}\b", error, re.IGNORECASE)}
        self._refused |= named
        return bool(named)

    def _learn_room(self, sampling: dict[str, Any], visible_limit: int, answer: Answer) -> bool:
        limit, text = terms_of(sampling).max_tokens or 0, (answer.text or "").strip()
        if answer.reasoning_tokens:
            shown = (answer.output_tokens or 0) - answer.reasoning_tokens
        elif answer.reasoning or not (text or answer.tool_calls or answer.logprobs):
            shown = len(text) // _CHARACTERS_PER_TOKEN
        else:
            return False
        room = limit - visible_limit
        is_full = room >= ROOM or limit >= (self._traits.max_output or limit + 1) or "thinking" in sampling
        if shown >= visible_limit or is_full:
            return False
        self._room = max(self._room, ROOM if room or self._traits.can_think else _FIRST_ROOM)
        return True
