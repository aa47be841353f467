import pytest

from episweep import ConfigError
from support.server import Server

CAPPED = ["model=openai/m", "sampling.max_tokens=100"]


def test_the_budget_is_spent_on_whole_episodes_and_holds_across_a_resume(lab):
    with Server(words=60, output_tokens=80, latency=0.01) as server:
        settings = [*CAPPED, "task.turns=10", "seed=range(2000)", "concurrency=500", *server.overrides()]
        summary = lab.run(lab.talk, *settings, "budget.usd=1")
        assert (summary.exit_code, summary.failed) == (3, 0)
        assert 0.9 <= server.ledger()["usd"] <= 1
        assert lab.one("SELECT sum(cost_usd) FROM episodes") >= 0.7 * server.ledger()["usd"]
        assert lab.resume().exit_code == 3 and server.ledger()["usd"] <= 1
        assert lab.resume("budget.usd=2").exit_code == 3
        assert 1.9 <= server.ledger()["usd"] <= 2
    assert lab.one("SELECT count(*) - count(DISTINCT (episode_id, request_key)) FROM calls") == 0


def test_long_episodes_are_not_all_left_half_done(lab):
    with Server(words=60, output_tokens=80) as server:
        lab.run(lab.talk, *CAPPED, "task.turns=60", "seed=range(500)", "budget.usd=2", *server.overrides())
        assert lab.one("SELECT sum(cost_usd) FROM episodes") >= 0.7 * server.ledger()["usd"] >= 0.7 * 1.8


@pytest.mark.slow
def test_a_fast_model_does_not_take_the_whole_budget(lab):
    with Server() as fast, Server(latency=0.2) as slow:
        models = {"slow": {"id": "openai/s", "api": {"base_url": slow.url}}}
        settings = ["model=openai/m,slow", "sampling.max_tokens=20", "seed=range(2000)", "budget.usd=0.1"]
        lab.run(lab.talk, *settings, *fast.overrides(), models=models)
        assert fast.ledger()["usd"] + slow.ledger()["usd"] <= 0.1
    fewest, most = lab.one("SELECT min(scored), max(scored) FROM cells")
    assert fewest >= 0.8 * most > 50


@pytest.mark.parametrize(
    ("given", "remedy"),
    [(["sampling.max_tokens=9"], "api.price"), (["api.price.input=1", "api.price.output=1"], "sampling.max_tokens")],
)
def test_a_budget_needs_a_price_and_an_output_limit(lab, given, remedy):
    with pytest.raises(ConfigError, match=remedy):
        lab.run(lab.talk, "model=openai/m", "api.base_url=http://127.0.0.1:9", "budget.usd=1", *given)
    assert not lab.out.exists()


def test_a_pool_holds_one_quota_for_several_models(lab):
    with Server(rpm=2400, headers=False) as server:
        settings = ["model=openai/a,openai/b", "api.rpm=2400", "api.pool=both", "seed=range(15)"]
        assert lab.run(lab.talk, *settings, *server.overrides()).scored == 30
        assert server.ledger()["rate_limited"] <= 1


@pytest.mark.parametrize("cap", ["api.max_in_flight=3", "concurrency=3"])
def test_a_cap_holds_and_is_reached(lab, cap):
    with Server(latency=0.2) as server:
        lab.run(lab.talk, "model=openai/m", "task.turns=2", "seed=range(9)", "api.rpm=1e6", cap, *server.overrides())
        assert server.ledger()["peak_in_flight"] == 3


@pytest.mark.slow
def test_a_throttled_model_does_not_hold_up_the_others(lab):
    with Server() as server:
        models = {"slow": {"id": "openai/s", "api": {"rpm": 240}}, "fast": {"id": "openai/f", "api": {"rpm": 1e6}}}
        settings = ["model=slow,fast", "task.turns=1", "seed=range(20)", "concurrency=4", *server.overrides()]
        lab.run(lab.talk, *settings, models=models)
        order = [each.body["model"] for each in server.requests()]
    assert order[:32].count("f") == 20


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
