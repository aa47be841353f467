"""Tells an episode what has happened outside it, one thing at a time and in the order of the journal.

The episode comes to rest between any two. So its branches interleave by that order alone, which a replay can repeat.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from episweep.providers.wire import Answer
from episweep.storage.records import Stepped
from episweep.worker.protocol import Copied, Recorded, Report
from episweep.worker.waits import EpisodeTasks


class JournalLink(NamedTuple):
    """The ways to the journal. `commit` calls back once the row is on disk, in its turn among the replies."""

    post: Callable[[Report], None]
    commit: Callable[[Stepped | Copied, Callable[[], None]], None]


class Inbox:
    """`timers` counts the timers and threads that may yet end. If `kept` is a list, it gets a copy of the record."""

    __slots__ = ("_journal", "_pump", "_queue", "has_rows", "is_closed", "kept", "tasks", "timers")

    def __init__(self, tasks: EpisodeTasks, journal: JournalLink) -> None:
        self.tasks, self._journal = tasks, journal
        self.timers = 0
        self.has_rows = self.is_closed = False
        self.kept: list[Recorded] | None = None
        self._queue: deque[Callable[[], Any]] | None = None
        self._pump: asyncio.Task[None] | None = None

    @property
    def is_sequential(self) -> bool:
        """Whether the episode waits for one thing only, so that there is no order to keep."""
        return len(self.tasks.alive) < 2 and not self.timers and self._queue is None

    def put_reply(self, key: str, agent: str, answer: Answer, deliver: Callable[[Answer], None]) -> None:
        """Take an answer that is in the journal."""
        if self.kept is not None:
            self.kept.append(Recorded(key, answer, agent=agent))
        if self.is_sequential:
            deliver(answer)
        else:
            self._put(partial(deliver, answer))

    def put_row(self, row: Stepped | Copied, deliver: Callable[[], Any]) -> None:
        """Record something that has happened on the worker, and then let the episode see it."""
        if self.is_sequential:
            # Reports keep their order, so the row is in the journal before any call that depends on it is admitted.
            self.note(row)
            deliver()
        elif not self.is_closed:
            self._journal.commit(row, partial(self._put_committed, row, deliver))

    def note(self, row: Stepped | Copied) -> None:
        """Record something that the episode is not waiting for."""
        if not self.is_closed:
            self._keep(row)
            self._journal.post(row)

    def _put_committed(self, row: Stepped | Copied, deliver: Callable[[], Any]) -> None:
        self._keep(row)
        self._put(deliver)

    def _keep(self, row: Stepped | Copied) -> None:
        self.has_rows |= isinstance(row, Stepped)
        if self.kept is not None:
            self.kept.append(Recorded.of_step(row) if isinstance(row, Stepped) else row.as_own())

    def _put(self, deliver: Callable[[], Any]) -> None:
        if self._queue is None:
            self._queue = deque()
            self._pump = asyncio.Task(self._deliver_all(self._queue))
        self._queue.append(deliver)

    async def _deliver_all(self, queue: deque[Callable[[], Any]]) -> None:
        while queue and not self.is_closed:
            await self.tasks.settle()
            queue.popleft()()
        self._queue = self._pump = None
