"""Whatever a client does with an error or a long wait, a call is bought once and a failure is never a score."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import suppress

import aiohttp
import pytest

import episweep
from episweep.authoring.endpoint import server as endpoint_server
from support.clients import HELLO, client_of, failures, play, say, through_endpoint
from support.commands import command
from support.lazy import openai
from support.server import Canned, Server

pytestmark = pytest.mark.usefixtures("no_certificates")

SCRIPT = """
import json, os, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": f"My key is {os.environ['KEY']}."}]}).encode()
request = urllib.request.Request(sys.argv[1] + "/chat/completions", body, {"Authorization": f"Bearer {sys.argv[2]}"})
print(json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))["id"])
sys.exit(1)
"""


def blocking_call(api):
    with openai.OpenAI(base_url=api.base_url, api_key=api.key) as client:
        return client.chat.completions.create(model="any", messages=HELLO).choices[0].message.content


def post(api, body, seconds=None):
    """A request without the headers of OpenAI's clients."""
    options = {"headers": {"Authorization": f"Bearer {api.key}"}, "timeout": aiohttp.ClientTimeout(seconds)}
    return aiohttp.request("POST", f"{api.base_url}/chat/completions", data=body, **options)


@pytest.mark.parametrize(
    ("ask", "named"),
    [
        (lambda client: say(client, n=2), "One call is one sample"),
        (lambda client: say(client, max_tokens=-1), "max_tokens must be"),
        (lambda client: say(client, "x" * 5000), "takes requests of up to"),
        (lambda client: client.embeddings.create(model="any", input="a"), "cannot take POST /v1/embeddings"),
        (lambda client: client.responses.create(input="a", previous_response_id="resp_1"), "previous_response_id"),
        (lambda client: client.post("/responses", content=b"[" * 3000, cast_to=object), "as JSON"),
        (lambda client: say(client, "Spoil it."), "No such thing"),
    ],
)
def test_a_failed_call_fails_the_episode_of_a_client_that_tries_again_for_ever(lab, monkeypatch, ask, named):
    monkeypatch.setattr(endpoint_server, "_MAX_REQUEST_BYTES", 4000)

    async def use(client):
        await say(client)
        while True:
            with suppress(Exception):
                return await ask(client) and {"won": 1}

    def replies(body):
        return Canned.error(400, "invalid_value", "No such thing.") if "Spoil" in str(body) else None

    with Server(replies=replies) as server:
        [(_, error)] = play(lab, server, through_endpoint(use))
    assert named in error and server.ledger()["billed"] == 1


def test_a_client_that_swallows_even_its_cancellation_gets_no_score(lab):
    async def use(client):
        with suppress(BaseException):
            await say(client, n=2)
        return {"won": 0}

    with Server() as server:
        [(_, error)] = play(lab, server, through_endpoint(use))
    assert "One call is one sample" in error


@pytest.mark.parametrize(
    ("code", "cause"), [("content_policy_violation", "refusal"), ("context_length_exceeded", "context_overflow")]
)
def test_a_refusal_or_overflow_is_openais_error_and_keeps_its_cause_if_uncaught(lab, code, cause):
    async def use(client):
        with pytest.raises(openai.BadRequestError) as caught:
            await say(client, stream=True)
        assert caught.value.code == code
        await client.responses.create(input="Again.")

    with Server(replies=lambda _: Canned.error(400, code)) as server:
        assert [each[0] for each in play(lab, server, through_endpoint(use))] == [cause]
    assert server.ledger()["requests"] == 2


def test_an_agent_whose_replies_were_all_cut_off_before_a_word_is_not_scored(lab):
    async def use(client):
        return {"words": len(await say(client))}

    with Server(thinking=500) as server:
        [(cause, _)] = play(lab, server, through_endpoint(use), "sampling.max_tokens=50")
    assert cause == "unscorable"


def test_openais_client_does_not_time_out_while_its_call_waits(lab):
    async def use(client):
        return {"said": await say(client)}

    with Server(latency=1.2) as server:
        assert play(lab, server, through_endpoint(use, timeout=0.6, max_retries=0)) == []


@pytest.mark.parametrize("pause", [0, 0.4], ids=["while-it-waits", "after-it-ended"])
def test_a_retry_takes_over_the_call_that_timed_out_and_replays(lab, pause):
    tries, mended = [], lab.folder / "mended"

    @episweep.task
    async def impatient(params, episode):
        async with episode.endpoint("clerk") as api:
            while True:
                tries.append(1)
                with suppress(TimeoutError):
                    async with post(api, json.dumps({"messages": HELLO}), 0.1) as response:
                        said = await response.text()
                    break
                await asyncio.sleep(pause)
        if not mended.exists():
            raise OSError(said)
        return {"said": said}

    with Server(latency=0.3) as server:
        [(_, error)] = play(lab, server, impatient)
        assert len(tries) > 1
        mended.touch()
        assert lab.resume().scored == 1
    assert server.ledger()["billed"] == 1 and f"OSError: {lab.one('SELECT metrics.said FROM episodes')}" == error


def test_a_marked_retry_gets_the_reply_that_was_sent_as_its_client_hung_up(lab):
    async def use(client):
        first = await say(client, extra_headers={"Connection": "close"})
        return {"same": first == await say(client, extra_headers={"X-Stainless-Retry-Count": "1"})}

    with Server() as server:
        assert play(lab, server, through_endpoint(use)) == []
    assert (lab.one("SELECT metrics.same FROM episodes"), server.ledger()["billed"]) == (1, 1)


def test_a_client_that_gives_up_on_a_call_gets_no_score(lab):
    arrived = []

    async def use(client):
        waiting = asyncio.create_task(say(client))
        while not arrived:
            await asyncio.sleep(0.001)
        waiting.cancel()
        return {"won": 0}

    with Server(latency=0.5, replies=arrived.append) as server:
        [(_, error)] = play(lab, server, through_endpoint(use))
    assert "did not wait for its reply" in error


def test_a_key_works_in_its_own_block_alone_and_the_server_ends_with_the_run(lab):
    addresses = []

    @episweep.task
    async def keys(params, episode):
        async with episode.endpoint("a") as api, episode.endpoint("unused"), client_of(api) as client:
            addresses.append(api)
            await say(client)
            for key in (api.key[:-1], "sk-wrong"):
                with pytest.raises(openai.AuthenticationError):
                    await client.with_options(api_key=key).models.list()
        async with client_of(api) as client:
            with pytest.raises(openai.AuthenticationError, match="has ended"):
                await say(client)

    with Server() as server:
        assert play(lab, server, keys, "seed=0,1") == []
    first, second = addresses
    assert first.base_url == second.base_url and first.key != second.key and first.key not in repr(first)
    assert server.ledger()["billed"] == 2 and first.base_url.startswith("http://127.0.0.1:")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(first.base_url.removesuffix("/v1").rpartition(":")[2])))


def test_a_client_that_never_reaches_the_endpoint_gets_no_score(lab):
    async def use(client):
        with suppress(openai.AuthenticationError):
            await say(client.with_options(api_key="sk-wrong"))
        return {"won": 0}

    with Server() as server:
        [(_, error)] = play(lab, server, through_endpoint(use))
    assert "got no call" in error


def test_another_process_can_call_and_its_key_is_never_stored(lab):
    keys = []

    @episweep.task
    async def outside(params, episode):
        async with episode.endpoint("clerk") as api:
            keys.append(api.key)
            words = [sys.executable, "-S", "-c", SCRIPT, api.base_url, api.key]
            try:
                await asyncio.to_thread(subprocess.run, words, env={"KEY": api.key}, check=True)
            except subprocess.CalledProcessError as error:
                if episode.seed:
                    raise
                episode.record("errors", words=error.cmd)
                return {"error": str(error)}

    with Server() as server:
        [(_, error)] = play(lab, server, outside, "seed=0,1")
    assert "'[key]'" in error and server.requests()[0].body["messages"][0]["content"] == "My key is [key]."
    stored = str([lab.sql(f"SELECT to_json(each) FROM {table} each") for table in ("episodes", "calls", "errors")])
    assert len(keys) == 2 and not any(key[-20:] in stored for key in keys)


@pytest.mark.slow
def test_more_blocking_clients_than_the_default_pool_has_threads_all_get_into_a_batch(lab):
    @episweep.task
    async def threaded(params, episode):
        async with episode.endpoint("clerk") as api:
            return {"said": await asyncio.to_thread(blocking_call, api)}

    with Server() as server:
        assert play(lab, server, threaded, "seed=range(40)", "api.batch=true") == []
    assert server.ledger()["batch_billed"] == 40


@pytest.mark.parametrize(
    ("way", "named"), [("step", "cannot call the endpoint"), ("loop", "to_thread"), ("subtask", "to_thread")]
)
def test_a_blocking_client_in_a_step_or_on_the_loop_fails_with_the_remedy(lab, monkeypatch, way, named):
    monkeypatch.setattr(endpoint_server, "_LOOKS_AT_OWNER" if way == "loop" else "_LOOKS_AT_ANYONE", 4)

    async def careless(api):
        with suppress(Exception):
            return blocking_call(api)

    @episweep.task
    async def blocks(params, episode):
        async with episode.endpoint("clerk") as api:
            if way == "step":
                return {"said": await episode.step("call", lambda: blocking_call(api))}
            return {"said": await (careless(api) if way == "loop" else asyncio.create_task(careless(api)))}

    with Server() as server:
        [(_, error)] = play(lab, server, blocks)
    assert named in error and server.ledger()["requests"] == 0


def test_a_call_from_a_step_of_another_asyncio_task_is_never_scored_differently_in_a_resume(lab):
    mended = lab.folder / "mended"

    @episweep.task
    async def hidden(params, episode):
        async with episode.endpoint("clerk") as api:
            await asyncio.gather(episode.step("call", lambda: blocking_call(api)))
        if not mended.exists():
            raise OSError("not yet")

    with Server() as server:
        assert len(play(lab, server, hidden)) == 1
        mended.touch()
        assert lab.resume().scored == 0
    assert len(failures(lab)) == server.ledger()["billed"] == 1


def test_the_budget_stops_a_client_and_a_resume_goes_on_without_buying_anything_twice(lab):
    async def use(client):
        text = "Start."
        for _ in range(6):
            with suppress(openai.OpenAIError):
                text = await say(client, text, max_tokens=20)
        return {"said": text}

    with Server() as server:
        assert play(lab, server, through_endpoint(use), "budget.usd=0.0003") == []
        assert 0 < server.ledger()["billed"] < 6 and server.ledger()["usd"] <= 0.0003
        assert lab.resume("budget.usd=1").scored == 1
    assert server.ledger()["billed"] == 6 and lab.one("SELECT metrics.said FROM episodes").startswith("#")


def test_a_plan_does_not_run_the_client(lab):
    own = lab.task("""
        @task
        async def planned(params, episode):
            async with episode.endpoint("clerk"):
                Path(__file__).with_name("ran").touch()
    """)
    assert "planned" in command("plan", own, "model=scripted/echo") and not (lab.folder / "ran").exists()
