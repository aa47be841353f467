"""Runs a task's blocking work in threads: its steps, its tools, and the loading of shared objects."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Hashable
from contextlib import nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any

from episweep.worker.crashes import CrashLog

_AT_ONCE, _MOST_THREADS = 64, 4096
_IDLE_SECONDS = 5.0


class Threads:
    """One worker's threads. A `place` names the episode and its step, in case that kills the process.

    A thread cannot be stopped. One whose work is given up on no longer counts towards the 64 that run at once, and
    does not keep the process from ending.
    """

    def __init__(self, crashes: Callable[[], CrashLog]) -> None:
        self._crashes, self._loop = crashes, asyncio.get_running_loop()
        self._slots, self._suspect_lock = asyncio.Semaphore(_AT_ONCE), asyncio.Lock()
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self.busy = 0
        self._shared: dict[Hashable, asyncio.Future[Any]] = {}

    async def run(self, place: str, function: Callable[..., Any], args: tuple[Any, ...], is_timed: bool) -> Any:
        """Work that `is_timed` gets a thread at once, or other episodes' work could make it time out."""
        is_suspect = self._crashes().is_suspect(place)
        async with self._suspect_lock if is_suspect else nullcontext() if is_timed else self._slots:
            return await self._start(place, contextvars.copy_context(), function, args)

    def shared(self, place: str, key: Hashable, load: Callable[[], Any]) -> Awaitable[Any]:
        """A load belongs to no episode. One that failed is tried again by the next episode that asks."""
        loading = self._shared.get(key)
        if not loading or (loading.done() and (loading.cancelled() or loading.exception())):
            loading = self._shared[key] = self._start(place, contextvars.Context(), load, ())
        return asyncio.shield(loading)

    def shared_objects(self) -> list[Any]:
        return [each.result() for each in self._shared.values() if each.done() and not each.exception()]

    def _start(
        self, place: str, context: contextvars.Context, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> "asyncio.Future[Any]":
        if self.busy >= _MOST_THREADS:
            raise RuntimeError(
                f"{_MOST_THREADS:,} steps are running, or were given up on and still hang. "
                "Lower concurrency, or give the work inside them a timeout of its own."
            )
        future: asyncio.Future[Any] = self._loop.create_future()

        def job() -> None:
            result, error = None, None
            try:
                with self._crashes().marking_step(place):
                    result = context.run(function, *args)
            except StopIteration as stop:
                # An asyncio future cannot hold this: before Python 3.12, whoever awaits it would wait for ever.
                error = RuntimeError("The function raised StopIteration.")
                error.__cause__ = stop
            except BaseException as raised:
                error = raised  # type: ignore[assignment]
            self._idle.release()
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._finish, future, result, error)

        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="step", daemon=True).start()
        self._jobs.put(job)
        self.busy += 1
        return future

    def _finish(self, future: "asyncio.Future[Any]", result: Any, error: BaseException | None) -> None:
        self.busy -= 1
        if future.done():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except Empty:
                if self._idle.acquire(blocking=False):
                    return
