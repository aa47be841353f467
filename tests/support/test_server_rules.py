"""What the test server refuses, bills and spoils. Other tests are only as strict as it is."""

import json
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead

import pytest

from support.server import Server, Spoiled
from support.server_shapes import prompt_blocks

GPT, CLAUDE, GEMINI = "gpt-6.1-sol", "claude-sonnet-5-5", "gemini-3.8-flash"
HELLO = {"role": "user", "content": "Hello"}
ASKED = {"role": "user", "parts": [{"text": "Hello"}]}
MARKED = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
OPEN = {"type": "object", "properties": {}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": OPEN}}]
CALLED = {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {}}}]}


def chat(model, *more, **fields):
    return "/v1/chat/completions", {"model": model, "messages": [HELLO, *more], **fields}


def responses(model, *more, **fields):
    return "/v1/responses", {"model": model, "input": [HELLO, *more], **fields}


def messages(model, *more, **fields):
    return "/v1/messages", {"model": model, "messages": [HELLO, *more], "max_tokens": 1000, **fields}


def gemini(model, *more, stream=False, **fields):
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    return f"/v1beta/models/{model}:{method}", {"contents": [ASKED, *more], **fields}


FORMATS = [chat, responses, messages, gemini]


def said(*content, **more):
    return {"role": "assistant", "content": list(content) or "Hi", **more}


def post(server, request, headers=(("anthropic-version", "2023-06-01"),)):
    with closing(HTTPConnection(server.root.removeprefix("http://"))) as connection:
        connection.request("POST", request[0], json.dumps(request[1]), dict(headers))
        response = connection.getresponse()
        return response.status, response.read().decode()


def reply(server, request):
    status, text = post(server, request)
    assert status == 200, text
    return json.loads(text)


REFUSED = [
    (chat(GPT, top_k=5), "Unrecognized request argument"),
    (chat("gpt-6-luna", temperature=0), "'temperature' does not support 0"),
    (chat(GPT, top_p=0.5), "'top_p' is not supported"),
    (chat(GPT, max_tokens=500), "Use 'max_completion_tokens'"),
    (chat(GPT, stop=["."]), "'stop' is not supported"),
    (chat(GPT, max_completion_tokens=128_001), "too large"),
    (chat(GPT, reasoning_effort="none"), "does not support 'none'"),
    (chat(GPT, tools=TOOLS), "use /v1/responses"),
    (chat("gpt-5-pro"), "only supported in v1/responses"),
    (chat(GPT, said(reasoning_content="Hmm."), HELLO), "messages[1].reasoning_content"),
    (chat("m", said(reasoning_content="Private anthropic thought 1."), HELLO), "another provider's reasoning"),
    (chat("m", said(thinking_blocks=[]), HELLO), "messages[1].thinking_blocks"),
    (chat("m", {"role": "tool", "tool_call_id": "a", "content": "1"}), "must be a response"),
    (chat("m", {"role": "user", "content": "\ud83d"}), "not valid"),
    (chat("gpt-4o", {"role": "user", "content": "word" * 130_000}), "maximum context length"),
    (responses("m", seed=1), "Unknown parameter: 'seed'"),
    (responses("m", max_output_tokens=15), ">= 16"),
    (responses(GPT, temperature=0), "'temperature' is not supported"),
    (responses("m", tools=TOOLS), "'tools[0].name'"),
    (responses("m", text={"format": {"type": "json_schema", "name": "a", "schema": OPEN, "strict": True}}), "false"),
    (responses("m", said({"type": "input_text", "text": "Hi"}), HELLO), "Invalid value: 'input_text'"),
    (responses("m", {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}), "No tool output"),
    (responses("m", {"type": "reasoning", "summary": [], "encrypted_content": "abc"}, said()), "not be verified"),
    (messages("m", seed=1), "seed: Extra inputs"),
    (messages("m", max_tokens=None), "max_tokens: Field required"),
    (messages("m", temperature=1.1), "range: 0..1"),
    (messages(CLAUDE, temperature=0), "`temperature` is deprecated"),
    (messages(CLAUDE, top_k=5), "`top_k` is deprecated"),
    (messages(CLAUDE, max_tokens=128_001), "> 128000"),
    (messages(CLAUDE, said()), "prefill"),
    (messages(CLAUDE, thinking={"type": "disabled"}), "not supported"),
    (messages(CLAUDE, speed="fast"), "`speed`"),
    (messages("m", said({"type": "text", "text": ""}), HELLO), "must be non-empty"),
    (messages("m", said(*[MARKED] * 5), HELLO), "Found 5"),
    (messages("m", said({"type": "tool_use", "id": "a", "name": "f", "input": {}}), HELLO), "without `tool_result`"),
    (messages("m", said(reasoning_content="Hmm."), HELLO), "reasoning_content: Extra inputs"),
    (gemini("m", temperature=1), 'Unknown name "temperature"'),
    (gemini(GEMINI, generation_config={"top_p": 0.5}), "topP is not supported"),
    (gemini(GEMINI, generationConfig={"maxOutputTokens": 65_537}), "supported range"),
    (gemini(GEMINI, generationConfig={"responseLogprobs": True}), "Logprobs"),
    (gemini("m", generationConfig={"responseSchema": {"additionalProperties": False}}), "additionalProperties"),
    (gemini("m", {"role": "user", "parts": [{"text": ""}]}), "must have a text"),
    (gemini("m", contents=[], systemInstruction=ASKED), "contents is not specified"),
    (gemini(GEMINI, ASKED | {"role": "model"}), "ending with a model turn"),
    (gemini("m", CALLED, {"parts": [{"functionResponse": {"name": "g", "response": {}}}]}), "function response parts"),
]
TAKEN = [
    chat("m", temperature=1.7, top_k=5, max_tokens=10**6, stop=["."]),
    chat("gpt-6-luna", reasoning_effort="none", temperature=0, tools=TOOLS),
    chat("gpt-5.4", temperature=0, tools=TOOLS),
    chat(f"google/{GEMINI}", temperature=0, max_tokens=500),
    messages("claude-haiku-4-5", said(), temperature=0),
    messages(CLAUDE, temperature=1),
    gemini(
        GEMINI,
        CALLED,
        {"parts": [{"functionResponse": {"name": "f", "response": {}}}]},
        ASKED | {"role": "model"},
        ASKED,
    ),
]


@pytest.mark.parametrize(("asked", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_request_that_its_provider_refuses_is_refused_and_not_billed(asked, words):
    with Server() as server:
        status, text = post(server, asked)
    assert status in (400, 404) and words in json.loads(text)["error"]["message"]
    assert server.refusals() == [json.loads(text)["error"]["message"]]
    assert (server.ledger()["refused"], server.ledger()["billed"]) == (1, 0)


@pytest.mark.parametrize("asked", TAKEN)
def test_a_request_that_its_provider_takes_is_answered(asked):
    with Server() as server:
        assert reply(server, asked)


def test_anthropic_needs_its_version_header():
    with Server() as server:
        assert post(server, messages("m"), headers=())[0] == 400


def test_a_script_reads_the_model_and_the_prompt_alike_in_every_format():
    seen = []
    with Server(replies=lambda body: seen.append((body["model"], prompt_blocks(body)))) as server:
        for asked in FORMATS:
            reply(server, asked("m"))
    assert seen == [("m", [("user", "Hello", False)])] * 4


@pytest.mark.parametrize("style", ["reasoning_content", "reasoning", "think", "hidden"])
def test_a_local_model_shows_its_thought_as_the_setting_says(style):
    with Server(thinking=30, thoughts=style, replies={"m": ["Hi"]}) as server:
        body = reply(server, chat("m"))
    thought = server.requests()[0].thought
    shown = {"think": {"content": f"<think>{thought}</think>\n\nHi"}, "hidden": {}}.get(style, {style: thought})
    assert body["choices"][0]["message"] == {"role": "assistant", "content": "Hi", "refusal": None} | shown
    assert body["usage"]["completion_tokens"] == 50


@pytest.mark.parametrize(
    ("asked", "millionths"),
    [
        (responses(GPT), 2 * 2 + 220 * 10),
        (responses(GPT, service_tier="fast"), 2 * 4 + 220 * 20),
        (responses(GPT, service_tier="flex"), 2 * 1 + 220 * 5),
        (responses(GPT, instructions="word" * 300_000), 300_002 * 4 + 220 * 15),
        (messages("claude-opus-5", speed="fast"), 2 * (2 * 5 + 220 * 25)),
        (gemini(GEMINI), 2 * 0.75 + 220 * 3.75),
        (chat("m"), 2 * 1 + 20 * 2),
    ],
)
def test_table_prices_follow_the_model_the_tier_the_size_and_the_speed(asked, millionths):
    with Server(prices="table") as server:
        reply(server, asked)
    assert server.ledger()["usd"] == pytest.approx(millionths / 1e6)
    assert server.overrides() == [f"api.base_url={server.url}"]


@pytest.mark.parametrize(("ttl", "write"), [("5m", 2.5), ("1h", 4)])
def test_a_cached_prefix_is_written_once_and_then_read(ttl, write):
    system = [MARKED | {"text": "word" * 2000, "cache_control": {"type": "ephemeral", "ttl": ttl}}]
    with Server(prices="table", cache=True) as server:
        for _ in range(2):
            reply(server, messages(CLAUDE, system=system))
    costs = [(2000 * rate + 2 * 2 + 220 * 10) / 1e6 for rate in (write, 0.1)]
    assert [request.usd for request in server.requests()] == pytest.approx(costs)


def test_the_reported_cost_is_the_bill():
    with Server(prices="table", reports_cost=True) as server:
        assert reply(server, chat("anthropic/claude-sonnet-5.5"))["usage"]["cost"] == server.ledger()["usd"] > 0.002


@pytest.mark.parametrize("asked", FORMATS)
def test_a_spoiled_reply_is_billed_in_full(asked):
    with Server() as server:
        server.queue(Spoiled("504"), Spoiled("broken-json"), Spoiled("reset"), Spoiled("reset"), Spoiled("stream-cut"))
        assert post(server, asked("m"))[0] == 504
        with pytest.raises(json.JSONDecodeError):
            reply(server, asked("m"))
        for stream in (False, True):
            with pytest.raises((IncompleteRead, ConnectionError)):
                post(server, asked("m", stream=stream))
        cut, whole = (post(server, asked("m", stream=True))[1] for _ in range(2))
    endings = ('"stop"', "response.completed", "end_turn", "STOP")
    assert any(ending in whole for ending in endings) and not any(ending in cut for ending in endings)
    assert (server.ledger()["spoiled"], server.ledger()["usd"]) == (5, pytest.approx(6 * 42e-6))


def test_a_share_of_replies_is_spoiled():
    with Server(spoiled=0.5, spoil_kinds=("finish-reason",)) as server:
        reasons = [reply(server, chat("m"))["choices"][0]["finish_reason"] for _ in range(40)]
    assert 10 < reasons.count("insufficient_system_resource") == server.ledger()["spoiled"] < 30


@pytest.mark.parametrize("asked", FORMATS)
def test_a_server_without_streams_answers_with_a_whole_body(asked):
    with Server(streams=False) as server:
        assert reply(server, asked("m", stream=True))
