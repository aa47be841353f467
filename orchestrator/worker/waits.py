"""Knows the asyncio tasks of one episode: whether they have come to rest, and what they are waiting for."""

import asyncio
import sysconfig
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any

# Callbacks pass between tasks unseen: each nested `gather` or `shield` takes one more turn of the loop.
_QUIET_TURNS = 5
# A task that spins on `sleep(0)` never comes to rest.
_MOST_TURNS = 200
_ASYNCIO = str(Path(asyncio.__file__).parent)
_OWN = (str(Path(__file__).parent), str(Path(__file__).parents[1] / "authoring"))
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_BETWEEN_TASKS = ("locks.py", "queues.py", "taskgroups.py", "tasks.py")
_FINITE = ("threads.py", "subprocess.py", "base_subprocess.py")


class Wait(IntEnum):
    INSIDE = 0  # for Episweep, or for another task of the episode
    UNKNOWN = 1  # for something that may never come, such as a socket
    WORK = 2  # for a thread or a process


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) and "/episweep/" not in file


def is_asyncio(file: str) -> bool:
    return file.startswith(_ASYNCIO)


class EpisodeTasks:
    """`resumptions` counts how often any of the `alive` tasks has run. `mark` stands for them in the crash log.

    `timers` gives whatever takes the timers that they set, for as long as the episode lasts.
    """

    __slots__ = ("alive", "episode", "mark", "resumptions", "timers")

    def __init__(self, episode: str, mark: bytes) -> None:
        self.episode, self.mark = episode, mark
        self.alive: set[asyncio.Task[Any]] = set()
        self.resumptions = 0
        self.timers: Callable[[], Any] | None = None

    async def settle(self) -> None:
        """Return once every task has done all that it can do without news from outside."""
        seen, quiet = self.resumptions, 0
        for _ in range(_MOST_TURNS):
            await asyncio.sleep(0)
            seen, quiet = self.resumptions, quiet + 1 if seen == self.resumptions else 0
            if quiet == _QUIET_TURNS:
                return

    def waits_for(self) -> Wait:
        return max(map(_wait_of, self.alive), default=Wait.INSIDE)


def _wait_of(task: "asyncio.Task[Any]") -> Wait:
    files, coroutine = [], task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        files.append(frame.f_code.co_filename)
        coroutine = coroutine.cr_await  # type: ignore[union-attr]
    future = getattr(task, "_fut_waiter", None)
    if not files or files[-1].startswith(_OWN) or isinstance(future, asyncio.Task) or hasattr(future, "_children"):
        return Wait.INSIDE
    if not is_asyncio(files[-1]):
        return Wait.UNKNOWN
    name, caller = Path(files[-1]).name, next((file for file in reversed(files) if not is_asyncio(file)), "")
    if name in _FINITE:
        return Wait.WORK
    # Libraries wait for sockets through events and queues too.
    return Wait.INSIDE if name in _BETWEEN_TASKS and not is_library(caller) else Wait.UNKNOWN
