"""Time limits for requests, counted only while the event loop turns.

A reply that arrived while task code blocked the loop, or while the process was stopped, is paid for. A limit on the
clock would end its request before the reply is read.
"""

import asyncio
from typing import Any

_TICKS, _LONGEST_TICK = 20, 1.0


class Deadlines:
    """Ends requests that have been open for `seconds`. One timer serves them all."""

    def __init__(self, seconds: float) -> None:
        self._tick = min(seconds / _TICKS, _LONGEST_TICK)
        self._ticks_allowed = round(seconds / self._tick)
        self._loop, self._ticks = asyncio.get_running_loop(), 0
        self._open: dict[asyncio.Task[Any], int] = {}
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> "asyncio.Task[Any]":
        """Cancel the current task in due course, unless `stop` comes first."""
        task = asyncio.current_task(self._loop)
        assert task
        self._open[task] = self._ticks + self._ticks_allowed
        self._timer = self._timer or self._loop.call_later(self._tick, self._count)
        return task

    def has_ended(self, task: "asyncio.Task[Any]") -> bool:
        """Whether the task's cancellation came from here alone. If it came from here, it is taken back."""
        return task not in self._open and not task.uncancel()

    def stop(self, task: "asyncio.Task[Any]") -> None:
        self._open.pop(task, None)

    def _count(self) -> None:
        self._ticks += 1
        while self._open and self._open[oldest := next(iter(self._open))] < self._ticks:
            del self._open[oldest]
            oldest.cancel()
        self._timer = self._loop.call_later(self._tick, self._count) if self._open else None
