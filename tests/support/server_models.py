"""What the test server knows of real models. It reads LiteLLM's table itself, and shares no code with the product."""

import json
import re
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_MAKERS = {"openai": "openai", "anthropic": "anthropic", "google": "gemini", "deepseek": "deepseek"}


@dataclass(frozen=True)
class Model:
    name: str
    family: str = "local"  # whose rules hold: openai, anthropic, gemini, deepseek, openrouter, or nobody's
    facts: dict = field(default_factory=dict, repr=False)

    def lacks(self, ability):
        """Whether the table says in so many words that the model cannot do this."""
        return self.facts.get(f"supports_{ability}") is False

    def has(self, ability):
        return bool(self.facts.get(f"supports_{ability}"))

    @property
    def generation(self):
        """(6, 1) for gpt-6.1-sol."""
        found = re.search(r"(?:gpt|gemini)-(\d+)(?:\.(\d+))?", self.name)
        return (int(found[1]), int(found[2] or 0)) if found else (0, 0)

    @property
    def thinks_unasked(self):
        if "claude" in self.name:
            return bool(self.facts.get("thinking_always_on") or self.facts.get("thinking_on_by_default"))
        if self.name.startswith("google/gemini-") and not self.facts:
            return True
        quiet = self.facts.get("default_reasoning_effort") == "none" or re.search("-chat|2.5-flash-lite", self.name)
        return self.has("reasoning") and not quiet


@cache
def _table():
    path = Path(find_spec("litellm").origin).with_name("model_prices_and_context_window_backup.json")
    providers = {*_MAKERS.values(), "openrouter"}
    return {
        name: row for name, row in json.loads(path.read_bytes()).items() if row.get("litellm_provider") in providers
    }


def _facts(provider, name):
    rows = (_table().get(key, {}) for key in (f"{provider}/{name}", name))
    return next((row for row in rows if row.get("litellm_provider") == provider), {})


@cache
def model_named(name, families):
    """The model of that name, at an endpoint that serves these families."""
    if name.isalpha():  # no real model is named so, and most tests need not wait for the table
        return Model(name)
    maker, _, rest = name.partition("/")
    if "openrouter" in families and maker in _MAKERS and rest:
        own = rest.replace(".", "-") if maker == "anthropic" else rest
        return Model(name, "openrouter", _facts(_MAKERS[maker], own) | _facts("openrouter", name))
    for provider in (*_MAKERS.values(), "openrouter"):
        if facts := _facts(provider, name):
            return Model(name, provider if provider in families else "local", facts)
    return Model(name)
