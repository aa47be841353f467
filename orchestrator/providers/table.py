"""LiteLLM's data files, read in place: importing the package takes seconds and a quarter of a gigabyte."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

# The table lists some of these providers' models under a longer provider name, such as `bedrock_converse`.
_FAMILIES = ("vertex_ai", "bedrock", "cohere")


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
