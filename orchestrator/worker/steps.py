"""Runs a task's blocking work in threads: its steps, and the loading of shared objects."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from episweep.worker.crashes import CrashLog

_THREADS = 64


class StepRunner:
    """One worker's threads. A `place` names the episode and its step, in case that kills the process."""

    def __init__(self, crashes: Callable[[], CrashLog]) -> None:
        self._crashes = crashes
        self._threads = ThreadPoolExecutor(_THREADS, "step")
        self._suspect_lock = asyncio.Lock()
        self._shared: dict[Hashable, asyncio.Future[Any]] = {}

    async def run(self, place: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        async with self._suspect_lock if self._crashes().is_suspect(place) else nullcontext():
            result = await self._in_thread(place, function, args)
        return await result if inspect.isawaitable(result) else result

    def shared(self, place: str, key: Hashable, load: Callable[[], Any]) -> Awaitable[Any]:
        """A load that failed is tried again by the next episode that asks."""
        loading = self._shared.get(key)
        if not loading or (loading.done() and (loading.cancelled() or loading.exception())):
            loading = self._shared[key] = self._in_thread(place, load, ())
        return asyncio.shield(loading)

    def _in_thread(self, place: str, function: Callable[..., Any], args: tuple[Any, ...]) -> "asyncio.Future[Any]":
        def work() -> Any:
            try:
                with self._crashes().marking_step(place):
                    return function(*args)
            except StopIteration as error:
                # An asyncio future cannot hold this: before Python 3.12, whoever awaits it would wait for ever.
                raise RuntimeError("The function raised StopIteration.") from error

        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
