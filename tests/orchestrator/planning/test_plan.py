"""`episweep plan`, from the user's side."""

import json

import pytest
from click.testing import CliRunner

from episweep.cli import main
from support.lab import until
from support.server import Server

RAMBLE = """
@dataclass(frozen=True)
class Params:
    most: int = 8

@task
async def ramble(params: Params, episode: Episode):
    agent = episode.agent("rambler")
    for turn in range(episode.rng.randint(1, params.most)):
        await agent.reply("And then? " * episode.rng.randint(1, 30))
    return {"long": turn > 3}
"""
PRICED = ("model=openai/m", "api.base_url=http://127.0.0.1:9/v1", "api.price.input=1", "api.price.output=2")


@pytest.fixture
def plan(lab):
    def plan(*settings, code=0, text=False):
        result = CliRunner().invoke(main, ["plan", f"out={lab.out}", *settings, *([] if text else ["--json"])])
        assert result.exit_code == code, result.stderr or repr(result.exception)
        return result.stderr if code else result.stdout if text else json.loads(result.stdout)

    return plan


def holds(ends, value):
    return ends["low"] <= value <= ends["high"]


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_after_a_five_percent_pilot_the_ranges_hold_the_truth_and_nothing_is_written_or_sent(lab, plan):
    with Server() as server:
        sweep = (lab.task(RAMBLE), "model=openai/a,openai/b", "task.most=3,8", "api.rpm=1e6", *server.overrides())
        lab.run(*sweep, "seed=range(10)")
        before, pilot = files_in(lab.folder), server.ledger()
        found = plan(*sweep, "seed=range(200)")
        assert files_in(lab.folder) == before and server.ledger()["requests"] == pilot["requests"]
        assert "40 ended episodes of the same cells" in plan(*sweep, "seed=range(200)", text=True)
        lab.run(*sweep, "seed=range(200)")
        whole = server.ledger()
    assert (found["planned"], found["scored"], found["to_play"], len(found["cells"])) == (800, 40, 760, 4)
    assert found["spent_usd"] == pytest.approx(pilot["usd"])
    assert holds(found["total_usd"], whole["usd"]) and holds(found["calls"], whole["billed"] - pilot["billed"])
    assert found["total_usd"]["high"] < 6 * found["total_usd"]["low"]
    assert "To play     nothing" in plan(*sweep, "seed=range(200)", text=True)


def test_a_pilot_elsewhere_is_priced_afresh_and_informs_other_models_and_settings(lab, plan):
    with Server() as server:
        lab.run(lab.talk, "model=openai/m", "seed=range(30)", f"api.base_url={server.url}", "api.rpm=1e6")
        bill = server.ledger()["usd"]
    elsewhere = (lab.talk, *PRICED, "seed=range(30)", f"out={lab.folder / 'new'}", "--pilot", str(lab.out))
    found = plan(*elsewhere, "model=openai/m,openai/n", "task.turns=4,6")
    assert [cell["basis"] for cell in found["cells"]] == ["own episodes", "other models", "rehearsal", "rehearsal"]
    own, other = (cell["cost_usd"] for cell in found["cells"][:2])
    assert other["low"] < own["low"] < bill < own["high"] < min(other["high"], 1.2 * bill)
    assert holds(plan(*elsewhere, "api.batch=true")["cost_usd"], bill / 2)
    assert "is not a run" in plan(*elsewhere, "--pilot", str(lab.folder), code=2)


def test_without_a_pilot_a_rehearsal_counts_the_calls(lab, plan):
    noisy = lab.task(RAMBLE.replace("    agent =", "    print('Here we go.')\n    agent ="))
    found = plan(noisy, *PRICED, "seed=range(100)")
    assert holds(found["calls"], 450) and found["calls"]["high"] < 1500 and found["cost_usd"]["low"] > 0
    assert found["rests_on"][0]["basis"] == "rehearsal" and not lab.out.exists()


@pytest.mark.parametrize(
    "line",
    ["await episode.step('touch', Path(__file__).with_name('touched').touch)", "int(await agent.reply('A number?'))"],
)
def test_a_task_that_cannot_be_rehearsed_gets_a_guess_and_its_steps_never_run(lab, plan, line):
    found = plan(lab.task(RAMBLE.replace("    return", f"    {line}\n    return")), *PRICED, "seed=range(10)")
    assert found["cells"][0]["basis"] == "guess" and found["calls"] == {"low": 20, "high": 500}
    assert not (lab.folder / "touched").exists()


def test_missing_keys_and_prices_are_listed_and_an_unknown_cost_is_not_zero(lab, plan, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    sweep = (lab.talk, "model=openai/gpt-4o-mini,openai/unheard-of,scripted/echo", "budget.usd=5")
    found = plan(*sweep)
    assert found["missing_keys"] == dict.fromkeys(["openai/gpt-4o-mini", "openai/unheard-of"], "OPENAI_API_KEY")
    assert found["unknown_prices"] == ["openai/unheard-of"] and found["cost_usd"] is None
    assert [cell["cost_usd"] and cell["cost_usd"]["high"] > 0 for cell in found["cells"]] == [True, None, False]
    assert all(words in plan(*sweep, text=True) for words in ("needs OPENAI_API_KEY", "unknown; the cells with"))


def test_what_run_refuses_is_refused(lab, plan):
    assert "output limit" in plan(lab.talk, *PRICED, "budget.usd=5", code=2)
    assert "task.turns" in plan(lab.talk, *PRICED, "task.trns=5", code=2)
    lab.run(task := lab.task(RAMBLE), "model=scripted/echo")
    lab.task(RAMBLE.replace("reply(", "reply('Edited. ' + "))
    assert "edited" in plan(task, "model=scripted/echo", code=2)


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("api.rpm=60", "the quota of 60 requests a minute"),
        ("api.tpm=1000", "the quota of 1,000 tokens a minute"),
        ("api.max_in_flight=2", "api.max_in_flight=2"),
        ("concurrency=3", "concurrency=3"),
        ("seed=0", "the time of one episode"),
        ("budget.usd=0.01", "budget.usd=0.01"),
        ("api.batch=true", "the batch API"),
    ],
)
def test_the_limit_that_binds_is_named(lab, plan, setting, limit):
    found = plan(lab.talk, *PRICED, "sampling.max_tokens=50", "seed=range(900)", setting)
    assert found["limit"].startswith(limit)
    assert setting != "api.rpm=60" or holds(found["hours"], 1)


def test_a_quota_that_the_pilot_learned_is_used(lab, plan):
    with Server(rpm=6000) as server:
        lab.run(*(sweep := (lab.talk, "model=openai/m", *server.overrides())), "seed=range(3)")
    found = plan(*sweep, "seed=range(15003)")
    assert "6,000 requests" in found["limit"] and holds(found["hours"], 1 / 6) and not found["unknown_quotas"]


def test_batch_rounds_count_calls_in_a_row_and_waves_of_episodes(lab, plan):
    panel = lab.task("""
        @task
        async def panel(params, episode):
            judge = episode.agent("judge")
            for turn in range(3):
                await asyncio.gather(*(judge.complete([{"role": "user", "content": "Well?"}]) for _ in range(5)))
    """)
    sweep = (panel, *PRICED, "seed=range(100)", "api.batch=true")
    variants = [], ["concurrency=50"], ["precision.metric=won", "precision.half_width=0.1"]
    assert [plan(*sweep, *more)["batch_rounds"]["high"] for more in variants] == [6, 12, 36]
    assert "1 to 6 rounds" in plan(*sweep, text=True) and plan(*sweep[:-1])["batch_rounds"] is None


@pytest.mark.slow
@pytest.mark.parametrize("times", [1.3, 4, 100])
def test_the_rounds_that_a_budget_adds_are_within_the_range(lab, plan, times):
    with Server() as server:
        sweep = [lab.talk, "task.turns=2", "model=openai/m", "api.batch=true", "sampling.max_tokens=20"]
        sweep += server.overrides()
        pilot = lab.run(*sweep, "seed=range(1000,1020)", out=lab.folder / "pilot")
        sweep += ["seed=range(100)", f"budget.usd={5 * times * pilot.cost_usd}"]
        rounds = plan(*sweep, "--pilot", str(pilot.folder))["batch_rounds"]
        assert lab.run(*sweep).scored == 100
    sent = lab.one("SELECT count(DISTINCT batch_id) FROM calls")
    assert holds(rounds, sent) and rounds["high"] <= 4 * sent


@pytest.mark.slow
def test_with_a_precision_the_seeds_are_only_a_bound(lab, plan):
    sweep = (lab.task(RAMBLE), "model=scripted/echo", "seed=range(500)", "precision.metric=long")
    assert plan(*sweep, "precision.half_width=0.2")["episodes"] == {"low": 30, "high": 500}
    lab.run(*sweep, "precision.half_width=0.2")
    assert plan(*sweep)["episodes"] == {"low": 0, "high": 0}
    assert plan(*sweep, "precision.half_width=0.1")["to_play"] > 40
    assert "Did you mean 'long'" in plan(*sweep, "precision.metric=lnog", code=2)


def test_a_million_episodes_are_counted_and_not_listed(lab, plan):
    found = plan(lab.talk, *PRICED, "task.turns=range(1,11)", "task.heat=range(10)", "seed=range(10000)")
    assert (found["planned"], len(found["cells"])) == (1_000_000, 100) and holds(found["calls"], 5_500_000)


@pytest.mark.slow
def test_it_works_beside_a_live_run(lab, plan):
    with Server(latency=0.05) as server:
        sweep = (lab.talk, "model=openai/m", "seed=range(1000)", "concurrency=4", *server.overrides())
        process = lab.start("run", *sweep, f"out={lab.out}")
        until(lambda: server.ledger()["billed"] > 40)
        found = plan(*sweep)
        assert process.poll() is None
    assert 0 < found["scored"] < 1000 and found["limit"] == "concurrency=4"
    assert holds(found["calls"], 4 * found["pending"] - 8)
