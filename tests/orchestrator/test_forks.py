import json
import shutil
import signal
from pathlib import Path

import duckdb
import pytest

import episweep
from episweep import ConfigError
from support.commands import command
from support.interviews import OTHER_LAST_PROMPT, VERSION_2, write
from support.server import Canned, Server, ToolCalls

RAY = pytest.param(["engine=ray", "engine.workers=2"], marks=[pytest.mark.ray, pytest.mark.slow])
SHOP = """
import random

@task(cases=lambda params: [Case("a", {"start": 1}), Case("b", {"start": 5})])
async def shop(params, episode):
    basket = [episode.case.data["start"]]

    def add(count: int) -> int:
        "Add to the basket."
        basket.append(count)
        return sum(basket) + Path("drift").exists()

    ticket = await episode.step("ticket", lambda: os.urandom(4).hex())
    clerk = episode.agent("clerk", tools=[add])
    await clerk.reply(f"Ticket {ticket} of {episode.id}, luck {episode.rng.random()} {random.random()}.")
    await clerk.reply("More?")
    return {"total": sum(basket), "ticket": ticket}
"""


@pytest.fixture
def server():
    with Server() as server:
        yield server


def parents(lab, *settings):
    """Play a parent run beside `lab.out`, and give its folder and its first episode."""
    run = lab.folder / "parent"
    assert episweep.run(*settings, out=run).exit_code == 0
    with episweep.connect(run) as db:
        return run, db.execute("SELECT min(episode_id) FROM episodes").fetchone()[0]


def files_of(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def sent(server, since):
    return [request.body for request in server.requests()[since:]]


@pytest.mark.parametrize("more", [[], ["api.batch=true"], RAY])
def test_twenty_forks_at_call_18_of_20_buy_only_calls_18_and_19(lab, server, more):
    capped = "budget.usd=50", "sampling.max_tokens=99"
    run, id = parents(lab, lab.talk, "task.turns=20", "model=openai/m", "seed=7", *capped, *server.overrides())
    before, spent = files_of(run), server.ledger()["usd"]
    assert "20 forks of 1 parent" in command("fork", run, id, "--at", 18, *more, f"out={lab.out}")

    assert server.ledger()["requests"] == 20 + 40 and files_of(run) == before
    rows = lab.sql("SELECT status, min(number), max(number), count(*), count(DISTINCT reply) FROM calls GROUP BY ALL")
    assert sorted(rows) == [("ok", 18, 19, 40, 40), ("reused", 0, 17, 360, 18)]
    assert lab.one("SELECT sum(cost_usd) FROM calls") == pytest.approx(server.ledger()["usd"] - spent)
    forks = "SELECT parent_run, parent_id, at_call, arm, count(*) FROM {} JOIN episodes USING (episode_id) GROUP BY ALL"
    assert lab.sql(forks.format("forks")) == [(str(run), id, 18, "control", 20)]
    assert duckdb.sql(f"SELECT count(*) FROM '{lab.out}/forks/*.parquet'").fetchall() == [(20,)]
    assert json.loads(command("status", lab.out, "--json"))["budget_usd"] is None

    shutil.rmtree(run)
    assert "0 no longer match" in command("rescore", lab.out) and lab.resume().scored == 20
    command("verify", lab.out)


def test_a_reply_replaces_the_calls_answer_and_the_report_gives_its_effect(lab):
    run, _ = parents(lab, lab.talk, "model=scripted/echo", "seed=range(3)")
    summary = episweep.fork(run, at=1, reply="one two three four five", samples=4, out=lab.out)
    arms = "SELECT arm, count(*), avg(metrics.words) FROM forks JOIN episodes USING (episode_id) GROUP BY ALL"
    assert summary.scored == 24 and sorted(lab.sql(arms)) == [("changed", 12, 5), ("control", 12, 2)]
    assert lab.sql("SELECT DISTINCT number, reply FROM calls WHERE status = 'reused' AND reused_from IS NULL") == [
        (1, "one two three four five")
    ]
    effects = json.loads(command("report", lab.out, "--only", "fork_effects", "--format", "json"))
    assert '"difference": 3.0' in json.dumps(effects)


def test_another_model_plays_from_the_call_on_and_gets_no_thoughts_of_the_first(lab, server):
    thinker = ["model=anthropic/claude-sonnet-5-5", "sampling.reasoning_effort=high"]
    run, id = parents(lab, lab.talk, "task.turns=6", *thinker, *server.overrides())
    other = ["roles.host=anthropic/claude-opus-5-5", "api.price.input=1", "api.price.output=2"]
    assert episweep.fork(run, id, *other, at=3, samples=1, out=lab.out).scored == 2 and server.refusals() == []
    query = "SELECT list(model[18:21] ORDER BY number) FROM calls JOIN forks USING (episode_id) WHERE arm = 'changed'"
    assert lab.one(query) == ["sonn", "sonn", "sonn", "sonn", "opus", "sonn"]
    for body in sent(server, 6):
        assert ("signature" in json.dumps(body)) == ("sonnet" in body["model"])
    before = lab.sql("FROM episodes ORDER BY ALL")
    command("rescore", lab.out)
    assert lab.sql("FROM episodes ORDER BY ALL") == before


def test_changed_sampling_beats_what_the_configuration_would_and_nothing_else(lab, server):
    code = """
        @task
        async def tuned(params, episode):
            await episode.agent("first").reply("first")
            await episode.agent("plain").reply("plain")
            await episode.agent("default", defaults={"temperature": 0.1}).reply("default")
            await episode.agent("pinned", pinned={"temperature": 0.2}).reply("pinned")
            await episode.agent("own", temperature=0.5).reply("own")
            await episode.agent("call").complete([{"role": "user", "content": "call"}], temperature=0.5)
    """
    run, id = parents(lab, lab.task(code), "model=openai/m", "sampling.temperature=0.5", *server.overrides())
    episweep.fork(run, id, "sampling.temperature=1.5", at=1, samples=1, out=lab.out)
    query = """
        SELECT list((sampling ->> 'temperature')::DOUBLE ORDER BY number) FROM calls JOIN forks USING (episode_id)
        GROUP BY arm ORDER BY arm
    """
    assert lab.sql(query) == [([0.5, 1.5, 1.5, 0.2, 0.5, 0.5],), ([0.5, 0.5, 0.5, 0.2, 0.5, 0.5],)]
    assert sorted(body["temperature"] for body in sent(server, 6)).count(1.5) == 2


def adding(body):
    return None if body["messages"][-1]["role"] == "tool" else ToolCalls(("add", {"count": 10}))


def test_a_fork_has_its_parents_case_seed_steps_and_tools(lab, server, monkeypatch):
    monkeypatch.chdir(lab.folder)
    server.configure(replies=adding)
    run, _ = parents(lab, lab.task(SHOP), "model=openai/m", "seed=3,4", *server.overrides())
    # The ticket is number 0. Then each question has a call, its tool, and a call that answers.
    episweep.fork(run, at=4, reply="Nothing.", samples=2, where="seed = 4", out=lab.out)
    query = f"""
        SELECT DISTINCT f.case_id, arm, f.metrics.total, f.metrics.ticket = p.metrics.ticket AND p.seed = 4
        FROM episodes f JOIN forks USING (episode_id) JOIN '{run}/episodes/*.parquet' p ON p.episode_id = parent_id
    """
    expected = [("a", "changed", 11), ("a", "control", 21), ("b", "changed", 15), ("b", "control", 25)]
    assert sorted(lab.sql(query)) == [(*row, True) for row in expected] and server.ledger()["requests"] == 16 + 8

    for at, words in [(2, "is the tool 'add'.*nearest calls are 1 and 3"), (0, "step 'ticket'"), (7, "last call is 6")]:
        with pytest.raises(ConfigError, match=words):
            episweep.fork(run, at=at, out=lab.folder / "none")
    Path("drift").touch()
    with pytest.raises(ConfigError, match=r"does not replay as far as the fork\. The tool 'add' gave another result"):
        episweep.fork(run, at=4, out=lab.folder / "none")
    assert not (lab.folder / "none").exists()


@pytest.mark.sandbox
def test_a_fork_finds_its_parents_files_in_the_sandbox(lab):
    code = """
        @task
        async def boxed(params, episode):
            async with episode.sandbox() as box:
                await box.run("head -c 8 /dev/urandom | od -An -tx1 > secret")
                word = await episode.agent("a").reply("parent")
                return {"text": (await box.run(f"cat secret; echo {word}")).stdout}
    """
    run, id = parents(lab, lab.task(code), "model=scripted/echo")
    episweep.fork(run, id, at="all", reply="fork", samples=1, out=lab.out)
    [(theirs,)] = duckdb.sql(f"SELECT metrics.text FROM '{run}/episodes/*.parquet'").fetchall()
    assert sorted(lab.sql("SELECT metrics.text FROM episodes")) == [(theirs.replace("parent", "fork"),), (theirs,)]


def test_branches_and_timeouts_interleave_in_a_fork_as_in_its_parent(lab):
    code = """
        @task
        async def race(params, episode):
            order = []

            async def ask(name):
                await episode.agent(name).reply(name)
                order.append(name)

            await asyncio.gather(*map(ask, "abcdef"))
            try:
                await asyncio.wait_for(asyncio.Event().wait(), 0.02)
            except TimeoutError:
                order.append("!")
            await episode.agent("last").reply("".join(order))
            return {"order": "".join(order)}
    """
    with Server(latency=0.02, jitter=0.9) as server:
        run, _ = parents(lab, lab.task(code), "model=openai/m", "seed=range(3)", *server.overrides())
        assert episweep.fork(run, at=7, samples=3, out=lab.out).scored == 9
    query = f"""
        SELECT count(*) FROM episodes f JOIN forks USING (episode_id)
        JOIN '{run}/episodes/*.parquet' p ON p.episode_id = parent_id AND p.metrics.order = f.metrics.order
    """
    assert lab.one(query) == 9 and server.ledger()["requests"] == 21 + 9
    assert "0 no longer match" in command("rescore", lab.out)


def test_at_all_forks_every_call_and_more_samples_add_to_the_run(lab, server):
    run, id = parents(lab, lab.talk, "model=openai/m", *server.overrides())
    episweep.fork(run, id, at="all", samples=2, out=lab.out)
    assert episweep.fork(run, id, at="all", samples=3, out=lab.out).scored == 12
    bought = "SELECT at_call, count(*) FROM calls JOIN forks USING (episode_id) WHERE status = 'ok' GROUP BY ALL"
    assert sorted(lab.sql(bought)) == [(0, 12), (1, 9), (2, 6), (3, 3)] and server.ledger()["requests"] == 34
    assert "by call" in command("report", lab.out)


def test_a_failed_attempts_number_stands_for_its_request(lab, server):
    server.queue(None, Canned(500, {"error": {"message": "Oops."}}))
    run, id = parents(lab, lab.talk, "model=openai/m", *server.overrides())
    episweep.fork(run, id, at=1, samples=1, out=lab.out)
    assert lab.one("SELECT list(status ORDER BY number) FROM calls") == ["reused", "ok", "ok", "ok"]


@pytest.mark.parametrize("engine", [[], RAY])
def test_a_killed_fork_repeats_only_the_calls_in_flight(lab, engine):
    with Server(latency=0.01) as server:
        run, id = parents(lab, write(lab), "model=openai/m", "concurrency=4", *server.overrides())
        words = ["fork", run, id, "--at", 6, "--reply", "No.", "--samples", 6, *engine, f"out={lab.out}"]
        for requests, start in [(17, words), (35, ["resume", lab.out])]:
            process = lab.start(*start)
            server.wait_for("requests", requests, timeout=200)
            process.kill()
            assert process.wait() == -signal.SIGKILL
        lab.command("resume", lab.out)
    counts = dict(lab.sql("SELECT status, count(*) FROM calls GROUP BY ALL"))
    assert (counts["ok"], counts["reused"]) == (6 * 4 + 6 * 3, 6 * 6 + 6 * 7) and counts.get("lost", 0) <= 8
    assert 0 <= server.ledger()["billed"] - 10 - counts["ok"] <= counts.get("lost", 0)


def test_forks_stop_at_their_own_budget_and_need_their_parent_until_they_are_played(lab, server):
    run, id = parents(lab, write(lab), "model=openai/m", "sampling.max_tokens=30", *server.overrides())
    stopped = episweep.fork(run, id, "budget.usd=0.005", at=5, out=lab.out)
    assert stopped.exit_code == 3 and stopped.pending and 0 < stopped.cost_usd <= 0.005

    moved = run.rename(lab.folder / "moved")
    parents(lab, write(lab), "model=openai/m", "sampling.max_tokens=30", *server.overrides())
    with pytest.raises(ConfigError, match="parent run is no longer at"):
        lab.resume("budget.usd=5")
    with pytest.raises(ConfigError, match="forks of another run"):
        episweep.fork(run, id, at=5, out=lab.out)
    assert episweep.fork(moved, id, "budget.usd=5", at=5, out=lab.out).scored == 20


def test_the_task_may_have_been_edited_after_the_forks_call_but_not_before(lab):
    run, id = parents(lab, write(lab), "model=scripted/echo")
    write(lab, OTHER_LAST_PROMPT)
    assert episweep.fork(run, id, at=8, samples=1, out=lab.out).scored == 1
    with pytest.raises(ConfigError, match=r"does not replay as far as the fork\. Call 9"):
        episweep.fork(run, id, at=9, out=lab.folder / "none")
    write(lab, OTHER_LAST_PROMPT, VERSION_2)
    with pytest.raises(ConfigError, match="at version 1, which is now at version 2"):
        lab.resume()


def test_another_model_takes_the_sampling_of_the_one_that_it_replaces(lab, server):
    run, _ = parents(lab, lab.talk, "model=openai/a,openai/b", "sampling.temperature=0.2,1", *server.overrides())
    episweep.fork(run, "model=openai/b", at=3, samples=1, where="model = 'openai/a'", out=lab.out)
    query = "SELECT count(DISTINCT sampling) FROM calls JOIN forks USING (episode_id) GROUP BY parent_id"
    assert lab.sql(query) == [(1,), (1,)]


def test_a_change_that_changes_no_request_is_refused_or_named(lab):
    roles = "roles.host=scripted/echo", "roles.guest=scripted/echo"
    run, id = parents(lab, lab.talk, "model=scripted/echo", *roles)
    with pytest.raises(ConfigError, match="both arms would be the same"):
        episweep.fork(run, id, "model=openai/m", at=0, out=lab.out)
    episweep.fork(run, id, "roles.host=other", "models.other.id=scripted/echo", at=3, samples=2, out=lab.out)
    assert "only noise" in " ".join(command("report", lab.out).split())


def test_parents_must_be_scored_as_their_forks_will_be(lab):
    run, id = parents(lab, write(lab), "model=scripted/echo")
    write(lab, ('"letters": len(answer)', '"letters": 0'))
    with pytest.raises(ConfigError, match=r"now scores episode .* episweep rescore"):
        episweep.fork(run, id, at="all", out=lab.out)


def test_forks_from_the_first_call_replay_and_are_warned_of_the_id_that_they_share(lab):
    lucky = (
        "    return {",
        "    await episode.step('note', str, f'{episode.id} {episode.rng.random()}')\n    return {",
    )
    run, id = parents(lab, write(lab, lucky), "model=scripted/echo", "seed=5")
    said = command("fork", run, id, "--at", 0, "--samples", 2, f"out={lab.out}")
    assert "reads episode.id" in said and "does not replay" not in said
    assert "scores are the same" in command(
        "rescore", lab.out, "--dry-run", lab.one("SELECT min(episode_id) FROM forks")
    )


def test_what_cannot_be_forked_gets_a_message_that_says_why(lab):
    run, id = parents(lab, lab.talk, "model=scripted/echo", "task.turns=2,4")
    said = command("fork", run, "--at", 3, "--reply", "Yes.", "--samples", 1, f"out={lab.out}")
    assert "1 of 2 parents are left out" in said
    for words, message in [
        ([run, "--at", "last"], "number of a call"),
        ([run, "--at", 0, "--samples", 0], "above 0"),
        ([run, "nosuch", "--at", 0], "has no episode 'nosuch'"),
        ([run, id, "--at", 0, "--where", "true"], "not both"),
        ([run, "--at", 0, "--where", "nosuch = 1"], "a condition on `episodes`"),
        ([run, "--at", 0, "--where", "seed = 9"], "No episode"),
        ([run, "--at", 0, "task.turns=9"], "cannot change task.turns"),
        ([run, "--at", 0, "seed=1"], "cannot change seed"),
        ([run, "--at", 0, "model=a,b"], "takes one value"),
        ([run, "--at", 0, "model=scripted/echo"], "both arms would be the same"),
        ([run, "--at", 0, "roles.hots=scripted/echo"], "host"),
        ([run, "--at", 0, "reuse=true"], "does not apply"),
        ([run, "--at", 0, "--samples", 10**7], "the limit is"),
        ([run, "--at", 0, f"out={run}"], "a run of their own"),
        ([run, "--at", 0, "--reply", "No.", f"out={lab.out}"], "measures another change"),
        ([lab.out, "--at", 0], "cannot be forked again"),
        ([lab.folder, "--at", 0], "is not a run"),
    ]:
        assert message in command("fork", *words, *[f"out={lab.folder}/none"] * ("out=" not in str(words)), code=2)
    assert "holds forks" in command("run", lab.talk, "model=scripted/echo", f"out={lab.out}", code=2)
    assert "holds forks" in command("run", lab.talk, "model=scripted/echo", f"reuse={lab.out}", code=2)
    assert not (lab.folder / "none").exists()
