"""Errors, timeouts, sleeps and randomness replay as they first went, however long anything takes."""

import asyncio
import itertools
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import episweep
from episweep import session
from episweep.worker import replay
from support.lab import Lab
from support.server import Server

ACTIONS = st.sampled_from(["call", "step", "failing step", "sleep", "impatient call", "impatient step", "hop"])


def interrupted(lab, task, credit, *more, **options):
    """Play until the provider's credit ends, and resume. Gives the summary, and the number of replies bought."""
    with Server(credit=credit, **options) as server:
        assert lab.run(task, "model=openai/m", *more, *server.overrides()).pending
        server.configure(credit=None)
        return lab.resume(), server.ledger()["billed"]


def rescore(lab, **keywords):
    return [ended.error for ended in session.rescore(lab.out, **keywords)[1]]


@settings(max_examples=10)
@given(st.lists(st.lists(ACTIONS, min_size=1, max_size=4), min_size=1, max_size=4), st.integers(0, 5))
def test_branches_that_race_against_the_clock_interleave_alike_in_every_replay(branches, credit):
    plays, clock = [], random.Random()

    def work(fails):
        time.sleep(clock.random() / 100)
        if fails:
            raise KeyError(clock.random())
        return clock.random()

    @episweep.task
    async def race(params, episode):
        agent, seen = episode.agent("a"), []
        plays.append(seen)

        async def act(action):
            if action in ("sleep", "hop"):
                return await asyncio.sleep(clock.random() / 100 if action == "sleep" else 0)
            if "call" in action:
                waited = agent.complete([{"role": "user", "content": repr(seen)}])
            else:
                waited = episode.step("work", work, action == "failing step")
            result = await (asyncio.wait_for(waited, 0.001 + clock.random() / 80) if "impatient" in action else waited)
            return getattr(result, "text", result)

        async def branch(number, actions):
            for action in actions:
                try:
                    result = await act(action)
                except (KeyError, TimeoutError) as error:
                    result = repr(error)
                seen.append((number, result))

        await asyncio.gather(*itertools.starmap(branch, enumerate(branches)))
        return {"seen": repr(seen), "last": await agent.reply(repr(seen))}

    with tempfile.TemporaryDirectory() as folder, Server(latency=0.004, jitter=1, credit=credit) as server:
        lab = Lab(Path(folder))
        lab.run("model=openai/m", "api.rpm=1e6", *server.overrides(), task=race)
        before = list(plays[0])
        server.configure(credit=None)
        assert lab.resume().scored == 1
        assert rescore(lab) == []
    assert plays[-1][: len(before)] == before
    assert plays[-1] == plays[-2]


def test_a_steps_error_that_the_task_catches_is_raised_again_and_the_step_is_not(lab):
    own = lab.task("""
        import subprocess

        class Jammed(Exception):
            def __init__(self, part, *, code):
                super().__init__(f"{part} is jammed")
                self.code = code

        def fail(how):
            with open(Path(__file__).with_name("runs"), "a") as log:
                log.write("x")
            if how == "own":
                raise Jammed("tray", code=7)
            open("/no/such") if how == "file" else subprocess.run("echo é; exit 3", shell=True, check=True, stdout=-1)

        @task
        async def careful(params, episode):
            seen = []
            for how in ("own", "file", "process"):
                try:
                    await episode.step("fail", fail, how)
                except Jammed as error:
                    seen.append((str(error), error.code))
                except FileNotFoundError as error:
                    seen.append((str(error), error.errno, error.filename))
                except subprocess.CalledProcessError as error:
                    seen.append((str(error), error.returncode, error.stdout.decode()))
                await episode.agent("a").reply(repr(seen))
            return {"seen": repr(seen)}
    """)
    summary, bought = interrupted(lab, own, 2)
    assert (summary.scored, bought, rescore(lab)) == (1, 3, [])
    assert (lab.folder / "runs").read_text() == "xxx"
    assert lab.one("SELECT error FROM steps WHERE number = 0").endswith("Jammed: tray is jammed")


@pytest.mark.parametrize(
    "waited",
    [
        "episode.step('s', work)",
        "episode.step('s', hang, timeout=0.05)",
        "asyncio.wait_for(episode.step('s', hang), 0.05)",
    ],
)
def test_what_failed_an_episode_is_tried_again_by_a_resume(lab, waited):
    own = lab.task(f"""
        def work():
            return Path(__file__).with_name("mended").read_text()

        def hang():
            return work() if Path(__file__).with_name("mended").exists() else time.sleep(1)

        @task
        async def unlucky(params, episode):
            agent = episode.agent("a")
            await agent.reply("Hello")
            return {{"said": await agent.reply(await {waited})}}
    """)
    assert lab.run(own, "model=scripted/echo").failed == 1
    (lab.folder / "mended").write_text("better")
    assert lab.resume().scored == 1 and rescore(lab) == []
    assert lab.one("SELECT metrics.said, calls FROM episodes") == ("better", 2)


def test_a_call_that_came_late_times_out_again_without_the_wait_and_after_an_edit(lab):
    code = """
        @task(name="hasty")
        async def hasty(params, episode):
            try:
                await asyncio.wait_for(episode.agent("a").reply("Quick!"), 0.05)
            except TimeoutError:
                return {"late": 1}
            return {"late": 0}
    """
    with Server(latency=0.3) as server:
        lab.run(lab.task(code), "model=openai/m", *server.overrides())
    assert lab.one("SELECT status FROM calls") == "ok"
    for edited in (code.replace("0.05", "3600"), code.replace("def hasty", "def renamed")):
        own = lab.task(edited)
        assert session.rescore(lab.out, own) == (1, [])
        assert lab.one("SELECT metrics.late FROM episodes") == 1


def test_a_timeout_that_did_not_fire_does_not_fire_in_a_slower_replay(lab):
    own = lab.task("""
        @task
        async def steady(params, episode):
            async with asyncio.timeout(0.5):
                if Path(__file__).with_name("slow").exists():
                    await asyncio.to_thread(time.sleep, 0.7)
                return {"said": await episode.agent("a").reply("Hello")}
    """)
    lab.run(own, "model=scripted/echo")
    (lab.folder / "slow").touch()
    assert session.rescore(lab.out) == (1, [])


@pytest.mark.parametrize("pause", ["asyncio.sleep(0.4)", "asyncio.to_thread(time.sleep, 0.4)"])
def test_a_branch_may_take_longer_than_any_patience(lab, monkeypatch, pause):
    monkeypatch.setitem(replay._PATIENCE, replay.Wait.UNKNOWN, 0.01)
    own = lab.task(f"""
        @task
        async def uneven(params, episode):
            agent, slow_has_spoken = episode.agent("a"), asyncio.Event()

            async def slow():
                await {pause}
                await agent.complete([{{"role": "user", "content": "Slow."}}])

            async def quick():
                if not Path(__file__).with_name("again").exists():
                    Path(__file__).with_name("again").touch()
                    await sibling
                await agent.complete([{{"role": "user", "content": "Quick."}}])

            await asyncio.gather(sibling := asyncio.create_task(slow()), quick())
            return {{}}
    """)
    summary, bought = interrupted(lab, own, 1)
    assert (summary.scored, bought) == (1, 2)


@pytest.mark.parametrize(
    "waited",
    ["asyncio.wait_for(episode.step('s', work, episode.seed), 1)", "episode.step('s', work, episode.seed, timeout=1)"],
)
def test_steps_that_hang_do_not_make_the_others_time_out(lab, waited):
    own = lab.task(f"""
        def work(seed):
            time.sleep(0.05 if seed % 10 else 20)

        @task
        async def hanging(params, episode):
            try:
                await {waited}
            except TimeoutError:
                return {{"passed": False}}
            return {{"passed": True}}
    """)
    lab.command("run", own, "model=scripted/echo", "seed=range(800)", f"out={lab.out}")
    assert lab.one("SELECT avg(metrics.passed) FROM episodes") == 0.9


def test_the_global_generators_follow_the_seed_at_any_concurrency_and_leave_the_callers_alone(lab):
    own = lab.task("""
        from random import randint, random
        import random as module
        import numpy as np

        @task
        async def dice(params, episode):
            rolls = []
            for turn in range(3):
                rolls += randint(1, 6), random(), module.gauss(0, 1), int(np.random.randint(100))
                rolls += [await episode.step("roll", random), await asyncio.to_thread(np.random.rand)]
                await episode.agent("a").reply(repr(rolls))
            return {"rolls": repr(rolls)}
    """)
    random.seed(1)
    np.random.seed(1)
    lab.run(own, "model=scripted/echo", "seed=range(12)", "concurrency=1")
    assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())
    assert interrupted(lab, own, 17, "seed=range(12)", "concurrency=1000")[0].scored == 24
    assert lab.one("SELECT count(*), count(DISTINCT metrics.rolls), count(DISTINCT (seed, metrics)) FROM episodes") == (
        24,
        12,
        12,
    )


def test_a_set_in_a_prompt_has_one_order_in_every_command(tmp_path):
    with Lab(tmp_path, forks=False) as lab:
        own = lab.task("""
            @task
            async def unordered(params, episode):
                return {"said": await episode.agent("a").reply(str(set("abcdefghijkl")))}
        """)
        lab.command("run", own, "model=scripted/echo", f"out={lab.out}", env={"PYTHONHASHSEED": ""})
        assert "Rescored 1 " in lab.command("rescore", lab.out, env={"PYTHONHASHSEED": ""}).errors()


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("Second.", "Second!", "Call 1 ('a') differs: message 3 (user) was 'Second.', and is now 'Second!'."),
        ("temperature=0", "temperature=1", "Call 0 ('a') differs: its `temperature` was '0', and is now '1'."),
        ('agent("a"', 'agent("b"', "Call 0 ('a') is no longer made: 'b' asks instead."),
        ('"Second."', '"Second.", "Third."', "'a' makes a call that has no recorded reply: 'Third.'."),
        ("abs, 1", "abs, 2", "The step 'size' has other arguments: their JSON was '[1]', and is now '[2]'."),
    ],
)
def test_a_divergence_names_the_call_and_shows_the_difference(lab, old, new, told):
    code = """
        @task
        async def chat(params, episode):
            agent = episode.agent("a", temperature=0)
            for text in ["First.", "Second."]:
                await agent.reply(text)
            return {"size": await episode.step("size", abs, 1)}
    """
    lab.run(lab.task(code), "model=scripted/echo")
    lab.task(code.replace(old, new))
    [error] = rescore(lab)
    assert error.startswith(told)
