"""Steps the core, and acts on its effects under one rule: no order reaches a worker before its record is on disk."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Hashable, Mapping
from contextlib import closing
from itertools import islice
from random import Random
from typing import Any

from episweep.core import events
from episweep.core.effects import Effects, Notice
from episweep.core.ledger import Ledger
from episweep.core.machine import Machine
from episweep.core.routes import QuotaPool
from episweep.core.shares import BEAT
from episweep.core.state import Lane, PendingEpisode, RunState, WorkerState, Workload
from episweep.runtime import inheritance
from episweep.runtime.bucket_gate import BucketGate
from episweep.runtime.history import History
from episweep.runtime.provider_batches import BatchRunner
from episweep.runtime.shares import ShareBoard
from episweep.storage.files import BucketError
from episweep.storage.records import Tally
from episweep.storage.store import Store
from episweep.terminal import say
from episweep.warning import Warnings
from episweep.worker.protocol import Orders, Recorded, StoredCall

_TEND_EVERY, _SHORTEST_WAIT = 0.05, 0.002
_LOOKUPS_AT_ONCE = 200


class Coordinator:
    """Plays one workload after another on the event loop. `workers` has the way to hand each worker its orders."""

    def __init__(self, store: Store, warnings: Warnings) -> None:
        self.store, self.warnings = store, warnings
        self.workers: dict[WorkerState, Callable[[Orders], None]] = {}
        self.machine: Machine
        self.refusal: str | None = None  # of the latest step
        self._history: History
        self._batches: BatchRunner
        self._lookups: dict[str, str] = {}
        self._boards: dict[str, ShareBoard] = {}
        self._said: set[Hashable] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._wakes_at = math.inf
        self._is_storage_behind = False
        self._wakeup = asyncio.Event()
        self._gate: BucketGate | None = None

    def begin(self, workload: Workload, ledger: Ledger, history: History) -> None:
        """Take on a workload. Nothing is played before `run`, and only on workers that are ready by then or later."""
        self.machine, self._history = Machine(workload, ledger, Random()), history
        self._batches = BatchRunner(self.store, history, self.post, self.tell)
        self._lookups = {}
        self._is_storage_behind = False

    async def run(self) -> None:
        """Play the workload until nothing more can be done."""
        workload, loop = self.machine.workload, asyncio.get_running_loop()
        if lease := self.store.lease:
            self._gate = BucketGate(lease, self._deliver, self.post, self.tell)
        try:
            for pool in dict.fromkeys(route.pool for route in workload.routes if not workload.offline):
                self._join_share(pool)
            self.post(events.Started(self._batches.left_open()))
            while workload.state is not RunState.DONE and not self._failure:
                self._tend_store()
                self._wakeup.clear()
                timer = loop.call_later(_TEND_EVERY, self._wakeup.set)
                await self._wakeup.wait()
                timer.cancel()
        finally:
            workload.state = RunState.DONE
            for task in self._tasks:
                task.cancel()
            while self._boards:
                self._boards.popitem()[1].leave()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if gate := self._gate:
                self._gate = None
                gate.close()
        if self._failure:
            raise self._failure
        if not workload.offline:
            self._batches.warn_of_open()

    def post(self, *happened: events.Event) -> None:
        """Step the core with these events. An error in it ends `run`, whoever has called."""
        try:
            due = self._gate.admit(happened, self.machine.workload.state) if self._gate else happened
            if due is not None and not self._failure:
                self._act(effects := self.machine.step(time.monotonic(), time.time(), due))
                self.refusal = effects.refusal
        except Exception as error:
            self._failure = error
            self._wakeup.set()

    def tell(self, notice: Notice) -> None:
        if notice.is_warning:
            self.warnings.add(notice.text, notice.key)
        elif notice.key not in self._said:
            self._said.add(notice.key)
            say(notice.text)

    def _act(self, effects: Effects) -> None:
        is_recorded = not effects.records or self.store.append(effects.records)
        if is_recorded and self._gate:
            self._gate.hold(effects.orders)
        else:
            self._deliver(effects.orders, is_recorded)
        for notice in effects.notices:
            self.tell(notice)
        for lane, episodes in effects.recalls:
            self._spawn(self._recall(lane, episodes))
        if effects.share_note:
            self._boards[effects.share_note[0]].write(effects.share_note[1])
        if effects.lookups:
            if not self._lookups:
                self._spawn(self._look_up())
            self._lookups |= {each.episode: each.key for each in effects.lookups}
        for batch in effects.batches:
            task = self._spawn(self._batches.see_through(batch))
            task.add_done_callback(lambda _, batch=batch: self.post(events.BatchClosed(batch)))  # type: ignore[misc]
        self._follow_state(effects)
        if not is_recorded:
            self.post(events.JournalBroken(self._disk_failure()))

    def _deliver(self, by_worker: Mapping[WorkerState, Orders], is_recorded: bool) -> None:
        for worker, orders in by_worker.items():
            if deliver := self.workers.get(worker):
                deliver(orders if is_recorded else Orders(drops=orders.drops, aborts=orders.aborts))

    def _follow_state(self, effects: Effects) -> None:
        state = self.machine.workload.state
        if state is RunState.DONE:
            self._wakeup.set()
        elif state is RunState.STOPPING:
            self._batches.stop(at_once=effects.abandons_batches)
        if effects.wake_at < self._wakes_at:
            if self._timer:
                self._timer.cancel()
            wait = max(effects.wake_at - time.monotonic(), _SHORTEST_WAIT)
            self._wakes_at, self._timer = effects.wake_at, asyncio.get_running_loop().call_later(wait, self._wake)

    def _wake(self) -> None:
        self._wakes_at, self._timer = math.inf, None
        self.post()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self._failure = self._failure or task.exception()

    def _join_share(self, pool: QuotaPool) -> None:
        if not pool.share:
            return
        board = self._boards[pool.share.name] = ShareBoard(pool.share.name, self.warnings)
        if len(models := sorted({route.id for route in self.machine.workload.routes if route.pool is pool})) > 1:
            text = f"{', '.join(models)} draw on one quota, api.share={board.name}."
            self.tell(Notice(f"{text} If each has its own, set models.NAME.api.share.", text))
        self._spawn(self._follow_share(pool, board))

    async def _follow_share(self, pool: QuotaPool, board: ShareBoard) -> None:
        while True:
            self.post(events.ShareRead(pool, board.read()))
            await asyncio.sleep(BEAT)

    async def _recall(self, lane: Lane, episodes: list[PendingEpisode]) -> None:
        if lane.loader and (unloaded := [pending for pending in episodes if not pending.loaded_case]):
            await asyncio.to_thread(lane.loader.load, unloaded)
        accepted = {pending.id: pending.progress.accepted_at for pending in episodes}
        found = await asyncio.to_thread(self._history.recall, accepted)
        if recent := {pending.id: accepted[pending.id] for pending in episodes if pending.has_run_dry}:
            found |= await asyncio.to_thread(self._recall_recent, recent)
        unedited = {pending.id: accepted[pending.id] for pending in episodes if pending.progress.is_unedited}
        metrics = await asyncio.to_thread(self._history.metrics, unedited)
        heirs = [] if self.machine.workload.offline else episodes
        inherited = await asyncio.to_thread(inheritance.of, heirs, found, self._history)
        self.post(events.Recalled(lane, episodes, found, metrics, inherited))

    def _recall_recent(self, accepted: dict[str, float]) -> dict[str, tuple[Tally, list[Recorded]]]:
        with closing(History(self.store.folder)) as recent:
            return recent.recall(accepted)

    async def _look_up(self) -> None:
        while self._lookups:
            keys = dict(islice(self._lookups.items(), _LOOKUPS_AT_ONCE))
            found = await asyncio.to_thread(self._find_requests, keys)
            for id in keys:
                del self._lookups[id]
            self.post(events.LookedUp([(id, found.get(id)) for id in keys]))

    def _find_requests(self, keys: dict[str, str]) -> dict[str, StoredCall]:
        found = self._history.requests(keys)
        if made_since := {id: key for id, key in keys.items() if id not in found}:
            with closing(History(self.store.folder)) as recent:
                found |= recent.requests(made_since)
        return found

    def _tend_store(self) -> None:
        self.store.tend()
        if self._gate:
            self._gate.tend()
        if self.store.failure:
            self.post(events.StopRequested(self._disk_failure(), 3, self.machine.workload.grace))
        if self.store.is_behind != self._is_storage_behind:
            self._is_storage_behind = self.store.is_behind
            self.post(events.StorageBehind(self._is_storage_behind))

    def _disk_failure(self) -> str:
        if not isinstance(error := self.store.failure, OSError):
            raise RuntimeError("Compaction failed. The journal is intact.") from error
        return disk_message(self.store, error)


def disk_message(store: Store, error: OSError) -> str:
    if isinstance(error, BucketError):
        return str(error)
    remedy = "Restore it" if isinstance(error, FileNotFoundError) else "Make room"
    return f"Cannot write to the disk at {store.folder}: {error.strerror or error}. {remedy}, then resume."
