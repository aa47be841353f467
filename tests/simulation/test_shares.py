"""How several runs divide one quota."""

import pytest

from simulation.runs import Runs
from simulation.scenario import Model


def shared(per_second=20, knowledge="stated", **api):
    api = {"share": "s"} | ({"rpm": 60 * per_second} if knowledge == "stated" else {}) | api
    return Model(api=api, quota=((0, per_second),), has_headers=knowledge == "headers", retry_after=1)


def side_by_side(*models, **scenario):
    runs, drivers = Runs(models[0]), []
    for model in models:
        drivers.append(runs.start(model, **scenario))
        runs.clock.sleep(0.73)
    return runs, *drivers


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("knowledge", ["stated", "headers", "none"])
def test_busy_runs_get_equal_parts_and_use_the_whole_quota(knowledge, count):
    runs, *drivers = side_by_side(*[shared(knowledge=knowledge)] * count)
    served, refused, *each = runs.measure(60, *drivers)
    assert served > 0.95 * 20 and refused < 0.01
    assert max(each) < (1.25 if knowledge == "none" else 1.05) * min(each)


def test_without_a_share_the_same_runs_are_refused():
    runs, *_ = side_by_side(*[shared(10, "headers", share=None)] * 2)
    assert runs.measure(60)[1] > 0.02


def test_a_run_with_little_demand_is_not_slowed_and_leaves_the_rest():
    runs, busy = side_by_side(model := shared(50))
    modest = runs.start(model, concurrency=1)
    served, refused, _, own = runs.measure(30, busy, modest)
    assert served > 0.9 * 50 and not refused and own > 0.9 / model.latency


def test_a_run_whose_replies_are_slow_gets_its_part_before_the_first_has_come():
    model = shared()
    model.latency = 60
    runs, first, second = side_by_side(model, model)
    runs.clock.sleep(20)
    assert 0.4 * 20 * 20 < second.ledger.in_flight < first.ledger.in_flight < 0.6 * 20 * 21


@pytest.mark.parametrize(("ending", "seconds"), [("killed", 3.5), ("finished", 0.5)])
def test_the_part_of_a_run_that_is_gone_returns_within_seconds(ending, seconds):
    runs, _, second = side_by_side(shared(), shared())
    runs.clock.sleep(5)
    runs.kill(second) if ending == "killed" else second.exit()
    runs.clock.sleep(seconds)
    served, refused = runs.measure(2)
    assert served > 0.9 * 20 and not refused


def test_a_run_that_cannot_tell_the_others_of_its_demand_sends_nothing(monkeypatch):
    runs, first, second = side_by_side(shared(), shared())
    runs.clock.sleep(5)
    monkeypatch.setattr(second, "_follow_share", lambda pool: None)
    assert runs.measure(4)[1] == 0
    served, refused, _, own = runs.measure(5, first, second)
    assert served > 0.9 * 20 and not refused and not own


def test_the_lowest_limit_that_any_run_states_holds_for_all():
    runs, *_ = side_by_side(shared(50), shared(50, "none"), shared(50, rpm=600))
    runs.clock.sleep(2)
    assert 9 < runs.measure(20)[0] <= 10


def test_a_limit_is_remembered_when_the_only_run_that_knew_it_has_left():
    runs, knowing, *_ = side_by_side(shared(), shared(knowledge="none"), shared(knowledge="none"))
    runs.clock.sleep(2)
    knowing.exit()
    served, refused = runs.measure(10)
    assert served > 0.9 * 20 and not refused


def test_two_runs_that_start_together_learn_a_quota_from_bare_429s_as_one():
    model = Model(api={"share": "s"}, quota=((0, 50),))
    runs = Runs(model)
    for _ in range(2):
        runs.start(model)
        runs.clock.sleep(0.01)
    served, refused = runs.measure(30)
    assert served > 0.9 * 50 and refused < 0.01


def test_a_quota_of_tokens_is_divided_by_tokens():
    model = Model(api={"share": "s", "tpm": 60 * 12_000})
    runs = Runs(model)
    short, long = runs.start(model), runs.start(model, prompt_growth=1200)
    runs.clock.sleep(10)
    before = [driver.workload.routes[0].pool.quota.used[1] for driver in (short, long)]
    *_, many, few = runs.measure(30, short, long)
    used = [
        driver.workload.routes[0].pool.quota.used[1] - was for driver, was in zip((short, long), before, strict=True)
    ]
    assert many > 3 * few and all(0.45 < tokens / 30 / 12_000 < 0.52 for tokens in used)


@pytest.mark.parametrize(("most", "peak"), [(8, 8), (1, 2)])
def test_max_in_flight_is_divided_too_but_each_run_may_have_one_call(most, peak):
    runs, *drivers = side_by_side(*[Model(api={"share": "s", "max_in_flight": most})] * 2)
    runs.clock.sleep(3)
    counts = []
    for _ in range(200):
        runs.clock.sleep(0.05)
        counts.append([driver.ledger.in_flight for driver in drivers])
    assert max(map(sum, counts)) == peak and all(min(each) for each in counts[::50])
