"""What is known of a model before its first call: what it refuses, whether it thinks, and when it is shut down."""

import re
from collections.abc import Mapping
from datetime import date, timedelta
from functools import cache
from typing import Any

from episweep.providers import table
from episweep.providers.wire import Traits

# Tokens of thought for each `reasoning_effort`, on models that take only a number. They are LiteLLM's.
THINKING_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16384}
# Anthropic requires an output limit. This one is sent if neither the task, the user nor the table has any.
UNKNOWN_CLAUDE_LIMIT = 4096
_NOTICE = timedelta(days=90)
_OPENAI_NAME = re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt-|o\d)")
_TOOLS_NEED_RESPONSES = re.compile(r"(ft:)?gpt-(5\.([6-9]|\d\d)|[6-9])")
_GEMINI_WITH_LEVELS = re.compile(r"gemini-([3-9]|(flash|pro).*-latest)")
_PENALTIES = ("frequency_penalty", "presence_penalty", "logit_bias")
_LOGPROBS = ("logprobs", "top_logprobs")
_RANDOMNESS = ("temperature", "top_p", "top_k")
# A model that takes no such parameter still accepts the value that changes nothing.
_NEUTRAL = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False}


def is_openai_model(name: str) -> bool:
    return _OPENAI_NAME.match(name) is not None


@cache
def traits_of(model: str, provider: str, name: str, *, own_url: bool) -> Traits:
    """A model's traits from LiteLLM's table. At the user's own address, an unlisted OpenAI name can be any model."""
    listed = table.entry(model) or table.makers_entry(model)
    facts = listed if own_url and provider == "openai" else table.by_pattern(f"{provider}/{name}") | listed
    short = name.rpartition("/")[2]
    family = "anthropic" if provider == "anthropic" or (facts and "claude" in name) else ""
    if provider == "gemini" or (facts and "gemini" in short):
        family = "gemini"
    elif facts and is_openai_model(short):
        family = "openai"
    wire = provider if provider in ("anthropic", "gemini") else "chat"
    if model.startswith("openai/responses/") or (provider == "openai" and facts.get("mode") == "responses"):
        wire = "responses"
    can_think = bool(facts.get("supports_reasoning")) and "-chat" not in short
    thinks = {
        "anthropic": bool(facts.get("thinking_always_on") or facts.get("thinking_on_by_default")),
        "openai": can_think and facts.get("default_reasoning_effort") != "none",
        "gemini": can_think and "lite" not in short,
    }
    return Traits(
        format=wire,
        family=family,
        is_known=bool(listed),
        max_input=_limit(listed, "max_input_tokens"),
        max_output=_limit(facts if provider == "anthropic" else listed, "max_output_tokens"),
        can_think=can_think,
        thinks=thinks.get(family, False),
        always_thinks=bool(facts.get("thinking_always_on")),
        can_stop_thinking=bool(facts.get("supports_none_reasoning_effort")),
        takes_effort=bool(facts.get("supports_adaptive_thinking") or _GEMINI_WITH_LEVELS.match(short)),
        lowest_effort="minimal" if facts.get("supports_minimal_reasoning_effort") else "low",
        takes_sampling=facts.get("supports_sampling_params") is not False,
        takes_logprobs=facts.get("supports_logprobs") is not False,
        takes_later_system=bool(facts.get("supports_mid_conversation_system")),
        can_stream=facts.get("supports_native_streaming") is not False,
        has_responses=provider == "openai" and family == "openai",
        tools_need_responses=bool(_TOOLS_NEED_RESPONSES.match(short)),
        can_think_between_tools=bool(facts.get("supports_between_tools_thinking")),
        takes_budget_too=bool(facts.get("supports_legacy_thinking")),
    )


def _limit(facts: Mapping[str, Any], key: str) -> int | None:
    limit = facts.get(key)
    return int(limit) if isinstance(limit, int | float) and limit > 0 else None


def wire_format(traits: Traits, sampling: Mapping[str, Any]) -> str:
    """The name of the codec for a request with this sampling."""
    if traits.has_responses and (
        (sampling.get("tools") and (traits.tools_need_responses or "reasoning_effort" in sampling))
        or "reasoning" in sampling
        or isinstance(sampling.get("reasoning_effort"), dict)
    ):
        return "responses"
    return traits.format


def effort_of(sampling: Mapping[str, Any]) -> Any:
    """The reasoning effort that a request asks for, in any provider's spelling."""
    named = sampling.get("reasoning_effort") or sampling.get("reasoning") or sampling.get("output_config")
    return named.get("effort") if isinstance(named, Mapping) else named


def will_think(traits: Traits, sampling: Mapping[str, Any]) -> bool:
    """Whether a request with this sampling is known to spend output tokens on thought."""
    if traits.always_thinks:
        return True
    if isinstance(thinking := sampling.get("thinking"), Mapping):
        return thinking.get("type") != "disabled"
    if (effort := effort_of(sampling)) in ("none", "disable"):
        return traits.family == "gemini" and traits.takes_effort  # these can only think less
    asks = effort and "output_config" not in sampling and (traits.can_think or not traits.is_known)
    return bool(asks) or traits.thinks


def refused(traits: Traits, sampling: Mapping[str, Any]) -> list[str]:
    """The keys of `sampling` that the model is known to refuse, with the values that they have."""
    names: set[str] = set()
    if not traits.takes_sampling or (traits.family in ("openai", "anthropic") and will_think(traits, sampling)):
        names.update(_RANDOMNESS if traits.is_known else ())
    if traits.family == "openai" and will_think(traits, sampling):
        names.update(_PENALTIES, _LOGPROBS, ["stop"])
    if wire_format(traits, sampling) == "responses":
        names.update(_PENALTIES, ["stop", "seed", "top_k"])
    if traits.family == "anthropic":
        names.update(_PENALTIES, _LOGPROBS, ["seed"])
        if isinstance(heat := sampling.get("temperature"), int | float) and heat > 1:
            names.add("temperature")
    if not traits.takes_logprobs:
        names.update(_LOGPROBS)
    if traits.family == "openai" and traits.is_known and not traits.can_think:
        names.add("reasoning_effort")
    for name in ("max_tokens", "max_completion_tokens") if traits.family and traits.is_known else ():
        if isinstance(limit := sampling.get(name), int) and limit > (traits.max_output or limit):
            names.add(name)
    return [name for name, value in sampling.items() if name in names and value not in (None, _NEUTRAL.get(name))]


def retirement(model: str, today: date) -> str | None:
    """A warning for a model that is shut down, or will be within three months."""
    entry = table.entry(model) or table.makers_entry(model)
    try:
        day = date.fromisoformat(entry.get("deprecation_date", ""))
    except ValueError:
        return None
    if day > today + _NOTICE:
        return None
    successor = f" Its successor is {entry['successor_model']}." if "successor_model" in entry else ""
    if day <= today:
        return f"{model} was retired on {day}, so its provider may refuse it or serve another model.{successor}"
    return f"{model} is shut down on {day}. After that, nobody can resume or repeat this sweep.{successor}"
