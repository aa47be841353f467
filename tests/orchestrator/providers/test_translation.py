"""What tasks write for LiteLLM means the same to Claude and Gemini on the native routes."""

import pytest

from episweep.providers.codecs import Codecs
from episweep.providers.endpoints import endpoint
from support.server import Server
from support.server_client import HELLO, ask
from support.server_shapes import Usage, anthropic_reply, prompt_blocks, responses_reply
from support.server_wire import seal

CODECS = Codecs(endpoint("m", base_url="http://127.0.0.1:1/v1")).by_name
OLD_CLAUDE, CLAUDE = "anthropic/claude-sonnet-4-5", "anthropic/claude-sonnet-5-5"
GEMINI = "gemini/gemini-3.8-flash"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "additionalProperties": False}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
ADAPTIVE = {"type": "adaptive", "display": "summarized"}
ROLES = {"s": "system", "u": "user", "a": "assistant"}


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


def sent(server, model, messages=HELLO, sampling=None, **settings):
    assert ask(server.url, model, messages, sampling, **settings).error is None
    return server.requests()[-1]


def conversation(words):
    """Each word is a message, whose first letter gives its role."""
    return [{"role": ROLES[word[0]], "content": word[1:]} for word in words.split()]


def tool_turn(*ids):
    calls = [{"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": "Seen"} for id in ids]
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("model", "written", "heard"),
    [
        (OLD_CLAUDE, "s1 s2 u3 a4 s5 u6", "s1 s2 u3 a4 u5 u6"),
        (GEMINI, "s1 s2 u3 a4 s5 u6", "s1 s2 u3 a4 u5 u6"),
        (CLAUDE, "s1 u2 a3 s4 u5 s6", "s1 u2 a3 u5 s4 s6"),
        (CLAUDE, "u1 s2 a3 s4", "u1 s2 a3 u4"),
        (GEMINI, "u1 a2 s3", "u1 a2 u3"),
        (GEMINI, "s1", "u1"),
        ("gemini/gemma-3-27b-it", "s1 u2", "u1 u2"),
    ],
)
def test_a_system_message_keeps_its_place_in_a_role_that_the_model_takes(server, model, written, heard):
    blocks = prompt_blocks(sent(server, model, conversation(written)).body)
    assert " ".join(role[0] + text for role, text, _ in blocks) == heard


@pytest.mark.parametrize("model", [OLD_CLAUDE, CLAUDE, GEMINI])
def test_a_system_message_does_not_part_a_turns_tool_results(server, model):
    *before, last = tool_turn("c1", "c2")
    blocks = prompt_blocks(sent(server, model, [*before, *conversation("sHurry"), last]).body)
    assert [role for role, _, _ in blocks[-3:-1]] == ["tool", "tool"] and blocks[-1][1] == "Hurry"


def test_a_prefill_may_end_in_white_space(server):
    body = sent(server, OLD_CLAUDE, [*HELLO, {"role": "assistant", "content": "Answer: "}]).body
    assert prompt_blocks(body)[-1][1] == "Answer:"


@pytest.mark.parametrize("model", [CLAUDE, GEMINI, "openai/responses/gpt-6.1-sol"])
def test_what_only_labels_a_request_is_not_refused(server, model):
    messages = [{"role": "user", "name": "Ann", "content": [{"type": "text", "text": "Hi", "id": 1}]}]
    sent(server, model, messages, {"user": "ann", "metadata": {"study": "one"}, "service_tier": "default"})


@pytest.mark.parametrize("model", [CLAUDE, GEMINI, "openai/responses/gpt-6.1-sol"])
def test_a_signature_inside_a_calls_id_goes_only_to_gemini(server, model):
    signature = seal("gemini", "1")
    body = str(sent(server, model, tool_turn(f"c1__thought__{signature}")).body)
    assert (body.count("'c1'"), body.count(signature)) == (2, model == GEMINI)


@pytest.mark.parametrize(
    ("model", "sampling", "expected"),
    [
        (OLD_CLAUDE, {"thinking": ADAPTIVE}, {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ("anthropic/claude-sonnet-4-6", {"thinking": {"type": "enabled", "budget_tokens": 5000}}, None),
        (
            CLAUDE,
            {"thinking": {"type": "enabled", "budget_tokens": 5000}},
            {"thinking": ADAPTIVE, "output_config": {"effort": "high"}},
        ),
        (CLAUDE, {"thinking": {"type": "disabled"}}, {"thinking": {"type": "between_tools"}}),
        ("anthropic/claude-opus-5-5", {"reasoning_effort": "none"}, {"output_config": {"effort": "low"}}),
        (CLAUDE, {"reasoning_effort": {"effort": "max"}}, {"thinking": ADAPTIVE, "output_config": {"effort": "max"}}),
        (CLAUDE, {"output_format": FORMAT}, {"output_config": {"format": FORMAT}}),
        (
            CLAUDE,
            {"response_format": {"type": "json_object", "response_schema": SCHEMA}},
            {"output_config": {"format": FORMAT}},
        ),
        (CLAUDE, {"metadata": {"user_id": "u1", "study": "one"}}, {"metadata": {"user_id": "u1"}}),
        (
            GEMINI,
            {"thinking": {"type": "disabled"}},
            {"generationConfig": {"thinkingConfig": {"thinkingLevel": "LOW", "includeThoughts": False}}},
        ),
        (GEMINI, {"tool_choice": {"type": "auto"}}, {"toolConfig": {"functionCallingConfig": {"mode": "AUTO"}}}),
        (GEMINI, {"safety_settings": [{"threshold": "OFF"}]}, {"safetySettings": [{"threshold": "OFF"}]}),
    ],
)
def test_a_parameter_takes_the_form_that_the_model_accepts(server, model, sampling, expected):
    body = sent(server, model, sampling=sampling).body
    assert {name: body[name] for name in body.keys() - {"model", "max_tokens", "messages", "contents"}} == (
        expected or sampling
    )


def test_an_oauth_token_is_a_bearer_token_with_its_beta(server, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "sk-ant-oat01-dummy")
    headers = sent(server, CLAUDE, sampling={"extra_headers": {"anthropic-beta": "other"}}, key_env="OWN_KEY").headers
    assert [headers.get(name) for name in ("authorization", "x-api-key", "anthropic-beta")] == [
        "Bearer sk-ant-oat01-dummy",
        None,
        "other,oauth-2025-04-20",
    ]


@pytest.mark.parametrize(
    ("wire", "shape", "ending"),
    [
        ("anthropic", anthropic_reply, {"stop_reason": "pause_turn"}),
        ("responses", responses_reply, {"status": "incomplete", "incomplete_details": {"reason": "something_new"}}),
    ],
)
def test_a_reply_that_says_it_is_unfinished_is_a_fault_with_its_usage(wire, shape, ending):
    answer = CODECS[wire].interpret(200, shape("m", "Half a", Usage(7, 3)) | ending, {})
    assert (answer.cause, answer.input_tokens, answer.output_tokens) == ("temporary", 7, 3)


def test_claudes_compaction_of_the_context_is_billed():
    body = anthropic_reply("m", "Hi", Usage(7, 3))
    steps = [{"type": "compaction", "input_tokens": 9000, "output_tokens": 500}, {"type": "message", **body["usage"]}]
    body["usage"]["iterations"] = steps
    answer = CODECS["anthropic"].interpret(200, body, {})
    assert (answer.input_tokens, answer.output_tokens) == (9007, 503)
