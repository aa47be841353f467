"""A run that nobody watches: outages, signals, and task code that hangs, blocks or kills the process."""

import json
import os
import pty
import signal
import threading
import time

import pytest

from episweep.authoring.executor import DaemonExecutor
from episweep.results.status import status
from episweep.session import rescore
from support.lab import until
from support.server import Canned, Server

ONE_CALL = ["model=openai/m", "task.turns=1"]


def is_probe(body):
    return body["messages"] == [{"role": "user", "content": "Say OK."}]


@pytest.mark.parametrize("fault", [Canned(503, "Down"), Canned(reset=True)])
def test_a_model_that_goes_down_is_probed_and_its_episodes_finish_when_it_is_back(lab, fault, capsys):
    probes = []

    def replies(body):
        probes.extend([body] * is_probe(body))
        return fault if len(probes) < 2 else None

    with Server(replies=replies) as server:
        server.queue("Hello.")
        summary = lab.run(lab.talk, *ONE_CALL, "seed=range(20)", "api.retries=1", *server.overrides())
    assert (summary.exit_code, summary.scored, len(probes), probes[0]["max_tokens"]) == (0, 20, 2, 16)
    assert lab.one("SELECT count(*) FROM calls") == server.ledger()["requests"]
    assert lab.one("SELECT sum(cost_usd) FROM calls") == pytest.approx(server.ledger()["usd"])
    assert lab.one("SELECT messages[1].content FROM calls WHERE cause = 'probe'") == "Say OK."
    assert "answers again" in capsys.readouterr().err
    assert rescore(lab.out) == (20, [])


@pytest.mark.parametrize(("words", "scored"), [("Loading model", 1), ("Down", 0)])
def test_a_server_that_has_never_answered_is_waited_for_only_if_it_is_loading(lab, words, scored):
    with Server() as server:
        server.queue(*[Canned(503, {"error": {"message": words}})] * 2)
        assert lab.run(lab.talk, *ONE_CALL, "api.retries=0", *server.overrides()).scored == scored


def test_the_bills_figure_for_lost_calls_frees_their_reservations_but_not_those_of_later_ones(lab, capsys):
    # A call reserves just over $0.10.
    settings = [lab.talk, *ONE_CALL, "sampling.max_tokens=50000", "api.retries=0", "budget.usd=0.15"]
    with Server() as server:
        server.queue(Canned(reset=True))
        lab.run(*settings, *server.overrides())
        assert "budget.lost_usd" in lab.resume().stopped
        assert "budget" in lab.resume("budget.lost_usd=0.06").stopped
        server.queue(Canned(reset=True))
        assert lab.resume("budget.lost_usd=0").lost_calls == 2
        assert "budget" in lab.resume("budget.lost_usd=0").stopped
        assert "1 calls were lost after budget.lost_usd=0" in capsys.readouterr().err
        assert lab.resume("budget.lost_usd=0.001").scored == 1
    assert lab.one("SELECT count(*) FROM calls WHERE is_lost(status, cost_usd)") == 2
    assert status(lab.out)["stated_lost_usd"] == 0.001


def started(lab, server, *settings, **options):
    process = lab.start(
        "run", lab.talk, *ONE_CALL, "seed=range(3)", f"out={lab.out}", *settings, *server.overrides(), **options
    )
    server.wait_for("requests", 3)
    return process


def test_a_hangup_records_the_calls_in_flight_even_if_it_comes_twice(lab):
    with Server(latency=1) as server:
        process = started(lab, server)
        process.send_signal(signal.SIGHUP)
        until(lambda: "Stopping" in process.errors())
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 128 + signal.SIGHUP
    assert lab.sql("SELECT status FROM calls") == [("ok",)] * 3


@pytest.mark.parametrize(("at_terminal", "booked"), [(True, "ok"), (False, "lost")])
def test_ctrl_c_at_a_terminal_waits_for_every_call_and_elsewhere_for_the_grace(lab, at_terminal, booked):
    keyboard, terminal = pty.openpty()
    with Server(latency=1.5) as server:
        process = started(lab, server, "grace=0", stdin=terminal if at_terminal else None)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT
    os.close(keyboard), os.close(terminal)
    assert lab.sql("SELECT status FROM calls") == [(booked,)] * 3


@pytest.mark.parametrize(
    "kills", ["os._exit(9)", "await asyncio.gather(in_subtask())", "await episode.step('work', work, True)"]
)
def test_an_episode_that_kills_the_driver_fails_and_the_others_finish(lab, kills):
    own = lab.task(f"""
        async def in_subtask():
            os._exit(9)

        def work(kills):
            time.sleep(0.1)
            if kills:
                os._exit(9)

        @task
        async def deadly(params, episode):
            await episode.agent("a").reply("Hi")
            if episode.seed == 2:
                {kills}
            await episode.step("work", work, False)
    """)
    lab.command("run", own, "model=scripted/echo", "seed=range(5)", f"out={lab.out}", code=9)
    assert "The last process died while it ran" in lab.command("resume", lab.out, code=9).errors()
    lab.command("resume", lab.out, code=9)
    assert lab.resume().scored == 4
    assert lab.one("SELECT seed, cause FROM episodes WHERE status = 'failed'") == (2, "killed_worker")
    assert lab.one("SELECT count(*) FROM calls") == 5


def test_status_names_an_episode_that_hangs_and_its_step(lab):
    own = lab.task("""
        @task
        async def hangs(params, episode):
            await episode.agent("a").reply("Hi")
            if episode.seed == 1:
                await episode.step("grade", time.sleep, 1000)
    """)
    lab.start("run", own, "model=scripted/echo", "seed=range(3)", f"out={lab.out}")
    live = lab.out / "live.json"
    until(lambda: live.exists() and "grade" in json.dumps(json.loads(live.read_text())["oldest_episodes"]))
    [oldest] = status(lab.out)["oldest_episodes"]
    assert oldest["episode_id"].endswith("-1")
    assert f"{oldest['episode_id']} has waited" in (shown := lab.command("status", lab.out).output())
    assert "for its step 'grade'" in shown


@pytest.mark.parametrize("hangs", ["await asyncio.Event().wait()", "while True: pass"])
def test_episode_timeout_fails_an_episode_that_hangs_but_does_not_count_its_calls(lab, hangs):
    own = lab.task(f"""
        @task
        async def hangs(params, episode):
            if episode.seed == 1:
                await asyncio.sleep(0.1)
                {hangs}
            await episode.agent("a").reply("Hi")
    """)
    with Server(latency=1) as server:
        assert lab.run(own, "model=openai/m", "seed=range(2)", "episode_timeout=0.6", *server.overrides()).scored == 1
    assert lab.one("SELECT seed, cause FROM episodes WHERE status = 'failed'") == (1, "episode_timeout")


@pytest.mark.slow
@pytest.mark.parametrize("hangs", ["await swallow_everything()", "await asyncio.to_thread(time.sleep, 1000)"])
def test_a_command_exits_although_the_code_of_timed_out_episodes_goes_on(lab, hangs):
    own = lab.task(f"""
        async def swallow_everything():
            while True:
                try:
                    await asyncio.sleep(1)
                except BaseException:
                    pass

        @task
        async def stubborn(params, episode):
            {hangs}
    """)
    settings = "model=scripted/echo", "seed=range(3)", "episode_timeout=0.3", f"out={lab.out}"
    assert lab.start("run", own, *settings).wait(timeout=90) == 1
    assert lab.one("SELECT cause FROM episodes WHERE seed = 0") == "episode_timeout"


def test_threads_that_were_given_up_on_leave_room_for_others():
    executor, never = DaemonExecutor(1), threading.Event()
    hung, dropped, wanted = executor.submit(never.wait), executor.submit(never.wait), executor.submit(int, "7")
    assert dropped.cancel() and not wanted.running() and not wanted.done()
    assert not hung.cancel() and wanted.result(30) == 7
    assert isinstance(executor.submit(int, "x").exception(30), ValueError)
    never.set()


def test_replies_that_arrive_while_a_task_blocks_the_loop_are_read_and_the_code_is_named(lab, monkeypatch):
    monkeypatch.setattr("episweep.worker.watchdog._BLOCKED_AFTER", 0.5)
    own = lab.task("""
        def slow_scorer():
            time.sleep(1.5)

        @task
        async def blocks(params, episode):
            if episode.seed == 0:
                await asyncio.sleep(0.15)
                slow_scorer()
            await episode.agent("a").reply("Hi")
    """)
    with Server(latency=0.3) as server:
        lab.run(own, "model=openai/m", "seed=range(4)", "api.timeout=1", "api.rpm=60000", *server.overrides())
    assert lab.sql("SELECT status FROM calls") == [("ok",)] * 4
    assert "in slow_scorer (own.py, line" in " ".join(status(lab.out)["warnings"])


def test_replies_that_arrive_while_the_process_is_stopped_are_read(lab):
    with Server(latency=0.4) as server:
        process = started(lab, server, "api.timeout=1", "api.rpm=60000")
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.3)
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 0
    assert lab.sql("SELECT status FROM calls") == [("ok",)] * 3


def test_queued_calls_that_the_task_cancels_are_not_sent(lab):
    own = lab.task("""
        @task
        async def first_wins(params, episode):
            agent = episode.agent("a")
            asks = [asyncio.ensure_future(agent.complete([{"role": "user", "content": str(n)}])) for n in range(40)]
            _, others = await asyncio.wait(asks, return_when=asyncio.FIRST_COMPLETED)
            for each in others:
                each.cancel()
            await agent.reply("Thanks.")
    """)
    with Server(latency=0.05) as server:
        assert lab.run(own, "model=openai/m", "api.max_in_flight=1", *server.overrides()).scored == 1
    # The second call may have left before the task saw the first reply.
    assert server.ledger()["billed"] <= 3


def test_steps_do_not_count_as_calls_after_a_resume(lab):
    own = lab.task("""
        @task
        async def both(params, episode):
            for turn in range(8):
                await episode.step("think", int, turn)
                await episode.agent("a").reply(str(turn))
    """)
    with Server(credit=7) as server:
        assert lab.run(own, "model=openai/m", "max_calls=10", *server.overrides()).pending == 1
        server.configure(credit=None)
        assert lab.resume().scored == 1


def test_a_shared_load_that_failed_is_tried_again(lab):
    own = lab.task(f"""
        def load():
            if not (tried := Path("{lab.folder}/tried")).exists():
                tried.touch()
                raise OSError("The download broke off.")

        @task
        async def loads(params, episode):
            await episode.shared("model", load)
    """)
    summary = lab.run(own, "model=scripted/echo", "seed=range(4)", "concurrency=1")
    assert (summary.scored, summary.failed) == (3, 1)


def test_a_task_that_prints_to_a_closed_pipe_does_not_fail(lab):
    own = lab.task("""
        import sys

        @task
        async def chatty(params, episode):
            print("Playing", flush=True)
            print("x" * 100_000, file=sys.stderr)
    """)
    reader, writer = os.pipe()
    os.close(reader)
    lab.forks = False
    lab.command("run", own, "model=scripted/echo", "seed=range(3)", f"out={lab.out}", stdout=writer, stderr=writer)
    os.close(writer)
    assert lab.sql("SELECT status FROM episodes") == [("ok",)] * 3


def test_the_time_left_is_that_of_the_slowest_model(lab):
    with Server() as server:
        models = ["model=openai/fast,openai/slow", "models.openai/slow.api.rpm=300", "models.openai/fast.api.rpm=60000"]
        lab.start("run", lab.talk, "task.turns=1", *models, "seed=range(300)", f"out={lab.out}", *server.overrides())
        server.wait_for("billed", 305)
        until(lambda: 30 < (status(lab.out)["seconds_left"] or 0) < 120, seconds=30)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("work", ["await episode.step('build', build)", "await asyncio.to_thread(build)"])
def test_a_process_that_the_same_signal_kills_gives_no_score(lab, number, work):
    own = lab.task(f"""
        import subprocess

        def build():
            script = "test -e again || {{ echo >> began; sleep 60; }}"
            return subprocess.run(["sh", "-c", script], cwd="{lab.folder}").returncode

        @task
        async def building(params, episode):
            return {{"code": {work}}}
    """)
    process = lab.start("run", own, "model=scripted/echo", "seed=range(4)", f"out={lab.out}")
    until(lambda: (lab.folder / "began").exists() and len((lab.folder / "began").read_text()) == 4)
    os.killpg(process.pid, number)
    assert process.wait(timeout=60) == 128 + number
    (lab.folder / "again").touch()
    assert lab.resume().scored == 4 and lab.sql("SELECT DISTINCT metrics.code FROM episodes") == [(0,)]
