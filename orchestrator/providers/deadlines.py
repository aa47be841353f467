"""Time limits for requests, counted only while the event loop turns.

A reply that arrived while task code blocked the loop, or while the process was stopped, is paid for. A limit on the
clock would end its request before the reply is read.
"""

import asyncio

_TICKS, _LONGEST_TICK = 20, 1.0


class Deadlines:
    """Ends requests that have been open for `seconds`. One timer serves them all."""

    def __init__(self, seconds: float) -> None:
        self._tick = min(seconds / _TICKS, _LONGEST_TICK)
        self._ticks_allowed = round(seconds / self._tick)
        self._ticks = 0
        self._open: dict[asyncio.Timeout, int] = {}
        self._timer: asyncio.TimerHandle | None = None

    def start(self, timeout: asyncio.Timeout) -> None:
        """Let an entered timeout expire in due course, unless `stop` comes first."""
        self._open[timeout] = self._ticks + self._ticks_allowed
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._tick, self._count)

    def stop(self, timeout: asyncio.Timeout) -> None:
        self._open.pop(timeout, None)

    def _count(self) -> None:
        self._ticks += 1
        while self._open and self._open[oldest := next(iter(self._open))] < self._ticks:
            del self._open[oldest]
            oldest.reschedule(0)
        self._timer = asyncio.get_running_loop().call_later(self._tick, self._count) if self._open else None
