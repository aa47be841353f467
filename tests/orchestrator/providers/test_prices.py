import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep.providers import table
from episweep.providers.charges import Terms
from episweep.providers.endpoints import endpoint
from episweep.providers.prices import Price, price_of
from episweep.providers.wire import Answer

TIERED = {
    "input_cost_per_token": 1e-6,
    "output_cost_per_token": 10e-6,
    "cache_read_input_token_cost": 0.1e-6,
    "input_cost_per_token_above_200k_tokens": 2e-6,
    "output_cost_per_token_above_200k_tokens": 15e-6,
    "input_cost_per_token_batches": 0.5e-6,
    "cache_read_input_token_cost_batches": 0.1e-6,
    "input_cost_per_token_priority": 2e-6,
    "output_cost_per_token_priority": 18e-6,
}


def used(inputs, outputs, **more):
    return Answer(input_tokens=inputs, output_tokens=outputs, **more)


@pytest.fixture
def listed(monkeypatch):
    def price(entry, **own):
        monkeypatch.setattr(table, "entry", lambda _: entry)
        return price_of("m", own)

    return price


def test_cache_writes_are_charged_instead_of_input():
    price = price_of("m", {"input": 3, "cache_write": 3.75, "output": 15})
    assert price.cost(used(12_307, 550, cache_write_tokens=12_304)) == pytest.approx(0.054399, rel=1e-12)


def test_claude_with_two_own_prices_still_pays_for_cache_writes():
    price = price_of("anthropic/m", {"input": 1, "output": 2})
    answer = used(4_000_000, 0, cache_read_tokens=10**6, cache_write_tokens=2 * 10**6, cache_write_1h_tokens=10**6)
    assert price.cost(answer) == pytest.approx(1 + 0.1 + 1.25 + 2)
    assert price.cache_saving(answer) == pytest.approx(0.9 - 0.25 - 1)


def test_a_long_context_reprices_the_whole_call(listed):
    price = listed(TIERED)
    assert price.cost(used(200_000, 1000)) == pytest.approx(0.2 + 0.01)
    assert price.cost(used(300_000, 1000, cache_read_tokens=100_000)) == pytest.approx(0.4 + 0.02 + 0.015)


def test_batches_and_service_tiers_have_their_own_rates(listed):
    price = listed(TIERED)
    assert price.cost(used(2000, 1000, cache_read_tokens=1000), batch=True) == pytest.approx(0.0005 + 0.0001 + 0.005)
    assert price.cost(used(1000, 1000, service_tier="priority", reasoning_tokens=500)) == pytest.approx(0.02)
    assert price.cost(used(1000, 1000, service_tier="default")) == pytest.approx(0.011)
    assert price.bound(1000, 1000, terms=Terms(tier="priority")) == pytest.approx(0.02)


def test_ranged_tiers_apply(listed):
    ranges = [
        {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-6, "range": [0, 1000.0]},
        {"input_cost_per_token": 5e-6, "output_cost_per_token": 5e-6, "range": [1000.0, 9000.0]},
    ]
    price = listed({"tiered_pricing": ranges})
    assert [price.cost(used(size, 0)) for size in (1000, 2000)] == pytest.approx([0.001, 0.01])


def test_reasoning_can_have_its_own_price():
    price = price_of("m", {"input": 0, "output": 1, "reasoning": 3})
    assert price.cost(used(5, 3_000_000, reasoning_tokens=1_000_000)) == 5


def test_own_prices_beat_the_table_one_by_one(listed):
    assert listed(TIERED, output=4).cost(used(100_000, 10**6)) == pytest.approx(4.1)


def test_unknown_is_not_free_but_an_own_zero_is(listed):
    assert price_of("hosted_vllm/gpt-4o", {}) is None
    assert price_of("hosted_vllm/m", {"input": 1}) is None
    assert price_of("hosted_vllm/m", {"input": 0, "output": 0}).cost(used(9, 9)) == 0
    assert price_of("gpt-4o", {}).cost(used(9, None)) is None
    assert listed({"input_cost_per_token": 0, "output_cost_per_token": 0}) is None


@pytest.mark.parametrize(
    "model", ["openai/gpt-4o", "anthropic/claude-haiku-4-5", "gemini/gemini-2.5-pro", "bedrock/claude-opus-latest"]
)
def test_the_table_knows_prefixed_names_and_aliases(model):
    assert price_of(model, {}).cost(used(1000, 1000)) > 0
    assert endpoint(model).traits.max_output > 1000


def test_every_price_in_the_table_can_be_stored_and_read_back():
    prices = [price for model in table._models() if (price := price_of(model, {}))]
    assert len(prices) > 1000
    assert msgspec.json.decode(msgspec.json.encode(prices), type=list[Price]) == prices


@given(st.lists(st.integers(0, 150_000), min_size=6, max_size=6), st.booleans(), st.sampled_from([None, "priority"]))
def test_no_call_costs_more_than_its_bound(sizes, batch, tier):
    fresh, read, written, kept, shown, thought = sizes
    answer = used(fresh + read + written + kept, shown + thought, reasoning_tokens=thought, service_tier=tier)
    answer.cache_read_tokens, answer.cache_write_tokens, answer.cache_write_1h_tokens = read, written + kept, kept
    for model in ("gemini/gemini-2.5-pro", "claude-haiku-4-5", "gpt-5.6"):
        price = price_of(model, {})
        assert (
            0
            <= price.cost(answer, batch)
            <= price.bound(answer.input_tokens + 1, answer.output_tokens, batch, Terms(tier=tier))
        )
