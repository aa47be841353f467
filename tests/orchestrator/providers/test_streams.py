"""A stream gives the answer that the whole reply gives, or a failure that may have been billed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from episweep.providers.codecs import Codecs
from episweep.providers.endpoints import endpoint
from support import server_anthropic, server_chat, server_gemini, server_responses
from support.server import Server, Spoiled, ToolCalls
from support.server_client import HELLO, ask
from support.server_models import Model
from support.server_wire import Request, Turn, Usage, event

CODECS = Codecs(endpoint("m", base_url="http://127.0.0.1:1/v1")).by_name
WIRES = {"chat": server_chat, "responses": server_responses, "anthropic": server_anthropic, "gemini": server_gemini}
TEXT = "It is sunny in Zürich.\n\nEnjoy 🙂"
CALLS = ToolCalls(("weather", {"city": "Zürich"}), ("weather", {}), text="Let me look.")
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
THINKERS = [
    ("openai/gpt-6.1-sol", "native", {"reasoning": {"summary": "auto"}}),
    ("anthropic/claude-sonnet-5-5", "native", {"reasoning_effort": "low"}),
    ("gemini/gemini-3.8-flash", "native", {"reasoning_effort": "low"}),
    ("openrouter/google/gemini-3.8-flash", "native", {}),
    ("deepseek/deepseek-v4-pro", "native", {}),
    ("openai/responses/gpt-6.1-sol", "litellm", {"reasoning_effort": {"effort": "low", "summary": "auto"}}),
    ("anthropic/claude-sonnet-5-5", "litellm", {"reasoning_effort": "low"}),
    ("gemini/gemini-3.8-flash", "litellm", {"reasoning_effort": "low"}),
    ("openrouter/google/gemini-3.8-flash", "litellm", {}),
    ("deepseek/deepseek-v4-pro", "litellm", {}),
]
every_wire = pytest.mark.parametrize("wire", WIRES)
every_format = pytest.mark.parametrize("model", ["openai/m", "openai/responses/m", "anthropic/m", "gemini/m"])
both_transports = pytest.mark.parametrize("transport", ["native", "litellm"])


@pytest.fixture
def server():
    with Server() as server:
        yield server


def events_of(wire, said=CALLS):
    asked = {"stream_options": {"include_usage": True}}
    body = WIRES[wire].reply(Turn("m", said, Usage(100, 50, thinking=30), thought="I wonder.", asked=asked))
    return WIRES[wire].events(body, Request("", {}, asked, 0, model=Model("m")))


def read(wire, *events):
    return CODECS[wire].read(200, "".join(events).encode(), {})


def chunk(delta, finish_reason=None, **more):
    return event({"choices": [{"delta": delta, "finish_reason": finish_reason}], **more})


def is_lost(answer):
    return bool(answer.cause) and answer.may_be_billed and answer.input_tokens is None and answer.output_tokens is None


@pytest.mark.parametrize(("model", "transport", "sampling"), THINKERS, ids=[f"{m}-{t}" for m, t, _ in THINKERS])
def test_a_tool_loop_with_signed_reasoning_goes_alike_whole_and_streamed(server, model, transport, sampling):
    def play(stream):
        server.queue(CALLS, TEXT, TEXT)
        history, answers = list(HELLO), []
        for _ in range(3):
            answer = ask(server.url, model, history, {"tools": TOOLS, **sampling}, transport=transport, stream=stream)
            assert (answer.error, server.requests()[-1].stream) == (None, stream)
            assert answer.reasoning == server.requests()[-1].thought
            said = {"content": answer.text, "tool_calls": answer.tool_calls, "signed_reasoning": answer.signed}
            history.append({"role": "assistant"} | {name: value for name, value in said.items() if value})
            results = [{"role": "tool", "tool_call_id": c["id"], "content": "Sunny"} for c in answer.tool_calls or ()]
            history += results or HELLO
            answers.append(structs.replace(answer, signed=None))
        return answers

    whole = play(stream=False)
    assert [answer.text for answer in whole] == [CALLS.text, TEXT, TEXT]
    assert [json.loads(call["function"]["arguments"]) for call in whole[0].tool_calls] == [{"city": "Zürich"}, {}]
    assert (whole[0].finish_reason, whole[0].output_tokens, whole[0].reasoning_tokens) == ("tool_calls", 220, 200)
    assert play(stream=True) == whole
    prompts = [[sent.body.get(key) for key in ("messages", "input", "contents")] for sent in server.requests()]
    assert "skip_thought" not in str(prompts) and "c2tpcF90aG91Z2h0" not in str(prompts)
    assert transport == "litellm" or prompts[3:] == prompts[:3]


@pytest.mark.parametrize(
    ("model", "transport"),
    [("openai/m", "native"), ("openai/responses/m", "native"), ("gemini/m", "native"), ("openai/m", "litellm")],
)
def test_a_stream_keeps_log_probabilities(server, model, transport):
    server.queue(TEXT, TEXT)
    asked = {"sampling": {"logprobs": True, "top_logprobs": 2}, "transport": transport}
    streamed = ask(server.url, model, stream=True, **asked)
    assert "".join(entry["token"] for entry in streamed.logprobs) == TEXT
    assert streamed == ask(server.url, model, **asked)


@every_format
@both_transports
def test_a_whole_body_may_answer_a_streamed_request(server, model, transport):
    server.configure(streams=False, replies="deterministic")
    answer = ask(server.url, model, transport=transport, stream=True)
    assert answer.cause is None and answer == ask(server.url, model, transport=transport)


@every_format
@both_transports
def test_a_spoiled_stream_is_lost_and_not_sent_again(server, model, transport):
    kinds = ["stream-cut", "stream-error", "broken-json"]
    server.queue(*map(Spoiled, kinds))
    assert all(is_lost(ask(server.url, model, transport=transport, stream=True)) for _ in kinds)
    assert len(server.requests()) == len(kinds)


@every_wire
@given(data=st.data())
@settings(max_examples=100)
def test_a_stream_that_is_cut_at_any_byte_is_lost_unless_all_of_the_reply_came(wire, data):
    events = events_of(wire, data.draw(st.sampled_from([CALLS, TEXT])))
    place = data.draw(st.integers(0, len(events) - 1))
    last = events[place].encode()
    raw = "".join(events[:place]).encode() + last[: data.draw(st.integers(0, len(last)))]
    answer, whole = CODECS[wire].read(200, raw, {}), read(wire, *events)
    assert whole.output_tokens == 50
    assert is_lost(answer) or (answer.cause, answer.text, answer.output_tokens) == (None, whole.text, 50)
    assert is_lost(answer) or place >= len(events) - 2


@every_wire
def test_a_stream_that_lacks_its_usage_is_lost_wherever_it_ends(wire):
    events = events_of(wire)
    counted = len(events) - (wire in ("chat", "anthropic"))
    assert all(is_lost(read(wire, *events[:end])) for end in range(counted))


@every_wire
@pytest.mark.parametrize("status", [400, 429, 500])
def test_an_error_in_a_stream_is_free_only_if_it_turns_the_request_away(wire, status):
    body = WIRES[wire].error(status, {400: "invalid_request_error", 429: "rate_limit_exceeded"}.get(status), "No.")
    error, events = event({"type": "error", **body}), events_of(wire)
    opening = {"chat": 1, "responses": 2, "anthropic": 2, "gemini": 0}[wire]
    assert read(wire, *events[:opening], error).may_be_billed == (status == 500)
    assert all(is_lost(read(wire, *events[:end], error)) for end in range(opening + 1, len(events) - 1))


def test_usage_that_is_counted_along_the_way_does_not_pass_for_the_whole():
    so_far = chunk({"content": "Half"}, usage={"prompt_tokens": 10, "completion_tokens": 1})
    assert is_lost(read("chat", so_far, server_chat.error_event()))
    assert is_lost(read("chat", so_far, chunk({"content": " more"}, "stop")))
    gemini = events_of("gemini")[:-1]
    assert read("gemini", *gemini, event({"candidates": [{"finishReason": "STOP"}]})).output_tokens is None
    claude = events_of("anthropic")[:-2]
    ending = event({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {}})
    assert read("anthropic", *claude, ending).output_tokens is None


def test_a_server_that_counts_nothing_can_still_stream():
    answer = read("chat", chunk({"content": "Hi"}, "stop"), "data: [DONE]\n\n")
    assert (answer.cause, answer.text, answer.output_tokens) == (None, "Hi", None)


def test_content_that_turns_from_parts_to_text_keeps_every_word():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm. "}]}
    contents = ["", [thought], [thought, {"type": "text", "text": "No"}], " deal"]
    chunks = [chunk({"content": content, "token_ids": [1, 2]}) for content in contents]
    answer = read("chat", *chunks, chunk({}, "stop"), "data: [DONE]\n\n")
    assert (answer.text, answer.reasoning) == ("No deal", "Hm. Hm. ")


@pytest.mark.parametrize(("written", "arguments"), [('{"a": "\\ud83d"}', '{"a": "\ufffd"}'), ('{"a": ', '{"a": ')])
def test_claudes_malformed_arguments_keep_the_reply_and_its_usage(written, arguments):
    *before, stop, ending, last = events_of("anthropic")
    piece = event({"type": "content_block_delta", "index": 3, "delta": {"partial_json": written}})
    answer = read("anthropic", *before, piece, stop, ending, last)
    assert (answer.tool_calls[1]["function"]["arguments"], answer.output_tokens) == (arguments, 50)


@both_transports
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("limit", "text"), [(500, TEXT), (50, "")], ids=["closed", "cut off"])
def test_a_leading_think_block_is_reasoning(server, transport, stream, limit, text):
    server.configure(thinking=100, thoughts="think", replies=lambda _: TEXT)
    answer = ask(server.url, "groq/m", sampling={"max_tokens": limit}, transport=transport, stream=stream)
    assert (answer.cause, answer.text, answer.reasoning) == (None, text, server.requests()[0].thought)
