"""Knows the asyncio tasks of one episode: whether they have come to rest, and what they are waiting for."""

import asyncio
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any
from zlib import crc32

from episweep.sweep.imports import is_library

# Callbacks pass between tasks unseen: each nested `gather` or `shield` takes one more turn of the loop.
_QUIET_TURNS = 5
# A task that spins on `sleep(0)` never comes to rest.
_MOST_TURNS = 200
_ASYNCIO = str(Path(asyncio.__file__).parent)
_PACKAGE = f"{Path(__file__).parents[1]}/"
_OWN = (str(Path(__file__).parent), str(Path(__file__).parents[1] / "authoring"))
_BETWEEN_TASKS = ("locks.py", "queues.py", "taskgroups.py", "tasks.py")
_FINITE = ("threads.py", "subprocess.py", "base_subprocess.py")


class Wait(IntEnum):
    INSIDE = 0  # for Episweep, or for another task of the episode
    UNKNOWN = 1  # for something that may never come, such as a socket
    WORK = 2  # for a thread, a process, or a lock that other episodes hold


class ThreadResult(asyncio.Future[Any]):
    """What a task awaits in place of the future of its `work` in a thread."""

    def __init__(self, work: "asyncio.Future[Any]") -> None:
        super().__init__()
        self.work = work

    def take_outcome(self) -> None:
        if self.done() or self.work.cancelled():
            self.cancel()
        elif error := self.work.exception():
            self.set_exception(error)
        else:
            self.set_result(self.work.result())


class Branch(asyncio.Task[Any]):
    """A task that an episode starts. Its hash is not its address, so the sets of `asyncio.wait` keep their order."""

    def __init__(self, coroutine: Any, owner: "EpisodeTasks", **options: Any) -> None:
        owner.branches += 1
        self._hash = crc32(f"{owner.episode} {owner.branches}".encode())
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._hash


# Given a lock and the globals of the code that waits for it, says whether another episode may yet release it.
IsLent = Callable[[Any, Iterable[Any]], bool]


@cache
def is_third_party(file: str) -> bool:
    """Whether a file is a library's. The built-in studies count as task code, also where Episweep is installed."""
    return is_library(file) and not file.startswith(_PACKAGE)


def is_asyncio(file: str) -> bool:
    return file.startswith(_ASYNCIO)


class EpisodeTasks:
    """`resumptions` counts how often any of the `alive` tasks has run. `mark` stands for them in the crash log.

    `timers` gives whatever takes the timers that they set, for as long as the episode lasts.
    """

    __slots__ = ("alive", "branches", "episode", "mark", "resumptions", "timers")

    def __init__(self, episode: str, mark: bytes) -> None:
        self.episode, self.mark = episode, mark
        self.alive: set[asyncio.Task[Any]] = set()
        self.resumptions = self.branches = 0
        self.timers: Callable[[], Any] | None = None

    async def settle(self) -> None:
        """Return once every task has done all that it can do without news from outside."""
        seen, quiet = self.resumptions, 0
        for _ in range(_MOST_TURNS):
            await asyncio.sleep(0)
            seen, quiet = self.resumptions, quiet + 1 if seen == self.resumptions else 0
            if quiet == _QUIET_TURNS:
                return

    def waits_for(self, is_lent: IsLent | None) -> Wait:
        return max((_wait_of(task, is_lent) for task in self.alive), default=Wait.INSIDE)


def _wait_of(task: "asyncio.Task[Any]", is_lent: IsLent | None) -> Wait:
    frames: list[FrameType] = []
    coroutine = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await  # type: ignore[union-attr]
    files, future = [frame.f_code.co_filename for frame in frames], getattr(task, "_fut_waiter", None)
    if isinstance(future, ThreadResult):
        return Wait.INSIDE if future.work.done() else Wait.WORK
    if not files or files[-1].startswith(_OWN) or isinstance(future, asyncio.Task) or hasattr(future, "_children"):
        return Wait.INSIDE
    if not is_asyncio(files[-1]):
        return Wait.UNKNOWN
    name, caller = Path(files[-1]).name, next((file for file in reversed(files) if not is_asyncio(file)), "")
    if name in _FINITE:
        return Wait.WORK
    if is_lent and isinstance(lock := frames[-1].f_locals.get("self"), asyncio.Lock | asyncio.Semaphore):
        scopes = (frame.f_globals for frame in frames if not is_third_party(frame.f_code.co_filename))
        if is_lent(lock, (value for scope in scopes for value in list(scope.values()))):
            return Wait.WORK
    # Libraries wait for sockets through events and queues too.
    return Wait.INSIDE if name in _BETWEEN_TASKS and not is_third_party(caller) else Wait.UNKNOWN
