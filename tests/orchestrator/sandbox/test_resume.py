"""Sandboxes in real runs. Commands draw from /dev/urandom, so one that ran again would show."""

import os
import signal

import pytest

from support.lab import until
from support.sandboxes import Sleeper

pytestmark = pytest.mark.sandbox
ECHO = "model=scripted/echo"
# Plays `script`, notes all that the folder then holds, and fails until the file `mended` exists.
TASK = """
NOISE = "head -c 6 /dev/urandom | base64"
HERE = Path(__file__).parent

@task
async def work(params, episode):
    async with episode.sandbox(files={"old": "1", "log": ""}) as box:
        await script(box)
        log = await box.read("log")
        await episode.agent("a").reply(log)
        if not (HERE / "mended").exists():
            await box.run("true")
            (HERE / "first").write_text(log)
            raise OSError("not yet")
        listing = await box.run("cat log; find . -mindepth 1 -printf '%p %y %m %l\\\\n' | sort")
        return {"log": log, "listing": listing.stdout}
"""


def resumed(lab, script):
    """The log of the first play, and the listing that a new command gives after the replay."""
    assert lab.run(lab.task(TASK + script), ECHO).failed == 1
    (lab.folder / "mended").touch()
    assert lab.resume().scored == 1, lab.sql("SELECT error FROM episodes")
    log, listing = lab.one("SELECT metrics.log, metrics.listing FROM episodes")
    assert log == (lab.folder / "first").read_text() and listing.startswith(log)
    return log.split(), listing.removeprefix(log).splitlines()


def test_a_resume_finds_the_files_and_rescore_needs_no_bubblewrap(lab):
    log, listing = resumed(
        lab,
        """
async def script(box):
    await box.run(f"{NOISE} >> log; rm old; mkdir d; ln -s ../log d/link")
    await box.write("d/run", "#!/bin/sh")
    await box.run(f"{NOISE} >> log; chmod 600 log")
""",
    )
    assert len(set(log)) == 2
    assert listing == ["./d d 755 ", "./d/link l 777 ../log", "./d/run f 755 ", "./log f 600 "]
    before = lab.sql("SELECT status, metrics FROM episodes")
    lab.command("rescore", lab.out, env={"PATH": ""})
    assert lab.sql("SELECT status, metrics FROM episodes") == before


def test_gathered_and_cancelled_commands_replay_to_the_same_files(lab):
    log, listing = resumed(
        lab,
        """
async def script(box):
    slow = asyncio.wait_for(box.run("touch early; echo slow >> log; sleep 20"), 0.3)
    same = [box.run(f"{NOISE} >> log") for _ in range(3)]
    late, *_ = await asyncio.gather(slow, *same, return_exceptions=True)
    assert isinstance(late, TimeoutError)
""",
    )
    assert len(set(log)) == len(log) == 3 and listing == ["./log f 644 ", "./old f 644 "]


def test_rescore_runs_a_command_again_only_if_an_edit_has_changed_its_files(lab):
    code = """
        @task
        async def graded(params, episode):
            async with episode.sandbox() as box:
                await box.run("head -c 6 /dev/urandom | base64 > work")
                await box.write("test", "{}")
                return {{"seen": (await box.run("cat work test")).stdout}}
    """
    lab.run(lab.task(code.format("lenient")), ECHO)
    work, test = lab.one("SELECT metrics.seen FROM episodes").split()
    lab.task(code.format("strict"))
    lab.command("rescore", lab.out)
    assert (test, lab.one("SELECT metrics.seen FROM episodes").split()) == ("lenient", [work, "strict"])


def test_without_bubblewrap_an_episode_fails_before_its_calls_and_a_resume_mends_it(lab, monkeypatch):
    own = lab.task("""
        @task
        async def forgiving(params, episode):
            try:
                async with episode.sandbox() as box:
                    await episode.agent("a").reply("Go.")
                    return {"passed": (await box.run("true")).exit_code == 0}
            except Exception:
                return {"passed": False}
    """)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert lab.run(own, ECHO).failed == 1
    assert "apt install bubblewrap" in lab.one("SELECT error FROM episodes")
    assert lab.one("SELECT count(*) FROM calls") == 0
    assert lab.resume().scored == 1 and lab.one("SELECT metrics.passed FROM episodes") == 1


def test_a_killed_driver_leaves_no_process_and_no_file(lab):
    sleeper, temporary = Sleeper(), lab.folder / "tmp"
    temporary.mkdir()
    own = lab.task(f"""
        @task
        async def stuck(params, episode):
            async with episode.sandbox(files={{"a": "1"}}) as box:
                await box.run("trap '' TERM HUP; setsid {sleeper} & {sleeper}")
    """)
    driver = lab.start("run", own, ECHO, f"out={lab.out}", env={"TMPDIR": str(temporary)})
    until(lambda: len(sleeper.processes()) == 2)
    os.kill(driver.pid, signal.SIGKILL)
    until(lambda: not sleeper.processes(), 10)
    assert list(temporary.iterdir()) == []


def test_a_replay_keeps_the_order_and_the_cancellations_that_the_clock_decided(lab):
    log, _ = resumed(
        lab,
        """
async def script(box):
    async def busy():
        await box.run(f"sleep 0.5; echo first $({NOISE}) >> log")
        await box.run(f"echo last $({NOISE}) >> log")

    async def impatient():
        try:  # It is cancelled while it waits for the first command, which takes no time in a replay.
            await asyncio.wait_for(box.run("echo never >> log"), 0.1)
        except TimeoutError:
            await box.run(f"echo second $({NOISE}) >> log")

    await asyncio.gather(busy(), impatient())
""",
    )
    assert log[::2] == ["first", "second", "last"]


def test_an_agent_that_runs_out_of_time_in_a_command_replays_to_the_same_files(lab):
    own = lab.task("""
        def model(messages, sampling, rng):
            command = "head -c 6 /dev/urandom | base64 >> log" + "; sleep 20" * (len(messages) > 1)
            return {"name": "run", "arguments": {"command": command}}

        @task(baselines={"model": model})
        async def timed(params, episode):
            async with episode.sandbox() as box:
                coder = episode.agent("a", tools=[box.run])
                work = asyncio.create_task(coder.reply("Go."))
                while len(coder.history) < 3:
                    await asyncio.sleep(0.2)
                await asyncio.gather(asyncio.wait_for(work, 0.3), return_exceptions=True)
                return {"log": (await box.run("cat log")).stdout}
    """)
    assert lab.run(own, "model=scripted/model").scored == 1
    log = lab.one("SELECT metrics.log FROM episodes")
    assert "Rescored 1 episodes. 0 no longer" in lab.command("rescore", lab.out).errors()
    assert len(log.split()) == 1 and lab.one("SELECT metrics.log FROM episodes") == log


def test_a_sandbox_refuses_a_call_from_a_step_that_a_replay_would_skip(lab):
    own = lab.task("""
        async def whole(episode):
            async with episode.sandbox() as box:
                return (await box.run("true")).exit_code

        @task
        async def nested(params, episode):
            if episode.seed:
                return {"code": await episode.step("whole", whole, episode)}
            async with episode.sandbox() as box:
                await episode.step("edit", box.run, "touch made")
    """)
    lab.run(own, ECHO, "seed=0,1")
    [(_, error), whole] = lab.sql("SELECT metrics.code, error FROM episodes ORDER BY seed")
    assert "box.run was called inside episode.step" in error and whole == (0, None)
