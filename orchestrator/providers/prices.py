"""This module works out what a call costs, from the user's prices or LiteLLM's table."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

from episweep.providers import table
from episweep.providers.charges import Terms
from episweep.providers.wire import Answer

_TABLE_KEYS = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cache_read": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
    "cache_write_1h": "cache_creation_input_token_cost_above_1hr",
    "reasoning": "output_cost_per_reasoning_token",
}
_THRESHOLD = re.compile(r"(?:in|out)put_cost_per_token_above_(\d+)k_tokens")
_SERVICE = re.compile(r"input_cost_per_token_(flex|priority|ultrafast|balanced)")
_ANTHROPIC_CACHE = {"cache_read": 0.1, "cache_write": 1.25, "cache_write_1h": 2.0}
_BATCH = "batches"
# OpenAI serves `fast` as `priority`, and says so in the reply.
_SAME_TIER = {"fast": "priority"}
# OpenRouter's hosts can charge more than the model's maker does.
_HOST_MARGIN = 2.0
_PLAIN = Terms()


class Rates(Struct, frozen=True, dict=True):
    """This gives the USD per million tokens for a call with more than `above` input tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    reasoning: float
    above: int = 0

    @cached_property
    def dearest(self) -> tuple[float, float]:
        """The highest rates for a token of input and for one of output."""
        return max(self.input, self.cache_read, self.cache_write, self.cache_write_1h), max(self.output, self.reasoning)

    def of_input(self, answer: Answer, tokens: int, terms: Terms) -> float:
        read, written, kept = answer.cache_read_tokens, answer.cache_write_tokens, answer.cache_write_1h_tokens
        if not (read or written):
            return tokens * self.input
        kept = kept or (written if terms.keeps_cache_long else 0)
        return (
            (tokens - read - written) * self.input
            + read * self.cache_read
            + (written - kept) * self.cache_write
            + kept * self.cache_write_1h
        )


class Price(Struct, frozen=True, omit_defaults=True):
    """This prices one model's calls by its rates. Each list runs from the longest context down to `above=0`.

    `factors` multiply a call's cost at a speed or in a region. An `estimate` is another host's price: it bounds a
    call, and says nothing of what that cost. A `stated` one is the user's, for the calls as they are sent.
    """

    standard: list[Rates]
    services: dict[str, list[Rates]] = {}  # by service tier, and `batches`
    factors: dict[str, float] = {}
    source: Literal["table", "estimate", "stated"] = "table"

    def _rates(self, input_tokens: int, service: str | None) -> Rates:
        for rates in self.services.get(_SAME_TIER.get(service, service), self.standard) if service else self.standard:
            if input_tokens > rates.above:
                break
        return rates

    def _factor(self, speed: str | None, region: str | None) -> float:
        return self.factors.get(speed or "", 1.0) * self.factors.get(region or "", 1.0) if speed or region else 1.0

    def unpriced_key(self, terms: Terms) -> str | None:
        """The sampling key that asks for a dearer service whose rates are not known."""
        if self.source == "stated":
            return None
        if terms.tier and terms.tier != "flex" and _SAME_TIER.get(terms.tier, terms.tier) not in self.services:
            return "service_tier"
        return "speed" if terms.speed not in (None, "standard", *self.factors) else None

    def cost(self, answer: Answer, batch: bool = False, terms: Terms = _PLAIN) -> float | None:
        """USD for the usage that the answer reports, or None if it reports none.

        The reply says how it was served. Where it does not, it was served as the request's `terms` asked.
        """
        tokens, output, thought = answer.input_tokens, answer.output_tokens, answer.reasoning_tokens
        if tokens is None or output is None:
            return None
        rates = self._rates(tokens, _BATCH if batch else answer.service_tier or terms.tier)
        usd = rates.of_input(answer, tokens, terms) + (output - thought) * rates.output + thought * rates.reasoning
        return usd * self._factor(answer.speed or terms.speed, answer.region or terms.region) / 1e6

    def cache_saving(self, answer: Answer, batch: bool = False, terms: Terms = _PLAIN) -> float:
        """USD that the input would have cost without caching, less what it did. A write alone makes it negative."""
        tokens = answer.input_tokens
        if tokens is None or not (answer.cache_read_tokens or answer.cache_write_tokens):
            return 0.0
        rates = self._rates(tokens, _BATCH if batch else answer.service_tier or terms.tier)
        factor = self._factor(answer.speed or terms.speed, answer.region or terms.region)
        return (tokens * rates.input - rates.of_input(answer, tokens, terms)) * factor / 1e6

    def bound(self, input_tokens: int, output_tokens: int, batch: bool = False, terms: Terms = _PLAIN) -> float:
        """The most that a call within these sizes can cost."""
        per_input, per_output = self._rates(input_tokens, _BATCH if batch else terms.tier).dearest
        most = (input_tokens * per_input + output_tokens * per_output) / 1e6
        if terms.tier and not batch:  # the provider may serve it at the standard tier instead, which can be dearer
            per_input, per_output = self._rates(input_tokens, None).dearest
            most = max(most, (input_tokens * per_input + output_tokens * per_output) / 1e6)
        return most * self._factor(terms.speed, terms.region) * (_HOST_MARGIN if self.source == "estimate" else 1)


def price_of(model: str, own: Mapping[str, float]) -> Price | None:
    """The model's rates, or None if they are unknown. `own` holds the user's, in USD per million tokens."""
    source: Literal["table", "estimate", "stated"] = "stated" if "input" in own and "output" in own else "table"
    if source == "table" and model.startswith("openrouter/") and model.endswith(":free"):
        return price_of(model, {"input": 0.0, "output": 0.0})
    entry = table.entry(model) if source == "table" else {}
    if source == "table" and not entry:
        entry, source = table.makers_entry(model), "estimate"
    tiers = _tiers(entry)
    if not {"input", "output"} <= tiers[0].keys() | own.keys():
        return None
    cache_factors = _ANTHROPIC_CACHE if model.startswith("anthropic/") or "claude" in model else {}

    def rates(above: int, service: str = "") -> Rates:
        standard = _complete(tiers[above] | dict(own), cache_factors)
        if not service:
            return Rates(**standard, above=above)
        # A rate that the table lacks for this service moves as the input price does.
        served = _stated(entry, f"_{service}").get("input")
        factor = served / tiers[0]["input"] if served and "input" in tiers[0] else 0.5 if service == _BATCH else 1
        stated = _stated(entry, f"_above_{above // 1000}k_tokens_{service}" if above else f"_{service}")
        found = {kind: rate * factor for kind, rate in standard.items()}
        found |= {kind: rate for kind, rate in stated.items() if kind not in own}
        if standard["reasoning"] == standard["output"]:
            found["reasoning"] = found["output"]
        return Rates(**found, above=above)

    longest_first = sorted(tiers, reverse=True)
    services = [_BATCH, *(match[1] for key in entry if (match := _SERVICE.fullmatch(key)))]
    return Price(
        [rates(above) for above in longest_first],
        {service: [rates(above, service) for above in longest_first] for service in services},
        _factors(entry),
        source,
    )


def _factors(entry: Mapping[str, Any]) -> dict[str, float]:
    regional = {key.rpartition("_")[2]: factor for key, factor in entry.items() if key.startswith("regional_proc")}
    listed = regional | entry.get("provider_specific_entry", {})
    return {name: float(factor) for name, factor in listed.items() if isinstance(factor, int | float)}


def _stated(entry: Mapping[str, Any], suffix: str = "") -> dict[str, float]:
    """The table's rates per million tokens. It writes 0 for some prices that it does not know."""
    per_token = {kind: entry.get(key + suffix) for kind, key in _TABLE_KEYS.items()}
    # OpenAI keeps its long-lived entries for twelve hours.
    per_token["cache_write_1h"] = per_token["cache_write_1h"] or entry.get(
        f"{_TABLE_KEYS['cache_write']}_above_12hr{suffix}"
    )
    if not suffix:
        per_token["cache_read"] = per_token["cache_read"] or entry.get("input_cost_per_token_cache_hit")
    return {kind: round(rate * 1e6, 10) for kind, rate in per_token.items() if rate}


def _tiers(entry: Mapping[str, Any]) -> dict[int, dict[str, float]]:
    """The stated rates, by the number of input tokens above which they apply."""
    tiers = {0: _stated(entry)}
    for tier in entry.get("tiered_pricing", ()):
        if "range" in tier:
            tiers[int(tier["range"][0])] = tiers[0] | _stated(tier)
    below = tiers[0]
    for thousands in sorted({int(match[1]) for key in entry if (match := _THRESHOLD.fullmatch(key))}):
        stated = _stated(entry, f"_above_{thousands}k_tokens")
        rise = {side: stated[side] / below[side] for side in ("input", "output") if side in stated and side in below}
        scaled = {
            kind: rate * rise.get("output" if kind in ("output", "reasoning") else "input", 1)
            for kind, rate in below.items()
        }
        below = tiers[thousands * 1000] = scaled | stated
    return tiers


def _complete(rates: dict[str, float], cache_factors: Mapping[str, float]) -> dict[str, float]:
    cache = {kind: rates["input"] * cache_factors.get(kind, 1) for kind in _ANTHROPIC_CACHE}
    if not cache_factors and "cache_write" in rates:
        cache["cache_write_1h"] = rates["cache_write"]
    return cache | {"reasoning": rates["output"]} | rates
