"""From the critic's verdicts to the state of the dialogue and the reward."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from episweep.tasks.dialogue.critic.verdicts import Reading
from episweep.tasks.dialogue.domain import UNREADABLE, Domain

TURN_PENALTY = -0.1


@dataclass(frozen=True)
class State:
    """`value` is the mean verdict value, or the sale-to-list ratio of a deal. `verdict` is None if undecided."""

    met: bool
    verdict: str | None
    value: float | None = None
    price: float | None = None


def sale_to_list(price: float, listed: float, target: float) -> float:
    """0 at the list price and 1 at the buyer's target, unclipped."""
    return (listed - price) / (listed - target) + 0.0  # Adding zero turns -0.0 into 0.0.


def state_of(readings: Sequence[Reading], domain: Domain, case: Mapping[str, Any], deal_quorum: float) -> State:
    readable = [reading for reading in readings if reading.verdict != UNREADABLE]
    # The few samples that can be read are no fair draw: the short and the simple ones are among them.
    if not readable or 2 * len(readable) < len(readings):
        return State(False, None)
    votes = Counter(reading.verdict for reading in readable)
    if domain.prices:
        prices = Counter(reading.price for reading in readable if reading.price is not None)
        if not prices or votes[domain.success] / len(readable) < deal_quorum:
            return State(False, domain.denial)
        price = max(prices, key=lambda price: (prices[price], price))
        ratio = sale_to_list(price, case[domain.prices.list], case[domain.prices.target])
        return State(True, domain.success, ratio, price)
    # Rounded, so that a mean that equals the threshold cannot pass it by an error in the last bit.
    value = round(math.fsum(domain.value(reading.verdict) for reading in readable) / len(readable), 12)
    met = set(votes) == {domain.success} if domain.success_above is None else value > domain.success_above
    return State(met, max(votes, key=lambda verdict: (votes[verdict], -domain.value(verdict))), value)


def pays(state: State, domain: Domain, dense: bool) -> bool:
    """Whether this turn's reward is a value from the critic. Short of a deal there is none, dense or not."""
    return state.met or (dense and not domain.prices)


def reward_of(state: State, rewarder: State, domain: Domain, dense: bool) -> float:
    """`state` alone says whether the goal is met. The reward critic gives the amount, unless it was unreadable."""
    value = state.value if rewarder.verdict is None else rewarder.value
    return value if value is not None and pays(state, domain, dense) else TURN_PENALTY
