"""Stopping at a precision, from the user's side."""

import signal

import pytest
from click.testing import CliRunner

from episweep import ConfigError
from episweep.cli import main
from support.lab import until
from support.server import Server

COIN = """
@dataclass(frozen=True)
class Params:
    rate: float = 0.5
    breaks: int = 0

@task
async def coin(params: Params, episode: Episode):
    await episode.agent("caller").reply(f"Toss {episode.id}")
    if params.breaks and episode.seed % params.breaks == 0:
        raise RuntimeError("The coin rolled away.")
    rng = episode.stream(episode.case.id if episode.case else "")
    return {"won": rng.random() < params.rate, "side": "heads", "prize": None}
"""
SEATS = """
@dataclass(frozen=True)
class Params:
    noisy: float = 0.5
    rate: float = 0.0
    table: float = 0

def design(params, models):
    return [Setup(Params(0, rate, params.noisy), models[0], group="seats") for rate in (0.0, params.noisy)]

@task(design=design)
async def seats(params: Params, episode: Episode):
    return {"won": episode.rng.random() < params.rate}
"""
FREE = ("model=scripted/echo", "seed=range(2000)", "precision.metric=won")
BY_RATE = "SELECT scored + failed FROM cells ORDER BY params.rate"


def is_prefix(lab):
    return lab.sql("SELECT DISTINCT max(seed) + 1 = count(DISTINCT seed) FROM episodes GROUP BY cell_id") == [(True,)]


def test_a_rare_outcome_stops_far_sooner_than_an_even_one_and_the_report_says_why(lab):
    summary = lab.run(lab.task(COIN), *FREE, "task.rate=0.02,0.5", "precision.half_width=0.05")
    [(rare,), (even,)] = lab.sql(BY_RATE)
    assert 30 <= rare <= 150 and 375 <= even <= 410 and is_prefix(lab)
    assert (summary.planned, summary.scored, summary.pending, summary.exit_code) == (rare + even, rare + even, 0, 0)
    assert lab.one("SELECT sum(pending), sum(planned) FROM cells") == (0, rare + even)
    assert f"Reached ±0.05 at {even} seeds" in CliRunner().invoke(main, ["report", str(lab.out)]).stdout


@pytest.mark.slow
def test_a_smaller_half_width_adds_seeds_and_a_larger_one_drops_none(lab):
    task = lab.task(COIN)
    wide = lab.run(task, *FREE, "precision.half_width=0.1").scored
    assert lab.resume().scored == lab.run(task, "model=scripted/echo", "seed=range(2000)").scored == wide
    narrow = lab.resume("precision.half_width=0.05").scored
    assert 90 <= wide <= 110 and 375 <= narrow <= 410 and lab.one("SELECT count(*) FROM calls") == narrow
    assert lab.resume("precision.half_width=0.2").scored == narrow
    assert lab.one("SELECT planned, pending FROM cells") == (narrow, 0)


@pytest.mark.slow
def test_the_seeds_are_a_bound_and_turning_precision_off_plays_them_all(lab, capsys):
    summary = lab.run(lab.task(COIN), *FREE, "seed=range(100,220)", "task.rate=0,0.5", "precision.half_width=0.05")
    assert lab.sql(BY_RATE) == [(80,), (120,)] and summary.exit_code == 0
    assert lab.one("SELECT stopped FROM cells WHERE params.rate > 0").startswith("Took all its 120 seeds")
    assert "1 of 2 cells ran out of seeds" in capsys.readouterr().err
    assert lab.resume("precision.metric=null").scored == 240
    assert lab.one("SELECT count(stopped), sum(pending) FROM cells") == (0, 0)


@pytest.mark.slow
def test_a_run_never_plays_beyond_the_seeds_that_it_names(lab):
    lab.run(task := lab.task(COIN), *FREE, "precision.half_width=0.2")
    assert lab.run(task, *FREE, "seed=range(50)", "precision.half_width=0.05").scored == 50


def test_the_set_ups_of_a_design_group_get_the_same_seeds(lab):
    lab.run(lab.task(SEATS), *FREE, "task.noisy=0.01,0.5", "precision.half_width=0.1")
    quiet, noisy = lab.sql("SELECT min(scored), max(scored) FROM cells GROUP BY params.table ORDER BY params.table")
    assert quiet[0] == quiet[1] < noisy[0] == noisy[1]


def test_failures_are_no_scores_and_are_tried_once_a_command(lab):
    summary = lab.run(lab.task(COIN), *FREE, "task.rate=0", "task.breaks=1,2", "precision.half_width=0.05")
    always, half = lab.sql("SELECT scored, failed, stopped FROM cells ORDER BY params.breaks")
    assert always[0] == 0 and always[1] <= 30 and "failed alike" in always[2]
    assert half[0] >= 80 and half[2].startswith("Reached")
    assert (summary.exit_code, summary.failed) == (1, always[1] + half[1])
    assert lab.resume().planned == summary.planned


def test_every_case_gets_the_same_seeds(lab):
    (cases := lab.folder / "cases.csv").write_text("id\na\nb\nc\nd\n")
    lab.run(lab.task(COIN), *FREE, f"task.cases={cases}", "precision.half_width=0.05")
    [(taken,)] = lab.sql("SELECT DISTINCT count(*) FROM episodes GROUP BY case_id")
    assert 90 <= taken <= 160 and is_prefix(lab)
    assert "for these cases" in lab.one("SELECT stopped FROM cells")


@pytest.mark.parametrize("metric", ["wonn", "side"])
def test_a_metric_that_is_no_number_of_the_task_stops_the_run_after_ten_episodes(lab, metric):
    summary = lab.run(lab.task(COIN), *FREE, f"precision.metric={metric}", "precision.half_width=0.1")
    assert (summary.scored, summary.exit_code) == (10, 3) and "Valid: prize, won" in summary.stopped
    with pytest.raises(ConfigError, match=f"Unknown precision.metric '{metric}'"):
        lab.resume()
    assert lab.resume("precision.metric=won").exit_code == 0


@pytest.mark.slow
def test_a_metric_that_never_applies_takes_every_seed(lab):
    lab.run(lab.task(COIN), *FREE, "seed=range(150)", "precision.metric=prize", "precision.half_width=1")
    assert lab.one("SELECT scored, stopped FROM cells") == (150, "None of its 150 seeds gave prize a value.")


@pytest.mark.parametrize("given", [["precision.metric=won"], ["precision.half_width=0.1"], ["precision.half_width=0"]])
def test_half_a_setting_is_refused(lab, given):
    with pytest.raises(ConfigError, match="half_width"):
        lab.run(lab.talk, "model=scripted/echo", *given)


@pytest.mark.slow
def test_a_new_task_version_keeps_the_whole_bound(lab):
    lab.run(lab.task(COIN), *FREE, "precision.half_width=0.2")
    lab.task(COIN.replace("@task", "@task(version=2)"))
    assert lab.resume("precision.half_width=0.1").scored >= 90


@pytest.mark.slow
def test_a_budget_stop_is_resumed_to_where_an_unbroken_run_stops(lab):
    settings = (lab.task(COIN), *FREE, "precision.half_width=0.1")
    unbroken = lab.run(*settings, f"out={lab.folder / 'other'}").scored
    with Server() as server:
        paid = ("model=openai/m", "sampling.max_tokens=20", "api.rpm=1e6", *server.overrides())
        summary = lab.run(*settings, *paid, "budget.usd=0.003")
        assert summary.exit_code == 3 and 30 < summary.scored < unbroken and summary.pending
        assert lab.resume("budget.usd=1").scored == server.ledger()["billed"] == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_a_killed_run_stops_where_an_unbroken_one_does(lab, engine):
    settings = (lab.task(COIN), *FREE, "task.rate=0.1,0.5", "precision.half_width=0.07")
    with Server(latency=0.05, jitter=0.9) as server:
        paid = ("model=openai/m", "api.rpm=1e6", "concurrency=20", *server.overrides())
        process = lab.start("run", *settings, *paid, f"out={lab.out}")
        until(lambda: server.ledger()["billed"] > 130)
        process.send_signal(signal.SIGKILL)
        process.wait()
        lab.command("resume", lab.out, f"engine={engine}")
    broken, lab.out = lab.sql(BY_RATE), lab.folder / "other"
    lab.run(*settings)
    assert broken == lab.sql(BY_RATE)
