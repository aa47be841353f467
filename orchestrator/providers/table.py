"""This module reads LiteLLM's data files in place. Importing that package takes seconds and a quarter of a gigabyte."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

# The table lists some of these providers' models under a longer provider name, such as `bedrock_converse`.
_FAMILIES = ("vertex_ai", "bedrock", "cohere")
# OpenRouter's names for the makers that the table spells otherwise.
_MAKERS = {"google": "gemini", "x-ai": "xai", "mistralai": "mistral", "moonshotai": "moonshot", "z-ai": "zai"}


def _read(name: str) -> dict[str, msgspec.Raw]:
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("Episweep needs the litellm package. Install it with: pip install litellm")
    return msgspec.json.decode((Path(spec.origin).parent / name).read_bytes(), type=dict[str, msgspec.Raw])


@cache
def _models() -> dict[str, msgspec.Raw]:
    return _read("model_prices_and_context_window_backup.json")


@cache
def providers() -> frozenset[str]:
    """The prefixes that LiteLLM routes."""
    listed = msgspec.json.decode(_read("provider_endpoints_support_backup.json")["providers"])
    return frozenset({*listed, *_read("llms/openai_like/providers.json"), "vertex_ai_beta", "aiohttp_openai"})


def _listed(name: str) -> dict[str, Any]:
    found: dict[str, Any] = msgspec.json.decode(_models().get(name, b"{}"))
    return _listed(found["alias_of"]) if "alias_of" in found else found


def entry(model: str) -> dict[str, Any]:
    """What the table says of a model, or nothing. A name never borrows another provider's entry."""
    if found := _listed(model):
        return found
    provider, _, name = model.partition("/")
    found = _listed(name.removeprefix("converse/").removeprefix("invoke/").removeprefix("responses/"))
    host = str(found.get("litellm_provider"))
    return found if host == provider or (provider in _FAMILIES and host.startswith(provider)) else {}


def makers_entry(model: str) -> dict[str, Any]:
    """For a model at OpenRouter, what the table says of it at its maker, or else at its dearest other host."""
    if not (found := re.fullmatch(r"openrouter/~?([^/]+)/([^:]+)(:.*)?", model)):
        return {}
    maker, name = _MAKERS.get(found[1], found[1]), found[2]
    if own := entry(f"{maker}/{name}") or entry(f"{maker}/{name.replace('.', '-')}"):
        return own
    hosts = [_listed(key) for key in _models() if key.lower().endswith(f"/{name.lower()}")]
    return max(hosts, key=lambda host: host.get("output_cost_per_token") or 0, default={})


def by_pattern(model: str) -> dict[str, Any]:
    """What the table says of all models with such a name, which also covers those newer than itself."""
    facts: dict[str, Any] = {}
    for rule in _listed("fallback_generalizations").get("rules", ()):
        if re.search(rule["pattern"], model, re.IGNORECASE):
            facts |= rule["model_info"]
    return facts
