"""The makers' own clients accept what the test server sends, and it accepts what they send."""

import json
from contextlib import contextmanager
from operator import attrgetter

import pytest
from pydantic import BaseModel

from support.lazy import anthropic, genai, genai_errors, genai_types, openai
from support.server import Server, Spoiled, ToolCalls
from support.server_shapes import prompt_blocks

GPT, CLAUDE, GEMINI = "gpt-6.1-sol", "claude-sonnet-5-5", "gemini-3.8-flash"
HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "It is sunny in Zürich."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALLS = ToolCalls(("weather", {"city": "Zürich"}), ("weather", {"city": "Oslo"}))
STRICT = {"api_key": "dummy", "max_retries": 0, "_strict_response_validation": True}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Verdict(BaseModel):
    fair: bool


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def gpt(server, no_certificates):
    with openai.OpenAI(base_url=server.url, **STRICT) as client:
        yield client


@pytest.fixture
def claude(server, no_certificates):
    with anthropic.Anthropic(base_url=server.root, **STRICT) as client:
        yield client


@pytest.fixture
def google(server, no_certificates):
    options = {"base_url": server.root, "retry_options": {"attempts": 1}}
    with genai.Client(vertexai=False, api_key="dummy", http_options=options) as client:
        yield client


@contextmanager
def refused(words, status=400):
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError, genai_errors.APIError)) as caught:
        yield
    error = caught.value
    code, body = (
        (error.code, error.details) if isinstance(error, genai_errors.APIError) else (error.status_code, error.body)
    )
    assert code == status and words in json.dumps(body)


def chat(client, stream, **asked):
    if not stream:
        return client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
        return events.until_done().current_completion_snapshot


def respond(client, stream, **asked):
    if not stream:
        return client.responses.create(**asked)
    with client.responses.stream(**asked) as events:
        *earlier, last = events
    shown = [event.snapshot for event in earlier if event.type == "response.output_text.delta"]
    assert "".join(shown[-1:]) == last.response.output_text
    return last.response


def message(client, stream, **asked):
    asked = {"model": CLAUDE, "max_tokens": 1000} | asked
    if not stream:
        return client.messages.create(**asked)
    with client.messages.stream(**asked) as events:
        return events.get_final_message()


def generate(client, stream, model=GEMINI, contents="Hello", **config):
    """The last response, with the parts of all."""
    asked = {"model": model, "contents": contents, "config": config}
    chunks = (
        list(client.models.generate_content_stream(**asked)) if stream else [client.models.generate_content(**asked)]
    )
    chunks[-1].candidates[0].content.parts = [part for chunk in chunks for part in chunk.parts or ()]
    return chunks[-1]


@whole_and_streamed
def test_chat_completions_gives_text_usage_and_log_probabilities(server, gpt, stream):
    server.queue(TEXT)
    reply = chat(gpt, stream, model="gpt-4.1", messages=HELLO, logprobs=True, top_logprobs=2, service_tier="fast")
    entries = reply.choices[0].logprobs.content
    assert reply.choices[0].message.content == "".join(entry.token for entry in entries) == TEXT
    assert (len(entries[0].top_logprobs), reply.usage.completion_tokens, reply.service_tier) == (2, 20, "priority")


@whole_and_streamed
def test_responses_gives_text_usage_and_log_probabilities(server, gpt, stream):
    server.queue(TEXT)
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "reasoning": {"effort": "none"}}
    reply = respond(gpt, stream, model="gpt-6-luna", input="Hello", temperature=0.5, **asked)
    assert reply.output_text == "".join(entry.token for entry in reply.output[0].content[0].logprobs) == TEXT
    assert (reply.status, reply.usage.output_tokens) == ("completed", 20)


@whole_and_streamed
def test_gemini_gives_text_usage_and_log_probabilities(server, google, stream):
    server.queue(TEXT)
    reply = generate(google, stream, "gemini-2.5-pro", response_logprobs=True, logprobs=2, system_instruction="Hi")
    assert reply.text == "".join(entry.token for entry in reply.candidates[0].logprobs_result.chosen_candidates) == TEXT
    assert (reply.usage_metadata.candidates_token_count, reply.usage_metadata.thoughts_token_count) == (20, 200)


def test_an_azure_deployment_has_the_limits_of_the_model_behind_it(server):
    server.configure(aliases={"ours": "gpt-6-luna"}, key="dummy")
    with openai.AzureOpenAI(azure_endpoint=server.root, api_version="2025-04-01-preview", **STRICT) as azure:
        assert chat(azure, False, model="ours", messages=HELLO).usage.completion_tokens == 220
        assert server.requests()[-1].path == "/openai/deployments/ours/chat/completions?api-version=2025-04-01-preview"
        assert respond(azure, False, model="ours", input="Hello").status == "completed"
        with refused("max_completion_tokens"):
            chat(azure, False, model="ours", messages=HELLO, max_tokens=500)


@whole_and_streamed
def test_a_low_limit_leaves_a_thinking_model_nothing_to_say(server, gpt, claude, google, stream):
    reply = chat(gpt, stream, model=GPT, messages=HELLO, max_completion_tokens=50)
    assert (reply.choices[0].message.content or "", reply.choices[0].finish_reason) == ("", "length")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 50
    reply = respond(gpt, stream, model=GPT, input="Hello", max_output_tokens=50)
    assert ([item.type for item in reply.output], reply.incomplete_details.reason) == (
        ["reasoning"],
        "max_output_tokens",
    )
    reply = message(claude, stream, messages=HELLO, max_tokens=50)
    assert ([block.type for block in reply.content], reply.stop_reason) == (["thinking"], "max_tokens")
    assert reply.usage.output_tokens == 50
    reply = generate(google, stream, max_output_tokens=50)
    assert (reply.text or "", reply.candidates[0].finish_reason) == ("", "MAX_TOKENS")
    assert (reply.usage_metadata.candidates_token_count, reply.usage_metadata.thoughts_token_count) == (None, 50)


@pytest.mark.parametrize(
    ("model", "key", "words"),
    [("deepseek-v4-pro", "reasoning_content", "passed back"), (f"google/{GEMINI}", "reasoning_details", "preserved")],
)
def test_a_chat_completions_tool_loop_needs_its_reasoning_back(server, gpt, model, key, words):
    server.queue(CALLS, TEXT)
    asked = {"model": model, "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}
    said = chat(gpt, False, messages=HELLO, **asked).choices[0].message.to_dict()
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in said["tool_calls"]]
    with refused(words):
        chat(gpt, False, messages=[*HELLO, {name: said[name] for name in said.keys() - {key}}, *results], **asked)
    assert chat(gpt, False, messages=[*HELLO, said, *results], **asked).choices[0].message.content == TEXT


def test_a_chat_completions_stream_adds_up_to_its_thought_and_tool_calls(server, gpt):
    server.queue(CALLS)
    said = chat(gpt, True, model="deepseek-v4-pro", messages=HELLO).choices[0].message
    assert [(call.function.name, json.loads(call.function.arguments)) for call in said.tool_calls] == list(CALLS.calls)
    assert said.reasoning_content == server.requests()[-1].thought


@whole_and_streamed
def test_a_responses_tool_loop_needs_its_reasoning_back(server, gpt, stream):
    server.queue(CALLS, TEXT)
    tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
    asked = {"model": GPT, "tools": tools, "store": False, "reasoning": {"summary": "auto"}}
    output = respond(gpt, stream, input=HELLO, **asked).output
    thought, *calls = [item.model_dump(exclude_none=True, exclude={"parsed_arguments"}) for item in output]
    assert thought["summary"][0]["text"] == server.requests()[-1].thought
    results = [{"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny"} for call in calls]
    with refused("not persisted", 404):
        respond(gpt, stream, input=[*HELLO, thought | {"encrypted_content": None}, *calls, *results], **asked)
    with refused("required 'reasoning' item"):
        respond(gpt, stream, input=[*HELLO, *calls, *results], **asked)
    assert respond(gpt, stream, input=[*HELLO, thought, *calls, *results], **asked).output_text == TEXT


@whole_and_streamed
def test_a_claude_tool_loop_needs_its_reasoning_back(server, claude, stream):
    server.queue(CALLS, TEXT)
    asked = {
        "tools": [{"name": "weather", "input_schema": CITY}],
        "thinking": {"type": "adaptive", "display": "summarized"},
    }
    thought, *calls = message(claude, stream, messages=HELLO, **asked).content
    assert [(call.name, call.input) for call in calls] == list(CALLS.calls)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"} for call in calls]

    def go_on(*said):
        history = [*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": results}]
        return message(claude, stream, messages=history, **asked)

    with refused("Expected `thinking`"):
        go_on(*calls)
    with refused("Invalid `signature`"):
        go_on(thought.to_dict() | {"thinking": "Another thought."}, *calls)
    assert go_on(thought, *calls).content[-1].text == TEXT


@whole_and_streamed
def test_a_gemini_tool_loop_needs_its_signature_back(server, google, stream):
    server.queue(CALLS, TEXT)
    tools = [{"function_declarations": [{"name": "weather", "parameters": CITY}]}]
    asked = {"tools": tools, "thinking_config": {"include_thoughts": True, "thinking_level": "low"}}
    reply = generate(google, stream, **asked)
    assert [(call.name, call.args) for call in reply.function_calls] == list(CALLS.calls)
    assert "".join(part.text for part in reply.parts if part.thought) == server.requests()[-1].thought
    said = [part for part in reply.parts if part.function_call]
    results = genai_types.UserContent(
        [genai_types.Part.from_function_response(name="weather", response={"sky": "clear"})] * 2
    )

    def go_on(signature):
        first = said[0].model_copy(update={"thought_signature": signature})
        return generate(
            google, stream, contents=["Hello", genai_types.ModelContent([first, said[1]]), results], **asked
        )

    with refused("missing a thought_signature"):
        go_on(None)
    with refused("Corrupted"):
        go_on(b"another")
    assert go_on(said[0].thought_signature).text == TEXT
    assert go_on(b"skip_thought_signature_validator").text


@pytest.mark.parametrize(("model", "signed"), [(GEMINI, True), ("gemini-2.5-pro", False)])
def test_googles_chat_can_send_a_streamed_reply_back(google, model, signed):
    conversation = google.chats.create(model=model)
    assert bool(list(conversation.send_message_stream("Hello"))[-1].parts[0].thought_signature) == signed
    assert conversation.send_message("Go on").text


def test_each_clients_way_to_ask_for_a_schema_is_accepted(server, gpt, claude, google):
    server.configure(replies=lambda body: '{"fair": true}')
    parsed = [
        gpt.chat.completions.parse(model=GPT, messages=HELLO, response_format=Verdict).choices[0].message.parsed,
        gpt.responses.parse(model=GPT, input=HELLO, text_format=Verdict).output_parsed,
        claude.messages.parse(model=CLAUDE, max_tokens=1000, messages=HELLO, output_format=Verdict).parsed_output,
        generate(google, False, response_mime_type="application/json", response_schema=Verdict).parsed,
    ]
    assert parsed == [Verdict(fair=True)] * 4


def test_each_client_reads_a_wrong_key_and_an_empty_account(server, gpt, claude, google):
    calls = [
        lambda: respond(gpt, False, model=GPT, input="Hello"),
        lambda: message(claude, False, messages=HELLO),
        lambda: generate(google, False),
    ]
    expected = {
        "key": [("invalid_api_key", 401), ("authentication_error", 401), ("API_KEY_INVALID", 400)],
        "credit": [("insufficient_quota", 429), ("balance is too low", 400), ("RESOURCE_EXHAUSTED", 402)],
    }
    for kind, settings in {"key": {"key": "another"}, "credit": {"key": "dummy", "credit": 0}}.items():
        server.configure(**settings)
        for call, error in zip(calls, expected[kind], strict=True):
            with refused(*error):
                call()


def test_each_client_notices_an_error_inside_a_stream(server, gpt, claude, google):
    server.configure(replies=lambda body: Spoiled("stream-error"))
    with pytest.raises(openai.APIError, match="had an error"):
        chat(gpt, True, model=GPT, messages=HELLO)
    with pytest.raises(anthropic.APIError, match="Overloaded"):
        message(claude, True, messages=HELLO)
    with refused("overloaded", 503):
        generate(google, True)
    with gpt.responses.create(model=GPT, input="Hello", stream=True) as events:
        assert list(events)[-1].type == "error"


@whole_and_streamed
def test_a_failed_reply_still_reports_its_usage(server, gpt, google, stream):
    server.configure(replies=lambda body: Spoiled("finish-reason"))
    reply = respond(gpt, stream, model=GPT, input="Hello")
    assert (reply.status, reply.error.code, reply.usage.output_tokens) == ("failed", "server_error", 220)
    reply = generate(google, stream)
    assert (reply.candidates[0].finish_reason, reply.usage_metadata.thoughts_token_count) == ("OTHER", 200)


def echo(body):
    return prompt_blocks(body)[-1][1]


@pytest.mark.parametrize(
    ("endpoint", "key", "shape"),
    [
        ("/v1/chat/completions", "messages", "chat.ChatCompletion"),
        ("/v1/responses", "input", "responses.Response"),
    ],
)
def test_an_openai_batch_answers_and_refuses_like_single_calls(server, gpt, endpoint, key, shape):
    bodies = {"good": {"model": GPT, key: HELLO}, "bad": {"model": GPT, key: HELLO, "temperature": 0}}
    rows = [{"custom_id": name, "method": "POST", "url": endpoint, "body": body} for name, body in bodies.items()]
    file = gpt.files.create(file=("calls.jsonl", "\n".join(map(json.dumps, rows)).encode()), purpose="batch")
    batch = gpt.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")
    batch = gpt.batches.retrieve(batch.id)
    good, bad = (gpt.files.content(name).json()["response"] for name in (batch.output_file_id, batch.error_file_id))
    reply = attrgetter(shape)(openai.types).model_validate(good["body"])
    assert (batch.status, batch.endpoint, reply.usage.total_tokens) == ("completed", endpoint, 222)
    assert (bad["status_code"], bad["body"]["error"]["param"]) == (400, "temperature")
    assert batch.id in [each.id for each in gpt.batches.list(limit=1)]


def test_an_anthropic_batch_answers_and_refuses_like_single_calls(server, claude):
    params = {"model": CLAUDE, "max_tokens": 1000, "messages": HELLO}
    rows = [{"custom_id": "good", "params": params}, {"custom_id": "bad", "params": params | {"temperature": 0}}]
    batch = claude.messages.batches.create(requests=rows)
    results = {row.custom_id: row.result for row in claude.messages.batches.results(batch.id)}
    assert (results["good"].message.usage.output_tokens, results["good"].message.usage.service_tier) == (220, "batch")
    assert results["bad"].error.error.type == "invalid_request_error"
    assert [each.id for each in claude.messages.batches.list()] == [batch.id]


def test_a_gemini_batch_answers_and_refuses_like_single_calls(server, google):
    server.configure(replies=echo)
    rows = [{"contents": "One", "metadata": {"key": "good"}}, {"contents": "Two", "config": {"temperature": 0}}]
    batch = google.batches.create(model=GEMINI, src=rows, config={"display_name": "first"})
    batch = google.batches.get(name=batch.name)
    good, bad = batch.dest.inlined_responses
    assert (batch.state, batch.display_name) == ("JOB_STATE_SUCCEEDED", "first")
    assert (good.metadata, good.response.text, bad.error.code) == ({"key": "good"}, "One", 3)

    server.configure(batch_seconds=60)
    slow = google.batches.create(model=GEMINI, src=rows)
    assert google.batches.get(name=slow.name).state == "JOB_STATE_RUNNING"
    google.batches.cancel(name=slow.name)
    listed = [(each.name, each.state) for each in google.batches.list(config={"page_size": 1})]
    assert listed == [(slow.name, "JOB_STATE_CANCELLED"), (batch.name, "JOB_STATE_SUCCEEDED")]
