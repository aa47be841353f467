import json

from click.testing import CliRunner

from episweep.cli import main
from support.lab import TALK
from support.server import Server


def counts(folder):
    found = json.loads(CliRunner().invoke(main, ["status", str(folder), "--json"]).stdout)
    return [found[name] for name in ("planned", "scored", "pending")]


def test_an_episode_that_two_cells_share_counts_once(lab):
    own = lab.task("""
        @task
        async def own(params, episode):
            return {"n": len(episode.case.id)}
    """)
    for rows in ("a\nb\n", "a\nb\nc\n"):
        (lab.folder / "cases.csv").write_text("id\n" + rows)
        lab.run(own, f"task.cases={lab.folder / 'cases.csv'}", "model=scripted/echo")
    assert counts(lab.out) == [3, 3, 0] and lab.one("SELECT sum(scored) FROM cells") == 5


def test_a_new_version_leaves_nothing_of_the_old_one_pending(lab, capsys):
    with Server() as server:
        settings = [lab.talk, "model=openai/m", "sampling.max_tokens=20", "seed=range(30)", *server.overrides()]
        scored = lab.run(*settings, "budget.usd=0.005").scored
        assert 0 < scored < 30
        assert "resume each of" in CliRunner().invoke(main, ["status", str(lab.folder)]).stdout
        lab.task(TALK.replace("@task", "@task(version=2)"), "talk.py")
        lab.resume("budget.usd=1")
    assert "bought again" in capsys.readouterr().err
    assert counts(lab.out) == [30 + scored, 30 + scored, 0]
    assert lab.sql("SELECT task_version, planned FROM cells ORDER BY ALL") == [(1, scored), (2, 30)]
