"""What a call costs, from the user's prices or LiteLLM's table."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from msgspec import Struct

from episweep.providers import table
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


class Rates(Struct, frozen=True, dict=True):
    """USD per million tokens, for a call with more than `above` input tokens."""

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

    def of_input(self, answer: Answer, tokens: int) -> float:
        read, written, kept = answer.cache_read_tokens, answer.cache_write_tokens, answer.cache_write_1h_tokens
        if not (read or written):
            return tokens * self.input
        return (
            (tokens - read - written) * self.input
            + read * self.cache_read
            + (written - kept) * self.cache_write
            + kept * self.cache_write_1h
        )


class Price(Struct, frozen=True):
    """One model's rates. Each list runs from the longest context down to `above=0`."""

    standard: list[Rates]
    services: dict[str, list[Rates]] = {}  # by service tier, and `batches`

    def _rates(self, input_tokens: int, service: str | None) -> Rates:
        for rates in self.services.get(service, self.standard) if service else self.standard:
            if input_tokens > rates.above:
                break
        return rates

    def cost(self, answer: Answer, batch: bool = False) -> float | None:
        """USD for the usage that the answer reports, or None if it reports none."""
        tokens, output, thought = answer.input_tokens, answer.output_tokens, answer.reasoning_tokens
        if tokens is None or output is None:
            return None
        rates = self._rates(tokens, _BATCH if batch else answer.service_tier)
        return (rates.of_input(answer, tokens) + (output - thought) * rates.output + thought * rates.reasoning) / 1e6

    def cache_saving(self, answer: Answer, batch: bool = False) -> float:
        """USD that the input would have cost without caching, less what it did. A write alone makes it negative."""
        tokens = answer.input_tokens
        if tokens is None or not (answer.cache_read_tokens or answer.cache_write_tokens):
            return 0.0
        rates = self._rates(tokens, _BATCH if batch else answer.service_tier)
        return (tokens * rates.input - rates.of_input(answer, tokens)) / 1e6

    def bound(self, input_tokens: int, output_tokens: int, batch: bool = False, tier: str | None = None) -> float:
        """The most that a call within these sizes can cost. `tier` is the request's `service_tier`."""
        per_input, per_output = self._rates(input_tokens, _BATCH if batch else tier).dearest
        most = (input_tokens * per_input + output_tokens * per_output) / 1e6
        # The provider may serve it at the standard tier instead, which can be dearer.
        return max(most, self.bound(input_tokens, output_tokens)) if tier and not batch else most


def price_of(model: str, own: Mapping[str, float]) -> Price | None:
    """The model's rates, or None if they are unknown. `own` holds the user's, in USD per million tokens."""
    entry = {} if "input" in own and "output" in own else table.entry(model)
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
    )


def _stated(entry: Mapping[str, Any], suffix: str = "") -> dict[str, float]:
    """The table's rates per million tokens. It writes 0 for some prices that it does not know."""
    per_token = {kind: entry.get(key + suffix) for kind, key in _TABLE_KEYS.items()}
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


def output_limit(model: str) -> int | None:
    """The most tokens that the model can write in one reply, if the table knows."""
    limit = table.entry(model).get("max_output_tokens")
    return int(limit) if isinstance(limit, int | float) and limit > 0 else None
