"""Plays an episode's record back to it, in the first order, and notices if it asks for other things.

Whatever the episode waits for makes a claim. A claim on the record is met in its turn. Any other is held until the
record is used up, because if the episode has diverged, buying more would be waste.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

import msgspec

from episweep.storage.records import Stepped
from episweep.storage.step_kinds import CALL, CANCELLED, CHECK, OK, ONCE, REWIND, SANDBOX, SLEEP, STEP, THREAD, TIMEOUT
from episweep.worker.inbox import Inbox
from episweep.worker.protocol import Recorded
from episweep.worker.waits import IsLent, Wait

# How long a replay that is stuck waits for what its tasks wait for, before it tries another way on.
_PATIENCE = {Wait.INSIDE: 0.0, Wait.UNKNOWN: 10.0, Wait.WORK: 600.0}
_LOOK_EVERY = 0.25


class Claim(NamedTuple):
    """One thing that an episode waits for, of a `kind` in `step_kinds`. `future` is cancelled if it gives up.

    `deliver` takes the recorded outcome, and `go_live` does the thing for real. `detail` describes it in a message.
    """

    kind: str
    name: str
    future: "asyncio.Future[Any]"
    deliver: Callable[[Recorded], None]
    go_live: Callable[[], None]
    detail: Any = None


class Divergence(NamedTuple):
    """What the episode asked for that is new, and the recorded thing that it most likely stands for."""

    claim: Claim | None
    recorded: Recorded | None


class Replay:
    """`diverged` ends the episode. `repeats` is told of a step that is about to run again, with other arguments.

    An `offline` replay makes no call. `has_outside_caller` says that calls come through an endpoint.
    """

    def __init__(
        self,
        rows: Sequence[Recorded],
        inbox: Inbox,
        offline: bool,
        diverged: Callable[[Divergence], None],
        repeats: Callable[[Divergence], None],
        is_lent: IsLent,
    ) -> None:
        self._left, self._spare = sort_record(rows)
        self.has_outside_caller, self._is_lent = False, is_lent
        self._inbox, self._offline, self._diverged, self._repeats = inbox, offline, diverged, repeats
        self._claims: dict[str, Claim] = {}
        self._timers: list[tuple[asyncio.TimerHandle, bool]] = []
        self._working = 0
        self._is_over = self._is_out_of_order = False
        self._news, self._news_at = asyncio.Event(), time.monotonic()

    def find(self, key: str) -> Stepped | None:
        """The row of a step, tool or timer that has yet to be replayed."""
        found = self._left.get(key) or self._spare.get(key)
        return found.step if found else None

    def claim(self, key: str, claim: Claim) -> None:
        if self._is_over:
            self._go_live(key, claim)
        else:
            self._claims[key] = claim
            # A heartbeat is no progress, or a replay that has diverged would wait for ever.
            self._stir(is_progress=claim.kind not in (SLEEP, TIMEOUT))

    @contextmanager
    def working(self) -> Iterator[None]:
        """The episode waits for work that the record needs, however long it takes."""
        self._working += 1
        try:
            yield
        finally:
            self._working -= 1
            self._stir()

    def watch(self, timer: asyncio.TimerHandle, is_sleep: bool) -> None:
        """Note a timer that runs in real time, and so may get the episode moving again."""
        if not self._is_over:
            self._timers.append((timer, is_sleep))

    def unclaimed(self) -> list[Recorded]:
        """The replies that must be asked for again, and have not been. Anything else costs nothing to leave out."""
        return [each for key, each in self._left.items() if not each.optional and key not in self._claims]

    def unused(self) -> set[str]:
        """The keys of the recorded replies that the episode has not asked for."""
        rows = (*self._left.values(), *self._spare.values())
        return {each.key for each in rows if not each.step and each.key not in self._claims}

    @property
    def has_copies_left(self) -> bool:
        """Whether some of the rest of the record is, or once was, another episode's."""
        return any(each.origin or each.is_reused for each in self._left.values())

    def rewind(self) -> None:
        """Give up the rest of the record. Its replies and step results are still used, should they be asked for."""
        if self._left and not self._offline:
            self._inbox.note(rewind_row(self._inbox.tasks.episode, self._left))
        self._spare |= {key: each for key, each in self._left.items() if _is_reusable(each)}
        self._left.clear()
        self._stir()

    async def run(self) -> None:
        while self._left and not self._inbox.is_closed:
            if self._inbox.is_sequential and self._is_due(next(iter(self._left))):
                self._deliver(next(iter(self._left)))
                await asyncio.sleep(0)
                continue
            await (asyncio.sleep(0) if self._inbox.is_sequential else self._inbox.tasks.settle())
            if self._left and not self._deliver_next():
                await self._unstick_or_wait()
        if not self._inbox.is_sequential:
            await self._inbox.tasks.settle()
        self._is_over = True
        self._release(list(self._claims))

    def _stir(self, is_progress: bool = True) -> None:
        if is_progress:
            self._news_at = time.monotonic()
        self._news.set()

    def _is_due(self, key: str) -> bool:
        """A recorded cancellation is not delivered: the episode has to repeat it."""
        claim = self._claims.get(key)
        return claim is not None and (claim.future.cancelled() or not self._left[key].is_cancelled)

    def _deliver_next(self) -> bool:
        if is_due := self._is_due(key := next(iter(self._left))):
            self._deliver(key)
        return is_due

    def _deliver(self, key: str) -> None:
        claim, recorded = self._claims.pop(key), self._left.pop(key)
        if recorded.origin and recorded.step:
            self._inbox.note(recorded.step)
        if not claim.future.done():
            claim.deliver(recorded)
        self._stir()

    async def _unstick_or_wait(self) -> None:
        await self._inbox.tasks.settle()
        self._news.clear()
        if self._left and not self._deliver_next() and (self._working or not self._unstick()):
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY):
                    await self._news.wait()

    def _unstick(self) -> bool:
        """The episode is at rest, and has not claimed what comes next. Try the ways on, the most harmless first."""
        held = {key: claim for key, claim in self._claims.items() if key not in self._left and not claim.future.done()}
        ended = [key for key, claim in held.items() if claim.kind in (SLEEP, THREAD)]
        if ended and not self._awaits_thread():
            return self._release(ended)
        due = next((key for key in self._left if self._is_due(key)), None)
        uncancelled = not due and any(key in self._left for key in self._claims)
        if not (due and self._is_out_of_order) and time.monotonic() - self._news_at < self._patience(due, uncancelled):
            return False
        if due:
            self._is_out_of_order = True
            self._deliver(due)
            return True
        if any(claim.kind not in (CALL, TIMEOUT) for claim in held.values()):
            # New steps may hang, so the timeouts around them start too.
            return self._release([key for key, claim in held.items() if claim.kind != CALL])
        calls = [claim for claim in held.values() if claim.kind == CALL]
        if (timeouts := [key for key, claim in held.items() if claim.kind == TIMEOUT]) and (uncancelled or not calls):
            return self._release(timeouts)
        if calls and self.unclaimed():
            self._diverged(self._divergence(calls))
        elif calls or uncancelled:
            self.rewind()
            return True
        return False

    def _kind(self, key: str) -> str:
        return row.kind if (row := self._left[key].step) else CALL

    def _awaits_thread(self) -> bool:
        """Whether the end of a thread comes next in the record, and one is running."""
        return self._kind(next(iter(self._left))) == THREAD and self._inbox.tasks.waits_for(None) is Wait.WORK

    def _patience(self, due: str | None, awaits_cancellation: bool) -> float:
        # A rate limiter holds its lock through a sleep that the record may have elsewhere, or not at all.
        may_hold_lock = due and SLEEP in (self._kind(due), self._kind(next(iter(self._left))))
        wait = self._inbox.tasks.waits_for(None if may_hold_lock else self._is_lent)
        if self.has_outside_caller:  # The thread or process may itself be waiting for a call that is held.
            wait = Wait.UNKNOWN
        now = asyncio.get_running_loop().time()
        self._timers = [each for each in self._timers if not each[0].cancelled() and each[0].when() >= now]
        if awaits_cancellation and any(not is_sleep for _, is_sleep in self._timers):
            wait = Wait.WORK
        return _PATIENCE[max(wait, Wait.UNKNOWN) if any(is_sleep for _, is_sleep in self._timers) else wait]

    def _divergence(self, calls: Sequence[Claim]) -> Divergence:
        unclaimed = self.unclaimed() or [each for each in self._spare.values() if not each.step]
        pairs = (Divergence(claim, each) for each in unclaimed for claim in calls if claim.name == each.agent)
        return next(pairs, Divergence(calls[0], unclaimed[0] if unclaimed else None))

    def _release(self, keys: Iterable[str]) -> bool:
        for key in keys:
            self._go_live(key, self._claims.pop(key))
        self._news.set()
        return True

    def _go_live(self, key: str, claim: Claim) -> None:
        if claim.future.done() or self._inbox.is_closed:
            return
        if spare := self._spare.pop(key, None):
            row = spare.step or Stepped(self._inbox.tasks.episode, key, claim.name, None, CALL)
            self._inbox.put_row(row, lambda: None if claim.future.done() else claim.deliver(spare))
        elif claim.kind == CALL and self._offline:
            self._diverged(self._divergence([claim]))
        else:
            if claim.kind == STEP and (earlier := self._same_step(claim)):
                self._repeats(Divergence(claim, earlier))
            if not self._inbox.is_closed:
                claim.go_live()

    def _same_step(self, claim: Claim) -> Recorded | None:
        unclaimed = (each for key, each in self._left.items() if key not in self._claims)
        return next((e for e in unclaimed if e.step and (e.step.kind, e.step.name) == (STEP, claim.name)), None)


def rewind_row(episode: str, keys: Iterable[str] | None = None, since: str = "") -> Stepped:
    """The row that takes these rows out of the episode's course.

    Without keys, it takes out the row `since`, all that follow it, and all that failed between the last reply and it.
    """
    return Stepped(episode, since, REWIND, None if keys is None else msgspec.json.encode(list(keys)).decode(), REWIND)


def _is_reusable(recorded: Recorded) -> bool:
    """Whether it is a result that was paid for, and holds wherever in the episode it is asked for."""
    return not recorded.step or (recorded.step.kind in (STEP, ONCE, SANDBOX) and recorded.step.status == OK)


def _to_try_again(course: dict[str, Recorded], since: str) -> list[str]:
    """The keys of a failure: the row `since` with all that follow it, and the failed attempts that led up to it."""
    tail = list(dropwhile(lambda key: key != since, course))
    after_last_reply = takewhile(lambda key: course[key].step, reversed(list(course)[: len(course) - len(tail)]))
    return [*tail, *(key for key in after_last_reply if not _is_reusable(course[key]))]


def sort_record(rows: Sequence[Recorded]) -> tuple[dict[str, Recorded], dict[str, Recorded]]:
    """What the episode saw, in order, and the results that it has no use for. Both are by key."""
    course: dict[str, Recorded] = {}
    spare: dict[str, Recorded] = {}

    def take_out(key: str) -> None:
        if (earlier := course.pop(key, None)) and _is_reusable(earlier):
            spare[key] = earlier

    for each in rows:
        key, row = each.key, each.step
        if not row and key in course and course[key].is_cancelled:
            spare[key] = each  # It came after the task had given up.
        elif row and row.kind == REWIND:
            for voided in msgspec.json.decode(row.result) if row.result else _to_try_again(course, row.key):
                take_out(voided)
        elif not (row and row.kind == CHECK):
            take_out(key)
            is_reuse = row and row.kind == CALL and row.status != CANCELLED
            if found := spare.pop(key, None) if is_reuse else each:
                course[key] = found
    return course, {key: each for key, each in spare.items() if key not in course or course[key].is_cancelled}
