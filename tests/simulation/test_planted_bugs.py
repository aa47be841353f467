"""The simulation can fail: each test plants one bug in the real core, and the quick seeds must catch it."""

import math

import pytest

from episweep.core.admission import Admission
from episweep.core.calls import Calls
from episweep.core.episodes import Episodes
from episweep.core.ledger import Ledger
from episweep.core.pace import Pace
from episweep.core.replicas import Replica
from episweep.core.retries import Retries
from simulation.promises import Broken
from simulation.world import QUICK_SEEDS, simulate


def assert_caught(words):
    """One bug can break several promises, so go on until the check that is meant for it objects."""
    for seed in QUICK_SEEDS:
        try:
            simulate(seed)
        except Broken as broken:
            assert f"--seed={seed}" in broken.__notes__[0]
            if words in str(broken):
                return
    pytest.fail(f"No run said: {words}")


def test_a_resume_that_forgets_recorded_replies_is_caught(monkeypatch):
    start = Episodes.start

    def start_afresh(self, pending, worker, keeps_texts):
        pending.recorded = pending.recorded[1:]
        start(self, pending, worker, keeps_texts)

    monkeypatch.setattr(Episodes, "start", start_afresh)
    assert_caught("Bought twice")


def test_a_request_that_is_journalled_only_with_its_answer_is_caught(monkeypatch):
    grant, book, unwritten = Admission._grant, Episodes.book, {}

    def grant_unwritten(self, call):
        grant(self, call)
        unwritten[call] = [self._context.effects.records.pop()]

    def book_with_request(self, call, *how, **more):
        self._context.effects.records += unwritten.pop(call, [])
        book(self, call, *how, **more)

    monkeypatch.setattr(Admission, "_grant", grant_unwritten)
    monkeypatch.setattr(Episodes, "book", book_with_request)
    assert_caught("A request has no row")


def test_a_lost_call_that_is_booked_as_free_is_caught(monkeypatch):
    monkeypatch.setattr("episweep.core.ledger.LOST", frozenset())
    assert_caught("A billed request counts as free")


def test_a_budget_that_overlooks_the_calls_in_flight_is_caught(monkeypatch):
    monkeypatch.setattr(Ledger, "allows", lambda self, usd: usd <= self.left_usd)
    assert_caught("Over budget")


def test_a_limiter_that_ignores_429s_is_caught(monkeypatch):
    monkeypatch.setattr(Pace, "refused", lambda self: False)
    assert_caught("Quota badly used")


def test_a_score_for_a_reply_that_was_all_thought_is_caught(monkeypatch):
    monkeypatch.setattr(Calls, "review", lambda self, asked, route, answer, call: answer)
    assert_caught("Wrong score")


def test_a_dead_workers_episodes_that_are_forgotten_are_caught(monkeypatch):
    abandon = Episodes.abandon
    monkeypatch.setattr(Episodes, "abandon", lambda *given: abandon(*given)[1:])
    assert_caught("Unfinished with exit 0")


def test_a_server_that_gets_every_call_at_once_is_caught(monkeypatch):
    monkeypatch.setattr(Replica, "window", math.inf)
    assert_caught("Server overloaded")


def test_a_model_that_is_never_probed_is_caught(monkeypatch):
    monkeypatch.setattr(Retries, "tend", lambda self: math.inf)
    monkeypatch.setattr("simulation.world._MOST_EVENTS", 20_000)
    assert_caught("The run does not end")
