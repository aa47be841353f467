"""Knows which episode's code holds the event loop, and speaks up if it does not let go."""

import asyncio
import ctypes
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Generator
from pathlib import Path
from typing import Any

from episweep.sweep.imports import is_library
from episweep.worker.crashes import CrashLog
from episweep.worker.waits import Branch, EpisodeTasks

_LOOK_EVERY, _BLOCKED_AFTER = 0.25, 3.0


class EpisodeOverdue(BaseException):
    """Raised inside task code that has held the event loop for longer than `episode_timeout`."""


class Watchdog:
    """Follows every asyncio task of an episode, and looks at the loop from a thread, from which it calls `warn`."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.crashes = CrashLog()
        self.episode_timeout: float | None = None
        self.running: EpisodeTasks | None = None
        self.resumptions = 0
        self._warn, self._warned = warn, set[str]()
        self._loop_thread, self._closed = threading.get_ident(), threading.Event()
        asyncio.get_running_loop().set_task_factory(self._make_task)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def follow(self, owner: EpisodeTasks, coroutine: Coroutine[Any, Any, Any], **options: Any) -> "asyncio.Task[Any]":
        followed = _Followed(self, coroutine, owner)
        owner.alive.add(
            task := Branch(followed, owner, **options) if owner.alive else asyncio.Task(followed, **options)
        )
        task.add_done_callback(owner.alive.discard)
        return task

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> "asyncio.Future[Any]":
        """A task that an episode's code creates belongs to that episode."""
        if self.running:
            return self.follow(self.running, coroutine, loop=loop, **options)
        return asyncio.Task(coroutine, loop=loop, **options)

    def _watch(self) -> None:
        """Time is counted in looks, so that a process that was stopped and continued blames nobody."""
        seen, seconds = -1, 0.0
        while not self._closed.wait(_LOOK_EVERY):
            if not (running := self.running) or seen != self.resumptions:
                seen, seconds = self.resumptions, 0.0
                continue
            seconds += _LOOK_EVERY
            if seconds == _BLOCKED_AFTER and (place := self._place()) not in self._warned:
                self._warned.add(place)
                self._warn(
                    f"Episode {running.episode} has held up all others for {seconds:g} s, {place}. "
                    "Move blocking work into episode.step or asyncio.to_thread."
                )
            if self.episode_timeout and seconds > self.episode_timeout and self.running is running:
                seconds = 0.0
                thread, error = ctypes.c_ulong(self._loop_thread), ctypes.py_object(EpisodeOverdue)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)

    def _place(self) -> str:
        """The innermost line that the loop is at, preferably outside libraries."""
        stack = traceback.extract_stack(sys._current_frames()[self._loop_thread])
        own = [frame for frame in stack if frame.filename != __file__ and not is_library(frame.filename)]
        frame = (own or stack)[-1]
        return f"in {frame.name} ({Path(frame.filename).name}, line {frame.lineno})"

    def close(self) -> None:
        self._closed.set()
        self.crashes.close()


class _Followed(Coroutine[Any, Any, Any]):
    """A coroutine that tells the watchdog whenever it runs."""

    __slots__ = ("_coroutine", "_owner", "_watchdog")

    def __init__(self, watchdog: Watchdog, coroutine: Coroutine[Any, Any, Any], owner: EpisodeTasks) -> None:
        self._watchdog, self._coroutine, self._owner = watchdog, coroutine, owner

    def send(self, value: Any) -> Any:
        return self._resume(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._coroutine.throw, *error)

    def _resume(self, method: Callable[..., Any], *given: Any) -> Any:
        watchdog = self._watchdog
        watchdog.resumptions += 1
        watchdog.running = owner = self._owner
        owner.resumptions += 1
        watchdog.crashes.mark_loop(owner.mark)
        try:
            return method(*given)
        finally:
            watchdog.running = None
            watchdog.crashes.mark_loop()

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        """Libraries such as anyio inspect a task's coroutine."""
        return getattr(self._coroutine, name)
