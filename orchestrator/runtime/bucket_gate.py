"""For a run in a bucket, holds each order back until the bucket has the records that it follows from."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from episweep.core import events
from episweep.core.effects import Notice
from episweep.core.state import RunState, WorkerState
from episweep.worker.protocol import Orders

if TYPE_CHECKING:
    from episweep.storage.bucket.lease import Lease

# While the bucket has been silent for this many seconds, the core rests. The user is told after the second figure.
_REST_AFTER, _TELL_AFTER = 1.0, 10.0
_ByWorker = Mapping[WorkerState, Orders]


class BucketGate:
    """`deliver` takes orders, and whether their records are safe. Make it on the coordinator's loop."""

    def __init__(
        self,
        lease: "Lease",
        deliver: Callable[[_ByWorker, bool], None],
        post: Callable[..., None],
        tell: Callable[[Notice], None],
    ) -> None:
        self._lease, self._deliver, self._post, self._tell = lease, deliver, post, tell
        self._held: deque[tuple[int, _ByWorker]] = deque()
        self._events: list[events.Event] = []
        self._is_resting = False
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self.tend)

        lease.on_progress = wake

    def hold(self, orders: _ByWorker) -> None:
        if orders:
            self._held.append((self._lease.appended, orders))

    def admit(self, happened: tuple[events.Event, ...], state: RunState) -> tuple[events.Event, ...] | None:
        """The events for the core, or None if it is to rest.

        If it went on through an outage, all the calls that it had admitted would leave at once afterwards.
        """
        can_wait = state is not RunState.STOPPING and all(type(event) is events.Reported for event in happened)
        self._is_resting = can_wait and self._lease.lag > _REST_AFTER
        if self._is_resting:
            self._events += happened
            return None
        earlier, self._events = self._events, []
        return (*earlier, *happened)

    def tend(self) -> None:
        """Deliver what is safe by now. A driver that was frozen first has to learn whether the run is still its own."""
        lease = self._lease
        while self._held and (lease.failure or (self._held[0][0] <= lease.confirmed and lease.is_fresh)):
            self._deliver(self._held.popleft()[1], not lease.failure)
        if lease.failure:
            self._post(events.JournalBroken(str(lease.failure)))
        elif lease.lag > _TELL_AFTER:
            self._tell(
                Notice("The bucket does not answer. No call is sent until it does.", ("bucket", lease.confirmed))
            )
        elif self._is_resting and lease.lag < _REST_AFTER:
            self._post()

    def close(self) -> None:
        """The workload is over, so of what is still held, only the ends of episodes and calls matter."""
        self._lease.on_progress = lambda: None
        while self._held:
            self._deliver(self._held.popleft()[1], False)
