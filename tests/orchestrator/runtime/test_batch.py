"""Multi-turn episodes through the providers' batch APIs."""

import itertools
import json
import os
import signal

import pytest

from episweep import ConfigError
from episweep.providers.batches import OpenAIBatches
from episweep.storage import batch_receipts
from support.lab import until
from support.server import Canned, Server

both = pytest.mark.parametrize("model", ["openai/m", "anthropic/m"])


def sweep(lab, server, model="openai/m", seeds=10, turns=3):
    sizes = [f"seed=range({seeds})", f"task.turns={turns}", "sampling.max_tokens=20"]
    return [lab.talk, f"model={model}", "api.batch=true", *sizes, *server.overrides()]


def start(lab, *arguments):
    return lab.start("run", f"out={lab.out}", *arguments)


def assert_billed_once(lab, server, calls):
    ledger = server.ledger()
    served = lab.sql("SELECT messages[-1].content, reply FROM calls WHERE status = 'ok'")
    assert len(served) == ledger["billed"] == ledger["batch_billed"] == calls
    asked = {request.reply: str(request.body["messages"][-1]) for request in server.requests()}
    assert all(prompt in asked[reply] for prompt, reply in served)
    assert lab.one("SELECT count(*), count(*) FILTER (status = 'lost') FROM calls") == (ledger["requests"], 0)
    assert lab.one("SELECT count(DISTINCT (episode_id, number)) FROM calls") == ledger["requests"]
    assert lab.one("SELECT sum(cost_usd) FROM calls") == pytest.approx(ledger["usd"])
    assert lab.one("SELECT sum(cost_usd) FROM episodes") == pytest.approx(ledger["usd"])
    assert ledger["usd"] == pytest.approx((ledger["input_tokens"] + 2 * ledger["output_tokens"]) / 2e6)
    assert not batch_receipts.read_all(lab.out)


@both
def test_each_turn_is_one_batch_at_half_price(lab, model):
    with Server() as server:
        assert lab.run(*sweep(lab, server, model)).scored == 10
    assert_billed_once(lab, server, 30)
    assert server.ledger()["batches"] == lab.one("SELECT count(DISTINCT batch_id) FROM calls") == 3


@pytest.mark.slow
def test_more_episodes_than_the_usual_concurrency_share_a_round(lab):
    with Server() as server:
        assert lab.run(*sweep(lab, server, seeds=1500, turns=1)).scored == 1500
    assert server.ledger()["batches"] == 1


@both
@pytest.mark.slow
def test_only_what_expired_or_failed_is_sent_again(lab, model):
    with Server(batch_errors=0.15, batch_expired=0.15) as server:
        assert lab.run(*sweep(lab, server, model, seeds=20, turns=2)).scored == 20
    assert_billed_once(lab, server, 40)
    assert {cause for (cause,) in lab.sql("SELECT cause FROM calls")} == {None, "temporary", "expired"}


def test_transcripts_and_ids_are_those_of_the_ordinary_route(lab):
    found = []
    with Server(replies="deterministic") as server:
        for batch in ("true", "false"):
            lab.out = lab.folder / batch
            lab.run(*(each for each in sweep(lab, server) if each != "api.batch=true"), f"api.batch={batch}")
            found.append(lab.sql("SELECT episode_id, messages, reply FROM calls ORDER BY episode_id, number"))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("model", "deaths"),
    [
        ("openai/m", "created"),
        pytest.param("openai/m", "upload create created list poll results created results", marks=pytest.mark.slow),
        pytest.param("anthropic/m", "create created list results poll", marks=pytest.mark.slow),
    ],
)
def test_kills_before_during_and_after_submission_buy_nothing_twice(lab, model, deaths):
    # Each process dies as the server sees the next of these events. The batch exists from `created` on.
    moments = deaths.split()

    def kill(event):
        if moments and event == moments[0]:
            os.kill(process.pid, signal.SIGKILL)
            moments.pop(0)
            return Canned(reset=True)
        return None

    with Server(on_batch=kill) as server:
        process = start(lab, *sweep(lab, server, model))
        while process.wait(120) == -signal.SIGKILL:
            server.batches.finish()
            process = lab.start("resume", lab.out)
    assert (process.returncode, moments) == (0, []), process.errors()
    assert_billed_once(lab, server, 30)
    assert server.ledger()["batches"] == 3


def test_a_crash_between_a_batchs_rows_and_its_receipts_removal_doubles_nothing(lab, monkeypatch):
    with Server() as server:
        with monkeypatch.context() as patch:
            patch.setattr(batch_receipts, "remove", lambda *_: None)
            lab.run(*sweep(lab, server, turns=1))
        assert lab.run(*sweep(lab, server, seeds=12, turns=1)).scored == 12
    assert_billed_once(lab, server, 12)


@both
@pytest.mark.parametrize("event", ["create", "created", "poll", "results"])
@pytest.mark.slow
def test_a_broken_connection_buys_nothing_twice(lab, model, event):
    times = itertools.count()
    with Server(on_batch=lambda seen: Canned(reset=True) if seen == event and next(times) < 1 else None) as server:
        assert lab.run(*sweep(lab, server, model, turns=1)).scored == 10
    assert_billed_once(lab, server, 10)


@pytest.mark.slow
def test_an_interrupt_leaves_the_batch_open_and_status_shows_it(lab):
    with Server(batch_seconds=600) as server:
        process = start(lab, *sweep(lab, server))
        server.wait_for("batches", 1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "10 calls stay in open batches" in process.errors()
        batches = json.loads(lab.command("status", lab.out, "--json").output())["batches"]
        assert (batches["open"], batches["calls"], batches["round"]) == (1, 10, 1)
        server.configure(batch_seconds=0)
        assert lab.resume().scored == 10
    assert_billed_once(lab, server, 30)


@pytest.mark.slow
def test_an_interrupt_can_cancel_and_keep_what_was_served(lab):
    with Server(batch_seconds=600) as server:
        process = start(lab, *sweep(lab, server), "api.batch_cancel=true")
        server.wait_for("batches", 1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
        assert lab.sql("SELECT cause, count(*) FROM calls GROUP BY 1 ORDER BY 1") == [("cancelled", 5), (None, 5)]
        server.configure(batch_seconds=0)
        assert lab.resume().scored == 10
    assert_billed_once(lab, server, 30)


def test_an_open_batch_holds_up_no_other_model_and_survives_a_wrong_answer(lab):
    with Server(on_batch=lambda event: Canned.error(404, "not_found_error") if event == "poll" else None) as server:
        settings = [each for each in sweep(lab, server, "cheap,openai/plain") if each != "api.batch=true"]
        summary = lab.run(*settings, "models.cheap.id=openai/m", "models.cheap.api.batch=true")
        assert (summary.scored, summary.pending, summary.exit_code) == (10, 10, 3)
        server.configure(on_batch=None)
        assert lab.resume().scored == 20
    assert (server.ledger()["billed"], server.ledger()["batch_billed"]) == (60, 30)


def test_a_batch_that_is_gone_can_be_written_off_as_lost(lab):
    with Server(on_batch=lambda event: Canned.error(404, "not_found_error") if event == "poll" else None) as server:
        assert "api.batch_cancel=true" in lab.run(*sweep(lab, server, turns=1)).stopped
        summary = lab.resume("api.batch_cancel=true", "api.batch=false")
    assert (summary.scored, summary.lost_calls) == (10, 10)


@pytest.mark.slow
def test_the_budget_covers_open_batches_across_a_resume(lab):
    broken = Canned.error(401, "invalid_api_key")
    with Server(on_batch=lambda event: broken if event == "poll" else None) as server:
        assert lab.run(*sweep(lab, server, seeds=200, turns=2), "budget.usd=0.004").exit_code == 3
        assert 0 < sum(receipt.reserved_usd for receipt in batch_receipts.read_all(lab.out)) <= 0.004
        server.configure(on_batch=None)
        summary = lab.resume()
    assert summary.exit_code == 3
    assert 0.0036 <= server.ledger()["usd"] == pytest.approx(summary.cost_usd)
    assert summary.cost_usd <= 0.004
    assert lab.one("SELECT sum(cost_usd) FROM episodes") >= 0.7 * summary.cost_usd


@pytest.mark.parametrize(("limit", "value"), [("most_requests", 4), ("most_bytes", 1000)])
def test_a_round_is_split_to_fit_the_size_limits(lab, monkeypatch, limit, value):
    monkeypatch.setattr(OpenAIBatches, limit, value)
    with Server() as server:
        assert lab.run(*sweep(lab, server, turns=1)).scored == 10
    assert_billed_once(lab, server, 10)
    assert max(len(batch.requests) for batch in server.batches.all.values()) <= 4


@pytest.mark.parametrize("setting", ["batch_size", "batch_queue"])
@pytest.mark.slow
def test_a_providers_lower_limits_are_learned(lab, setting):
    with Server(batch_seconds=0.1, **{setting: 4}) as server:
        assert lab.run(*sweep(lab, server, turns=1)).scored == 10
    assert_billed_once(lab, server, 10)


def test_the_last_stragglers_may_go_by_the_ordinary_route(lab):
    task = lab.task("""
        @task
        async def uneven(params, episode):
            agent = episode.agent("a")
            await asyncio.gather(*(agent.complete([{"role": "user", "content": "Hi"}]) for _ in range(2)))
            for turn in range(5 if episode.seed < 2 else 0):
                await agent.reply("More")
            return {}
    """)
    with Server() as server:
        settings = [task, "model=openai/m", "seed=range(10)", "api.batch=true", "api.batch_stragglers=2"]
        summary = lab.run(*settings, *server.overrides())
    ledger = server.ledger()
    assert (summary.scored, ledger["batches"], ledger["batch_billed"], ledger["billed"]) == (10, 1, 20, 30)
    assert summary.cost_usd == pytest.approx(ledger["usd"])


def test_no_credit_stops_the_model_and_fails_no_episode(lab):
    with Server(credit=10) as server:
        summary = lab.run(*sweep(lab, server))
        assert (summary.exit_code, summary.failed, summary.pending) == (3, 0, 10)
        server.configure(credit=None)
        assert lab.resume().scored == 10
    assert server.ledger()["billed"] == 30


def test_a_context_overflow_in_a_batch_is_final(lab):
    with Server(replies=lambda _: Canned.error(400, "context_length_exceeded")) as server:
        assert lab.run(*sweep(lab, server)).failed == lab.resume().failed == 10
    assert server.ledger()["batches"] == 1


def test_a_server_without_a_batch_api_is_named(lab):
    with Server(on_batch=lambda _: Canned(404, "Not Found")) as server:
        assert "api.batch=false" in lab.run(*sweep(lab, server)).stopped
        with pytest.raises(ConfigError, match="is none of them"):
            lab.run(*sweep(lab, server, "ollama/m"))


@pytest.mark.slow
@pytest.mark.ray
def test_a_batch_outlives_its_ray_worker(lab):
    task = lab.task("""
        @task
        async def marked(params, episode):
            Path(os.environ["PID_FILE"]).write_text(str(os.getpid()))
            return {"last": await episode.agent("a").reply(await episode.agent("b").reply(f"Seed {episode.seed}"))}
    """)
    pid_file = lab.folder / "worker.pid"
    with Server(batch_seconds=600) as server:
        settings = [task, "model=openai/m", "seed=range(10)", "api.batch=true", "engine=ray", "engine.workers=1"]
        process = lab.start("run", f"out={lab.out}", *settings, *server.overrides(), env={"PID_FILE": str(pid_file)})
        server.wait_for("batches", 1, timeout=180)
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
        until(lambda: "is gone" in process.errors())
        server.configure(batch_seconds=0)
        assert process.wait(180) == 0, process.errors()
    assert_billed_once(lab, server, 20)
