"""The ledger, under any order of reservations and answers."""

from hypothesis import given
from hypothesis import strategies as st

from episweep.core.ledger import Ledger, Spend
from episweep.core.routes import Route
from episweep.providers.wire import Answer
from episweep.storage.records import Asked
from episweep.sweep.schema import Api

ASKED = Asked("e", 0, "a", "a", "m", "key", [], [], "{}", 1, 1, False)


@given(st.lists(st.tuples(st.floats(0.001, 0.6), st.none() | st.floats(0, 1), st.booleans()), max_size=60))
def test_no_order_of_calls_passes_the_budget_or_puts_a_quarter_in_flight(calls):
    ledger, route, flying = Ledger(1.0, Spend()), Route("m", "m", Api(), None, None), []
    for bound, share, lands in calls:
        if ledger.allows(bound):
            ledger.reserve(bound)
            flying.append((bound, Answer("reset") if share is None else Answer(reported_usd=bound * share)))
            assert len(flying) == 1 or sum(usd for usd, _ in flying) <= ledger.left_usd / 4 + 1e-12
        if lands and flying:
            ledger.book(ASKED, route, *flying.pop(0), latency=1.0, batch=False)
        assert ledger.spent.counted_usd + sum(usd for usd, _ in flying) <= 1 + 1e-12
