"""Makes an episode's timeouts, sleeps and threads part of its record, so that a replay does not depend on the clock.

A timeout that fired fires again at its place in the record, and one that did not is not started before the record is
used up. A sleep takes its time again, since it may wait for something real, and then waits for its place. So does work
in `asyncio.to_thread`.
"""

import asyncio
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from episweep.storage.records import Stepped
from episweep.storage.step_kinds import SLEEP, THREAD, TIMEOUT
from episweep.worker import watchdog
from episweep.worker.inbox import Inbox
from episweep.worker.replay import Claim, Replay
from episweep.worker.waits import ThreadResult, is_asyncio, is_third_party

# A loop that polls would fill the record.
_MOST_FROM_ONE_FUNCTION = 1000
# A heartbeat would make a replay last as long as the episode did. The limit is for one function's recorded sleeps.
_MOST_SECONDS_AGAIN = 60.0
Schedule = Callable[..., asyncio.TimerHandle]


def intercept(loop: asyncio.AbstractEventLoop, current: Callable[[], "Timers | None"]) -> None:
    """Hand the timers and threads that episodes start on this loop to their `Timers`. asyncio has no hook for this."""
    call_at, call_later, run_in_executor, is_inside = loop.call_at, loop.call_later, loop.run_in_executor, False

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

    def in_executor(executor: Any, func: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
        work = run_in_executor(executor, func, *args)
        return timers.add_thread(work) if (timers := current()) else work

    loop.call_at, loop.call_later, loop.run_in_executor = at, later, in_executor  # type: ignore[method-assign, assignment]


class Timers:
    """One episode's timers. Each is known by the function that set it, and its number among that function's."""

    def __init__(self, inbox: Inbox, replay: Replay | None) -> None:
        self.inbox, self.replay = inbox, replay
        self.pending: dict[_Event, None] = {}
        self._counts: Counter[str] = Counter()
        self._slept: dict[str, float] = defaultdict(float)

    @property
    def has_timeout(self) -> bool:
        return any(timer.row.kind == TIMEOUT for timer in self.pending)

    def add(self, schedule: Schedule, when: float, callback: Callable[[], Any]) -> Any:
        row, is_recorded = self._row(TIMEOUT)
        if is_recorded:
            return _Timer(self, row, schedule, when, callback)
        handle = schedule(when, callback)
        if self.replay:
            self.replay.watch(handle, is_sleep=row.kind == SLEEP)
        return handle

    def add_thread(self, work: "asyncio.Future[Any]") -> "asyncio.Future[Any]":
        row, is_recorded = self._row(THREAD)
        return _Thread(self, row, work).result if is_recorded else work

    def _row(self, kind: str) -> tuple[Stepped, bool]:
        """The row for what the calling code starts, and whether it belongs in the record."""
        frame = sys._getframe(1)
        while (is_asyncio(file := frame.f_code.co_filename) or file == __file__) and frame.f_back:
            frame, kind = frame.f_back, SLEEP if frame.f_code is asyncio.sleep.__code__ else kind
        # A coroutine of asyncio's that is a task of its own has no caller but the watchdog. Names are stored.
        name = "asyncio" if file == watchdog.__file__ else frame.f_code.co_qualname
        self._counts[place := f"{kind} {name}"] += 1
        row = Stepped(self.inbox.tasks.episode, f"{place}.{self._counts[place]}", name, None, kind)
        # A library sets timers as its connections need them, which is not the same each time.
        return row, not is_third_party(file) and (kind == TIMEOUT or self._counts[place] <= _MOST_FROM_ONE_FUNCTION)

    def shorten(self, name: str, seconds: float) -> float:
        """How long a recorded sleep of this function takes in the replay."""
        seconds = min(seconds, _MOST_SECONDS_AGAIN - self._slept[name])
        self._slept[name] += seconds
        return seconds

    def close(self) -> None:
        """The episode is over, but a task that it started may serve others, and still need its timers."""
        for timer in list(self.pending):
            timer.run_unrecorded()


class _Event:
    """The end of a wait, which the episode sees at its place in the record."""

    def __init__(self, owner: Timers, row: Stepped, callback: Callable[[], Any]) -> None:
        self.row, self._owner, self._callback = row, owner, callback
        self._loop = asyncio.get_running_loop()
        self._fired: asyncio.Future[None] = self._loop.create_future()
        owner.pending[self] = None
        owner.inbox.timers += 1

    def _arrive(self, _: object = None) -> None:
        if replay := self._owner.replay:
            replay.claim(self.row.key, Claim(self.row.kind, self.row.name, self._fired, self._fire, self._record))
        elif not self._fired.done():
            self._record()

    def _record(self) -> None:
        inbox = self._owner.inbox
        if self.row.kind != TIMEOUT and inbox.timers == 1 and len(inbox.tasks.alive) < 2:
            self._fire()  # Nothing else is going on, so there is no order to keep.
        else:
            inbox.put_row(self.row, self._fire)

    def _fire(self, _: object = None) -> None:
        if not self._fired.done():
            self._fired.set_result(None)
            self._forget()
            self._callback()

    def _forget(self) -> None:
        with suppress(KeyError):
            del self._owner.pending[self]
            self._owner.inbox.timers -= 1

    def run_unrecorded(self) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        self._fired.cancel()
        self._forget()


class _Thread(_Event):
    """Holds back the outcome of `work`, and passes it on to `result` in its turn."""

    def __init__(self, owner: Timers, row: Stepped, work: "asyncio.Future[Any]") -> None:
        self.result = ThreadResult(work)
        super().__init__(owner, row, self.result.take_outcome)
        work.add_done_callback(self._arrive)
        self.result.add_done_callback(self._give_up)

    def _give_up(self, _: object) -> None:
        self.cancel()
        self.result.work.cancel()

    def run_unrecorded(self) -> None:
        self.result.work.add_done_callback(self._fire)


class _Timer(_Event):
    """Stands in for asyncio's `TimerHandle`."""

    def __init__(self, owner: Timers, row: Stepped, schedule: Schedule, when: float, callback: Callable[[], Any]):
        super().__init__(owner, row, callback)
        self._schedule, self._when = schedule, when
        self._delay, self._work = when - self._loop.time(), ExitStack()
        self._handle: asyncio.TimerHandle | None = None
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
        delay = self._delay
        if replay.find(self.row.key):
            self._work.enter_context(replay.working())
            delay = self._owner.shorten(self.row.name, delay)
        self._handle = self._schedule(self._loop.time() + delay, self._wake)
        replay.watch(self._handle, is_sleep=True)

    def _wake(self) -> None:
        self._work.close()
        self._arrive()

    def run_unrecorded(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle = self._schedule(self._when, self._fire)

    def cancel(self) -> None:
        super().cancel()
        self._work.close()
        if self._handle:
            self._handle.cancel()

    def cancelled(self) -> bool:
        return self._fired.cancelled()

    def when(self) -> float:
        return self._when
