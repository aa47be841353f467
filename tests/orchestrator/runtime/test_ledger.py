import json

import duckdb
import pytest

import episweep
from support.server import Canned, Server

EXAMPLE = f"task={episweep.__path__[0]}/../examples/small_talk.py"


@pytest.mark.parametrize("model", ["openai/m", "anthropic/m"])
def test_calls_and_cost_equal_the_providers_bill(lab, model):
    with Server() as server:
        summary = lab.run(EXAMPLE, f"model={model}", "task.turns=2,3", "seed=range(4)", *server.overrides())
        bill = server.ledger()
        prompts = sorted(json.dumps(each.body["messages"]) for each in server.requests())
    assert (summary.exit_code, summary.scored, summary.cost_usd) == (0, 8, pytest.approx(bill["usd"]))
    for table, count in [("calls", bill["requests"]), ("episodes", 8)]:
        files = f"read_parquet('{lab.out}/{table}/**/*.parquet', union_by_name = true)"
        assert duckdb.execute(f"SELECT count(*), sum(cost_usd) FROM {files}").fetchall() == [
            (count, pytest.approx(bill["usd"]))
        ]
    if model == "openai/m":
        assert sorted(json.dumps(messages) for (messages,) in lab.sql("SELECT messages FROM calls")) == prompts
    assert lab.sql(
        "SELECT params.turns, count(metrics.last_words), sum(calls) FROM episodes GROUP BY ALL ORDER BY 1"
    ) == [
        (2, 4, 8),
        (3, 4, 12),
    ]


def test_an_unknown_price_is_null_and_counted(lab):
    with Server() as server:
        summary = lab.run(lab.talk, "model=openai/no-such-price", f"api.base_url={server.url}/v1")
    assert summary.unpriced_calls == 4
    assert lab.one("SELECT cost_usd, unpriced_calls FROM episodes") == (None, 4)
    status = json.loads(lab.command("status", lab.out, "--json").output())
    assert (status["cost_usd"], status["unpriced_calls"], status["scored"]) == (None, 4, 1)


def test_a_second_run_buys_only_what_is_missing(lab):
    with Server() as server:
        common = [lab.talk, "model=openai/m", *server.overrides()]
        lab.run(*common, "task.heat=0.1,0.2", "seed=0,1")
        summary = lab.run(*common, "task.heat=0.3,0.2,1e-1", "seed=1,0")
        assert (server.ledger()["billed"], summary.scored) == (6 * 4, 6)
        lab.run(*common, "task.heat=0.1", "sampling.temperature=0.5")
        assert server.ledger()["billed"] == 7 * 4
    assert lab.one("SELECT count(*), sum(scored), sum(pending) FROM cells") == (4, 7, 0)


def test_cells_whose_cases_overlap_share_episodes(lab):
    (lab.folder / "few.csv").write_text("id,text\na,1\nb,2\n")
    (lab.folder / "more.csv").write_text("id,text\nb,2\nc,3\na,changed\n")
    summary = lab.run(lab.talk, "model=scripted/echo", f"task.cases={lab.folder}/few.csv,{lab.folder}/more.csv")
    assert (summary.planned, summary.scored, lab.one("SELECT count(*) FROM episodes")) == (4, 4, 4)
    assert lab.sql("SELECT planned, scored, pending FROM cells") == [(2, 2, 0), (3, 3, 0)]


def test_tools_pass_through_and_rich_prompts_are_kept(lab):
    own = lab.task("""
        @task
        async def tool(params, episode):
            ask = [{"role": "user", "content": [{"type": "text", "text": "Add."}]}]
            reply = await episode.agent("a").complete(ask, tools=[{"type": "function", "function": {"name": "add"}}])
            return {"tool": reply.tool_calls[0]["function"]["name"]}
    """)
    message = {"content": None, "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{}"}}]}
    with Server() as server:
        server.queue(Canned(body={"choices": [{"message": message, "finish_reason": "tool_calls"}]}))
        lab.run(own, "model=openai/m", *server.overrides())
        [body] = [each.body for each in server.requests()]
    assert body["tools"][0]["function"]["name"] == lab.one("SELECT metrics.tool FROM episodes") == "add"
    assert json.loads(lab.one("SELECT messages_json FROM calls")) == body["messages"]


def test_a_folder_of_runs_is_queried_as_one(lab):
    for name in ("a", "b"):
        episweep.run(lab.talk, "model=scripted/echo", out=lab.out / name)
    assert lab.sql("SELECT run, count(*) FROM calls GROUP BY ALL ORDER BY ALL") == [("a", 4), ("b", 4)]


def test_a_run_keeps_its_configuration_versions_and_rates(lab):
    with Server() as server:
        lab.run(lab.talk, "model=openai/m", "seed=range(2)", *server.overrides())
    config, versions = map(json.loads, lab.one("SELECT config, versions FROM launches"))
    assert (config["model"], config["sweep"]) == ("openai/m", [{"seed": "range(0,2,1)"}])
    assert versions["episweep"] == episweep.__version__
    assert json.loads(lab.one("SELECT rates FROM prices"))["standard"][0]["output"] == 2
