"""Branches that wait for threads, locks and each other resume as they first went, and a lost replay does not hang."""

import asyncio
import random
import time

import pytest

import episweep
from episweep import session
from episweep.worker import replay, timers
from support.server import Server

CLOCK = random.Random()
SEEDS = 4


async def threads(episode, seen):
    async def branch(number):
        for turn in range(3):
            await asyncio.to_thread(time.sleep, CLOCK.random() / 50)
            seen.append(number)
            seen.append(await episode.agent(f"a{number}").reply(f"{turn}"))

    await asyncio.gather(branch(1), branch(2))


async def a_set_of_tasks(episode, seen):
    for _ in range(2):
        done, _ = await asyncio.wait([asyncio.create_task(episode.agent("a").reply(repr(seen))) for _ in range(4)])
        seen += [each.result() for each in done]


async def as_completed(episode, seen):
    async def sample(number):
        return number, await episode.agent("a").reply("Once more.")

    for _ in range(2):
        seen += [await each for each in asyncio.as_completed(map(sample, range(4)))]


async def shared_semaphore(episode, seen):
    semaphore = await episode.shared("semaphore", lambda: asyncio.Semaphore(3))

    async def branch(number):
        for turn in range(3):
            async with semaphore:
                seen.append(await episode.agent(f"a{number}").reply(f"{turn}"))

    await asyncio.gather(*map(branch, range(3)))


async def shared_rate_limiter(episode, _):
    limiter = await episode.shared("limiter", lambda: {"lock": asyncio.Lock(), "free at": 0})

    async def branch(number):
        for turn in range(3):
            async with limiter["lock"]:
                await asyncio.sleep(limiter["free at"] - time.monotonic())
                limiter["free at"] = time.monotonic() + 0.004
            await episode.agent(f"a{number}").reply(f"{turn}")

    await asyncio.gather(*map(branch, range(3)))


@pytest.mark.slow
@pytest.mark.parametrize("play", [threads, a_set_of_tasks, as_completed, shared_semaphore, shared_rate_limiter])
def test_an_episode_sees_the_same_after_each_of_two_interruptions(lab, play):
    plays = [[] for _ in range(SEEDS)]

    @episweep.task
    async def branching(params, episode):
        plays[episode.seed].append(seen := [])
        await play(episode, seen)
        return {"seen": repr(seen)}

    with Server(latency=0.01, jitter=0.9, credit=9) as server:
        lab.run("model=openai/m", "api.rpm=1e6", f"seed=range({SEEDS})", *server.overrides(), task=branching)
        for credit in (18, None):
            server.configure(credit=credit)
            summary = lab.resume()
    assert summary.scored == SEEDS
    assert all(each[-1][: len(earlier)] == earlier for each in plays for earlier in each)


HEARTBEAT = """
    async def beat():
        while True:
            await asyncio.sleep(0.02)

    @task
    async def alive(params, episode):
        beating = asyncio.create_task(beat())
        said = await episode.agent("a").reply("Hello")
        beating.cancel()
        return {"said": said}
"""


def test_a_heartbeat_neither_prolongs_a_replay_nor_hides_that_it_has_diverged(lab, monkeypatch):
    monkeypatch.setattr(timers, "_MOST_SECONDS_AGAIN", 0.1)
    monkeypatch.setitem(replay._PATIENCE, replay.Wait.UNKNOWN, 0.2)
    with Server(latency=0.1) as server:
        lab.run(lab.task(HEARTBEAT), "model=openai/m", *server.overrides())
    assert session.rescore(lab.out, lab.task(HEARTBEAT.replace("0.02", "3600"))) == (1, [])
    [ended] = session.rescore(lab.out, lab.task(HEARTBEAT.replace("Hello", "Hi")))[1]
    assert "was 'Hello', and is now 'Hi'" in ended.error


@pytest.mark.parametrize("semaphore", ["SHARED", "asyncio.Semaphore(1)"])
def test_a_replay_that_diverges_while_it_holds_a_semaphore_says_so(lab, semaphore):
    code = f"""
        SHARED = asyncio.Semaphore(1)

        @task
        async def limited(params, episode):
            semaphore = {semaphore}

            async def branch(name):
                async with semaphore:
                    await episode.agent(name).reply("Hello")

            await asyncio.gather(branch("a"), branch("b"))
    """
    lab.run(lab.task(code), "model=scripted/echo")
    [ended] = session.rescore(lab.out, lab.task(code.replace("Hello", "Hi")))[1]
    assert ended.cause == "diverged"


def test_a_new_step_that_hangs_in_a_replay_meets_its_timeout(lab):
    code = """
        @task
        async def edited(params, episode):
            try:
                await asyncio.wait_for(asyncio.sleep(0), 0.05)
            except TimeoutError:
                pass
            return {"said": await episode.agent("a").reply("Hello")}
    """
    lab.run(lab.task(code), "model=scripted/echo")
    hanging = code.replace("asyncio.sleep(0)", "episode.step('hang', asyncio.Event().wait)")
    assert session.rescore(lab.out, lab.task(hanging)) == (1, [])


def test_a_resume_tries_a_failed_step_again_although_replies_came_after_it(lab):
    own = lab.task("""
        @task
        async def unlucky(params, episode):
            errors = []
            for _ in range(2):
                try:
                    return {"read": await episode.step("read", Path(__file__).with_name("mended").read_text)}
                except OSError as error:
                    errors.append(error)
                    if len(errors) == 2:
                        await episode.agent("a").reply("It has failed.")
            raise errors[-1]
    """)
    assert lab.run(own, "model=scripted/echo").failed == 1
    (lab.folder / "mended").write_text("better")
    assert lab.resume().scored == 1 and session.rescore(lab.out) == (1, [])
