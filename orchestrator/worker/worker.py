"""A worker plays thousands of episodes as asyncio tasks. It obeys the core's orders, and gathers reports for it."""

import asyncio
import gc
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextvars import Context
from typing import Any

from episweep.storage.allocator import keep_freed_memory
from episweep.storage.files import raise_file_limit
from episweep.storage.records import Ended
from episweep.worker import state, timers
from episweep.worker.episode import RunningEpisode, WorkerServices
from episweep.worker.inbox import JournalLink
from episweep.worker.protocol import Orders, Report, Start, Warned
from episweep.worker.resources import WorkerResources
from episweep.worker.sender import Sender
from episweep.worker.threads import Threads
from episweep.worker.watchdog import Watchdog

_STANDSTILL_SECONDS = 1.0


class Worker:
    """`notify` is called when a first report is ready for `collect`.

    `warn` is called from another thread, while task code blocks the loop. Without it, the warning is reported later.
    """

    def __init__(
        self,
        notify: Callable[[], Any],
        warn: Callable[[str], None] | None = None,
        play: Callable[[WorkerServices, Start], RunningEpisode] = RunningEpisode,
    ) -> None:
        self._play = play
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.capacity = tune_process()
        self.resources = WorkerResources()
        self._loop = asyncio.get_running_loop()
        self.watchdog = Watchdog(warn or self._warn_later)
        self._sender = Sender(self.resources, self._post, self.capacity)
        threads, journal = Threads(lambda: self.watchdog.crashes), JournalLink(self._post, self._sender.commit)
        self._services = WorkerServices(
            self.resources, threads, self.watchdog, self._sender.ask, journal, self._end, Counter(), self._is_moving
        )
        self._notify, self._moved = notify, (0, 0.0)
        self._reports: list[Report] = []
        self._episodes: dict[str, RunningEpisode] = {}
        self._loop.set_exception_handler(_unless_orphaned)
        timers.intercept(self._loop, self._timers_of_running)
        state.watch_temporary_files()

    def _timers_of_running(self) -> timers.Timers | None:
        running = self.watchdog.running
        return running.timers() if running and running.timers else None

    def _is_moving(self) -> bool:
        """Whether any episode has a call or a step under way, or has run of late."""
        resumptions, now = self.watchdog.resumptions, time.monotonic()
        if self._sender.has_requests or self._services.threads.busy or resumptions != self._moved[0]:
            self._moved = resumptions, now
        return now - self._moved[1] < _STANDSTILL_SECONDS

    @property
    def is_sending(self) -> bool:
        return self._sender.is_sending

    def obey(self, orders: Orders) -> None:
        for cell in orders.cells:
            self.resources.add_cell(cell)
        self._sender.obey(orders)
        for start in orders.starts:
            self._episodes[start.episode] = self._play(self._services, start)
        for id, stored in orders.found:
            if episode := self._episodes.get(id):
                episode.explain(stored)
        for id in orders.aborts:
            if episode := self._episodes.get(id):
                episode.abort("aborted", "")
        for serial in orders.drops:
            self._sender.drop(serial)

    def collect(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def _post(self, report: Report) -> None:
        self._reports.append(report)
        if len(self._reports) == 1:
            # What follows must not run in the context of the episode that happened to report first.
            Context().run(self._notify)

    def _end(self, ended: Ended) -> None:
        del self._episodes[ended.episode]
        self._post(ended)

    def _warn_later(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._post, Warned(text))

    async def close(self) -> None:
        for episode in list(self._episodes.values()):
            episode.abort("aborted", "")
        self._sender.close()
        await asyncio.sleep(0)
        self.watchdog.close()
        await self.resources.close()


def _unless_orphaned(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """An episode that ends can leave tasks and futures that nobody awaits. That is no news."""
    if not any(words in context["message"] for words in ("destroyed but it is pending", "never retrieved")):
        loop.default_exception_handler(context)


def tune_process() -> int:
    """Fit the process to thousands of open calls. Gives how many it can hold."""
    gc.set_threshold(max(100_000, gc.get_threshold()[0]), 10, 20)
    keep_freed_memory()
    soft = raise_file_limit()
    return max(soft - 256, soft // 3)
