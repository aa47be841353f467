import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episweep.providers.codecs import Codecs
from episweep.providers.endpoints import endpoint
from episweep.providers.scrubber import Scrubber
from episweep.providers.untrusted import decode
from episweep.providers.wire import Answer
from support.server_shapes import ToolCalls, Usage, anthropic_reply, gemini_reply, openai_reply, responses_reply

CODECS = Codecs(endpoint("m", base_url="http://127.0.0.1:1/v1")).by_name
read = CODECS["chat"].read
SHAPES = {"chat": openai_reply, "responses": responses_reply, "anthropic": anthropic_reply, "gemini": gemini_reply}
PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
JSON = st.recursive(
    PLAIN,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def with_usage(**usage):
    return read(200, json.dumps(openai_reply("m", "Hi", Usage()) | {"usage": usage}).encode(), {})


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@given(st.sampled_from(list(SHAPES)), st.sampled_from([200, 200, 400, 429]), st.booleans(), st.data())
@settings(max_examples=400)
def test_any_damaged_reply_gives_a_storable_answer_on_both_paths(wire, status, calls_tool, data):
    said = ToolCalls(("move", {"to": 3})) if calls_tool else "Hi"
    body = SHAPES[wire]("m", said, Usage(10, 5, read=3), thought="Hmm." * calls_tool) | {"error": None}
    for _ in range(2):
        holder, key = data.draw(st.sampled_from(list(slots(body))))
        holder[key] = data.draw(JSON)
    raw = json.dumps(body).encode()
    answer = CODECS[wire].read(status, raw, {})
    assert wire != "chat" or answer == CODECS[wire].interpret(status, decode(raw), {})
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(answer), type=Answer) == answer
    assert answer.cause or isinstance(answer.text, str)


@given(st.sampled_from(list(SHAPES)), st.sampled_from([b"", b"data: ", b"data: {}\n\n"]), st.binary(max_size=30))
def test_arbitrary_bytes_are_a_temporary_fault_that_may_have_been_billed(wire, start, raw):
    answer = CODECS[wire].read(200, start + raw, {})
    assert (answer.cause, answer.may_be_billed) == ("temporary", True)


@pytest.mark.parametrize(
    ("written", "text", "reasoning"),
    [
        ("<think>My floor is 900.</think>I ask 1200.", "I ask 1200.", "My floor is 900."),
        ("\n<think>\nOne.\n</think>\n<think>Two.</think>\n\nHi", "Hi", "One.\n\nTwo."),
        ("<think>My floor is", "", "My floor is"),
        ("My floor is 900.</think>I ask 1200.", "I ask 1200.", "My floor is 900."),
        ("Write <think>like this</think>, please.", "Write <think>like this</think>, please.", None),
        ("My floor is 900. </think>\nI ask 1200.", "I ask 1200.", "My floor is 900."),
        ("I end with `</think>`.\n</think>I ask 1200.", "I ask 1200.", "I end with `</think>`."),
        ("<think> My floor is 900. </think> I ask 1200.", "I ask 1200.", "My floor is 900."),
        ('{"tag":"</think>"}', '{"tag":"</think>"}', None),
        ("The closing tag is </think>.", "The closing tag is </think>.", None),
        ("<thinking>The task asked for these.</thinking>", "<thinking>The task asked for these.</thinking>", None),
    ],
)
@pytest.mark.parametrize("wire", SHAPES)
def test_a_leading_think_block_is_reasoning(wire, written, text, reasoning):
    answer = CODECS[wire].read(200, json.dumps(SHAPES[wire]("m", written, Usage())).encode(), {})
    assert (answer.text, answer.reasoning) == (text, reasoning)
    assert answer.opens_thought == bool(reasoning and "<think>" not in written)


def test_thinking_parts_of_list_content_are_reasoning():
    body = openai_reply("m", "", Usage())
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}
    body["choices"][0]["message"]["content"] = [thought, {"type": "text", "text": "Hi"}]
    answer = read(200, json.dumps(body).encode(), {})
    assert (answer.text, answer.reasoning) == ("Hi", "Hmm.")


@pytest.mark.parametrize(
    ("wire", "path", "ending"),
    [
        *(("chat", ("choices", 0, "finish_reason"), word) for word in ("insufficient_system_resource", "aborted")),
        ("chat", ("choices", 0, "native_finish_reason"), "MALFORMED_FUNCTION_CALL"),
        ("responses", ("status",), "failed"),
        ("anthropic", ("stop_reason",), "schema_enforcement_failed"),
        *(("gemini", ("candidates", 0, "finishReason"), word) for word in ("OTHER", "MALFORMED_RESPONSE", None)),
    ],
)
def test_a_reply_that_the_host_broke_off_is_a_fault_with_its_usage(wire, path, ending):
    holder = body = SHAPES[wire]("m", "Half a", Usage(7, 3))
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = ending
    answer = CODECS[wire].read(200, json.dumps(body).encode(), {})
    assert (answer.cause, answer.input_tokens, answer.output_tokens) == ("temporary", 7, 3)


def test_tokens_that_only_the_total_has_are_output():
    answer = with_usage(prompt_tokens=10, completion_tokens=5, total_tokens=1015)
    assert (answer.input_tokens, answer.output_tokens, answer.reasoning_tokens) == (10, 1005, 1000)


def test_deep_nesting_is_a_temporary_fault():
    assert read(200, b'{"x":' + b"[" * 100_000, {}).cause == "temporary"


def test_a_byte_order_mark_and_invalid_bytes_do_not_lose_a_reply():
    raw = json.dumps(openai_reply("m", "caf?", Usage())).encode().replace(b"?", b"\xe9")
    assert read(200, raw, {}).text == read(200, b"\xef\xbb\xbf" + raw, {}).text == "caf\ufffd"


def test_openrouters_own_figure_is_reported():
    details = {"upstream_inference_cost": 2.0}
    assert with_usage(prompt_tokens=1, completion_tokens=1, cost=0.5, cost_details=details).reported_usd == 0.5
    assert with_usage(cost=0.5, cost_details=details, is_byok=True).reported_usd == 2.5
    assert with_usage(prompt_tokens=1, completion_tokens=1, cost=-1).reported_usd is None


def test_reasoning_counted_apart_joins_the_output():
    details = {"reasoning_tokens": 20}
    for shown, total in ((25, 35), (5, 35)):
        answer = with_usage(
            prompt_tokens=10, completion_tokens=shown, total_tokens=total, completion_tokens_details=details
        )
        assert (answer.output_tokens, answer.reasoning_tokens) == (25, 20)


def test_more_cached_tokens_than_input_earn_no_discount():
    answer = with_usage(prompt_tokens=10, completion_tokens=1, prompt_tokens_details={"cached_tokens": 50})
    assert (answer.input_tokens, answer.cache_read_tokens) == (10, 0)


def test_anthropics_input_gains_its_cache_counts():
    answer = CODECS["anthropic"].interpret(200, anthropic_reply("m", "Hi", Usage(100, 5, read=60, written=30)), {})
    assert (answer.input_tokens, answer.cache_read_tokens, answer.cache_write_tokens) == (100, 60, 30)


@pytest.mark.parametrize("key", ["EMPTY", "anything", "not-needed", "12345678", "placeholder"])
def test_a_placeholder_key_does_not_edit_replies(key):
    assert Scrubber([key])(Answer(text=f"Ask me {key}.")).text == f"Ask me {key}."


def test_an_error_is_one_line_without_terminal_codes():
    assert Scrubber([])(Answer("key", "a\r\n\x1b[2Jb")).error == "a [2Jb"
