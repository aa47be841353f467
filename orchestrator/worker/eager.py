"""Writes a request's body at once on Python 3.11, as aiohttp does by itself from 3.12 on.

There it makes a task for each body, which nearly always ends without waiting, and costs a twentieth of a call.
"""

import asyncio
from collections.abc import Coroutine, Generator
from typing import Any


def writes_body(coroutine: Any) -> bool:
    return getattr(coroutine, "__qualname__", None) == "ClientRequest.write_bytes"


def start(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Future[None]":
    """Run a coroutine until it first waits, and give it a task only if it does."""
    try:
        awaited = coroutine.send(None)
    except StopIteration:
        (done := loop.create_future()).set_result(None)
        return done
    return asyncio.Task(_WaitingCoroutine(coroutine, awaited), loop=loop)


class _WaitingCoroutine(Coroutine[Any, Any, None]):
    """A coroutine that already waits for something, which its task has yet to learn."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], awaited: Any) -> None:
        self._coroutine, self._untold = coroutine, [awaited]

    def send(self, value: Any) -> Any:
        return self._untold.pop() if self._untold else self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self._untold.clear()
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._coroutine.__await__()
