import asyncio
import copy

import pytest
import uvloop

from episweep.providers.caching import Breakpoints
from episweep.providers.prices import price_of
from support.server import Server
from support.server_client import ask, opened
from support.server_shapes import prompt_blocks

LONG = "Some long brief. " * 400


def say(role, text):
    return {"role": role, "content": text}


async def dialogue(transport, thread, turns, system="Be brief.", size=1200):
    history, answers = [say("system", system)], []
    for turn in range(turns):
        history.append(say("user", f"{thread} {turn} ".ljust(size, ".")))
        before = copy.deepcopy(history)
        answers.append(await transport.send(history, {}, thread))
        assert history == before
        history.append(say("assistant", answers[-1].text))
    return answers


def played(script, model="anthropic/m", **settings):
    """The server, and what the script returned."""

    async def play():
        async with opened(server.url, model, **settings) as transport:
            return await script(transport)

    with Server(cache=True, replies="deterministic", latency=0.002) as server:
        return server, uvloop.run(play())


def input_share(script):
    return played(script)[0].ledger()["input_usd"] / played(script, cache=False)[0].ledger()["input_usd"]


def test_a_long_dialogues_input_costs_under_half_and_its_text_is_unchanged():
    def script(transport):
        return dialogue(transport, "a", 20)

    (cached, answers), (plain, _) = played(script), played(script, cache=False)
    assert cached.ledger()["input_usd"] < 0.5 * plain.ledger()["input_usd"]
    texts = [[[block[:2] for block in prompt_blocks(r.body)] for r in server.requests()] for server in (cached, plain)]
    assert texts[0] == texts[1]
    assert "cache_control" not in repr(plain.requests())
    price = price_of("anthropic/m", {"input": 1, "output": 2})
    assert sum(map(price.cost, answers)) == pytest.approx(cached.ledger()["usd"])
    assert sum(map(price.cache_saving, answers)) == pytest.approx(plain.ledger()["usd"] - cached.ledger()["usd"])


@pytest.mark.parametrize(("turns", "size"), [(1, 8000), (2, 8000), (3, 8000), (6, 50)])
def test_short_episodes_cost_no_more(turns, size):
    def script(transport):
        return asyncio.gather(*(dialogue(transport, str(thread), turns, size=size) for thread in range(6)))

    assert input_share(script) <= 1 + 1e-9


def test_parallel_samples_of_one_prompt_cost_no_more():
    def script(transport):
        return asyncio.gather(*(transport.send([say("system", LONG), say("user", LONG)], {}, "a") for _ in range(10)))

    assert input_share(script) <= 1 + 1e-9


def test_a_system_prompt_that_many_episodes_share_is_cached():
    async def script(transport):
        for thread in range(25):
            await dialogue(transport, str(thread), 1, system=LONG, size=20)

    assert input_share(script) < 0.5


def test_a_history_with_a_changing_last_instruction_is_cached():
    async def script(transport):
        history = []
        for turn in range(20):
            await transport.send([*history, say("user", f"{20 - turn} turns are left.")], {}, "a")
            history += [say("user", f"{turn}".ljust(2000, ".")), say("assistant", "Noted.")]

    assert input_share(script) < 0.5


def test_openrouter_gets_breakpoints_for_claude_alone():
    for name, marked in (("anthropic/claude-x", True), ("meta/llama", False)):
        server, _ = played(lambda transport: dialogue(transport, "a", 5), f"openrouter/{name}")
        assert ("cache_control" in repr(server.requests())) == marked


class Clocked:
    def __init__(self):
        self.now = 0
        self.breakpoints = Breakpoints(lambda: self.now)

    def writes(self, thread, turns, gap=1, billed=True):
        """Whether each request of a thread marks its end."""
        marks = []
        for turn in range(turns):
            self.now += gap
            sent, receipt = self.breakpoints.mark(
                [say("user", f"{thread} {LONG}")] * (turn + 1 if billed else 1), thread
            )
            self.breakpoints.confirm(receipt, billed)
            marks.append("cache_control" in str(sent[-1]))
        return marks


def test_it_learns_how_long_threads_are():
    clocked = Clocked()
    marks = [clocked.writes(str(thread), 5) for thread in range(12)]
    assert marks[0] == [False, False, False, True, True]
    assert marks[-1] == [False, True, True, True, False]


def test_turns_further_apart_than_the_cache_lives_write_nothing():
    assert not any(Clocked().writes("a", 10, gap=400))


def test_retries_are_not_turns():
    assert not any(Clocked().writes("a", 10, billed=False))


@pytest.mark.parametrize("transport", ["native", "litellm"])
def test_openai_gets_one_cache_key_for_each_long_thread(transport):
    async def script(client):
        for thread in "ab":
            await dialogue(client, thread, 6)

    server, _ = played(script, "gpt-4o", transport=transport)
    keys = [request.body.get("prompt_cache_key") for request in server.requests()]
    assert keys[0] is None
    assert keys[3] == keys[4] == keys[5] != keys[11] == keys[10]


def test_openai_threads_that_open_alike_share_a_key_fifteen_at_a_time(monkeypatch):
    monkeypatch.setattr("episweep.providers.caching.monotonic", lambda: 0)

    def script(transport):
        return asyncio.gather(*(dialogue(transport, str(thread), 1, system=LONG) for thread in range(30)))

    assert len({request.body["prompt_cache_key"] for request in played(script, "gpt-4o")[0].requests()}) == 2


def test_other_servers_and_the_off_switch_get_no_cache_key():
    with Server() as server:
        ask(server.url, "org/m", [say("user", LONG)])
        ask(server.url, "gpt-4o", [say("user", LONG)], cache=False)
        assert ["prompt_cache_key" in request.body for request in server.requests()] == [False, False]
