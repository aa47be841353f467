"""OpenAI's own client can use both APIs of an endpoint, whichever provider is behind it."""

import asyncio
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import episweep
from episweep.authoring.endpoint import chat, responses
from episweep.authoring.endpoint.wire import ClientReply
from episweep.authoring.reply import Reply, Usage
from support.clients import HELLO, LOOK, client_of, failures, look_twice, play, say, through_endpoint
from support.lazy import openai
from support.server import Server

pytestmark = pytest.mark.usefixtures("no_certificates")

THINKERS = "openai/gpt-6.1-sol,anthropic/claude-sonnet-5-5,gemini/gemini-3.8-flash,openrouter/google/gemini-3.8-flash"
PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


async def chat_loop(client, streams):
    history, tools = HELLO[:], [{"type": "function", "function": LOOK}]
    while True:
        if streams:
            options = {"stream_options": {"include_usage": True}}
            async with client.chat.completions.stream(model="any", messages=history, tools=tools, **options) as stream:
                completion = await stream.get_final_completion()
        else:
            completion = await client.chat.completions.create(model="any", messages=history, tools=tools)
        assert completion.usage.completion_tokens and "thought" not in completion.to_json()
        if not (message := completion.choices[0].message).tool_calls:
            return message.content
        history.append(message.model_dump())
        result = f"A cat in {completion.id} at {completion.created}."
        history += [{"role": "tool", "tool_call_id": call.id, "content": result} for call in message.tool_calls]


async def responses_loop(client, streams, chains=False):
    asked = {"model": "any", "instructions": "Look.", "input": HELLO[:], "tools": [{"type": "function", **LOOK}]}
    while True:
        if streams:
            async with client.responses.stream(**asked) as stream:
                response = await stream.get_final_response()
        else:
            response = await client.responses.create(**asked)
        assert response.usage.output_tokens and "thought" not in response.to_json()
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        result = {"type": "function_call_output", "output": f"A cat in {response.id} at {response.created_at}."}
        results = [result | {"call_id": call.call_id} for call in calls]
        if chains:
            asked |= {"previous_response_id": response.id, "input": results}
        else:
            asked["input"] += [*(item.model_dump() for item in response.output), *results]


@pytest.mark.parametrize(
    ("loop", "options", "batch"),
    [
        pytest.param(chat_loop, [False], False, marks=pytest.mark.slow),
        (chat_loop, [True], False),
        pytest.param(responses_loop, [False], False, marks=pytest.mark.slow),
        pytest.param(responses_loop, [True], False, marks=pytest.mark.slow),
        (responses_loop, [False, True], False),
        pytest.param(responses_loop, [False], True, marks=pytest.mark.slow),
    ],
    ids=["chat", "chat-streamed", "responses", "responses-streamed", "responses-chained", "batches"],
)
def test_a_tool_loop_keeps_its_signed_reasoning_and_its_ids_through_a_resume(lab, loop, options, batch):
    async def use(client):
        return {"said": await loop(client, *options)}

    models = THINKERS.rpartition(",")[0] if batch else THINKERS
    count, mended = len(models.split(",")), lab.folder / "mended"

    @episweep.task
    async def twice(params, episode):
        await through_endpoint(use).play(params, episode)
        if not mended.exists():
            raise OSError("not yet")
        return await through_endpoint(use).play(params, episode)

    with Server(replies=look_twice) as server:
        broken = play(lab, server, twice, f"api.batch={batch}", model=models)
        assert broken == [("exception", "OSError: not yet")] * count
        mended.touch()
        lab.resume(task=twice)
    assert (failures(lab), server.refusals(), server.ledger()["billed"]) == ([], [], 6 * count)
    assert lab.sql("SELECT DISTINCT metrics.said FROM episodes") == [("Two cats.",)]
    assert lab.one("SELECT sum(cost_usd) FROM calls WHERE agent = 'clerk'") == pytest.approx(server.ledger()["usd"])
    # Each episode's prompts hold 0, 1 and 2 earlier replies, twice over.
    signed = "SELECT sum(len(regexp_extract_all(messages_json, 'signed_reasoning'))) FROM calls"
    assert lab.one(signed) == 6 * count


def test_thoughts_go_back_to_their_agent_in_a_later_block_and_never_to_another(lab):
    @episweep.task
    async def overhear(params, episode):
        history = []
        for name in ("speaker", "speaker", "speaker", "judge"):
            history.append(HELLO[0])
            async with episode.endpoint(name) as api, client_of(api) as client:
                completion = await client.chat.completions.create(model="any", messages=history, reasoning_effort="low")
            history.append(completion.choices[0].message.to_dict())

    with Server(replies=lambda _: "The same.") as server:
        assert play(lab, server, overhear, model="anthropic/claude-sonnet-5-5") == []
    first, second, third, judged = server.requests()
    thoughts = [turn["content"][0]["thinking"] for turn in third.body["messages"] if turn["role"] == "assistant"]
    assert thoughts == [first.thought, second.thought] and first.thought != second.thought
    assert "signature" not in json.dumps(judged.body) and server.refusals() == []


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_structured_output_and_images_reach_every_provider(lab, api):
    from pydantic import BaseModel

    class Animal(BaseModel):
        legs: int

    async def use(client):
        if api == "chat":
            content = [{"type": "text", "text": "Legs?"}, {"type": "image_url", "image_url": {"url": PIXEL}}]
            messages = [{"role": "developer", "content": "Count."}, {"role": "user", "content": content}]
            completion = await client.chat.completions.parse(model="any", messages=messages, response_format=Animal)
            return {"legs": completion.choices[0].message.parsed.legs}
        content = [{"type": "input_text", "text": "Legs?"}, {"type": "input_image", "image_url": PIXEL}]
        items = [{"role": "user", "content": content}]
        return {"legs": (await client.responses.parse(model="any", input=items, text_format=Animal)).output_parsed.legs}

    with Server(replies=lambda _: '{"legs": 4}') as server:
        assert play(lab, server, through_endpoint(use), model=f"{THINKERS},openai/responses/m") == []
    assert lab.sql("SELECT metrics.legs FROM episodes") == [(4,)] * 5 and server.refusals() == []
    for request in server.requests():
        assert '"legs"' in (sent := json.dumps(request.body)) and PIXEL.partition(",")[2] in sent


def test_the_sweeps_model_and_sampling_beat_the_clients_which_is_fitted(lab):
    async def use(client):
        await say(client, temperature=0.9, seed=3, max_completion_tokens=500, verbosity="low", user=str(os.urandom(4)))
        return {"listed": ",".join([model.id async for model in client.models.list()])}

    with Server() as server:
        assert play(lab, server, through_endpoint(use), "sampling.temperature=0.1", model="anthropic/m") == []
    sent = {name: value for name, value in server.requests()[-1].body.items() if name != "messages"}
    assert sent == {"model": "m", "max_tokens": 500, "temperature": 0.1}
    assert lab.one("SELECT metrics.listed FROM episodes") == "anthropic/m"


def test_a_reasoning_effort_that_suits_only_the_clients_own_model_is_left_out(lab):
    async def use(client):
        await client.responses.create(input="Hi.", reasoning={"effort": "none"}, tools=[{"type": "function", **LOOK}])

    with Server() as server:
        assert play(lab, server, through_endpoint(use), model="openai/gpt-6.1-sol") == []
    assert server.ledger()["billed"] == 1 and "reasoning" not in server.requests()[-1].body


def test_identical_requests_are_distinct_samples_with_distinct_ids(lab):
    async def use(client):
        def ask():
            return client.chat.completions.create(model="any", messages=HELLO, extra_headers={"Connection": "close"})

        completions = [await ask(), await ask(), *await asyncio.gather(ask(), ask())]
        texts = {each.choices[0].message.content for each in completions}
        return {"texts": len(texts), "ids": len({each.id for each in completions})}

    with Server() as server:
        assert play(lab, server, through_endpoint(use)) == []
    assert lab.one("SELECT metrics.texts, metrics.ids FROM episodes") == (4, 4)


@pytest.mark.parametrize("ending", ["stop", "length"])
def test_every_reply_and_event_fits_the_sdks_types(ending):
    from pydantic import TypeAdapter

    call = {"function": {"name": "look", "arguments": {"far": True}}, "extra_content": "thought"}
    entry = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105], "top_logprobs": []}
    completion = ClientReply("1", Reply("Hi", ending, Usage(3, 2), [call], "thought", [entry]))
    body, types = {"model": "any", "stream_options": {"include_usage": True}}, openai.types
    for dialect, whole, event in (
        (chat, types.chat.ChatCompletion, types.chat.ChatCompletionChunk),
        (responses, types.responses.Response, types.responses.ResponseStreamEvent),
    ):
        written = whole.model_validate(dialect.whole(body, completion)).to_json()
        assert "thought" not in written and "-0.5" in written and "far" in written
        assert ("length" in written or "incomplete" in written.replace("incomplete_", "")) == (ending == "length")
        events = [line.rpartition("data: ")[2] for line in dialect.stream(body, completion) if "[DONE]" not in line]
        assert len(list(map(TypeAdapter(event).validate_json, events))) > 4


WORDS = st.sampled_from(
    "messages input role content type text tools function name arguments id call_id tool_calls tool_call_id output "  # noqa: SIM905
    "user assistant tool message function_call function_call_output input_text image_url format reasoning include "
    "tool_choice instructions".split()
)
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
ITEMS = st.lists(
    st.fixed_dictionaries({"role": WORDS}, optional=dict.fromkeys(["content", "tool_calls"], VALUES)), max_size=2
)


@settings(max_examples=60)
@given(VALUES | ITEMS, st.sampled_from(["tools", "tool_choice", "text", "reasoning", "include", "input", "messages"]))
def test_any_request_is_translated_or_refused_with_a_reason(value, name):
    for dialect in (chat, responses):
        for body in (value, {name: value}):
            try:
                query = dialect.read(body)
            except ValueError as error:
                assert str(error).startswith("The endpoint cannot take")
            else:
                assert all(isinstance(message["content"], str | list) for message in query.messages)


@pytest.mark.parametrize(
    ("dialect", "asked", "named"),
    [
        (chat, {"n": 2}, "several calls"),
        (chat, {"api_base": "elsewhere"}, "api_base"),
        (chat, {"modalities": ["audio"]}, "modalities"),
        (chat, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "function tools"),
        (chat, {"messages": [{"role": "assistant", "content": "", "signed_reasoning": "a"}]}, "signed_reasoning"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "a"}}]}]}, "file_data"),
        (responses, {"tools": [{"type": "web_search"}]}, "web_search"),
        (responses, {"tools": [{"type": "function", "name": "a", "defer_loading": True}]}, "defer_loading"),
        (responses, {"background": True}, "background"),
        (responses, {"truncation": "auto"}, "shorten"),
        (responses, {"reasoning": {"summary": "auto"}}, "calls.reasoning"),
        (responses, {"include": ["file_search_call.results"]}, "file_search_call"),
        (responses, {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}, "reasoning"),
        (responses, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "store=false"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(dialect, asked, named):
    with pytest.raises(ValueError, match=named):
        dialect.read(asked)
