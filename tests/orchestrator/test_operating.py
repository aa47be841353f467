"""`set`, `stop` and `drop` against real drivers. What the core makes of each change is tested in the simulation."""

import json
import signal

import pytest

import episweep
from episweep.session import is_resuming, resume_command
from episweep.storage import batch_receipts
from episweep.storage.folder import JUDGE_RUN, has_writer
from episweep.storage.mailbox import ControlRequest, Mailbox
from episweep.storage.plan import read_plan
from support.lab import until
from support.server import Server

SESSION = """
import sys, time, pathlib, episweep
with episweep.Session(*sys.argv[1:]) as session:
    session.sweep("seed=0")
    pathlib.Path("between").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    summary = session.sweep("seed=range(3)")
sys.exit(summary.exit_code)
"""


def sweep(lab, server, *settings):
    return [lab.talk, "model=m", "sampling.max_tokens=20", *server.overrides(), f"out={lab.out}", *settings]


def start(lab, server, *settings):
    driver = lab.start("run", *sweep(lab, server, *settings))
    until(server.requests)
    return driver


def stored(folder):
    return read_plan(folder).settings["operation"]


def assert_all_recorded(lab, server):
    ledger = server.ledger()
    assert lab.one("SELECT count(*), count(*) FILTER (status = 'ok') FROM calls") == (ledger["requests"],) * 2
    assert lab.one("SELECT sum(cost_usd) FROM calls") == pytest.approx(ledger["usd"])


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_run_is_paused_given_more_and_stopped_without_losing_a_call(lab, engine):
    with Server(latency=0.2) as server:
        driver = start(lab, server, "seed=range(10000)", "concurrency=1", "budget.usd=5", f"engine={engine}")
        lab.command("set", lab.out, "paused=true")
        until(lambda: "paused=false" in lab.command("status", lab.out).output())
        sent = server.ledger()["requests"]
        assert "spent and reserved" in lab.command("set", lab.out, "budget.usd=1e-7", "concurrency=9", code=2).errors()
        assert (server.ledger()["requests"], stored(lab.out)["concurrency"]) == (sent, 1)

        changes = "paused=false", "concurrency=30", "budget.usd=9", "models.m.api.rpm=60000"
        assert "stored and applied" in lab.command("set", lab.out, *changes).output()
        until(lambda: json.loads((lab.out / "live.json").read_text())["running"] == 30)
        assert json.loads((lab.out / "live.json").read_text())["quotas"][0]["rpm"] == 60000
        assert "has stopped" in lab.command("stop", lab.out).output()
        assert not has_writer(lab.out) and driver.wait(30) == 3
    assert_all_recorded(lab, server)
    assert not Mailbox(lab.out).names()


def test_a_change_outlasts_a_crash_and_is_stored_without_a_driver(lab):
    with Server() as server:
        driver = start(lab, server, "seed=range(5)", "api.rpm=60")
        lab.command("set", lab.out, "budget.usd=7", "api.rpm=1e5", "paused=true")
        driver.kill()
        driver.wait()
        assert (stored(lab.out)["budget"], stored(lab.out)["paused"]) == ({"usd": 7}, True)
        assert "No driver" in lab.command("stop", lab.out).output()
        assert "spent and reserved" in lab.command("set", lab.out, "budget.usd=0", code=2).errors()
        assert "The next one will use" in lab.command("set", lab.out, "paused=false").output()
        assert lab.resume().scored == 5
    assert lab.one("SELECT arg_max(rpm, since) FROM prices") == 1e5


def test_episodes_that_ran_out_of_money_go_on_when_the_budget_is_raised(lab):
    task = lab.task("""
        @task
        async def grow(params, episode: Episode):
            agent = episode.agent("a")
            await agent.reply(f"Hello {episode.seed}")
            if episode.seed:
                await agent.reply("word " * 20_000)
            while not (episode.seed or Path("go").exists()):
                await asyncio.sleep(0.02)
            return {"done": True}
    """)
    with Server() as server:
        driver = lab.start("run", task, *sweep(lab, server, "seed=0,1", "budget.usd=0.05")[1:])
        until(lambda: "Resume with a higher budget.usd" in driver.errors(), 20)
        lab.command("set", lab.out, "budget.usd=5")
        until(lambda: len(server.requests()) == 3, 20)
        (lab.folder / "go").touch()
        assert driver.wait(30) == 0
    assert_all_recorded(lab, server)
    assert lab.sql("SELECT calls FROM episodes ORDER BY seed") == [(1,), (2,)]


def test_a_first_budget_is_refused_for_a_model_without_a_price(lab):
    with Server() as server:
        lab.start("run", lab.talk, "model=m", f"api.base_url={server.url}", "api.rpm=20", f"out={lab.out}")
        until(server.requests)
        assert "needs the price" in lab.command("set", lab.out, "budget.usd=5", code=2).errors()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("seed=3", "cannot change seed"),
        ("paused", "as KEY=VALUE"),
        ("concurrency=0", "above 0"),
        ("budget.usd=1,2", "one value"),
        ("models.n.api.rpm=5", "Unknown model"),
    ],
)
def test_a_bad_setting_changes_nothing(lab, word, message):
    lab.run(lab.talk, "model=scripted/echo")
    before = stored(lab.out)
    assert message in lab.command("set", lab.out, "api.rpm=5", word, code=2).errors()
    assert stored(lab.out) == before


def test_a_frozen_driver_is_reported_and_never_sees_the_request(lab):
    with Server(latency=0.05) as server:
        driver = start(lab, server, "seed=range(10000)", "concurrency=1")
        driver.send_signal(signal.SIGSTOP)
        assert "nothing has changed" in lab.command("stop", lab.out, "--wait=0.2", code=3).errors()
        driver.send_signal(signal.SIGCONT)
        lab.command("set", lab.out, "concurrency=2")
        assert "episweep stop" not in driver.errors()

        driver.send_signal(signal.SIGSTOP)
        waiting = lab.start("set", lab.out, "concurrency=3")
        until(Mailbox(lab.out).names)
        driver.kill()
        assert waiting.wait(30) == 0 and "ended before it answered" in waiting.errors()
    assert stored(lab.out)["concurrency"] == 3 and not Mailbox(lab.out).names()


def test_a_request_of_a_killed_command_does_not_reach_the_next_driver(lab):
    with Server(latency=0.15) as server:
        lab.run(lab.talk, "model=scripted/echo")
        Mailbox(lab.out).put(ControlRequest("stop"))
        assert lab.run(*sweep(lab, server)).exit_code == 0
    assert not Mailbox(lab.out).names()


def test_a_session_takes_a_change_and_a_stop_between_two_plays(lab):
    with Server() as server:
        program = lab.start(*sweep(lab, server, "budget.usd=5"), script=SESSION)
        until((lab.folder / "between").exists)
        assert "spent and reserved" in lab.command("set", lab.out, "budget.usd=0", code=2).errors()
        lab.command("set", lab.out, "budget.usd=2")
        assert "still holds the run" in lab.command("stop", lab.out, "--wait=1.5").output()
        (lab.folder / "go").touch()
        assert program.wait(30) == 3
    assert (len(server.requests()), stored(lab.out)["budget"]) == (4, {"usd": 2})


def test_a_judge_takes_changes_and_a_stop_through_its_study(lab):
    lab.run(lab.talk, "model=scripted/echo", "seed=range(30)")
    (lab.folder / "q.yaml").write_text("questions:\n  kind: {ask: 'Is it kind?', answer: yes_no}\n")
    with Server(replies=lambda body: "Yes") as server:
        driver = lab.start("judge", lab.out, "q.yaml", "model=j", "api.rpm=30", *server.overrides())
        until(server.requests)
        lab.command("set", lab.out, "models.j.api.rpm=60", "budget.usd=50")
        lab.command("stop", lab.out / JUDGE_RUN)
        assert driver.wait(30) == 3 and stored(lab.out)["budget"] == {"usd": 50}
        assert "j keeps its own" in lab.command("set", lab.out, "api.rpm=5").output()
        lab.command("set", lab.out, "models.j.api.rpm=1e5")
        assert lab.resume().exit_code == 0
    assert lab.one("SELECT count(*) FROM judgments") == len(server.requests()) == 30


def test_a_stop_leaves_a_batch_open_whose_money_stays_reserved(lab):
    with Server(batch_seconds=600) as server:
        driver = lab.start("run", *sweep(lab, server, "model=openai/m", "api.batch=true", "budget.usd=5"))
        until(lambda: any(receipt.batch_id for receipt in batch_receipts.read_all(lab.out)))
        lab.command("set", lab.out, "budget.usd=1e-6", code=2)
        lab.command("stop", lab.out)
        assert driver.wait(30) == 3 and batch_receipts.read_all(lab.out)
        lab.command("set", lab.out, "budget.usd=1e-6", code=2)


def test_a_cell_that_is_dropped_from_a_live_run_stays_out_until_it_is_run_again(lab):
    with Server() as server:
        settings = "model=m,slow", "seed=range(6)", "task.turns=1", "models.slow.api.rpm=20"
        driver = start(lab, server, *settings)
        until(lambda: lab.one("SELECT count(*) FROM episodes WHERE model = 'slow'"))
        assert "model=slow" in lab.command("drop", lab.out, "model=slow").output()
        assert driver.wait(30) == 0 and "6 planned, 6 scored, 0 failed, 0 pending" in driver.output()
        sent = len(server.requests())
        assert (lab.resume().planned, len(server.requests())) == (6, sent)
        assert_all_recorded(lab, server)

        report = json.loads(lab.command("report", lab.out, "--format=json").output())
        assert "Dropped and left out: 1 cell (model=slow)" in str(report)
        assert {row["cell"] for row in report["tables"]["metrics"]["rows"]} == {"model=m"}
        assert (report["scored"], report["calls"]) == (6, sent)
        status = json.loads(lab.command("status", lab.out, "--json").output())
        assert (status["dropped_cells"], status["scored"], status["calls"]) == (1, 6, sent)
        lab.command("show", lab.out, lab.one("SELECT min(episode_id) FROM episodes WHERE model = 'slow'"))
        assert "stay out of this plan" in str(json.loads(lab.command("plan", *sweep(lab, server), "--json").output()))

        assert lab.run(*sweep(lab, server, *settings, "models.slow.api.rpm=1e5")).scored == 12
    assert len(server.requests()) == 12 and "Dropped" not in lab.command("report", lab.out).output()


def test_an_abandoned_sweep_is_dropped_without_a_driver_or_its_code(lab):
    other = lab.task("@task\nasync def other(params, episode: Episode):\n    raise ValueError\n")
    lab.run(lab.talk, "model=scripted/echo", "task.turns=1,2,3", "seed=range(3)")
    lab.run(other, "model=scripted/echo")
    (lab.folder / "own.py").unlink()
    assert "Unknown value" in lab.command("drop", lab.out, "task.turns=1,9", code=2).errors()
    assert "would drop 2 cells" in lab.command("drop", lab.out, "task.turns=1,2", "--dry-run").errors()
    lab.command("drop", lab.out, "task=other")
    lab.command("drop", lab.out, "task.turns=3.0")
    assert (lab.resume().planned, lab.resume().exit_code) == (6, 0)
    assert "Dropped and left out: 2 cells" in lab.command("compare", lab.out, "task.turns=1,2").output()
    assert lab.one(f"SELECT count(*) FROM '{lab.out}/cells/cells.parquet' WHERE stopped = 'It was dropped.'") == 2
    lab.command("drop", lab.out, "task=talk")
    assert lab.resume().planned == 0 and "4 cells" in lab.command("report", lab.out).output()


def test_a_drop_ends_a_cells_rounds_towards_a_precision(lab):
    with Server() as server:
        precision = "precision.metric=words", "precision.half_width=5", "seed=range(60)", "task.turns=1"
        driver = start(lab, server, "model=m,slow", "models.slow.api.rpm=20", *precision)
        lab.command("drop", lab.out, "model=slow")
        assert driver.wait(60) == 0 and "0 pending" in driver.output()
    assert "finished" in lab.command("status", lab.out).output().splitlines()[0].split()


def test_the_open_batch_of_a_dropped_cell_is_still_booked(lab):
    with Server(batch_seconds=1.5) as server:
        driver = lab.start("run", *sweep(lab, server, "model=openai/m", "api.batch=true", "seed=range(3)"))
        until(lambda: any(receipt.batch_id for receipt in batch_receipts.read_all(lab.out)))
        driver.kill()
        driver.wait()
        lab.command("drop", lab.out, "model=openai/m")
        assert lab.resume().exit_code == 0
    assert len(server.requests()) == 3 and not batch_receipts.read_all(lab.out)
    assert_all_recorded(lab, server)


def test_episodes_that_a_dropped_cell_shares_with_another_are_still_played_and_reported(lab):
    for name, count in ("all", 40), ("few", 3):
        (lab.folder / f"{name}.jsonl").write_text("".join(f'{{"id": "{at}"}}\n' for at in range(40)[-count:]))
    with Server() as server:
        driver = start(lab, server, "task.cases=all.jsonl,few.jsonl", "task.turns=1", "api.rpm=120")
        until(lambda: lab.one("SELECT count(*) FROM episodes"))
        lab.command("drop", lab.out, f"cell={lab.one('SELECT arg_max(cell_id, planned) FROM cells')[:6]}")
        assert driver.wait(30) == 0 and "3 planned, 3 scored" in driver.output()
    assert 3 < len(server.requests()) < 20
    report = json.loads(lab.command("report", lab.out, "--format=json").output())
    assert (report["scored"], report["calls"]) == (3, len(server.requests()))


def test_forks_are_dropped_by_arm_but_never_the_control_alone(lab):
    lab.run(lab.talk, "model=scripted/echo")
    lab.command("fork", lab.out, "--at=1", "--reply=No.", "--samples=2", "out=forks")
    assert "without their control" in lab.command("drop", "forks", "arm=control", code=2).errors()
    for count, arm in enumerate(["changed", "control"], 1):
        lab.command("drop", "forks", f"arm={arm}")
        assert f"left out: {count} cell" in lab.command("report", "forks").output()


def test_resuming_a_studys_command_undoes_neither_a_change_nor_a_drop(lab):
    words = [lab.talk, "model=scripted/echo", "task.turns=1,2", "budget.usd=3", f"out={lab.out}"]
    with episweep.Session(*words, resume_with=["study", *words]) as session:
        session.sweep()
    lab.command("set", lab.out, "budget.usd=9")
    lab.command("drop", lab.out, "task.turns=2")
    command, token = resume_command(lab.out)[0], is_resuming.set(True)
    try:
        with episweep.Session(*command[1:], resume_with=command) as session:
            assert session.sweep().planned == 1
            with pytest.raises(episweep.Stopped, match="was dropped"):
                session.play([episweep.Trial(5, {"turns": 2})])
    finally:
        is_resuming.reset(token)
    assert stored(lab.out)["budget"] == {"usd": 9}


def test_a_stop_ends_the_rounds_towards_a_precision(lab):
    with Server() as server:
        precision = "precision.metric=words", "precision.half_width=5", "seed=range(60)", "task.turns=1"
        driver = start(lab, server, "api.rpm=120", *precision)
        lab.command("stop", lab.out)
        assert driver.wait(30) == 3 and len(server.requests()) < 60
