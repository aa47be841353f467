import os

import pytest

from episweep import ConfigError
from episweep.providers.endpoints import (
    api_url,
    check_sampling,
    counts_max_tokens,
    endpoint,
    exempts_cache_reads,
    missing_key,
)

OWN = "http://127.0.0.1:1/v1"


@pytest.fixture(autouse=True)
def no_provider_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "OPENROUTER_", "ANTHROPIC_", "OLLAMA_", "HOSTED_", "GEMINI_", "GOOGLE_")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("model", "base_url", "transport", "name"),
    [
        ("gpt-4o", None, "native", "gpt-4o"),
        ("openai/ft:gpt-4o:lab::x1", None, "native", "ft:gpt-4o:lab::x1"),
        ("openrouter/meta/llama:free", None, "native", "meta/llama:free"),
        ("ollama_chat/llama3:8b", None, "native", "llama3:8b"),
        ("hosted_vllm/org/m@v2", OWN, "native", "org/m@v2"),
        ("HuggingFaceTB/SmolLM2", OWN, "native", "HuggingFaceTB/SmolLM2"),
        ("anthropic/claude-haiku-4-5", OWN, "native", "claude-haiku-4-5"),
        ("claude-haiku-4-5", None, "native", "claude-haiku-4-5"),
        ("mistral/mistral-small", None, "litellm", "mistral-small"),
        ("openai/responses/gpt-6-luna", None, "native", "gpt-6-luna"),
        ("gemini/gemini-3.8-flash", None, "native", "gemini-3.8-flash"),
    ],
)
def test_a_name_picks_its_transport(model, base_url, transport, name):
    found = endpoint(model, base_url=base_url)
    assert (found.transport, found.name) == (transport, name)


@pytest.mark.parametrize(
    ("model", "base_url", "url"),
    [
        ("gpt-4o", None, "https://api.openai.com/v1/chat/completions"),
        ("ollama/m", None, "http://localhost:11434/v1/chat/completions"),
        ("m", "http://127.0.0.1:1", "http://127.0.0.1:1/v1/chat/completions"),
        ("m", " http://127.0.0.1:1/v1/ ", "http://127.0.0.1:1/v1/chat/completions"),
        ("m", "http://127.0.0.1:1/chat/completions", "http://127.0.0.1:1/chat/completions"),
        ("m", "https://127.0.0.1:1/x?api-version=1", "https://127.0.0.1:1/x/chat/completions?api-version=1"),
    ],
)
def test_addresses_are_read_as_users_write_them(model, base_url, url):
    assert api_url(endpoint(model, base_url=base_url), "chat/completions") == url


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("antropic/claude", {}, "Did you mean 'anthropic'"),
        ("my-model", {}, "api.base_url"),
        ("openai/", {}, "no name"),
        ("hosted_vllm/m", {}, "HOSTED_VLLM_API_BASE"),
        ("gpt-4o", {"transport": "nativ"}, "Did you mean 'native'"),
        ("m", {"base_url": "127.0.0.1:8000"}, "not an HTTP address"),
        ("m", {"base_url": "http://127.0.0.1:port"}, "not an HTTP address"),
        ("m", {"base_url": "http://me:hunter2@127.0.0.1"}, "api.key_env"),
        ("m", {"base_url": "http://127.0.0.1/?api-key=hunter2"}, "api.key_env"),
        ("gpt-4o", {"key_env": "sk-hunter2"}, "not the key"),
    ],
)
def test_bad_settings_name_the_remedy_and_no_secret(model, settings, words):
    with pytest.raises(ConfigError, match=words) as raised:
        endpoint(model, **settings)
    assert "hunter2" not in str(raised.value)


def test_a_missing_key_is_named(monkeypatch):
    assert missing_key("gpt-4o") == "OPENAI_API_KEY"
    assert missing_key("anthropic/m") == "ANTHROPIC_API_KEY"
    assert missing_key("m", base_url=OWN, key_env="UNSET_KEY") == "UNSET_KEY"
    assert missing_key("gpt-4o", base_url=OWN) is missing_key("ollama/m") is missing_key("bedrock/m") is None
    monkeypatch.setenv("GOOGLE_API_KEY", "k")
    assert missing_key("gemini/m") is None


def test_a_providers_variables_travel_with_its_endpoint_and_stay_out_of_its_repr(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert endpoint("bedrock/m").environment["AWS_SECRET_ACCESS_KEY"] == "hunter2"
    assert "hunter2" not in repr(endpoint("bedrock/m"))
    assert "AWS_SECRET_ACCESS_KEY" not in endpoint("bedrock/m", base_url=OWN).environment


@pytest.mark.parametrize(
    "sampling",
    [
        {"n": 2},
        {"stream": True},
        {"api_key": "k"},
        {"api_base": OWN},
        {"num_retries": 2},
        {"extra_body": {"n": 5}},
        {"extra_headers": {"X-Api-Key": "k"}},
    ],
)
def test_sampling_cannot_go_around_the_ledger(sampling):
    check_sampling("m", {"n": 1, "stream": False, "max_tokens": 5, "extra_headers": {"anthropic-beta": "x"}})
    with pytest.raises(ConfigError, match="cannot be used for m"):
        check_sampling("m", sampling)


def test_quota_rules_follow_the_host():
    assert counts_max_tokens(endpoint("gpt-4o"))
    assert not counts_max_tokens(endpoint("gpt-4o", base_url=OWN))
    assert not counts_max_tokens(endpoint("anthropic/m"))
    assert exempts_cache_reads(endpoint("anthropic/claude-haiku-4-5"))
    assert not exempts_cache_reads(endpoint("anthropic/claude-3-5-haiku-latest"))
    assert not exempts_cache_reads(endpoint("gpt-4o"))
