"""The batch clients against the stand-in server, and that server against the providers' own SDKs."""

import json
import time
from contextlib import asynccontextmanager

import pytest
import uvloop

from episweep import ConfigError
from episweep.providers.batches import open_batches
from episweep.providers.endpoints import check_batch, endpoint
from episweep.providers.wire import BatchError
from support.lazy import anthropic, openai
from support.reading import command
from support.server import Canned, Server
from support.server_client import HELLO

every_api = pytest.mark.parametrize("model", ["openai/m", "openai/responses/m", "anthropic/m", "gemini/m"])
IDS = [f"r{number}" for number in range(30)]


def echo(body):
    return json.dumps(body)


@asynccontextmanager
async def submitted(server, model, ids=IDS):
    client = open_batches(endpoint(model, base_url=server.root))
    try:
        lines = [client.line(name, [{"role": "user", "content": f"<{name}>"}], {"max_tokens": 50}) for name in ids]
        yield client, lines
    finally:
        await client.close()


@every_api
def test_shuffled_results_join_by_id_and_an_expired_batch_keeps_its_finished_part(model):
    async def play():
        async with submitted(server, model) as (client, lines):
            batch_id = await client.submit("name", lines)
            assert await client.collect(batch_id) is None
            server.batches.finish()
            return (await client.collect(batch_id)).answers

    expired = 0 if model == "gemini/m" else 0.3  # Gemini gives nothing of a batch that expires
    with Server(replies=echo, batch_seconds=600, batch_errors=0.3, batch_expired=expired) as server:
        answers = uvloop.run(play())
    assert sorted(answers) == sorted(IDS)
    assert {answer.cause for answer in answers.values()} == {None, "temporary", *["expired"] * bool(expired)}
    served = {name: answer for name, answer in answers.items() if answer.cause is None}
    assert all(f"<{name}>" in answer.text for name, answer in served.items())
    assert (server.ledger()["batch_billed"], server.ledger()["requests"]) == (len(served), 30)


@every_api
def test_a_cancelled_batch_returns_what_was_billed(model):
    async def play():
        async with submitted(server, model) as (client, lines):
            await client.cancel(batch_id := await client.submit("name", lines))
            return [answer.cause for answer in (await client.collect(batch_id)).answers.values()]

    with Server(batch_seconds=600) as server:
        causes = uvloop.run(play())
    assert causes.count(None) == causes.count("cancelled") == server.ledger()["billed"] == 15


@every_api
def test_a_batch_whose_receipt_was_lost_is_found_behind_many_later_ones(model):
    async def play():
        async with submitted(server, model) as (client, lines):
            with pytest.raises(BatchError) as raised:
                await client.submit("lost", lines)
            assert raised.value.unsure
            server.configure(on_batch=None)
            for _ in range(105):
                await client.submit("other", lines[:1])
            assert await client.find("never", 7, time.time()) == []
            return await client.find("lost", len(lines), time.time())

    with Server(on_batch=lambda event: Canned(reset=True) if event == "created" else None) as server:
        assert uvloop.run(play()) == [next(iter(server.batches.all))]


@every_api
def test_a_refused_submission_is_known_not_to_exist(model):
    async def play():
        async with submitted(server, model) as (client, lines):
            await client.submit("name", lines)

    with Server(credit=0) as server, pytest.raises(BatchError) as raised:
        uvloop.run(play())
    assert (raised.value.answer.cause, raised.value.unsure) == ("credit", False)


@every_api
def test_errors_inside_a_batch_keep_their_cause(model):
    async def play():
        async with submitted(server, model, ["a"]) as (client, lines):
            return (await client.collect(await client.submit("name", lines))).answers["a"]

    with Server(replies=lambda _: Canned.error(400, "invalid_request_error", "prompt is too long")) as server:
        assert uvloop.run(play()).cause == "context_overflow"


def test_other_providers_are_refused():
    with pytest.raises(ConfigError, match="ollama/m is none of them"):
        check_batch(endpoint("ollama/m"))


def test_openais_sdk_accepts_the_servers_shapes():
    asked = {"method": "POST", "url": "/v1/chat/completions", "body": {"model": "m", "messages": HELLO}}
    content = "".join(json.dumps({"custom_id": name, **asked}) + "\n" for name in IDS).encode()
    with Server(batch_seconds=600, batch_errors=0.2, key="k") as server:
        sdk = openai.OpenAI(base_url=server.url, api_key="k", _strict_response_validation=True)
        assert sdk.chat.completions.create(**asked["body"]).choices[0].message.content
        file = sdk.files.create(file=("in.jsonl", content), purpose="batch")
        batch = sdk.batches.create(input_file_id=file.id, endpoint=asked["url"], completion_window="24h")
        assert sdk.batches.cancel(batch.id).status == "cancelling"
        assert [listed.id for listed in sdk.batches.list(limit=1)] == [batch.id]
        batch = sdk.batches.retrieve(batch.id)
        served, failed = (sdk.files.content(id).text.splitlines() for id in (batch.output_file_id, batch.error_file_id))
    assert (len(served), len(failed)) == (batch.request_counts.completed, batch.request_counts.failed)
    assert all(openai.types.chat.ChatCompletion.model_validate(json.loads(row)["response"]["body"]) for row in served)


def test_anthropics_sdk_accepts_the_servers_shapes():
    params = {"model": "m", "max_tokens": 50, "messages": HELLO}
    with Server(batch_seconds=600, batch_errors=0.3, batch_expired=0.3, key="k") as server:
        sdk = anthropic.Anthropic(base_url=server.root, api_key="k", _strict_response_validation=True)
        assert sdk.messages.create(**params).content[0].text
        batch = sdk.messages.batches.create(requests=[{"custom_id": name, "params": params} for name in IDS])
        assert sdk.messages.batches.cancel(batch.id).processing_status == "canceling"
        assert [listed.id for listed in sdk.messages.batches.list(limit=1)] == [batch.id]
        rows = [row.to_dict() for row in sdk.messages.batches.results(batch.id)]
    kinds = {anthropic.types.messages.MessageBatchIndividualResponse.model_validate(row).result.type for row in rows}
    assert kinds == {"succeeded", "errored", "expired", "canceled"}


@pytest.mark.parametrize("verb", ["plan", "run"])
@pytest.mark.parametrize(
    ("model", "key", "value"),
    [("anthropic/m", "drop_params", "true"), ("gemini/m", "tools", "[{googleSearch:{}}]")],
)
def test_a_batch_refuses_sampling_that_only_litellm_translates(lab, verb, model, key, value):
    with Server() as server:
        settings = (lab.talk, f"model={model}", f"sampling.{key}={value}", "api.batch=true", *server.overrides())
        assert f"sampling.{key} reaches {model} only" in command(verb, *settings, f"out={lab.out}", code=2)


def test_a_call_whose_task_adds_such_sampling_stays_out_of_the_batch():
    async def write():
        client = open_batches(endpoint("anthropic/m"))
        try:
            return client.line("r0", HELLO, {"web_search_options": {}})
        finally:
            await client.close()

    answer = uvloop.run(write())
    assert answer.cause == "bad_request" and "sampling.web_search_options" in answer.error
