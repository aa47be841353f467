"""The dialogue that every runner plays: a host and a guest, each with its own history, answer each other in turn."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable

SYSTEMS = {
    "host": "You are the host of a radio programme. Keep the conversation going, in about sixty words a turn.",
    "guest": "You are the guest on a radio programme. Answer the host, in about sixty words a turn.",
}
MAX_TOKENS = 200
Ask = Callable[[list[dict[str, str]]], Awaitable[str]]


def opening(seed: int, topic: int = 0) -> str:
    return f"Open programme {seed}, on topic {topic}."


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
