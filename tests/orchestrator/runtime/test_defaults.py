"""A task's defaults are fitted to the model, the user's sampling is not, and a model that cannot speak is no score."""

import json
from datetime import date

import pytest
from click.testing import CliRunner

from episweep import ConfigError
from episweep.cli import main
from episweep.providers.traits import retirement
from episweep.results.status import status
from support.server import Canned, Server

TODAYS = ["openai/gpt-6.1-sol", "anthropic/claude-sonnet-5-5", "gemini/gemini-3.8-flash"]
BRIEF = """
    @task
    async def brief(params, episode):
        agent = episode.agent("a", defaults={"temperature": 0.2, "max_tokens": 32})
        return {"words": len((await agent.reply("One.") + await agent.reply("Two.")).split())}
"""


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def sent(lab):
    return [json.loads(each) for (each,) in lab.sql("SELECT sampling FROM calls ORDER BY episode_id, number")]


@pytest.mark.parametrize("model", TODAYS)
def test_a_thinking_model_gets_room_and_no_temperature_and_the_report_says_so(lab, model):
    with Server(prices="table") as server:
        assert lab.run(lab.task(BRIEF), f"model={model}", *server.overrides()).scored == 1
    assert (server.refusals(), sent(lab)) == ([], [{"max_tokens": 32 + 16_384}] * 2)
    for shown in ("status", "report"):
        assert "does not take the task's default temperature=0.2" in " ".join(command(shown, lab.out).stdout.split())


def test_a_model_that_takes_the_defaults_gets_them_as_they_are(lab):
    with Server() as server:
        lab.run(lab.task(BRIEF), "model=m,openai/gpt-5.4,anthropic/claude-haiku-4-5", *server.overrides())
    assert sent(lab) == [{"max_tokens": 32, "temperature": 0.2}] * 6


def test_without_reasoning_the_temperature_is_sent_and_no_room_is_added(lab):
    with Server() as server:
        lab.run(lab.task(BRIEF), "model=openai/gpt-6-luna", "sampling.reasoning_effort=none", *server.overrides())
    assert sent(lab)[0] == {"max_tokens": 32, "reasoning_effort": "none", "temperature": 0.2}
    assert server.refusals() == []


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens", "extra_body.max_tokens"])
def test_the_users_limit_replaces_the_default_and_gets_no_room(lab, key):
    with Server() as server:
        lab.run(lab.task(BRIEF), "model=openai/gpt-6-luna", f"sampling.{key}=500", *server.overrides())
    assert [request.body["max_completion_tokens"] for request in server.requests()] == [500, 500]


@pytest.mark.parametrize(
    ("model", "setting", "heat"),
    [("m", "temperature=0", 1.1), ("m", "temperature=null", None), ("anthropic/claude-haiku-4-5", "top_k=5", None)],
)
def test_a_pinned_default_gives_way_only_to_null_and_to_the_models_range(lab, model, setting, heat):
    own = lab.task("""
        @task
        async def critic(params, episode):
            await episode.agent("a", pinned={"temperature": 1.1}).reply("Hi")
    """)
    with Server() as server:
        assert lab.run(own, f"model={model}", f"sampling.{setting}", *server.overrides()).scored == 1
    assert server.requests()[0].body.get("temperature") == heat


@pytest.mark.parametrize("batch", [False, True], ids=["calls", "batches"])
@pytest.mark.parametrize(("style", "thinking"), [("hidden", 200), ("think", 200), ("reasoning_content", 3000)])
def test_an_unlisted_model_that_thinks_gets_room_once_it_has_shown_that(lab, style, thinking, batch):
    with Server(thinking=thinking, thoughts=style) as server:
        settings = "model=m", "budget.usd=1", f"api.batch={batch}"
        assert lab.run(lab.task(BRIEF), *settings, *server.overrides()).scored == 1
    causes = [cause for (cause,) in lab.sql("SELECT cause FROM calls ORDER BY number")]
    assert causes == ["refit"] * (1 + (thinking > 2048)) + [None, None]
    assert lab.one("SELECT cost_usd FROM episodes") == pytest.approx(server.ledger()["usd"])
    assert lab.one("SELECT metrics.words FROM episodes") > 20


@pytest.mark.parametrize(
    ("words", "limits"),
    [
        ("'max_tokens' is too large. This model's maximum context length is 4096", [4096, 2048, 1024] * 2),
        ("max_tokens must be at most 1500", [4096, 2048, 1024, 1024]),
    ],
)
def test_a_default_limit_that_a_small_server_has_no_room_for_is_lowered(lab, words, limits):
    with Server(replies=lambda body: Canned.error(400, "", words) if body["max_tokens"] > 1500 else None) as server:
        assert lab.run(lab.task(BRIEF.replace("32", "4096")), "model=m", *server.overrides()).scored == 1
    assert [request.body["max_tokens"] for request in server.requests()] == limits


def test_a_model_that_thinks_past_all_the_room_there_is_is_not_asked_for_ever(lab):
    too_long = Canned.error(400, "", "max_tokens exceeds the context length")
    with Server(thinking=5000, replies=lambda body: too_long if body["max_tokens"] > 3000 else None) as server:
        assert lab.run(lab.task(BRIEF), "model=m", *server.overrides()).failed == 1
    assert server.ledger()["billed"] == 4


def test_a_talkative_model_is_cut_at_the_default_and_not_asked_again(lab, capsys):
    with Server(output_tokens=100) as server:
        assert lab.run(lab.task(BRIEF), "model=m", *server.overrides()).scored == 1
    assert server.ledger()["requests"] == 2
    assert capsys.readouterr().err.count("cut off at 32 tokens, by the task's default. Set a higher sampling.max") == 1


@pytest.mark.parametrize("model", ["openai/my-deployment", pytest.param("azure/my-deployment", marks=pytest.mark.slow)])
def test_a_deployments_own_name_for_a_reasoning_model_works(lab, model):
    with Server(aliases={"my-deployment": "gpt-6-luna"}) as server:
        address = f"api.base_url={server.root if model.startswith('azure') else server.url}"
        summary = lab.run(
            lab.task(BRIEF), f"model={model}", "seed=range(3)", "concurrency=1", *server.overrides(), address
        )
    assert (summary.scored, len(server.refusals()), summary.cost_usd) == (3, 2, pytest.approx(server.ledger()["usd"]))


@pytest.mark.parametrize("verb", ["plan", "run"])
@pytest.mark.parametrize(
    ("model", "setting"),
    [
        *((model, "temperature=0.5") for model in TODAYS),
        ("openai/gpt-6-luna", "stop=END"),
        ("openai/gpt-6-luna", "logprobs=true"),
        ("openai/gpt-6-luna", "max_tokens=200000"),
        ("anthropic/claude-haiku-4-5", "temperature=1.1"),
        ("anthropic/claude-haiku-4-5", "seed=1"),
        ("anthropic/claude-sonnet-5-5", "extra_body.top_k=5"),
    ],
)
def test_sampling_that_a_model_is_known_to_refuse_is_named_before_any_call(lab, verb, model, setting):
    result = command(verb, lab.talk, f"model={model}", f"sampling.{setting}", f"out={lab.out}")
    assert result.exit_code == 2 and f"sampling.{setting.split('=')[0].split('.')[-1]}=" in result.stderr
    assert not lab.out.exists()


def test_the_neutral_temperature_and_unlisted_models_are_not_refused(lab):
    assert command("plan", lab.talk, f"model={TODAYS[1]}", "sampling.temperature=1").exit_code == 0
    local = "model=gpt-6-my-own", "api.base_url=http://127.0.0.1:1/v1"
    assert command("plan", lab.talk, *local, "sampling.temperature=0.5").exit_code == 0


def test_a_model_is_warned_of_from_three_months_before_it_is_shut_down():
    assert retirement("openai/gpt-4o-mini", date(2026, 9, 1)) is None
    assert "shut down on 2027-01-14" in retirement("openai/gpt-4o-mini", date(2026, 12, 26))
    assert "successor is gpt-6-luna" in retirement("openrouter/openai/gpt-4o-mini", date(2027, 1, 14))
    assert retirement("my-model", date(2030, 1, 1)) is None


def test_plan_and_run_warn_of_a_retired_model(lab):
    with Server() as server:
        for verb in ("plan", "run"):
            result = command(verb, lab.talk, "model=gpt-4-turbo", f"out={lab.out}", *server.overrides())
            assert result.exit_code == 0 and "retired on 2026-10-23" in result.output
    assert "retired on 2026-10-23" in json.loads(command("status", lab.out, "--json").stdout)["warnings"][0]


def test_a_task_that_sees_only_text_is_not_scored_on_a_model_that_never_spoke(lab, capsys):
    with Server(thinking=200) as server:
        summary = lab.run(lab.task(BRIEF), "model=m", "sampling.max_tokens=50", *server.overrides())
    assert (summary.scored, summary.exit_code) == (0, 1)
    assert "Raise sampling.max_tokens" in lab.one("SELECT error FROM episodes WHERE cause = 'unscorable'")
    assert (
        "was empty and cut off at 50 tokens, thoughts included. Raise sampling.max_tokens." in capsys.readouterr().err
    )


def test_a_cell_whose_first_episodes_get_only_empty_replies_stops_and_the_others_go_on(lab):
    own = lab.task("""
        @task
        async def careless(params, episode):
            reply = await episode.agent("a").complete([{"role": "user", "content": "Hi"}])
            return {"won": bool(reply.text)}
    """)
    with Server(thinking=200) as server:
        settings = "model=m", "sampling.max_tokens=50,500", "seed=range(30)", "concurrency=4", "api.rpm=60000"
        summary = lab.run(own, *settings, *server.overrides())
    assert summary.exit_code == 1 and "every reply of m was empty and cut off" in summary.stopped
    (starved, _), (whole, stopped) = lab.sql("SELECT scored, stopped FROM cells ORDER BY stopped NULLS LAST")
    assert (starved < 15, whole, stopped) == (True, 30, None)


def test_a_budget_needs_no_limit_from_the_user_if_the_task_has_a_default(lab):
    with Server() as server:
        with pytest.raises(ConfigError, match="needs an output limit for m"):
            lab.run(lab.talk, "model=m", "budget.usd=1", *server.overrides())
        assert lab.run(lab.task(BRIEF), "model=m", "budget.usd=1", *server.overrides()).scored == 1


def test_a_plan_counts_the_thoughts_of_a_thinking_model(lab):
    def most_usd(*settings):
        plan = command("plan", lab.task(BRIEF), "model=openai/gpt-6-luna", *settings, "--json")
        return json.loads(plan.stdout)["cost_usd"]["high"]

    assert most_usd() > 10 * most_usd("sampling.reasoning_effort=none")


@pytest.mark.parametrize(
    "message", ['Bad prompt in {"temperature": 0.2, "max_tokens": 32}', "This temperature question is not allowed."]
)
def test_an_error_that_only_mentions_a_default_does_not_take_it_from_other_episodes(lab, message):
    own = lab.task("""
        @task
        async def asks(params, episode):
            await episode.agent("a", defaults={"temperature": 0.2}).reply(f"Seed {episode.seed}")
    """)
    with Server(replies=lambda body: Canned.error(400, None, message) if "Seed 0" in str(body) else None) as server:
        assert lab.run(own, "model=openai/m", "seed=range(3)", "concurrency=1", *server.overrides()).scored == 2
    assert lab.sql("SELECT sampling FROM calls WHERE status = 'ok'") == [('{"temperature":0.2}',)] * 2
    assert status(lab.out)["warnings"] == []


def test_room_that_a_model_was_given_is_kept_by_a_later_command(lab):
    with Server(thinking=200) as server:
        lab.run(own := lab.task(BRIEF), "model=openai/m", *server.overrides())
        lab.run(own, "model=openai/m", "seed=1")
    assert [request.body["max_tokens"] for request in server.requests()] == [32] + [32 + 2048] * 4


def cut(text):
    return Canned(body={"choices": [{"message": {"content": text}, "finish_reason": "length"}]})


@pytest.mark.parametrize(("model", "before"), [("m", ["Hm.</think>Hello."]), ("deepseek-r1-distill", [])])
def test_a_thought_that_the_template_opened_and_the_limit_cut_off_is_not_the_answer(lab, model, before):
    with Server() as server:
        server.queue(*before, cut("My floor is"), "My floor is 900.</think>Hi.", "Hm.</think>Hello.")
        lab.run(lab.task(BRIEF), f"model=openai/{model}", *server.overrides())
    assert sorted(lab.sql("SELECT reply FROM calls WHERE status = 'ok'")) == [("Hello.",), ("Hi.",)]


def test_such_a_thought_is_kept_from_the_task_under_the_users_own_limit_too(lab):
    with Server() as server:
        server.queue("Hm.</think>Hello.", cut("My floor is"))
        lab.run(lab.task(BRIEF), "model=openai/m", "sampling.max_tokens=9", *server.overrides())
    assert lab.one("SELECT metrics.words FROM episodes") == 1
    assert lab.one("SELECT reply, reasoning FROM calls WHERE number = 1") == ("", "My floor is")


@pytest.mark.parametrize(("reads", "ending"), [("text", "failed"), ("truncated", "ok")])
def test_an_agent_that_never_spoke_is_no_score_unless_the_task_asked_how_its_replies_ended(lab, reads, ending):
    own = lab.task(f"""
        @task
        async def two(params, episode):
            await episode.agent("speaks").reply("Hi")
            reply = await episode.agent("mute").complete([{{"role": "user", "content": "Hi"}}])
            return {{"seen": bool(reply.{reads})}}
    """)
    with Server() as server:
        server.queue("Hello.", cut(""))
        lab.run(own, "model=openai/m", *server.overrides())
    assert lab.one("SELECT status FROM episodes") == ending


def test_a_cell_that_stopped_for_its_silence_stops_again_on_a_resume(lab):
    with Server(replies=lambda body: cut("")) as server:
        lab.run(lab.talk, "model=openai/m", "seed=range(500)", "concurrency=30", "api.rpm=60000", *server.overrides())
        assert "empty and cut off" in lab.resume().stopped
    assert lab.one("SELECT count(DISTINCT episode_id) FROM calls") < 150
