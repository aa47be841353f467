import asyncio
import json
import subprocess
import sys
from types import MappingProxyType
from urllib.request import urlopen

import msgspec
import pytest
import uvloop

from episweep.providers.prices import price_of
from episweep.providers.wire import Limits
from support.server import Canned, Server
from support.server_client import HELLO, ask, opened
from support.server_shapes import Usage, anthropic_reply, openai_reply

ROUTES = {
    "chat": {},
    "responses": {"model": "openai/responses/m"},
    "anthropic": {"model": "anthropic/m"},
    "gemini": {"model": "gemini/m"},
    "litellm-openai": {"transport": "litellm"},
    "litellm-anthropic": {"model": "anthropic/m", "transport": "litellm"},
}
KEY = "sk-test/0123456789abcdef"
TOOL = {"type": "function", "function": {"name": "move", "parameters": {"type": "object", "properties": {}}}}
PRICE = price_of("m", {"input": 1, "output": 2})


@pytest.fixture(params=ROUTES.values(), ids=ROUTES)
def route(request):
    return request.param


@pytest.fixture
def server():
    with Server() as server:
        yield server


def many(url, count, **settings):
    async def calls():
        async with opened(url, **settings) as transport:
            return await asyncio.gather(*(transport.send(HELLO, {}, str(thread)) for thread in range(count)))

    return uvloop.run(calls())


def test_replies_and_costs_equal_the_providers_ledger(server, route, capsys):
    answers = many(server.url, 20, **route)
    assert {answer.text for answer in answers} == {request.reply for request in server.requests()}
    assert {(a.cause, a.finish_reason, a.served_model, a.http_status) for a in answers} == {
        (None, "stop", "m-0001", 200)
    }
    assert sum(map(PRICE.cost, answers)) == pytest.approx(server.ledger()["usd"], rel=1e-12)
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_costs_and_faults_equal_an_outside_providers_ledger(cases, route):
    if route.get("model") in ("openai/responses/m", "gemini/m"):
        pytest.skip("the outside provider does not speak this format")
    command = [sys.executable, cases.parent / "tools" / "provider.py", "--faults", "0.3", "--lifetime", "120"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as provider:
        try:
            url = provider.stdout.readline().strip()
            answers = many(url, 60, timeout=2.5, **route)
            ledger = json.load(urlopen(f"{url}/ledger"))
        finally:
            provider.kill()
    assert ledger["requests"] == 60
    assert sum(answer.cause in ("temporary", "reset", "timeout") for answer in answers) == ledger["faults"] > 0
    assert sum(PRICE.cost(answer) or 0 for answer in answers) == pytest.approx(ledger["usd"], rel=1e-12)


def test_limits_are_reported_when_they_change(server, route):
    if route.get("model") == "gemini/m":
        pytest.skip("Gemini states no limits")

    async def limits():
        async with opened(server.url, **route) as transport:
            for rpm in (60_000, 60_000, 30_000):
                server.configure(rpm=rpm)
                yield (await transport.send(HELLO, {}, "thread")).limits

    async def collect():
        return [stated async for stated in limits()]

    assert uvloop.run(collect()) == [Limits(60_000), None, Limits(30_000)]


def test_only_the_parameters_that_were_set_are_sent(server):
    sampling = {"temperature": 0.2, "n": 1, "extra_body": {"top_k": 5}, "extra_headers": {"X-Title": "study"}}
    ask(server.url, sampling=sampling)
    (request,) = server.requests()
    assert request.body == {"model": "m", "messages": HELLO, "temperature": 0.2, "top_k": 5}
    assert request.headers["x-title"] == "study"


@pytest.mark.parametrize("transport", ["native", "litellm"])
def test_tools_and_response_formats_pass_through(server, transport):
    call = {"id": "1", "type": "function", "function": {"name": "move", "arguments": "{}"}}
    choice = {"finish_reason": "tool_calls", "message": {"role": "assistant", "content": None, "tool_calls": [call]}}
    server.queue(Canned(body=openai_reply("m", "", Usage()) | {"choices": [choice]}))
    sampling = {"tools": [TOOL], "response_format": {"type": "json_object"}}
    answer = ask(server.url, sampling=sampling, transport=transport)
    assert (answer.text, answer.tool_calls, answer.finish_reason) == ("", [call], "tool_calls")
    assert sampling.items() <= server.requests()[0].body.items()


def test_anthropics_tool_calls_come_back_in_openais_shape(server):
    content = [{"type": "tool_use", "id": "1", "name": "move", "input": {"to": 3}}]
    server.queue(Canned(body=anthropic_reply("m", "", Usage()) | {"content": content, "stop_reason": "tool_use"}))
    answer = ask(server.url, "anthropic/m", sampling={"tools": [TOOL]})
    assert answer.finish_reason == "tool_calls"
    assert json.loads(answer.tool_calls[0]["function"]["arguments"]) == {"to": 3}
    assert server.requests()[0].body["tools"][0]["name"] == "move"


def test_geminis_thinking_counts_as_output(server):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "thoughtsTokenCount": 20, "totalTokenCount": 35}
    candidate = {"content": {"role": "model", "parts": [{"text": "Hi"}]}, "finishReason": "STOP"}
    server.queue(Canned(body={"candidates": [candidate], "usageMetadata": usage, "modelVersion": "pro-002"}))
    answer = ask(server.url, "gemini/gemini-2.5-pro")
    assert (answer.text, answer.served_model, answer.output_tokens, answer.reasoning_tokens) == (
        "Hi",
        "pro-002",
        25,
        20,
    )


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("openai/o3", "max_tokens", "max_completion_tokens"),
        ("gpt-5", "max_tokens", "max_completion_tokens"),
        ("org/small", "max_tokens", "max_tokens"),
        ("ollama/llama3:8b", "max_completion_tokens", "max_tokens"),
    ],
)
def test_the_output_limit_gets_the_name_that_the_provider_obeys(server, model, given, sent):
    assert ask(server.url, model, sampling={given: 7}).finish_reason == "length"
    assert server.requests()[0].body.keys() == {"model", "messages", sent}


@pytest.mark.parametrize("sampling", [{"n": 2}, {"api_base": "x"}, {"num_retries": 3}, {"temperature": object()}])
def test_a_tasks_own_bad_sampling_sends_nothing(server, route, sampling):
    assert ask(server.url, sampling=sampling, **route).cause == "bad_request"
    assert not server.requests()


@pytest.mark.parametrize("model", ["openai/m", "anthropic/m", "gemini/m", "groq/m", "azure/m", "openrouter/a/m"])
@pytest.mark.parametrize("transport", [None, "litellm"])
@pytest.mark.parametrize("key_env", [None, "OWN_KEY"])
def test_the_users_real_key_never_reaches_their_own_address(server, monkeypatch, model, transport, key_env):
    for name in ("OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE", "GROQ", "AZURE", "OPENROUTER"):
        monkeypatch.setenv(f"{name}_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    monkeypatch.setenv("AZURE_AD_TOKEN", KEY)
    monkeypatch.setenv("OWN_KEY", "own-0123456789")
    ask(server.url, model, transport=transport, key_env=key_env)
    (request,) = server.requests()
    assert "0123456789abcdef" not in repr(request)
    assert ("own-0123456789" in repr(request)) == bool(key_env)
    assert key_env or not {"authorization", "x-api-key", "api-key", "x-goog-api-key"} & request.headers.keys()


@pytest.mark.parametrize(
    ("model", "variable"),
    [("gpt-4o", "OPENAI_BASE_URL"), ("openai/m", "OPENAI_API_BASE"), ("anthropic/m", "ANTHROPIC_API_BASE")],
)
def test_the_providers_usual_variables_work(server, monkeypatch, model, variable):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv(variable, server.url)
    monkeypatch.setenv(variable.split("_")[0] + "_API_KEY", f"{KEY}\r\n")
    server.configure(key=KEY)
    assert ask(None, model).cause is None


def test_an_echoed_key_is_scrubbed(server, route, monkeypatch):
    monkeypatch.setenv("OWN_KEY", KEY)
    escaped = json.dumps({"error": {"message": "x" * 970 + KEY}}).replace("/", "\\/")
    server.queue(f"Your key is {KEY}", Canned(401, escaped), Canned(200, f"<p>{KEY}</p>"), Canned(500, {"detail": KEY}))
    for _ in range(4):
        stored = msgspec.json.encode(ask(server.url, key_env="OWN_KEY", **route))
        assert b"[key]" in stored
        assert b"sk-test" not in stored


def test_lone_surrogates_are_mended_both_ways(server, route):
    server.queue("half \ud83d whole \U0001f600")
    answer = ask(server.url, messages=[MappingProxyType({"role": "user", "content": "caf\udce9"})], **route)
    assert answer.text == "half \ufffd whole \U0001f600"
    assert "caf\ufffd" in str(server.requests()[0].body)


@pytest.mark.parametrize(
    "usage", [None, "many", {"prompt_tokens": "7", "completion_tokens": -1}, {"prompt_tokens": 10**30}]
)
@pytest.mark.parametrize("transport", ["native", "litellm"])
def test_a_reply_with_senseless_usage_is_kept_and_unpriced(server, transport, usage):
    server.queue(Canned(body=openai_reply("m", "Hi", Usage()) | {"usage": usage}))
    answer = ask(server.url, transport=transport)
    assert (answer.cause, answer.text, PRICE.cost(answer)) == (None, "Hi", None)


def test_proxy_variables_are_honoured(server, route, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    with Server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.root)
        assert ask(server.url, **route).cause is None
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert ask(server.url, **route).cause is None
        assert (len(proxy.requests()), len(server.requests())) == (1, 1)


def test_the_native_routes_never_import_litellm(server):
    models = ["org/m", "openai/responses/gpt-6.1-sol", "anthropic/claude-sonnet-5-5", "gemini/gemini-3.8-flash"]
    code = (
        "import sys; from support.server_client import ask; from episweep.providers.prices import price_of;"
        f"assert all(ask('{server.url}', model).text for model in {models}) and price_of('gpt-4o', {{}});"
        "assert 'litellm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}; {code}"], check=True)
