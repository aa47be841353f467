"""The limiter against a simulated provider, on a simulated clock."""

import heapq
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episweep.core.quota import Quota

NONE = [None] * 4


def simulate(quota, per_minute, seconds, latency=0.3, size=None, advertise=False, noise=0.0, burst=1, start=0):
    """Gives the share of the quota used and the share of requests refused, from `start` on.

    `per_minute(t)` is the true limit, of requests or, with `size`, of tokens. The client guesses sizes roughly.
    """
    rng, serials, answers = random.Random(0), itertools.count(), []
    now, level, at = 0.0, per_minute(0) / 60 * burst, 0.0
    used = sent = refused = 0
    amount, error = size(rng) if size else 1, 1
    while now < seconds:
        while answers and answers[0][0] <= now:
            _, _, sent_at, charge, actual = heapq.heappop(answers)
            if advertise:
                quota.advertise([None, per_minute(now), None, None] if size else [per_minute(now), *NONE[1:]], now)
            quota.settle(charge, actual) if actual else quota.refuse(sent_at, 1, now)
        charge = (1, amount * error, 0, 0)
        if wait := quota.wait(charge, now):
            now = min([now + max(wait, 0.002), *(answer[0] for answer in answers[:1])])
            continue
        rate = per_minute(now) / 60
        level, at = min(rate * burst, level + (now - at) * rate), now
        served = level >= min(amount, rate * burst) and rng.random() >= noise
        level -= amount * served
        if now >= start:
            used, sent, refused = used + amount * served, sent + 1, refused + (not served)
        done = now + (latency * rng.uniform(0.5, 1.5) if served else 0.005)
        heapq.heappush(answers, (done, next(serials), now, charge, (1, amount, 0, 0) if served else None))
        amount, error = size(rng) if size else 1, rng.uniform(0.8, 1.2)
    return used / sum(per_minute(second) / 60 for second in range(start, seconds)), refused / sent


def tokens(rng):
    return rng.uniform(100, 1500)


@settings(max_examples=15)
@given(st.integers(30, 12_000), st.floats(0.01, 10))
def test_a_stated_rpm_is_used_and_not_passed(rpm, latency):
    used, refused = simulate(Quota([rpm, None, None, None]), lambda _: rpm, 60, latency)
    assert used >= 0.95 and refused == 0


@pytest.mark.parametrize("tpm", [30_000, 200_000, 3_000_000])
def test_a_stated_tpm_is_used_with_sizes_known_only_roughly(tpm):
    used, refused = simulate(Quota([None, tpm, None, None]), lambda _: tpm, 120, size=tokens)
    assert used >= 0.85 and refused < 0.02


@pytest.mark.parametrize("rpm", [120, 1200, 12_000])
def test_a_limit_is_learned_from_headers(rpm):
    used, refused = simulate(Quota(NONE), lambda _: rpm, 60, advertise=True)
    assert used >= 0.9 and refused < 0.03


@pytest.mark.parametrize("latency", [0.01, 2])
@pytest.mark.parametrize("rpm", [300, 1200, 12_000])
def test_a_limit_is_learned_from_bare_429s(rpm, latency):
    used, refused = simulate(Quota(NONE), lambda _: rpm, 40, latency)
    assert used >= 0.8 and refused < 0.05


def test_a_token_limit_is_learned_from_bare_429s():
    used, refused = simulate(Quota(NONE), lambda _: 1_000_000, 120, size=tokens)
    assert used >= 0.8 and refused < 0.05


@pytest.mark.parametrize("advertise", [True, False])
@pytest.mark.parametrize(("before", "after"), [(6000, 600), (600, 3000)])
def test_a_limit_that_drops_or_rises_is_followed(before, after, advertise):
    limit = lambda now: before if now < 30 else after  # noqa: E731
    used, refused = simulate(Quota(NONE), limit, 150, advertise=advertise, start=60)
    assert used >= 0.8 and refused < 0.05


def test_refusals_that_ignore_the_pace_do_not_strangle_the_run():
    used, _ = simulate(Quota([3000, None, None, None]), lambda _: 3000, 120, noise=0.1)
    assert used >= 0.6


def test_a_cap_on_calls_in_flight_holds():
    quota, charge = Quota(NONE, max_in_flight=2, ramp=False), (1, 0, 0, 0)
    assert [quota.wait(charge, 0) for _ in range(3)] == [0, 0, float("inf")]
    quota.settle(charge, charge)
    assert quota.wait(charge, 0) == 0
