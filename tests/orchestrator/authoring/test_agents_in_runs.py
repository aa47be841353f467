"""Tools, schemas and pydantic classes in whole runs, against the strict server and scripted models."""

import json

import pytest
from click.testing import CliRunner

from episweep import ConfigError
from episweep.cli import main
from support.server import Server, ToolCalls
from support.server_agent import obliging
from support.server_shapes import prompt_blocks

SHOP = '''
import pydantic

@dataclass
class Item:
    name: str
    size: Literal["small", "large"] = "small"

class Verdict(pydantic.BaseModel):
    why: str = pydantic.Field(min_length=1)
    score: int = pydantic.Field(ge=1, le=5)

def clerk(messages, sampling, rng):
    if "response_format" in sampling:
        return '{"why": "Fine.", "score": 5}'
    if messages[-1]["role"] == "tool":
        return "Done."
    order = {"name": "order", "arguments": {"items": [{"name": "cup"}]}}
    message = {"content": "Wait.", "tool_calls": [{"id": "a", "function": order}]}
    return [order, message, [order, order]][sampling["form"]]

@task(baselines={"clerk": clerk, "broken": lambda *_: 7})
async def shop(params, episode):
    ordered = []

    async def order(items: list[Item], gift: bool | None = None) -> Item:
        """Order some items."""
        ordered.extend(items)
        return items[0]

    def look():
        return {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

    def stock():
        raise episweep.ToolError("The stock is unknown.")

    tools = [order, episweep.once(stock), *[look] * episode.seed]
    agent = episode.agent("clerk", system="You work in a shop.", tools=tools)
    await agent.reply("I want a cup.")
    own = await agent.reply("Order another, and rate yourself.", schema=Verdict)
    verdict = await episode.agent("judge").reply("Was that polite?", schema=Verdict)
    episode.record("verdicts", verdict=verdict)
    return {"ordered": len(ordered), "score": verdict.score + own.score}
'''
NATIVE = ["openai/m", "openai/gpt-6.1-sol", "anthropic/claude-sonnet-5-5", "gemini/gemini-3.8-flash"]


def replies(body):
    """The obliging model would take the image of a result for a new question, and call its tools again."""
    return "I see." if "AAAA" in str(prompt_blocks(body)[-2:]) else obliging(body)


def play_shop(lab, models, *settings):
    with Server(replies=replies) as server:
        sweep = [lab.task(SHOP), f"model={','.join(models)}", "seed=0,1", "api.rpm=1e7", *server.overrides()]
        lab.run(*sweep, "max_calls=8", *settings)
    assert server.refusals() == []
    outcomes = lab.sql("SELECT error, metrics.ordered, metrics.score BETWEEN 2 AND 10, calls FROM episodes")
    assert outcomes == [(None, 2, True, 6)] * 2 * len(models)
    assert json.loads(lab.sql("SELECT verdict FROM verdicts")[0][0]).keys() == {"why", "score"}
    return server


def test_tools_and_schemas_work_on_every_native_route(lab):
    play_shop(lab, [*NATIVE, "gemini/gemini-2.5-flash"])


def test_tools_and_schemas_work_in_batches(lab):
    ledger = play_shop(lab, NATIVE, "api.batch=true").ledger()
    assert ledger["batch_billed"] == ledger["billed"]


def test_tools_and_schemas_work_through_litellm(lab, no_certificates):
    play_shop(lab, NATIVE, "api.transport=litellm")


def test_no_route_runs_a_tool_call_that_was_cut_off(lab):
    code = """
    @task
    async def cut(params, episode):
        def erase(folder: str = "/"):
            raise AssertionError("The tool ran.")
        await episode.agent("clerk", tools=[erase]).reply("Go.")
    """
    with Server(replies=lambda _: ToolCalls(("erase", {})), thinking=0) as server:
        lab.run(lab.task(code), f"model={','.join(NATIVE)}", "sampling.max_tokens=16", *server.overrides())
    assert lab.sql("SELECT cause, calls, error LIKE '%max_tokens%' FROM episodes") == [("unscorable", 1, True)] * 4


def test_a_loop_without_a_limit_of_its_own_ends_at_the_episodes(lab):
    with Server(replies=lambda _: ToolCalls(("stock", {}))) as server:
        lab.run(lab.task(SHOP), "model=openai/m", "max_calls=5", *server.overrides())
    assert lab.one("SELECT cause, calls FROM episodes") == ("call_limit", 5)


def test_scripted_models_call_tools(lab):
    own = lab.task(SHOP)
    lab.run(own, "model=scripted/clerk,scripted/broken", "sampling.form=0,1,2")
    scored = lab.sql("SELECT metrics.ordered FROM episodes WHERE model = 'scripted/clerk' ORDER BY 1")
    assert scored == [(2,), (2,), (4,)]
    assert "Return text, or a tool call" in lab.one("SELECT max(error) FROM episodes")


def test_plan_rehearses_a_structured_answer_but_does_not_guess_the_length_of_a_tool_loop(lab):
    def plan(code):
        arguments = ["plan", lab.task(code, f"t{len(code)}.py"), "model=openai/m", "--json"]
        return json.loads(CliRunner().invoke(main, arguments).stdout)["cells"][0]

    assert plan(SHOP.replace(", tools=tools", ""))["basis"] == "rehearsal" != plan(SHOP)["basis"]


PARAMETERS = {
    "pydantic": """
from typing import Annotated
from pydantic import BaseModel, Field

class Buyer(BaseModel):
    limit: int = Field(3, gt=0)
    title: str = "buyer"

class Params(BaseModel):
    turns: int = Field(2, alias="rounds")
    topics: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    buyer: Buyer = Buyer()
""",
    "msgspec": """
from typing import Annotated
from msgspec import Meta, Struct

class Buyer(Struct, frozen=True):
    limit: Annotated[int, Meta(gt=0)] = 3
    title: str = "buyer"

class Params(Struct):
    turns: int = 2
    topics: list[str] = []
    buyer: Buyer = Buyer()
""",
}
USES_PARAMETERS = """
@task
async def own(params: Params, episode):
    assert isinstance(params.buyer, Buyer)
    buyer = await episode.step("buyer", lambda: params.buyer)
    return {"total": params.turns * buyer["limit"] + len(params.topics)}
"""


@pytest.mark.parametrize("library", PARAMETERS)
def test_parameters_may_be_a_pydantic_model_or_a_struct(lab, library):
    own = lab.task(PARAMETERS[library] + USES_PARAMETERS)
    lab.run(own, "model=scripted/echo", "task.turns=2,4", "task.buyer.limit=5", "task.topics=[a]")
    assert lab.sql("SELECT params.buyer.limit, metrics.total FROM episodes ORDER BY 2") == [(5, 11), (5, 21)]
    assert "task.buyer.limit" in CliRunner().invoke(main, ["tasks", own.removeprefix("task=")]).stdout
    with pytest.raises(ConfigError, match="limit"):
        lab.run(own, "model=scripted/echo", "task.buyer.limit=0")
    with pytest.raises(ConfigError, match=r"Did you mean 'task\.turns'"):
        lab.run(own, "model=scripted/echo", "task.turn=1")


@pytest.mark.parametrize("edits_in", [4, 99])
def test_a_tool_that_edits_an_earlier_message_changes_the_loops_next_requests(lab, edits_in):
    code = f"""
    @task
    async def forgetful(params, episode):
        async def read(page: int) -> str:
            if page == {edits_in}:
                agent.history[2]["content"] = "Forgotten."
            return f"Page {{page}}"

        agent = episode.agent("reader", tools=[read])
        await agent.reply("Go.")
    """
    with Server() as server:
        server.queue(*(ToolCalls(("read", {"page": page})) for page in range(6)))
        assert lab.run(lab.task(code), "model=openai/m", *server.overrides()).scored == 1
    results = [[each["content"] for each in request.body["messages"][2::2]] for request in server.requests()]
    pages = [f"Page {page}" for page in range(6)]
    assert results == [["Forgotten.", *pages[1:turn]] if turn > edits_in else pages[:turn] for turn in range(7)]


@pytest.mark.sandbox
def test_a_sandboxes_run_is_a_tool(lab):
    code = """
    @task
    async def code(params, episode):
        async with episode.sandbox() as box:
            await episode.agent("coder", tools=[box.run]).reply("Go.")
            return {"written": await box.read("a")}
    """
    with Server() as server:
        server.queue(ToolCalls(("run", {"command": "echo hi | tee a", "timeout": None})))
        lab.run(lab.task(code), "model=openai/m", *server.overrides())
    assert lab.one("SELECT error, metrics.written FROM episodes") == (None, "hi\n")
    result = json.loads(server.requests()[1].body["messages"][-1]["content"])
    assert result == {"exit_code": 0, "stdout": "hi\n", "stderr": ""}
