import pytest
from click.testing import CliRunner

import episweep
from episweep import catalog
from episweep.cli import main
from support.sweeps import KINDS, Sweep


@pytest.fixture
def command(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)

    def command(*arguments, code=0):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == code, result.stderr or repr(result.exception)
        return " ".join((result.stderr if code else result.stdout).split())

    return command


def test_every_built_in_task_is_listed_and_described(command):
    listing = command("tasks")
    for name in catalog.entries("TASKS"):
        assert f" {name} " in listing and f"Task {name}, version" in command("tasks", name)
    assert "Did you mean 'negotiation'" in command("tasks", "negotiate", code=2)


def test_a_task_files_parameters_come_with_defaults_and_types(lab, command):
    shown = command("tasks", lab.task(KINDS))
    for row in ("task.turns 4 a whole number", "task.buyer.limit 3", "calm one of calm, cross", "null a path or null"):
        assert row in shown


def test_experiments_include_the_users_own_and_print_as_sweep_files(lab, command):
    (own := lab.folder / "conf" / "experiment").mkdir(parents=True)
    (own / "mine.yaml").write_text("# @package _global_\n# My own \x1b[31mstudy.\ntask: talk.py\n")
    assert r"mine My own \x1b[31mstudy." in command("experiments") and " demo " in command("experiments")
    (lab.folder / "copy.yaml").write_text(CliRunner().invoke(main, ["experiments", "demo"]).stdout)
    assert Sweep("copy.yaml").ids == Sweep("experiment=demo").ids
    assert "Did you mean 'mine'" in command("experiments", "mien", code=2)


def test_the_starter_runs_without_a_key(lab, command):
    command("init", "new/study")
    lab.run("new/study/sweep.yaml")
    won = dict(lab.sql("SELECT model, avg(metrics.won) FROM episodes WHERE params.tries = 7 GROUP BY ALL"))
    assert won["scripted/gambler"] < won["scripted/halver"] == 1
    assert episweep.run("new/study/sweep.yaml", "model=scripted/echo", "seed=0").failed == 0


def test_init_never_overwrites_and_writes_all_or_nothing(lab, command):
    (lab.folder / "sweep.yaml").write_text("mine")
    assert "sweep.yaml would be overwritten" in command("init", code=2)
    assert (lab.folder / "sweep.yaml").read_text() == "mine" and not (lab.folder / "guess.py").exists()
    assert "Cannot write" in command("init", "sweep.yaml", code=2)
