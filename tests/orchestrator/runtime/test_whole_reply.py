"""Reasoning, log-probabilities and tool calls reach the task, the tables and the provider, and nobody else."""

import json

import pytest

from support.server import Canned, Server, ToolCalls
from support.server_shapes import assistant_turns, prompt_blocks

THINKERS = [
    "openai/gpt-6.1-sol",
    "anthropic/claude-sonnet-5-5",
    "gemini/gemini-3.8-flash",
    "openrouter/google/gemini-3.8-flash",
]
LOOP = """
    TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]

    @task
    async def loop(params, episode):
        agent, history = episode.agent("a", tools=TOOLS), [{"role": "user", "content": "Look twice."}]
        while (reply := await agent.complete(history)).tool_calls:
            history.append(reply.message)
            history += [{"role": "tool", "tool_call_id": call["id"], "content": "A cat."} for call in reply.tool_calls]
            if os.environ.get("CRASH") and len(history) > 4:
                raise RuntimeError("Cut short.")
        return {"messages": len(history), "said": reply.text}
"""


def look_twice(body):
    return ToolCalls(("look", {}), ("look", {"again": True})) if assistant_turns(body) < 2 else "Two cats."


@pytest.mark.parametrize("batch", [False, True], ids=["calls", "batches"])
@pytest.mark.parametrize("model", THINKERS)
def test_a_tool_loop_sends_its_signed_reasoning_back_also_after_a_resume(lab, monkeypatch, model, batch):
    if batch and model.startswith("openrouter/"):
        pytest.skip("OpenRouter's batches are not supported")
    with Server(replies=look_twice) as server:
        monkeypatch.setenv("CRASH", "1")
        assert lab.run(lab.task(LOOP), f"model={model}", f"api.batch={batch}", *server.overrides()).failed == 1
        monkeypatch.delenv("CRASH")
        assert lab.resume().scored == 1
    assert (server.refusals(), server.ledger()["billed"]) == ([], 3)
    assert lab.one("SELECT metrics.messages, metrics.said FROM episodes") == (7, "Two cats.")
    assert lab.one("SELECT count(signed_reasoning) FROM calls WHERE tool_calls IS NOT NULL") == 2
    assert lab.one("SELECT sum(cost_usd) FROM calls") == pytest.approx(server.ledger()["usd"])


def test_an_openai_batch_holds_one_wire_format_under_the_models_real_name(lab):
    own = lab.task("""
        TOOLS = [{"type": "function", "function": {"name": "look"}}]

        @task
        async def both(params, episode):
            await asyncio.gather(episode.agent("a", tools=TOOLS).reply("Hi"), episode.agent("b").reply("Hi"))
    """)
    with Server() as server:
        models = "model=openai/gpt-6-luna,openai/responses/gpt-6.1-sol"
        assert lab.run(own, models, "api.batch=true", *server.overrides()).scored == 2
    sent = sorted((request.body["model"], "input" in request.body) for request in server.requests())
    assert sent == [("gpt-6-luna", False), ("gpt-6-luna", True), ("gpt-6.1-sol", True), ("gpt-6.1-sol", True)]


@pytest.mark.parametrize("listener", ["anthropic/claude-sonnet-5-5", "gemini/gemini-3.8-flash", "openai/m"])
def test_a_history_that_goes_to_another_agent_leaves_its_thoughts_behind(lab, listener):
    own = lab.task("""
        @task
        async def overhear(params, episode):
            speaker, judge = episode.agent("speaker", reasoning_effort="low"), episode.agent("judge")
            await speaker.reply("One.")
            await speaker.reply("Two.")
            await judge.complete([*speaker.history, {"role": "user", "content": f"Judge {speaker.history}"}])
    """)
    with Server() as server:
        settings = "model=anthropic/claude-sonnet-5-5", f"roles.judge={listener}"
        assert lab.run(own, *settings, *server.overrides()).scored == 1
    first, second, judged = server.requests()
    assert first.thought in json.dumps(second.body)
    assert "thought" not in json.dumps(judged.body) and "signature" not in json.dumps(judged.body)
    assert lab.one("SELECT count(messages_json) FROM calls") == 0


@pytest.mark.parametrize("style", ["think", "reasoning", "reasoning_content"])
def test_thoughts_are_stored_and_replayed_and_never_passed_on(lab, monkeypatch, style):
    own = lab.task("""
        @task
        async def haggle(params, episode):
            reply = await episode.agent("seller", logprobs=True).complete([{"role": "user", "content": "Price?"}])
            await episode.agent("buyer").reply(reply.text)
            episode.record("seen", reasoning=reply.reasoning, tokens=[entry["token"] for entry in reply.logprobs])
            assert not os.environ.get("CRASH")
    """)
    with Server(thinking=5, thoughts=style, replies=lambda _: "I ask 1200.") as server:
        monkeypatch.setenv("CRASH", "1")
        lab.run(own, "model=m", *server.overrides())
        monkeypatch.delenv("CRASH")
        assert lab.resume().scored == 1
    seller, buyer = server.requests()
    assert buyer.body["messages"] == [{"role": "user", "content": "I ask 1200."}]
    reasoning, logprobs = lab.one("SELECT reasoning, logprobs FROM calls WHERE agent = 'seller'")
    assert lab.one("SELECT reasoning, tokens FROM seen") == (seller.thought, [e["token"] for e in json.loads(logprobs)])
    assert reasoning == seller.thought


def test_an_unanswered_tool_call_stays_in_the_history_and_out_of_the_next_request(lab):
    own = lab.task("""
        @task
        async def ignore(params, episode):
            agent = episode.agent("a", tools=[{"type": "function", "function": {"name": "look"}}])
            await agent.reply("One.")
            await agent.reply("Two.")
            return {"kept": agent.history[1]["tool_calls"][0]["function"]["name"]}
    """)
    with Server() as server:
        server.queue(ToolCalls(("look", {})))
        lab.run(own, "model=anthropic/claude-sonnet-5-5", *server.overrides())
    assert (server.refusals(), lab.one("SELECT metrics.kept FROM episodes")) == ([], "look")


@pytest.mark.parametrize("batch", [False, True], ids=["calls", "batches"])
def test_reasoning_that_the_provider_will_not_take_back_is_left_out_with_a_warning(lab, capsys, batch):
    def replies(body):
        refusal = "messages.1.content.0: Invalid `signature` in `thinking` block"
        return Canned.error(400, "invalid_request_error", refusal) if "signature" in json.dumps(body) else None

    with Server(replies=replies) as server:
        settings = "model=anthropic/claude-sonnet-5-5", "task.turns=3", f"api.batch={batch}"
        assert lab.run(lab.talk, *settings, *server.overrides()).scored == 1
    assert lab.sql("SELECT cause, cost_usd FROM calls WHERE status != 'ok'") == [("signature", 0)]
    assert "would not take its signed reasoning back" in capsys.readouterr().err


@pytest.mark.parametrize("route", [["model=anthropic/m"], ["model=gemini/m"]])
def test_the_recorded_prompt_is_what_was_sent_after_an_empty_reply(lab, route):
    with Server() as server:
        server.queue("")
        assert lab.run(lab.talk, *route, "task.turns=3", *server.overrides()).scored == 1
    stored = [
        [(m["role"], m["content"]) for m in row] for (row,) in lab.sql("SELECT messages FROM calls ORDER BY number")
    ]
    assert stored == [[block[:2] for block in prompt_blocks(request.body)] for request in server.requests()]
    assert server.refusals() == []


@pytest.mark.parametrize("batch", [False, True], ids=["calls", "batches"])
@pytest.mark.parametrize("model", ["openai/m", "openai/responses/m", "anthropic/m", "gemini/m"])
def test_a_schema_keeps_the_order_of_its_properties(lab, model, batch):
    own = lab.task("""
        SCHEMA = {"type": "object", "properties": {"reasoning": {"type": "string"}, "answer": {"type": "string"}}}

        @task
        async def ordered(params, episode):
            form = {"type": "json_schema", "json_schema": {"name": "v", "schema": SCHEMA}}
            await episode.agent("a", response_format=form).reply("Half a pair: \\ud83d")
    """)
    with Server() as server:
        assert lab.run(own, f"model={model}", f"api.batch={batch}", *server.overrides()).scored == 1
    for sent in (json.dumps(server.requests()[0].body), lab.one("SELECT sampling FROM calls")):
        assert sent.index('"reasoning"') < sent.index('"answer"')
    assert lab.one("SELECT messages[1].content FROM calls") == "Half a pair: \ufffd"
