"""Makes an episode's timeouts and sleeps part of its record, so that a replay does not depend on the clock.

A timeout that fired fires again at its place in the record, and one that did not is not started before the record is
used up. A sleep takes its time again, since it may wait for something real, and then waits for its place.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from episweep.storage.records import Stepped
from episweep.storage.step_kinds import SLEEP, TIMEOUT
from episweep.worker.inbox import Inbox
from episweep.worker.replay import Claim, Replay
from episweep.worker.waits import is_asyncio, is_library

# A loop that polls would fill the record.
_MOST_FROM_ONE_FUNCTION = 1000
Schedule = Callable[..., asyncio.TimerHandle]


def intercept(loop: asyncio.AbstractEventLoop, current: Callable[[], "Timers | None"]) -> None:
    """Hand the timers that episodes set on this loop to their `Timers`. asyncio has no hook for this."""
    call_at, call_later, is_inside = loop.call_at, loop.call_later, False

    def schedule(when: float, callback: Callable[..., Any], *args: Any) -> asyncio.TimerHandle:
        # Either of the loop's two methods may be written in terms of the other.
        nonlocal is_inside
        is_inside = True
        try:
            return call_at(when, callback, *args)
        finally:
            is_inside = False

    def at(when: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        if (timers := current()) and not is_inside:
            return timers.add(schedule, when, partial((context or copy_context()).run, callback, *args))
        return call_at(when, callback, *args, context=context)

    def later(delay: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        if current() and not is_inside:
            return at(loop.time() + delay, callback, *args, context=context)
        return call_later(delay, callback, *args, context=context)

    loop.call_at, loop.call_later = at, later  # type: ignore[method-assign, assignment]


class Timers:
    """One episode's timers. Each is known by the function that set it, and its number among that function's."""

    def __init__(self, inbox: Inbox, replay: Replay | None) -> None:
        self.inbox, self.replay = inbox, replay
        self.pending: dict[_Timer, None] = {}
        self._counts: Counter[str] = Counter()

    @property
    def has_timeout(self) -> bool:
        return any(timer.row.kind == TIMEOUT for timer in self.pending)

    def add(self, schedule: Schedule, when: float, callback: Callable[[], Any]) -> Any:
        frame, kind = sys._getframe(1), TIMEOUT
        while (is_asyncio(file := frame.f_code.co_filename) or file == __file__) and frame.f_back:
            frame, kind = frame.f_back, SLEEP if frame.f_code is asyncio.sleep.__code__ else kind
        name = frame.f_code.co_qualname
        self._counts[place := f"{kind} {name}"] += 1
        # A library sets timers as its connections need them, which is not the same each time.
        if is_library(file) or (kind == SLEEP and self._counts[place] > _MOST_FROM_ONE_FUNCTION):
            handle = schedule(when, callback)
            if self.replay:
                self.replay.watch(handle, is_sleep=kind == SLEEP)
            return handle
        row = Stepped(self.inbox.tasks.episode, f"{place}.{self._counts[place]}", name, None, kind)
        return _Timer(self, row, schedule, when, callback)

    def close(self) -> None:
        """The episode is over, but a task that it started may serve others, and still need its timers."""
        for timer in list(self.pending):
            timer.run_unrecorded()


class _Timer:
    """Stands in for asyncio's `TimerHandle`."""

    def __init__(self, owner: Timers, row: Stepped, schedule: Schedule, when: float, callback: Callable[[], Any]):
        self.row, self._owner, self._schedule, self._when, self._callback = row, owner, schedule, when, callback
        self._loop = asyncio.get_running_loop()
        self._delay, self._work = when - self._loop.time(), ExitStack()
        self._handle: asyncio.TimerHandle | None = None
        self._fired: asyncio.Future[None] = self._loop.create_future()
        owner.pending[self] = None
        owner.inbox.timers += 1
        if not (replay := owner.replay):
            self._start()
        elif row.kind == TIMEOUT:
            replay.claim(row.key, Claim(TIMEOUT, row.name, self._fired, self._fire, self._start))
        else:
            self._sleep_again(replay)

    def _start(self) -> None:
        self._handle = self._schedule(self._loop.time() + self._delay, self._record)
        if self._owner.replay:
            self._owner.replay.watch(self._handle, is_sleep=False)

    def _sleep_again(self, replay: Replay) -> None:
        if replay.find(self.row.key):
            self._work.enter_context(replay.working())
        self._handle = self._schedule(self._when, self._wake, replay)
        replay.watch(self._handle, is_sleep=True)

    def _wake(self, replay: Replay) -> None:
        self._work.close()
        replay.claim(self.row.key, Claim(SLEEP, self.row.name, self._fired, self._fire, self._record))

    def _record(self) -> None:
        inbox = self._owner.inbox
        if self.row.kind == SLEEP and inbox.timers == 1 and len(inbox.tasks.alive) < 2:
            self._fire()  # Nothing else is going on, so there is no order to keep.
        else:
            inbox.put_row(self.row, self._fire)

    def _fire(self, _: object = None) -> None:
        if not self._fired.done():
            self._fired.set_result(None)
            self._forget()
            self._callback()

    def run_unrecorded(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle = self._schedule(self._when, self._fire)

    def _forget(self) -> None:
        with suppress(KeyError):
            del self._owner.pending[self]
            self._owner.inbox.timers -= 1

    def cancel(self) -> None:
        self._fired.cancel()
        self._work.close()
        self._forget()
        if self._handle:
            self._handle.cancel()

    def cancelled(self) -> bool:
        return self._fired.cancelled()

    def when(self) -> float:
        return self._when
