import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from episweep.providers.answers import Scrubber, decode, interpret, read
from episweep.providers.wire import Answer
from support.server_shapes import Usage, anthropic_reply, openai_reply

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


@given(st.sampled_from([openai_reply, anthropic_reply]), st.sampled_from([200, 200, 400, 429]), st.data())
def test_any_damaged_reply_gives_a_storable_answer_on_both_paths(shape, status, data):
    body = shape("m", "Hi", Usage(10, 5, read=3)) | {"error": None}
    for _ in range(2):
        holder, key = data.draw(st.sampled_from(list(slots(body))))
        holder[key] = data.draw(JSON)
    raw = json.dumps(body).encode()
    answer = read(status, raw, {})
    assert answer == interpret(status, decode(raw), {})
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(answer), type=Answer) == answer
    assert answer.cause or isinstance(answer.text, str)


@given(st.binary(max_size=30))
def test_arbitrary_bytes_are_a_temporary_fault(raw):
    assert read(200, raw, {}).cause == "temporary"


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
    answer = interpret(200, anthropic_reply("m", "Hi", Usage(100, 5, read=60, written=30)), {})
    assert (answer.input_tokens, answer.cache_read_tokens, answer.cache_write_tokens) == (100, 60, 30)


def test_a_placeholder_key_does_not_edit_replies():
    assert Scrubber(["EMPTY"])(Answer(text="The box is EMPTY.")).text == "The box is EMPTY."


def test_an_error_is_one_line_without_terminal_codes():
    assert Scrubber([])(Answer("key", "a\r\n\x1b[2Jb")).error == "a [2Jb"
