"""Which names of an output limit replace a task's default and bound a call's cost."""

import json

import pytest

from episweep.providers.charges import terms_of
from episweep.providers.fitting import Fitter
from episweep.providers.wire import Traits
from support.server import Server
from support.server_client import ask

FOREIGN = [
    ("chat", lambda limit: {"max_new_tokens": limit}),
    ("chat", lambda limit: {"max_output_tokens": limit}),
    ("chat", lambda limit: {"extra_body": {"n_predict": limit}}),
    ("chat", lambda limit: {"options": {"num_predict": limit}}),
    ("chat", lambda limit: {"extra_body": {"options": {"max_tokens": limit}}}),
    ("anthropic", lambda limit: {"generationConfig": {"maxOutputTokens": limit}}),
    ("responses", lambda limit: {"maxOutputTokens": limit}),
    ("gemini", lambda limit: {"extra_body": {"maxOutputTokens": limit}}),
]


def fitted(format, sampling):
    """The request of a task whose default limit is 200."""
    return Fitter(Traits(format=format)).fit(json.dumps(sampling | {"max_tokens": 200}), ("max_tokens",))


@pytest.mark.parametrize(("format", "sampling"), FOREIGN)
def test_a_name_that_the_server_may_ignore_can_only_raise_the_bound(format, sampling):
    assert terms_of(sampling(5), format).max_tokens is None
    for limit, bound in [(5, 200), (900, 900), (-1, None)]:
        request = fitted(format, sampling(limit))
        assert (json.loads(request.sampling)["max_tokens"], request.terms.max_tokens) == (200, bound)


@pytest.mark.parametrize(
    ("format", "sampling"),
    [
        ("chat", {"max_completion_tokens": 5}),
        ("anthropic", {"extra_body": {"max_tokens": 5}}),
        ("responses", {"max_output_tokens": 5}),
        ("gemini", {"max_output_tokens": 5}),
        ("gemini", {"extra_body": {"generationConfig": {"maxOutputTokens": 5}}}),
    ],
)
def test_the_formats_own_name_replaces_the_default(format, sampling):
    request = fitted(format, sampling)
    assert (json.loads(request.sampling), request.terms.max_tokens) == (sampling, 5)


@pytest.mark.parametrize("transport", ["native", "litellm"])
@pytest.mark.parametrize(
    "sampling",
    [
        {"maxOutputTokens": 7},
        {"max_output_tokens": 7},
        {"generationConfig": {"maxOutputTokens": 7}},
        {"generation_config": {"max_output_tokens": 7}, "extra_body": {"generationConfig": {"seed": 3}}},
    ],
)
def test_googles_own_limit_reaches_it_by_either_transport(transport, sampling):
    with Server() as server:
        answer = ask(server.root, "gemini/gemini-3.8-flash", sampling=sampling, transport=transport)
    assert answer.output_tokens == terms_of(sampling, "gemini").max_tokens == 7


def test_a_limit_that_the_server_ignores_does_not_break_the_budget(lab):
    task = lab.task("""
        @task
        async def long(params, episode):
            await episode.agent("speaker", defaults={"max_tokens": 2000}).reply(f"Speak, {episode.seed}.")
            return {"spoke": True}
    """)
    with Server(output_tokens=1500) as server:
        lab.run(task, "model=m", "sampling.max_new_tokens=1", "budget.usd=1", *server.overrides())
    assert lab.one("SELECT output_tokens, cost_usd <= reserved_usd FROM calls") == (1500, True)
