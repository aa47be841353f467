"""After an upgrade that raises a built-in study's version, no ended episode is bought again unasked."""

import re
import shlex
from dataclasses import replace

import pytest
from click.testing import CliRunner

from episweep import ConfigError, Session, Trial, catalog
from episweep.cli import main
from episweep.preview import preview
from episweep.results.status import status
from episweep.session import rescore
from support.server import Server

GAME = ("task=negotiation", "task.game=rent", "task.max_rounds=1", "task.starter=0", "seed=range(6)")
PAID = ("model=openai/m", "sampling.max_tokens=50", "api.rpm=1e6", "concurrency=1")
BY_VERSION = "SELECT task_version, sum(scored), sum(pending) FROM cells GROUP BY ALL ORDER BY ALL"


@pytest.fixture
def upgrade(monkeypatch):
    """Act as a later release, in which every built-in task has a higher version."""
    find = catalog.builtin_task
    return lambda: monkeypatch.setattr(catalog, "builtin_task", lambda name: replace(find(name), version=99))


@pytest.fixture
def server():
    with Server() as server:
        yield server


def command(*words, code=0):
    done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def stop_halfway(lab, server, *settings):
    server.configure(credit=server.ledger()["billed"] + 28)
    summary = lab.run(*settings, *PAID, *server.overrides())
    server.configure(credit=None)
    assert summary.scored and summary.pending
    return summary


def test_a_finished_run_stays_as_it_is_whatever_goes_on_with_it(lab, server, upgrade):
    sweep = (*GAME, *PAID, *server.overrides(), f"out={lab.out}")
    first, billed = lab.run(*sweep), server.ledger()["billed"]
    tables = lab.sql("FROM cells"), lab.sql("FROM episodes ORDER BY ALL")
    upgrade()
    assert lab.resume() == lab.resume(accept_changes=True) == lab.run(*sweep) == first
    assert "stays as it is" in command("resume", lab.out) and preview(sweep)["to_play"] == 0
    assert server.ledger()["billed"] == billed and tables == (
        lab.sql("FROM cells"),
        lab.sql("FROM episodes ORDER BY ALL"),
    )


def test_an_unfinished_run_names_the_cost_and_a_command_that_works(lab, server, upgrade):
    scored, before = stop_halfway(lab, server, *GAME).scored, server.ledger()
    upgrade()
    said = command("resume", lab.out, "budget.usd=5", code=2)
    assert f"Its {scored} ended episodes" in said and server.ledger()["requests"] == before["requests"]
    low, high = map(float, re.search(r"6 episodes, for \$([\d.]+) to \$([\d.]+) by what", said).groups())
    command(*shlex.split(said.partition("To do that: episweep ")[2]))
    assert low <= server.ledger()["usd"] - before["usd"] <= high
    assert lab.sql(BY_VERSION)[0][1:] == (scored, 0) and lab.sql(BY_VERSION)[1] == (99, 6, 0)
    assert status(lab.out)["budget_usd"] == 5 and lab.resume().scored == 6


@pytest.mark.parametrize("change", ["seed=range(7)", "task.max_rounds=2"])
def test_a_sweep_into_an_older_run_asks_once(lab, server, upgrade, change):
    sweep = (*GAME, *PAID, *server.overrides(), f"out={lab.out}")
    lab.run(*sweep)
    upgrade()
    with pytest.raises(ConfigError, match=r"episodes, for \$.*add accept_changes=true"):
        lab.run(*sweep, change)
    planned = preview([*sweep, change])
    assert planned["to_play"] >= 6 and "accept_changes=true" in planned["warnings"][0]
    assert lab.run(*sweep, change, "accept_changes=true", "budget.usd=0").pending == planned["to_play"]
    assert lab.run(*sweep, change, "budget.usd=5").scored == planned["to_play"]


def test_a_default_that_the_upgrade_changed_is_followed(lab, server, upgrade, monkeypatch):
    sweep = (*GAME, *PAID, *server.overrides())
    scored = stop_halfway(lab, server, *GAME).scored
    upgrade()
    fields = catalog.builtin_task("negotiation").params_type.__dataclass_fields__
    monkeypatch.setattr(fields["off_table"], "default", "reject")
    assert lab.run(*sweep, "seed=0").scored == 1 and lab.one("SELECT count(*) FROM episodes") == scored
    lab.resume(accept_changes=True)
    lab.run(*sweep)
    query = "SELECT params.off_table, params.max_rounds, scored FROM cells WHERE task_version = 99"
    assert lab.sql(query) == [("reject", 1, 6)]


def test_the_other_tasks_of_a_run_go_on(lab, server, upgrade):
    waiting = stop_halfway(lab, server, *GAME).pending
    stop_halfway(lab, server, lab.talk, "seed=range(10)")
    upgrade()
    said = command("resume", lab.out, code=3)
    assert f"{waiting} pending" in said and said.count("episweep resume") == 1
    assert lab.sql("SELECT task, pending FROM cells ORDER BY ALL") == [("negotiation", waiting), ("talk", 0)]


def test_failures_that_could_be_retried_wait_for_consent(lab, server, upgrade):
    server.configure(faults=1, fault_kinds=("500",))
    failed = lab.run(*GAME, "seed=0", *PAID, "api.retries=0", *server.overrides())
    server.configure(faults=0)
    upgrade()
    assert failed.failed == 1 and "accept_changes=true" in command("resume", lab.out, code=1)
    assert not server.ledger()["billed"] and lab.resume(accept_changes=True).scored == 1


def test_a_loop_reads_its_ended_episodes_back_and_asks_before_it_mixes_versions(lab, server, upgrade):
    settings = (*GAME, *PAID, *server.overrides(), f"out={lab.out}")
    with Session(*settings) as session:
        first, ids = session.play([Trial(0), Trial(1)]), session.check([Trial(0), Trial(2)])
    upgrade()
    with Session(*settings) as session:
        assert session.play([Trial(0), Trial(1)]) == first and session.check([Trial(0), Trial(2)]) == ids
        with pytest.raises(ConfigError, match="accept_changes=true"):
            session.play([Trial(1), Trial(2)])
    for consent in (True, False):
        with Session(*settings, accept_changes=consent) as session:
            assert session.play([Trial(1), Trial(2)])[0] == first[1]
    assert lab.one("SELECT count(*) FROM episodes") == 3 and "other rules" in str(status(lab.out)["warnings"])


def test_rescoring_by_a_newer_version_is_kept_as_a_warning(lab, upgrade):
    lab.run(*GAME, "model=scripted/conceder")
    upgrade()
    assert rescore(lab.out) == (6, []) and "by the new rules" in str(status(lab.out)["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_tournament_is_played_anew_only_if_it_is_unfinished_and_the_user_agrees(lab, upgrade, is_finished):
    models = ["model=scripted/conceder", "task.game=rent", "seed=range(7)", f"out={lab.out}"]
    command("tournament", *models)
    more = [] if is_finished else ["seed=range(8)"]
    calls = lab.one("SELECT count(*) FROM calls")
    upgrade()
    command("resume", lab.out, *more, code=0 if is_finished else 2)
    assert lab.one("SELECT count(*) FROM calls") == calls
    if not is_finished:
        command("resume", lab.out, "accept_changes=true")
        assert [row[1:] for row in lab.sql(BY_VERSION)] == [(14, 0), (16, 0)]
        assert "accept_changes" not in command("resume", lab.out)
