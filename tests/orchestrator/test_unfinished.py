"""A run with nothing pending is finished only if whatever drove it came to its end."""

import signal
from contextlib import closing, suppress

import pytest
from click.testing import CliRunner

from episweep import Session, Trial, rounds
from episweep.cli.report import report
from episweep.cli.status import status
from support.server import Server

KILLED = """
import os, signal, sys
from episweep import Session, Trial

with Session(*sys.argv[1:]) as session:
    session.play([Trial(0)])
    os.kill(os.getpid(), signal.SIGKILL)
"""


def shown(lab):
    """The lines of `episweep status`, by their names."""
    lines = CliRunner().invoke(status, [str(lab.out)], catch_exceptions=False).output.splitlines()
    return {line[:12].strip(): line[12:] for line in lines}


def opened(lab, **keywords):
    return Session(lab.talk, "model=scripted/echo", out=lab.out, **keywords)


def test_a_program_killed_between_two_plays_stays_unfinished_until_it_is_run_again(lab, capsys):
    program = [lab.talk, "model=scripted/echo", f"out={lab.out}"]
    lab.command(*program, script=KILLED, code=-signal.SIGKILL)
    found = shown(lab)
    assert (found["State"], found["Episodes"]) == ("unfinished", "1 planned, 1 scored, 0 failed, 0 pending")
    assert found["To go on"].startswith("run the program again")
    assert "The run is unfinished" in CliRunner().invoke(report, [str(lab.out)]).output

    lab.resume()
    assert "still unfinished" in capsys.readouterr().err
    lab.run(lab.talk, "model=scripted/echo")
    with opened(lab) as session:
        session.check([Trial(1)])
    assert shown(lab)["State"] == "unfinished"

    with opened(lab) as session:
        session.play([Trial(0)])
        assert shown(lab)["State"] == "running" and "Unfinished" not in shown(lab)
    assert shown(lab)["State"] == "finished"
    assert "unfinished" not in CliRunner().invoke(report, [str(lab.out)]).output


@pytest.mark.parametrize("manager", [lambda session: session, closing], ids=["with", "finally"])
@pytest.mark.parametrize(
    ("error", "state"),
    [
        (KeyError(), "unfinished"),
        (KeyboardInterrupt(), "unfinished"),
        (SystemExit(143), "unfinished"),
        (SystemExit(0), "finished"),
    ],
)
def test_a_program_that_ends_with_an_error_is_unfinished(lab, manager, error, state):
    with suppress(type(error)), manager(opened(lab)) as session:
        session.record("curve", "first", [{"loss": 1}])
        raise error
    assert shown(lab)["State"] == state


def test_a_command_that_dies_before_its_first_episode_is_finished_only_by_that_command(lab):
    with suppress(KeyboardInterrupt), opened(lab, resume_with=["train"]):
        raise KeyboardInterrupt
    with opened(lab) as session:
        session.play([Trial(0)])
    found = shown(lab)
    assert (found["State"], found["Unfinished"]) == ("unfinished", "`episweep train` did not finish.")
    assert found["To go on"] == f"episweep resume {lab.out}"
    opened(lab, resume_with=["train"]).close()
    assert shown(lab)["State"] == "finished"


def test_a_command_that_stops_in_one_stage_still_has_its_later_ones(lab):
    with Server() as server:
        settings = [lab.talk, "model=openai/m", "sampling.max_tokens=20", "budget.usd=0.001", *server.overrides()]
        with Session(*settings, out=lab.out, resume_with=["tournament"]) as session:
            assert session.sweep(seed=range(10)).stopped
        assert lab.resume("budget.usd=1").pending == 0
    assert shown(lab)["State"] == "unfinished"


def test_a_sweep_cut_off_between_two_rounds_is_unfinished_until_it_is_resumed(lab, monkeypatch):
    def interrupt_later_rounds(project, asked, found, tried, plan=rounds._next_round):
        if sum(high - low for spans in tried.values() for low, high in spans) > 10:
            raise KeyboardInterrupt
        return plan(project, asked, found, tried)

    coin = lab.task("@task\nasync def coin(params, episode): return {'won': episode.rng.random() < 0.5}")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounds, "_next_round", interrupt_later_rounds)
        lab.run(coin, "model=scripted/echo", "precision.metric=won", "precision.half_width=0.1", seed=range(1000))
    found = shown(lab)
    assert (found["State"], found["Unfinished"]) == ("unfinished", "The sweep has not reached its precision.")
    lab.resume()
    assert shown(lab)["State"] == "finished"
    with Session(coin, "model=scripted/echo", out=lab.out) as session:
        session.play([Trial(5000)])
    assert shown(lab)["State"] == "finished"
