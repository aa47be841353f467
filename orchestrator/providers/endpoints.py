"""This module finds the address, key and transport for a model's name and settings. This runs on the driver."""

import os
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from episweep.errors import ConfigError, unknown
from episweep.providers import table
from episweep.providers.charges import terms_of
from episweep.providers.scrubber import SECRET_NAME
from episweep.providers.traits import is_openai_model, traits_of
from episweep.providers.wire import Endpoint


class _Provider(NamedTuple):
    """This says how to reach one provider: its address, the variables for its key, and the package it needs."""

    keys: tuple[str, ...]  # variables, in LiteLLM's order of preference
    urls: tuple[str, ...]
    url: str | None = None
    needs_key: bool = False
    native: bool = False
    others: tuple[str, ...] = ()  # the prefixes of its further variables, beside its own name
    package: tuple[str, str] | None = None  # a module that LiteLLM needs for it, and the package that has it


def _local(variable: str, url: str | None = None) -> _Provider:
    return _Provider((f"{variable}_API_KEY",), (f"{variable}_API_BASE",), url, native=True)


def _hosted(variable: str, *keys: str) -> _Provider:
    return _Provider((f"{variable}_API_KEY", *keys), (f"{variable}_API_BASE",), needs_key=True)


_OPENAI = _Provider(
    ("OPENAI_API_KEY",), ("OPENAI_BASE_URL", "OPENAI_API_BASE"), "https://api.openai.com/v1", True, True
)
_AWS = _Provider((), (), others=("AWS_",))
_VERTEX = _Provider(
    (), (), others=("VERTEX", "GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_"), package=("google.auth", "google-auth")
)
_PROVIDERS = {
    "openai": _OPENAI,
    "openrouter": _hosted("OPENROUTER", "OR_API_KEY")._replace(url="https://openrouter.ai/api/v1", native=True),
    "openai_like": _local("OPENAI_LIKE"),
    "hosted_vllm": _local("HOSTED_VLLM"),
    "litellm_proxy": _local("LITELLM_PROXY"),
    "lm_studio": _local("LM_STUDIO", "http://127.0.0.1:1234/v1"),
    "llamafile": _local("LLAMAFILE", "http://127.0.0.1:8080/v1"),
    "ollama": _local("OLLAMA", "http://localhost:11434"),
    "ollama_chat": _local("OLLAMA", "http://localhost:11434"),
    "anthropic": _Provider(
        ("ANTHROPIC_API_KEY",), ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"), "https://api.anthropic.com", True, True
    ),
    "azure": _Provider(("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"), ("AZURE_API_BASE",)),
    "gemini": _Provider(
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        ("GEMINI_API_BASE", "GOOGLE_GEMINI_BASE_URL"),
        "https://generativelanguage.googleapis.com",
        True,
        True,
    ),
    "vertex_ai": _VERTEX,
    "vertex_ai_beta": _VERTEX,
    "bedrock": _AWS,
    "bedrock_mantle": _AWS,
    "sagemaker": _AWS,
    "sagemaker_chat": _AWS,
    "together_ai": _Provider((), (), others=("TOGETHER",)),
    "fireworks_ai": _Provider((), (), others=("FIREWORKS",)),
    "huggingface": _Provider((), (), others=("HF_TOKEN", "HF_API_BASE")),
    "perplexity": _Provider((), (), others=("PERPLEXITY",)),
    "cohere_chat": _Provider((), (), others=("COHERE_",)),
    **{name: _hosted(name.upper()) for name in ("cerebras", "deepinfra", "deepseek", "groq", "mistral", "xai")},
}
_SELF_HOSTED = ("openai", "openai_like", "hosted_vllm", "lm_studio", "llamafile", "ollama", "ollama_chat")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,79}")

_REFUSED = {
    "Episweep sets it. Use `model`, or the task's prompts": "model messages custom_llm_provider deployment_id",
    "A task always gets a whole reply. To read it as a stream, set api.stream=true": "stream stream_options",
    "Sampling is stored. Put the key in a variable, and name that in api.key_env or api.header_env": (
        "api_key azure_ad_token aws_access_key_id aws_secret_access_key aws_session_token vertex_credentials "
        "client_secret azure_password headers"
    ),
    "Use api.base_url": "api_base base_url",
    "Use api.timeout": "timeout request_timeout",
    "Episweep retries by itself, so that every request is counted. Remove it": (
        "max_retries num_retries retry_policy retry_strategy fallbacks context_window_fallback_dict model_list"
    ),
    "Every call must reach the model. Remove it": "mock_response caching client shared_session",
}
_REMEDIES = {name: remedy for remedy, names in _REFUSED.items() for name in names.split()}
# A request with none of these parameters needs no check.
_SAMPLE_COUNTS = ("n", "candidateCount", "candidate_count", "num_return_sequences")
_GROUPS = ("extra_body", "generationConfig", "generation_config")
GUARDED = frozenset({*_REMEDIES, *_SAMPLE_COUNTS, "extra_body", "extra_headers"})
# The providers whose requests are translated from Chat Completions, and the parameters that only LiteLLM translates.
TRANSLATED = ("anthropic", "gemini")
_LITELLM_ONLY = frozenset(
    "drop_params additional_drop_params allowed_openai_params cache_control_injection_points functions "  # noqa: SIM905
    "function_call web_search_options modalities audio context_management".split()
)


def _split(model: str, base_url: str | None) -> tuple[str, str]:
    """The provider, and the model's name there."""
    prefix, slash, name = model.partition("/")
    if slash and (prefix in _PROVIDERS or prefix in table.providers()):
        if not name:
            raise ConfigError(f"The model '{model}' has no name after its provider. Write {prefix}/NAME.")
        return prefix, name
    if base_url or is_openai_model(model):
        return "openai", model
    if provider := table.entry(model).get("litellm_provider"):
        return re.sub(r"_converse$|-.*models$", "", provider), model
    hint = f"{unknown('provider', prefix, table.providers() | _PROVIDERS.keys())} " if slash else ""
    raise ConfigError(
        f"Cannot tell who serves the model '{model}'. {hint}Write it as PROVIDER/NAME, such as openai/gpt-6-luna, "
        "or set api.base_url to an OpenAI-compatible server."
    )


def _first(variables: tuple[str, ...]) -> tuple[str, str] | tuple[None, None]:
    """The first of these variables that is set, and its value."""
    return next(((name, value) for name in variables if (value := os.environ.get(name, "").strip())), (None, None))


def _key_variables(provider: _Provider, base_url: str | None, key_env: str | None) -> tuple[str, ...]:
    if not key_env:
        return () if base_url else provider.keys
    if not _VARIABLE.fullmatch(key_env) or (len(key_env) > 30 and not key_env.isupper() and key_env not in os.environ):
        raise ConfigError("api.key_env must be the name of an environment variable, such as MY_KEY, not the key.")
    return (key_env,)


def _checked_url(url: str, source: str) -> str:
    # These messages leave the URL out, since it may hold a password.
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", url)
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{source} is not an HTTP address. Write it like http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc or any(SECRET_NAME.search(name) for name, _ in parse_qsl(parts.query)):
        raise ConfigError(
            f"{source} holds a credential, and the address is stored with the run. "
            "Put the key in a variable, and name that in api.key_env."
        )
    return url


def endpoint(
    model: str,
    *,
    base_url: str | None = None,
    key_env: str | None = None,
    transport: str | None = None,
    timeout: float = 600.0,
    cache: bool = True,
    stream: bool = False,
    header_env: Mapping[str, str] = {},
    replicas: Sequence[str] = (),
) -> Endpoint:
    """Resolve a model against this process's environment. `missing_key` says whether it lacks a key."""
    prefix, name = _split(model, base_url)
    provider = _PROVIDERS.get(prefix, _Provider((), ()))
    source, url = ("api.base_url", base_url.strip()) if base_url else _first(provider.urls)
    url = _checked_url(url, source) if source and url else provider.url
    variable, key = _first(_key_variables(provider, base_url, key_env))
    headers = {header: value for header, each in header_env.items() if (value := _first((each,))[1])}
    for holder, secret in [(variable, key), *((header_env[header], value) for header, value in headers.items())]:
        if secret and not (secret.isascii() and secret.isprintable()):
            raise ConfigError(f"The key in {holder} holds a line break or a character outside ASCII. Copy it again.")

    route = _route(transport, provider)
    if route == "native" and not url:
        remedy = " or ".join(("api.base_url", *provider.urls[:1]))
        raise ConfigError(f"The model '{model}' needs the address of an OpenAI-compatible server. Set {remedy}.")
    prefixes = (f"{prefix.upper()}_", *provider.others)
    environment = {
        variable: value
        for variable, value in os.environ.items()
        if variable.startswith(prefixes) and not ((base_url or key) and SECRET_NAME.search(variable))
    }
    bare = name.removeprefix("responses/") if prefix == "openai" else name
    traits = traits_of(model, prefix, bare, own_url=url != provider.url)
    name = bare if route == "native" else name
    where = (model, route, url, key, timeout, cache, environment, prefix, name, bool(base_url))
    urls = tuple(_checked_url(each.strip(), "api.base_url") for each in replicas)
    return Endpoint(*where, traits, stream, headers, _ca_bundle(), urls if len(urls) > 1 else ())


def _ca_bundle() -> str | None:
    variable, path = _first(("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    if path and not Path(path).exists():
        raise ConfigError(f"{variable} names {path}, which does not exist. Correct or unset it.")
    return path and str(Path(path).absolute())


def _route(asked: str | None, provider: _Provider) -> Literal["native", "litellm"]:
    if asked == "native":
        return "native"
    if asked not in (None, "litellm"):
        raise unknown("api.transport", str(asked), ("native", "litellm"))
    return "litellm" if asked or not provider.native else "native"


def check_packages(endpoint: Endpoint) -> None:
    """Refuse a provider that LiteLLM can reach only with a package that is not installed."""
    if needed := _PROVIDERS.get(endpoint.provider, _OPENAI).package:
        module, package = needed
        if not (find_spec(module.partition(".")[0]) and find_spec(module)):
            raise ConfigError(f"{endpoint.model} needs the package {package}. Install it with: pip install {package}")


def missing_key(
    model: str, *, base_url: str | None = None, key_env: str | None = None, header_env: Mapping[str, str] = {}
) -> str | None:
    """The name of the variable that must hold the model's key, if it is unset.

    Providers with several ways to sign in are not checked: their first request stops the model instead.
    """
    prefix, _ = _split(model, base_url)
    provider = _PROVIDERS.get(prefix, _Provider((), ()))
    if unset := [variable for variable in header_env.values() if not _first((variable,))[0]]:
        return unset[0]
    variables = _key_variables(provider, base_url, key_env)
    if not variables or _first(variables)[0]:
        return None
    if key_env:
        return key_env
    if not provider.needs_key or _first((*provider.urls, f"{prefix.upper()}_AUTH_TOKEN"))[0]:
        return None
    return f"{prefix.upper()}_API_KEY"


def check_sampling(model: str, sampling: Mapping[str, Any]) -> None:
    """Refuse parameters that would send, buy or store something behind the ledger's back."""
    for name, value in sampling.items():
        remedy = None
        if value is None or (name == "stream" and value is False):
            continue
        if name in ("extra_body", "extra_headers") and not isinstance(value, Mapping):
            remedy = "It must be a mapping"
        elif name in _GROUPS and isinstance(value, Mapping):
            check_sampling(model, value)
        elif name == "extra_headers" and any(SECRET_NAME.search(str(header)) for header in value):
            remedy = _REMEDIES["api_key"]
        elif name in _SAMPLE_COUNTS and value != 1:
            remedy = "One call is one sample. Sweep `seed`, or make several calls"
        if remedy := remedy or _REMEDIES.get(name):
            raise ConfigError(f"sampling.{name} cannot be used for {model}. {remedy}.")


def check_batch(endpoint: Endpoint) -> None:
    if endpoint.provider not in ("openai", "anthropic", "gemini"):
        raise ConfigError(
            f"api.batch works with openai/, anthropic/ and gemini/ models, and {endpoint.model} is none of them. "
            "Set models.NAME.api.batch for the others alone."
        )


def key_for_litellm(sampling: Mapping[str, Any]) -> str | None:
    """A key that only LiteLLM translates. It also knows the headers and spellings of the provider's hosted tools."""
    if not _LITELLM_ONLY.isdisjoint(sampling):
        return min(_LITELLM_ONLY.intersection(sampling))
    return "tools" if "tools" in sampling and terms_of(sampling).unbounded == "tools" else None


def check_batch_sampling(endpoint: Endpoint, sampling: Mapping[str, Any]) -> None:
    """Refuse a parameter that needs LiteLLM, which batches do not pass through."""
    if endpoint.provider in TRANSLATED and (key := key_for_litellm(sampling)):
        raise ConfigError(
            f"sampling.{key} reaches {endpoint.model} only through LiteLLM, which cannot send a batch. "
            "Remove it, or set api.batch=false."
        )


def host(endpoint: Endpoint) -> str:
    return urlsplit(endpoint.base_url or "").hostname or ""


def is_self_hosted(endpoint: Endpoint) -> bool:
    """Whether the model seems to run on the user's own machines, where too many calls wait and are not refused."""
    if endpoint.traits.family or endpoint.provider not in _SELF_HOSTED:  # a gateway may stand before a provider
        return False
    if endpoint.provider == "hosted_vllm" or urlsplit(endpoint.base_url or "").scheme == "http":
        return True
    try:
        return not ip_address(host(endpoint)).is_global
    except ValueError:
        return host(endpoint) == "localhost"


def counts_max_tokens(endpoint: Endpoint) -> bool:
    """Whether the provider charges `max_tokens` to the quota on arrival, however short the reply."""
    return f".{host(endpoint)}".endswith(
        (".api.openai.com", ".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
    )


def exempts_cache_reads(endpoint: Endpoint) -> bool:
    """Whether tokens read from the prompt cache are free of the input quota."""
    return endpoint.provider == "anthropic" and not re.search(r"3-5-haiku|haiku-3-5|3-haiku", endpoint.name)


def api_url(endpoint: Endpoint, route: str) -> str:
    """The address of a route, such as `chat/completions`, however much of the path the user wrote."""
    parts = urlsplit(endpoint.base_url or "")
    written = parts.path.rstrip("/")
    path = re.sub(r"/(chat/completions|messages|responses|models(/[^/]+)?)$", "", written)
    # Local servers print their bare address and serve under /v1. Some hosted ones serve from the root.
    versioned = endpoint.provider.startswith(("anthropic", "ollama")) or (not written and parts.scheme == "http")
    if endpoint.provider == "gemini":
        path = path or "/v1beta"
    elif versioned and not path.endswith("/v1"):
        path += "/v1"
    return parts._replace(path=f"{path}/{route}", fragment="").geturl()
