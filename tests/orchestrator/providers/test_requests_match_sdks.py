"""A conversation goes out through our transport as it does through its maker's own client."""

import base64
import json
import re

import pytest
import uvloop
from pydantic import BaseModel, Field

from episweep.providers.batches import open_batches
from episweep.providers.endpoints import endpoint
from support.lazy import anthropic, genai, genai_types, openai
from support.server import Server, ToolCalls
from support.server_client import HELLO, ask

GPT, CLAUDE, GEMINI = "gpt-6.1-sol", "claude-sonnet-5-5", "gemini-3.8-flash"
KEY = "dummy-key"
HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "anthropic-version", "anthropic-beta", "content-type")
PIXELS, LINK = b"pixels", "https://images.invalid/cat.png"
INLINE = base64.b64encode(PIXELS).decode()
DATA_URL = f"data:image/png;base64,{INLINE}"
PICTURES = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Compare."},
            *({"type": "image_url", "image_url": {"url": url}} for url in (DATA_URL, LINK)),
        ],
    },
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Look it up."}
TOOLS = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
CALLS = ToolCalls(("weather", {"city": "Zürich"}), ("weather", {"city": "Oslo"}), text="Let me look.")
STATELESS = {"store": False, "include": ["reasoning.encrypted_content"]}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Verdict(BaseModel):
    reasoning: str = Field(description="Think first.", max_length=200)
    quotes: list[str] = Field(min_length=1)
    source: str = Field(json_schema_extra={"format": "path"})
    answer: int = Field(ge=1, le=5)


SCHEMA = Verdict.model_json_schema() | {"additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "Verdict", "schema": SCHEMA, "strict": True}}
VERDICT = '{"reasoning": "So.", "quotes": ["a"], "source": "b", "answer": 3}'


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OWN_KEY", KEY)
    with Server(key=KEY) as server:
        yield server


@pytest.fixture
def gpt(server, no_certificates):
    with openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server, no_certificates):
    version = {"anthropic-version": "2023-06-01"}  # the last that takes a temperature
    with anthropic.Anthropic(base_url=server.root, api_key=KEY, max_retries=0, default_headers=version) as client:
        yield client


@pytest.fixture
def google(server, no_certificates):
    options = {"base_url": server.root, "api_version": "v1beta", "retry_options": {"attempts": 1}}
    with genai.Client(vertexai=False, api_key=KEY, http_options=options) as client:
        yield client


def ours(server, model, messages=HELLO, stream=False, **sampling):
    return ask(server.root, model, messages, sampling, key_env="OWN_KEY", stream=stream)


def second_turn(server, model, stream, tools=TOOLS, **sampling):
    server.queue(CALLS)
    answer = ours(server, model, stream=stream, tools=tools, **sampling)
    said = {"role": "assistant", "content": answer.text, "tool_calls": answer.tool_calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in answer.tool_calls]
    ours(server, model, [*HELLO, said | {"signed_reasoning": answer.signed}, *results], stream, tools=tools, **sampling)
    server.queue(CALLS)


def as_google_reads(value, name=""):
    """Google takes a name in either case and base64 in either alphabet, and ignores an empty group."""
    if isinstance(value, list):
        return [as_google_reads(item) for item in value]
    if not isinstance(value, dict) or name.endswith("Schema"):
        return value.replace("-", "+").replace("_", "/") if name == "thoughtSignature" else value
    named = {re.sub(r"_(\w)", lambda found: found[1].upper(), key): item for key, item in value.items() if item != {}}
    unread = "role" if name == "systemInstruction" else None
    return {key: as_google_reads(item, key) for key, item in named.items() if key != unread}


def essence(sent):
    headers = {name: sent.headers[name] for name in HEADERS if name in sent.headers}
    if key := headers.pop("x-api-key", None):  # Anthropic takes the key in either header
        headers["authorization"] = f"Bearer {key}"
    return sent.path, headers, as_google_reads(sent.body) if "/v1beta/" in sent.path else sent.body


def assert_alike(server):
    """The first half of the requests are ours, and the second half the SDK's."""
    seen = list(map(essence, server.requests()))
    assert seen and server.refusals() == []
    for own, theirs in zip(seen[: len(seen) // 2], seen[len(seen) // 2 :], strict=True):
        assert own == theirs


def assert_in_order(server):
    for sent in server.requests():
        assert re.findall(r'"title": "(Reasoning|Answer)"', json.dumps(sent.body)) == ["Reasoning", "Answer"]


@whole_and_streamed
def test_chat_completions(server, gpt, stream):
    sampling = {"tools": TOOLS, "tool_choice": NAMED, "response_format": FORMAT, "stop": ["END"], "seed": 1}
    sampling |= {"logprobs": True, "top_logprobs": 2, "temperature": 0.5, "max_tokens": 50}
    ours(server, "openai/gpt-4.1", PICTURES, stream, **sampling)
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    list(gpt.chat.completions.create(model="gpt-4.1", messages=PICTURES, **sampling, **streaming))
    assert_alike(server)
    assert_in_order(server)


def test_chat_completions_second_turn_at_openrouter(server, gpt):
    second_turn(server, f"openrouter/google/{GEMINI}", stream=False)
    asked = {"model": f"google/{GEMINI}", "tools": TOOLS}
    reply = gpt.chat.completions.create(messages=HELLO, **asked).choices[0].message
    said = reply.model_dump(exclude_none=True, exclude={"reasoning"})
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in reply.tool_calls]
    gpt.chat.completions.create(messages=[*HELLO, said, *results], **asked)
    assert_alike(server)


def test_responses(server, gpt):
    server.configure(replies=lambda _: VERDICT)
    sampling = {"response_format": FORMAT, "reasoning_effort": "none", "logprobs": True, "top_logprobs": 2}
    ours(server, "openai/responses/gpt-6-luna", PICTURES, max_tokens=50, tools=TOOLS, tool_choice=NAMED, **sampling)
    images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in (DATA_URL, LINK)]
    gpt.responses.parse(
        model="gpt-6-luna",
        input=[PICTURES[0], {"role": "user", "content": [{"type": "input_text", "text": "Compare."}, *images]}],
        text_format=Verdict,
        reasoning={"effort": "none"},
        include=["reasoning.encrypted_content", "message.output_text.logprobs"],
        top_logprobs=2,
        max_output_tokens=50,
        tools=[{"type": "function", **WEATHER, "parameters": CITY, "strict": False}],
        tool_choice={"type": "function", "name": "weather"},
        store=False,
    )
    assert_alike(server)
    assert_in_order(server)


@whole_and_streamed
def test_responses_second_turn(server, gpt, stream):
    second_turn(server, f"openai/{GPT}", stream)

    def respond(items):
        tools = [{"type": "function", **WEATHER, "parameters": CITY, "strict": False}]
        asked = {"model": GPT, "input": items, "tools": tools, **STATELESS}
        return (
            list(gpt.responses.create(**asked, stream=True))[-1].response if stream else gpt.responses.create(**asked)
        )

    thought, text, *calls = [item.to_dict() for item in respond(HELLO).output]
    del text["content"][0]["logprobs"], calls[0]["status"], calls[1]["status"]  # which the API does not need back
    results = [{"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny"} for call in calls]
    respond([*HELLO, thought, text, *calls, *results])
    assert_alike(server)


def test_messages(server, claude):
    server.configure(replies=lambda _: VERDICT)
    mark = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    sampling = {"response_format": FORMAT, "reasoning_effort": "high", "stop": "END", "user": "u1", "max_tokens": 900}
    sampling |= {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": False}
    ours(server, f"anthropic/{CLAUDE}", [PICTURES[0] | mark, PICTURES[1]], **sampling)
    sources = [{"type": "base64", "media_type": "image/png", "data": INLINE}, {"type": "url", "url": LINK}]
    images = [{"type": "image", "source": source} for source in sources]
    claude.messages.parse(
        model=CLAUDE,
        system=[{"type": "text", "text": "Be brief.", **mark}],
        messages=[{"role": "user", "content": [{"type": "text", "text": "Compare."}, *images]}],
        output_format=Verdict,
        output_config={"effort": "high"},
        thinking={"type": "adaptive", "display": "summarized"},
        stop_sequences=["END"],
        metadata={"user_id": "u1"},
        max_tokens=900,
        tools=[WEATHER | {"input_schema": CITY}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
    )
    assert_alike(server)
    assert_in_order(server)


@whole_and_streamed
def test_messages_second_turn(server, claude, stream):
    second_turn(server, f"anthropic/{CLAUDE}", stream, max_tokens=900)

    def message(messages):
        asked = {"model": CLAUDE, "max_tokens": 900, "tools": [WEATHER | {"input_schema": CITY}], "messages": messages}
        if not stream:
            return claude.messages.create(**asked)
        with claude.messages.stream(**asked) as events:
            return events.get_final_message()

    said = [block.model_dump(exclude_none=True) for block in message(HELLO).content]
    sunny = [{"type": "text", "text": "Sunny"}]
    results = [{"type": "tool_result", "tool_use_id": call["id"], "content": sunny} for call in said[2:]]
    message([*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": results}])
    assert_alike(server)


@whole_and_streamed
@pytest.mark.parametrize("has_tools", [False, True], ids=["schema", "tools"])
def test_gemini(server, google, stream, has_tools):
    """Gemini 2 refuses a schema and tools at once."""
    sampling = {"reasoning_effort": "low", "stop": "END", "seed": 1, "max_tokens": 900}
    sampling |= {"logprobs": True, "top_logprobs": 2, "top_k": 5}
    sampling |= {"tools": TOOLS, "tool_choice": NAMED} if has_tools else {"response_format": FORMAT}
    schema = {"response_mime_type": "application/json", "response_json_schema": SCHEMA}
    tools = {
        "tools": [{"function_declarations": [WEATHER | {"parameters_json_schema": CITY}]}],
        "tool_config": {"function_calling_config": {"mode": "ANY", "allowed_function_names": ["weather"]}},
    }
    ours(server, "gemini/gemini-2.5-pro", PICTURES, stream, **sampling)
    images = [genai_types.Part.from_bytes(data=PIXELS, mime_type="image/png"), genai_types.Part.from_uri(file_uri=LINK)]
    config = genai_types.GenerateContentConfig(
        **(tools if has_tools else schema),
        system_instruction="Be brief.",
        thinking_config={"thinking_budget": 1024, "include_thoughts": True},
        stop_sequences=["END"],
        seed=1,
        max_output_tokens=900,
        response_logprobs=True,
        logprobs=2,
        top_k=5,
    )
    generate = google.models.generate_content_stream if stream else google.models.generate_content
    list(generate(model="gemini-2.5-pro", contents=["Compare.", *images], config=config))
    assert_alike(server)
    if not has_tools:
        assert_in_order(server)


def test_gemini_second_turn(server, google):
    second_turn(server, f"gemini/{GEMINI}", stream=False, tools=[NAMED], reasoning_effort="high")
    config = {
        "tools": [{"function_declarations": [NAMED["function"]]}],
        "thinking_config": {"thinking_level": "HIGH", "include_thoughts": True},
    }
    reply = google.models.generate_content(model=GEMINI, contents="Hello", config=config)
    said = genai_types.ModelContent([part for part in reply.parts if not part.thought])
    results = [{"id": call.id, "name": call.name, "response": {"output": "Sunny"}} for call in reply.function_calls]
    answered = genai_types.UserContent([genai_types.Part(function_response=result) for result in results])
    google.models.generate_content(model=GEMINI, contents=["Hello", said, answered], config=config)
    assert_alike(server)


def submit(server, model, **sampling):
    async def play():
        client = open_batches(endpoint(model, base_url=server.root, key_env="OWN_KEY"))
        await client.submit("name", [client.line("a", HELLO, sampling)])
        await client.close()

    uvloop.run(play())


def test_an_openai_batch(server, gpt):
    submit(server, f"openai/responses/{GPT}", response_format=FORMAT)
    body = {"model": GPT, "input": HELLO, "text": {"format": {"type": "json_schema", **FORMAT["json_schema"]}}}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body | STATELESS}
    file = gpt.files.create(file=("calls.jsonl", json.dumps(line).encode()), purpose="batch")
    gpt.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
    assert_alike(server)
    assert_in_order(server)


def test_an_anthropic_batch(server, claude):
    submit(server, f"anthropic/{CLAUDE}", response_format=FORMAT, max_tokens=900)
    config = {"format": {"type": "json_schema", "schema": anthropic.transform_schema(Verdict)}}
    params = {"model": CLAUDE, "max_tokens": 900, "messages": HELLO, "output_config": config}
    claude.messages.batches.create(requests=[{"custom_id": "a", "params": params}])
    assert_alike(server)
    assert_in_order(server)


def test_a_gemini_batch(server, google):
    submit(server, f"gemini/{GEMINI}", response_format=FORMAT)
    config = {"response_mime_type": "application/json", "response_json_schema": SCHEMA}
    google.batches.create(model=GEMINI, src=[{"contents": "Hello", "config": config, "metadata": {"key": "a"}}])
    assert_alike(server)
    assert_in_order(server)
