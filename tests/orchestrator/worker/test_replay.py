import asyncio
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import episweep
from episweep import ConfigError
from support.lab import TALK, Lab
from support.server import Canned, Server

BRANCHES = st.lists(st.lists(st.sampled_from(["same", "own", "echo"]), min_size=1, max_size=3), min_size=1, max_size=4)


@settings(max_examples=8)
@given(BRANCHES, st.integers(0, 11))
def test_concurrent_and_identical_prompts_replay_to_the_branches_that_earned_them(branches, credit):
    plays = []

    @episweep.task
    async def tree(params, episode):
        agent, heard = episode.agent("a"), {}
        plays.append(heard)

        async def branch(number, prompts):
            last = ""
            for turn, kind in enumerate(prompts):
                text = {"same": "Again.", "own": f"Branch {number}.", "echo": f"You said {last}"}[kind]
                heard[number, turn] = last = (await agent.complete([{"role": "user", "content": text}])).text

        await asyncio.gather(*(branch(*each) for each in enumerate(branches)))
        return {}

    calls = sum(map(len, branches))
    with tempfile.TemporaryDirectory() as folder, Server(latency=0.02, jitter=1, credit=credit % calls) as server:
        lab = Lab(Path(folder))
        assert lab.run("model=openai/m", "api.rpm=1e6", *server.overrides(), task=tree).pending == 1
        server.configure(credit=None)
        assert lab.resume().scored == 1
        assert server.ledger()["billed"] == len(set(plays[1].values())) == calls
    assert plays[0].items() <= plays[1].items()


def test_steps_and_caught_refusals_replay_alike(lab):
    own = lab.task("""
        @task
        async def careful(params, episode):
            luck = await episode.step("luck", lambda: os.urandom(8).hex())
            try:
                await episode.agent("a").reply(luck)
            except episweep.Refusal as refusal:
                await episode.agent("a").reply(f"{luck} {refusal}")
            if not (Path(__file__).parent / "mended").exists():
                raise OSError("not yet")
            return {"luck": luck}
    """)
    with Server() as server:
        server.queue(Canned(400, {"error": {"code": "content_filter", "message": "Blocked."}}))
        assert lab.run(own, "model=openai/m", *server.overrides()).failed == 1
        (lab.folder / "mended").touch()
        assert lab.resume().scored == 1
        assert server.ledger()["requests"] == 2
    assert lab.one("SELECT result FROM steps") == f'"{lab.one("SELECT metrics.luck FROM episodes")}"'


def test_a_task_that_asks_for_other_things_buys_nothing_until_the_user_accepts(lab):
    own = lab.task("""
        @task
        async def fickle(params, episode):
            for turn in range(3):
                await episode.agent("a").reply(os.urandom(8).hex())
            return {}
    """)
    with Server(credit=2) as server:
        lab.run(own, "model=openai/m", *server.overrides())
        server.configure(credit=None)
        assert lab.resume().failed == 1 and server.ledger()["billed"] == 2
        assert "Call 0 ('a') differs: message 1 (user) was" in lab.one("SELECT error FROM episodes")
        assert lab.resume(accept_changes=True).scored == 1 and server.ledger()["billed"] == 5


def test_rescore_replaces_metrics_without_a_call_and_lists_what_no_longer_matches(lab):
    with Server() as server:
        lab.run(lab.talk, "model=openai/m", "seed=range(4)", *server.overrides())
    lab.task(TALK.replace('"words": len(text.split())', '"words": -1, "new": True'), "talk.py")
    with pytest.raises(ConfigError, match="accept_changes"):
        lab.resume()
    lab.command("rescore", lab.out)
    assert lab.sql("SELECT metrics.words, metrics.new, calls FROM episodes") == [(-1, 1, 4)] * 4
    assert lab.resume().scored == 4

    changed = TALK.replace('system="Guest."', 'system="Guest." + "!" * (episode.seed == 2)')
    lab.task(changed.replace("len(text.split())", "-2"), "talk.py")
    listed = lab.command("rescore", lab.out, code=1).output()
    assert [line.split()[0] for line in listed.splitlines()] == [
        lab.one("SELECT episode_id FROM episodes WHERE seed = 2")
    ]
    assert lab.sql("SELECT metrics.words FROM episodes ORDER BY seed") == [(-2,), (-2,), (-1,), (-2,)]
    assert lab.one("SELECT (SELECT count(*) FROM calls), count(*) FROM endings") == (16, 4)


def test_a_heavy_object_loads_once_and_generators_follow_the_seed_alone(lab):
    own = lab.task("""
        @task
        async def heavy(params, episode):
            model = await episode.shared("model", lambda: os.urandom(8).hex())
            return {"model": model, "a": episode.rng.random(), "b": episode.stream("b").random()}
    """)
    lab.run(own, "model=scripted/echo", "sampling.temperature=0,1", "seed=range(5)")
    counts = "count(DISTINCT metrics.model), count(DISTINCT metrics.a), count(DISTINCT metrics.b)"
    assert lab.one(f"SELECT {counts}, bool_and(metrics.a != metrics.b) FROM episodes") == (1, 5, 5, True)


def test_a_prompt_may_be_any_kind_of_text(lab):
    own = lab.task("""
        import numpy

        @task
        async def drawn(params, episode):
            return {"said": await episode.agent("a").reply(numpy.str_("Hello"))}
    """)
    lab.run(own, "model=scripted/echo")
    assert lab.one("SELECT metrics.said FROM episodes") == "Hello"
