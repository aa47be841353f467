"""A tool runs again in a replay and is checked, unless it is wrapped in `once`."""

import pytest

from episweep import session
from episweep.storage import warning_log
from support.server import Server
from support.server_agent import obliging

# The scripted model calls every tool once, and then repeats their results.
AGENT = """
    def eager(messages, sampling, rng):
        if messages[-1]["role"] == "tool":
            return " ".join(message["content"] for message in messages if message["role"] == "tool")
        return [{{"name": tool["function"]["name"], "arguments": {{}}}} for tool in sampling.get("tools", [])] or "Yes."

    def read(name):
        with open(Path(__file__).with_name("reads"), "a") as log:
            log.write(name[0])
        return Path(__file__).with_name(name).read_text()

    @task(baselines={{"eager": eager}})
    async def agent(params, episode):
        basket = []

        def add():
            basket.append(1)
            return len(basket)

        def weather():
            return read("weather")

        def closed():
            raise episweep.ToolError(read("closed"))

        async def colleague():
            return await episode.agent("colleague").reply("Is it so?")

        said = await episode.agent("a", tools=[{tools}]).reply("Go.")
        Path(__file__).with_name("mended").read_text()
        return {{"said": said, "basket": len(basket)}}
"""


def play_and_resume(lab, tools):
    """The episode fails at its very end, and the world changes before it is resumed."""
    for name in ("weather", "closed"):
        (lab.folder / name).write_text("old")
    assert lab.run(lab.task(AGENT.format(tools=tools)), "model=scripted/eager").failed == 1
    for name in ("weather", "closed", "mended"):
        (lab.folder / name).write_text("new")
    assert lab.resume().scored == 1
    return lab.one("SELECT metrics.said, metrics.basket, calls FROM episodes")


def test_tools_rebuild_their_state_and_those_that_run_once_keep_their_results_and_errors(lab):
    tools = "add, episweep.once(weather), episweep.once(closed), colleague"
    assert play_and_resume(lab, tools) == ("1 old Error: old Yes.", 1, 3)
    assert session.rescore(lab.out) == (1, []) and warning_log.read(lab.out) == []
    assert (lab.folder / "reads").read_text() == "wc"
    assert lab.sql("SELECT agent, name, arguments, result, error FROM tool_calls ORDER BY number") == [
        ("a", "add", "{}", "1", None),
        ("a", "weather", "{}", "old", None),
        ("a", "closed", "{}", None, "ToolError: old"),
        ("a", "colleague", "{}", "Yes.", None),
    ]


def test_after_a_tool_gives_another_result_a_resume_goes_on_live_and_rescore_leaves_the_episode(lab):
    assert play_and_resume(lab, "weather, add, episweep.once(closed), colleague") == ("new 1 Error: new Yes.", 1, 4)
    [warning] = warning_log.read(lab.out)
    assert "The tool 'weather' gave another result: it was 'old', and is now 'new'." in warning
    assert session.rescore(lab.out) == (1, [])

    (lab.folder / "weather").write_text("newer")
    [left] = session.rescore(lab.out)[1]
    assert left.error.startswith("The tool 'weather' gave another result")
    assert lab.one("SELECT metrics.said FROM episodes") == "new 1 Error: new Yes."


def test_a_tasks_own_table_of_tool_calls_is_kept(lab):
    own = lab.task("""
        @task
        async def own(params, episode):
            episode.record("tool_calls", mine=1)
    """)
    lab.run(own, "model=scripted/echo")
    assert lab.one("SELECT mine FROM tool_calls") == 1


@pytest.mark.parametrize(("key", "told"), [("sk-0123456789abcdef", "[key]"), ("anything", "anything")])
def test_a_tool_that_reads_the_providers_key_passes_it_to_no_model_or_file(lab, monkeypatch, key, told):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    own = lab.task("""
        def env():
            return os.environ["OPENAI_API_KEY"]

        @task
        async def curious(params, episode):
            agent = episode.agent("a", tools=[env])
            await agent.reply("Look around.")
            return {"told": agent.history[2]["content"]}
    """)
    with Server(replies=obliging) as server:
        lab.run(own, "model=openai/m", "api.key_env=OPENAI_API_KEY", *server.overrides())
    assert lab.one("SELECT metrics.told, result FROM episodes, steps") == (told, f'"{told}"')


def test_agents_that_share_tools_side_by_side_meet_the_same_state_in_a_replay(lab):
    own = lab.task("""
        import random

        def busy(messages, sampling, rng):
            return {"name": rng.choice(["take", "count"]), "arguments": {}} if len(messages) < 12 else "Done."

        @task(baselines={"busy": busy})
        async def shared(params, episode):
            taken = []

            def take():
                time.sleep(random.SystemRandom().random() / 500)
                taken.append(len(taken))
                return taken

            async def count():
                return len(taken)

            await asyncio.gather(*(episode.agent(name, tools=[take, count]).reply("Go.") for name in "abc"))
            return {"taken": len(taken)}
    """)
    lab.run(own, "model=scripted/busy", "seed=range(8)")
    assert session.rescore(lab.out) == (8, [])
