"""What may have been billed is never booked as free, and whatever raises a call's price is reserved or refused."""

import socket

import psutil
import pytest

from episweep import ConfigError
from episweep.results.status import status
from support.server import Canned, Server, Spoiled

FORMATS = ["openai/m", "openai/responses/m", "anthropic/m", "gemini/m"]
ONE = """
    @task
    async def one(params, episode):
        return {"said": await episode.agent("a").reply(f"Seed {episode.seed}.")}
"""
QUICK = "api.rpm=60000", "seed=range(400)"


@pytest.mark.parametrize("model", FORMATS)
def test_the_cap_holds_when_billed_replies_are_spoiled(lab, model):
    with Server(spoiled=0.33, output_tokens=500) as server:
        stream = f"api.stream={model in FORMATS[::2]}"
        settings = f"model={model}", "sampling.max_tokens=500", "budget.usd=0.04", stream
        summary = lab.run(lab.task(ONE), *settings, *QUICK, *server.overrides())
    assert summary.exit_code == 3 and 0.03 < server.ledger()["usd"] <= 0.04
    counts = lab.one("SELECT count(*) FILTER (cause != 'probe'), count(*) FILTER (cost_usd = 0) FROM calls")
    assert counts == (server.ledger()["spoiled"], 0)


@pytest.mark.parametrize("model", FORMATS)
def test_a_broken_stream_is_lost_and_a_broken_off_reply_is_booked_and_neither_is_scored(lab, model):
    with Server() as server:
        server.queue(Spoiled("stream-cut"), Spoiled("finish-reason"), "Whole.")
        lab.run(lab.task(ONE), f"model={model}", "api.stream=true", *server.overrides())
    rows = lab.sql("SELECT status, cost_usd FROM calls ORDER BY number")
    each = pytest.approx(server.ledger()["usd"] / 3)
    # Anthropic has no finish reason for a failure, so there the connection breaks instead.
    assert rows == [("lost", None), ("lost", None) if model == "anthropic/m" else ("error", each), ("ok", each)]
    assert lab.one("SELECT metrics.said FROM episodes") == "Whole."


def test_a_call_that_outlasts_the_timeout_is_tried_twice_more_as_a_stream(lab):
    with Server(latency=30) as server:
        summary = lab.run(lab.task(ONE), "model=m", "api.timeout=0.2", *server.overrides())
    assert (summary.failed, summary.lost_calls) == (1, 3)
    assert [request.stream for request in server.requests()] == [False, True, True]


def test_a_waiting_call_keeps_its_connection_alive(lab):
    seen = []

    def look(body):
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and server.url.endswith(f":{connection.raddr.port}/v1"):
                with socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as client:
                    seen.append(client.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))

    with Server(replies=look) as server:
        lab.run(lab.task(ONE), "model=m", *server.overrides())
    assert seen and all(seen)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("openai/gpt-6.1-sol", ["max_tokens=300", "service_tier=fast"]),
        ("openai/responses/gpt-6.1-sol", ["max_tokens=300", "extra_body.service_tier=ultrafast"]),
        ("anthropic/claude-opus-5-5", ["max_tokens=300", "speed=fast"]),
        ("gemini/gemini-3.8-flash", ["max_tokens=300", "service_tier=priority"]),
        ("openai/gpt-6.1-sol", ["max_tokens=20", "extra_body.max_tokens=300"]),
        ("gemini/gemini-3.8-flash", ["max_tokens=20", "extra_body.generationConfig.maxOutputTokens=300"]),
    ],
)
def test_a_dearer_service_or_a_higher_limit_is_reserved_and_booked(lab, model, settings):
    with Server(prices="table", output_tokens=100) as server:
        sampling = [f"sampling.{each}" for each in settings]
        summary = lab.run(lab.task(ONE), f"model={model}", *sampling, "budget.usd=0.1", *QUICK, *server.overrides())
    assert summary.scored and server.ledger()["usd"] <= 0.1
    assert summary.cost_usd == pytest.approx(server.ledger()["usd"])
    assert lab.one("SELECT bool_and(cost_usd <= reserved_usd) FROM calls")


@pytest.mark.parametrize(
    ("model", "setting", "words"),
    [
        ("openai/gpt-6-luna", "service_tier=ultrafast", "sampling.service_tier"),
        ("anthropic/claude-sonnet-5-5", "speed=fast", "sampling.speed"),
        ("openai/responses/gpt-6-luna", "tools=[{type:web_search}]", "sampling.tools"),
        ("openai/responses/gpt-6-luna", "reasoning.mode=pro", "sampling.reasoning"),
        ("openrouter/openai/gpt-6-luna", "extra_body.plugins=[{id:web}]", "sampling.plugins"),
        ("openrouter/openai/gpt-6-luna:online", "max_tokens=50", "its name"),
    ],
)
def test_what_has_no_known_bound_is_refused_under_a_budget(lab, model, setting, words):
    with Server(prices="table") as server, pytest.raises(ConfigError, match=words):
        lab.run(lab.talk, f"model={model}", f"sampling.{setting}", "budget.usd=1", *server.overrides())
    assert not server.requests()


def test_a_linked_document_reserves_the_whole_context(lab):
    own = lab.task("""
        @task
        async def read(params, episode):
            document = {"type": "file", "file": {"file_id": "file-1"}}
            await episode.agent("a", max_tokens=500).complete([{"role": "user", "content": [document]}])
    """)
    with Server(prices="table") as server:
        assert lab.run(own, "model=openai/gpt-6.1-sol", "budget.usd=1", *server.overrides()).exit_code == 3
    assert not server.requests()


def test_a_model_that_costs_more_than_its_bound_reserves_more_from_then_on(lab, capsys):
    with Server(prices="flat", reports_cost=True) as server:
        cheap = "api.price.input=0.01", "api.price.output=0.01", "api.price.cache_write=0.01", "api.price.cache_read=0"
        settings = "model=m", "sampling.max_tokens=20", "budget.usd=0.001", "concurrency=1"
        lab.run(lab.task(ONE), *settings, *QUICK, *server.overrides(), *cheap)
    assert server.ledger()["usd"] <= 0.001 and "Later calls reserve more" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["anthropic/claude-sonnet-5.5", "google/gemini-3.8-flash", "x-ai/grok-4", "qwen/qwen3-32b"]
)
def test_openrouter_runs_under_a_budget_and_books_what_it_reports(lab, name):
    with Server(prices="table", reports_cost=True) as server:
        settings = f"model=openrouter/{name}", "sampling.max_tokens=500", "budget.usd=5"
        summary = lab.run(lab.task(ONE), *settings, *server.overrides())
    assert (summary.scored, summary.cost_usd) == (1, pytest.approx(server.ledger()["usd"]))


def test_the_makers_price_is_never_taken_for_openrouters(lab):
    with Server(prices="table") as server:
        summary = lab.run(lab.task(ONE), "model=openrouter/google/gemini-3.8-flash", *server.overrides())
    assert (summary.unpriced_calls, summary.cost_usd) == (1, 0)


def test_without_a_price_a_refused_request_is_free_and_a_lost_one_has_no_bound(lab, capsys):
    refusal = Canned.error(429, "rate_limit_exceeded", "Easy now.", headers={"x-ratelimit-limit-requests": "60000"})
    with Server() as server:
        server.queue(refusal, Canned.error(504, "timeout"))
        lab.run(lab.task(ONE), "model=m", f"api.base_url={server.url}")
    found = status(lab.out)
    assert (found["unpriced_calls"], found["lost_calls"], found["lost_reserved_usd"]) == (1, 1, None)
    assert "Easy now." in capsys.readouterr().err
