"""Finds, in a request's sampling, everything that can raise its price or its length."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from episweep.providers.untrusted import at, objects, text

LIMITS = ("max_tokens", "max_completion_tokens")
_GOOGLE_LIMITS = ("max_output_tokens", "maxOutputTokens")
GOOGLE_GROUPS = ("generationConfig", "generation_config")
# A server may obey any of these, or ignore it.
_ALL_LIMITS = (*LIMITS, *_GOOGLE_LIMITS, "max_new_tokens", "n_predict", "num_predict")
_STANDARD_TIERS = {None, "auto", "default", "standard", "standard_only", "on_demand", "unspecified"}
# Work that the provider bills beside the tokens, or beyond the output limit.
_UNBOUNDED = (
    *("web_search_options", "search_parameters", "enable_search", "plugins", "mcp_servers", "container"),
    *("audio", "best_of", "models", "fallbacks", "context_management", "background"),
)
# Input that the provider holds, and adds to the request's own.
_STORED_INPUT = ("previous_response_id", "conversation", "prompt", "cached_content", "cachedContent")
_OWN_TOOL_KEYS = {"function", "functionDeclarations", "function_declarations", "input_schema"}
# Chat templates add text of their own, and more for tools and schemas.
_TEMPLATE_TOKENS, _TOOL_TEMPLATE_TOKENS = 64, 1024


@dataclass(frozen=True, slots=True)
class Terms:
    """What a request asks for that bears on its cost. `unbounded` names a key whose cost has no known bound."""

    max_tokens: int | None = None
    extra_input: int = _TEMPLATE_TOKENS
    extra_output: int = 0
    tier: str | None = None
    speed: str | None = None
    region: str | None = None
    keeps_cache_long: bool = False
    has_stored_input: bool = False
    unbounded: str | None = None


def terms_of(sampling: Mapping[str, Any], format: str = "chat") -> Terms:
    """The terms of a request in the wire format that `Traits.format` names.

    Parameters count wherever they are read: at the top, in `extra_body`, or in Google's or Ollama's group.
    """
    layers = [dict(sampling), *objects([sampling.get("extra_body")])]
    layers += objects([each.get(name) for each in layers for name in (*GOOGLE_GROUPS, "options")])
    given = {name: value for layer in layers for name, value in layer.items() if value is not None}
    limits = [layer[name] for layer in layers for name in _ALL_LIMITS if isinstance(layer.get(name), int | float)]
    tier = (text(given.get("service_tier") or given.get("serviceTier")) or "").lower() or None
    has_template = any(name in given for name in ("tools", "response_format", "output_config"))
    return Terms(
        # Some servers read 0 or -1 as no limit.
        max_tokens=int(max(limits)) if limits and min(limits) > 0 and _is_limited(sampling, format) else None,
        extra_input=_TEMPLATE_TOKENS + _TOOL_TEMPLATE_TOKENS * has_template,
        # The part of a prediction that the model rejects is billed as output.
        extra_output=len(msgspec.json.encode(given["prediction"])) if "prediction" in given else 0,
        tier=None if tier in _STANDARD_TIERS else tier,
        speed=text(given.get("speed")),
        region=text(given.get("inference_geo")),
        keeps_cache_long=at(given, "prompt_cache_options", "ttl") == "12h",
        has_stored_input=any(name in given for name in _STORED_INPUT),
        unbounded=_unbounded(given),
    )


def _is_limited(sampling: Mapping[str, Any], format: str) -> bool:
    """Whether an output limit has a name and place that the format obeys. Any other can only raise the bound."""
    layers = [dict(sampling), *objects([sampling.get("extra_body")])]
    names = (*LIMITS, "max_output_tokens") if format == "responses" else LIMITS
    values = [layer.get(name) for layer in layers for name in names]
    if format == "gemini":
        groups = objects([layer.get(name) for layer in layers for name in GOOGLE_GROUPS])
        values += [layer.get(name) for layer in (sampling, *groups) for name in _GOOGLE_LIMITS]
    return any(isinstance(value, int | float) for value in values)


def _unbounded(given: dict[str, Any]) -> str | None:
    for tool in objects(given.get("tools")):
        if tool.get("type") not in ("function", "custom") and _OWN_TOOL_KEYS.isdisjoint(tool):
            return "tools"
    if at(given, "reasoning", "mode") == "pro":
        return "reasoning"
    for name in ("modalities", "responseModalities", "response_modalities"):
        if isinstance(kinds := given.get(name), list) and any(str(kind).lower() != "text" for kind in kinds):
            return name
    return next((name for name in _UNBOUNDED if given.get(name)), None)
