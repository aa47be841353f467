"""What every runner plays.

In the dialogue, a host and a guest, each with its own history, answer each other in turn. In the tool loop, one agent
reads pages of 4 KB.
"""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from functools import cache

SYSTEMS = {
    "host": "You are the host of a radio programme. Keep the conversation going, in about sixty words a turn.",
    "guest": "You are the guest on a radio programme. Answer the host, in about sixty words a turn.",
}
READER = "You answer questions about an archive. Read its pages with your tool."
MAX_TOKENS, PAGE_CHARACTERS = 200, 4096
Ask = Callable[[list[dict[str, str]]], Awaitable[str]]


def opening(seed: int, topic: int = 0) -> str:
    return f"Open programme {seed}, on topic {topic}."


def request(seed: int, turns: int) -> str:
    """The server finds the number of turns in these words."""
    return f"Read {turns} pages of archive {seed}, and sum them up."


def page(number: int) -> str:
    """A stretch of Python's reference manual. Its heading makes it unlike any other page."""
    archive = _archive()
    start = number * 7919 % (len(archive) - PAGE_CHARACTERS)
    return f"Page {number}\n{archive[start : start + PAGE_CHARACTERS]}"[:PAGE_CHARACTERS]


@cache
def _archive() -> str:
    from pydoc_data.topics import topics

    return " ".join(topics.values()).encode("ascii", "ignore").decode()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("root", help="the server's address, without /v1")
    for name in ("episodes", "turns", "concurrency"):
        parser.add_argument(name, type=int)
    return parser.parse_args()


async def play_all(ask: Ask, size: argparse.Namespace) -> None:
    """The loop of a plain script, which stores nothing."""
    seeds = iter(range(size.episodes))

    async def play_some() -> None:
        for seed in seeds:
            histories, text = [[{"role": "system", "content": system}] for system in SYSTEMS.values()], opening(seed)
            for turn in range(size.turns):
                history = histories[turn % 2]
                history.append({"role": "user", "content": text})
                text = await ask(history)
                history.append({"role": "assistant", "content": text})

    await asyncio.gather(*(play_some() for _ in range(size.concurrency)))
