import pytest

from episweep import ConfigError
from support.server import Server

CAPPED = ["model=openai/m", "sampling.max_tokens=100"]


def test_the_budget_is_spent_and_holds_across_a_resume(lab):
    with Server(words=60, output_tokens=80) as server:
        summary = lab.run(lab.talk, *CAPPED, "seed=range(2000)", "budget.usd=0.03", *server.overrides())
        assert (summary.exit_code, summary.failed) == (3, 0)
        assert 0.027 <= server.ledger()["usd"] <= 0.03
        assert lab.resume().exit_code == 3 and server.ledger()["usd"] <= 0.03
        assert lab.resume("budget.usd=0.06").exit_code == 3
        assert 0.057 <= server.ledger()["usd"] <= 0.06
    assert lab.one("SELECT count(*) - count(DISTINCT (episode_id, request_key)) FROM calls") == 0


@pytest.mark.parametrize(
    ("given", "remedy"),
    [(["sampling.max_tokens=9"], "api.price"), (["api.price.input=1", "api.price.output=1"], "sampling.max_tokens")],
)
def test_a_budget_needs_a_price_and_an_output_limit(lab, given, remedy):
    with pytest.raises(ConfigError, match=remedy):
        lab.run(lab.talk, "model=openai/m", "api.base_url=http://127.0.0.1:9", "budget.usd=1", *given)
    assert not lab.out.exists()


@pytest.mark.parametrize("cap", [["api.max_in_flight=3", "api.pool=both"], ["concurrency=3"]])
def test_a_cap_for_several_models_holds_and_is_reached(lab, cap):
    with Server(latency=0.2) as server:
        lab.run(lab.talk, "model=openai/a,openai/b", "task.turns=1", "seed=range(3)", *cap, *server.overrides())
        assert server.ledger()["peak_in_flight"] == 3


def test_episodes_start_seed_by_seed_across_cells(lab):
    lab.run(lab.talk, "model=scripted/echo", "task.turns=1,2", "seed=range(3)", "concurrency=1")
    assert lab.sql("SELECT seed, params.turns FROM episodes ORDER BY started_at") == [
        (seed, turns) for seed in range(3) for turns in (1, 2)
    ]


def test_an_inline_image_is_not_taken_for_a_million_tokens(lab):
    own = lab.task("""
        @task
        async def look(params, episode):
            image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}
            await episode.agent("a").complete([{"role": "user", "content": [image]}])
    """)
    with Server() as server:
        assert lab.run(own, *CAPPED, "api.tpm=30000", *server.overrides()).scored == 1
    assert 0.004 < lab.one("SELECT reserved_usd FROM calls") < 0.03
