"""What a worker remembers of earlier prompts never changes what it sends, or the key of a request."""

import copy
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from episweep.providers.codecs import Codecs
from episweep.providers.codecs.base import encode
from episweep.providers.codecs.parts import Slot, sign, tool_call
from episweep.providers.endpoints import endpoint
from episweep.worker.prompts import Prompts, Thought

SPEAKER = "clerk", "m"
MODELS = ["openai/m", "openai/responses/m", "anthropic/m", "gemini/m"]


def turn(number):
    asked = {"role": "assistant", "content": "", "tool_calls": [tool_call(f"c{number}", "read", {"page": number})]}
    result = {"role": "tool", "tool_call_id": f"c{number}", "content": f"Page {number}"}
    return [asked | {"signed_reasoning": "thought"} if number % 2 else asked, result]


def change(history, how, number):
    match how:
        case "add a turn":
            history += turn(number)
        case "add a text":
            history += [{"role": "assistant", "content": "Well."}, {"role": "user", "content": f"Go on {number}."}]
        case "add an image":
            image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
            history += [{"role": "assistant", "content": "Show me."}, {"role": "user", "content": [image]}]
        case "drop the oldest":
            del history[1:3]
        case "drop the newest":
            del history[max(1, len(history) - 2) :]
        case "edit a result":
            history[-1]["content"] = f"Edited {number}"
        case "edit a call":
            for message in history:
                for call in message.get("tool_calls", ()):
                    call["function"]["arguments"] = json.dumps({"page": -number})
        case "reorder keys":
            history[-1] = dict(reversed(history[-1].items()))


def new_prompts(codec):
    prompts = Prompts()
    prompts.thoughts["thought"] = Thought(SPEAKER, sign(codec.name, [Slot("thought", {"type": "x"}), Slot("call")]), 9)
    return prompts


CHANGES = ["add a turn"] * 3 + ["add a text", "add an image", "drop the oldest", "drop the newest"]
CHANGES += ["edit a result", "edit a call", "reorder keys"]


@settings(max_examples=60)
@given(st.sampled_from(MODELS), st.lists(st.sampled_from(CHANGES), min_size=4, max_size=12))
def test_a_history_that_is_changed_in_any_way_is_sent_as_it_stands(model, changes):
    codec = Codecs(endpoint(model, base_url="http://127.0.0.1:1")).choose({})
    seasoned, history = new_prompts(codec), [{"role": "user", "content": "Go."}]

    def sent(prompts, messages, wrap):
        places, size, digests = prompts.prompt(messages, SPEAKER)
        body = codec.request([wrap(prompts.messages[place]) for place in places], {})
        return encode(body), size, digests, prompts.attachments(places)

    for number, how in enumerate(changes):
        change(history, how, number)
        assert sent(seasoned, history, lambda kept: kept) == sent(new_prompts(codec), copy.deepcopy(history), dict)
