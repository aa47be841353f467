import json

from hypothesis import given
from hypothesis import strategies as st

from episweep.providers.codecs import Codecs
from episweep.providers.endpoints import endpoint

CODEC = Codecs(endpoint("openai/m", base_url="http://127.0.0.1:1")).choose({})
FUNCTIONS = st.sampled_from([{"name": "f", "arguments": "{}"}, {"arguments": {}, "name": "f"}, {"name": "\ud800"}, "f"])
EXTRAS = [{}, {}, {}, {"index": 0}, {"index": 2**64}, {"id": None}, {"extra_content": {"signature": "s"}}]
CALLS = st.builds(
    lambda f, more: {"type": "function", "function": f, "id": "c"} | more, FUNCTIONS, st.sampled_from(EXTRAS)
)
MESSAGES = st.fixed_dictionaries(
    {"content": st.sampled_from([None, "", "<think>Hm.</think>Wait."]), "tool_calls": st.lists(CALLS, max_size=2)},
    optional={"reasoning": st.just("Hm.")},
)


@given(MESSAGES, st.sampled_from(["stop", "length", "tool_calls"]))
def test_the_quick_way_to_read_a_tool_call_gives_what_the_tolerant_one_does(message, ending):
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    raw = json.dumps({"choices": [{"message": message, "finish_reason": ending}], "usage": usage}).encode()
    # As text, since the order of a call's keys enters the next request's key.
    assert repr(CODEC.read(200, raw, {})) == repr(CODEC.interpret(200, CODEC.body_of(raw), {}))
