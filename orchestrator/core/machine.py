"""The core's one entrance: it takes the time and some events, and gives back what is to be done."""

import math
from collections.abc import Iterable, Sequence
from random import Random

from episweep.core import events
from episweep.core.batches import Batches
from episweep.core.calls import Calls
from episweep.core.changes import Changes
from episweep.core.effects import Context, Effects
from episweep.core.episodes import Episodes
from episweep.core.health import Health
from episweep.core.ledger import Ledger
from episweep.core.notices import Notices
from episweep.core.routes import QuotaPool
from episweep.core.scheduler import Scheduler
from episweep.core.shares import ShareNote
from episweep.core.state import Lane, PendingEpisode, RunState, WorkerState, Workload
from episweep.storage.records import Asked, Ended, Stepped
from episweep.worker.protocol import (
    Cancelled,
    Checking,
    Copied,
    Delayed,
    Done,
    LookUp,
    Muted,
    Report,
    StepEnded,
    StepStarted,
    Warned,
)

_STARTS_AT_ONCE, _BETWEEN_STARTS = 128, 0.002
_RECALLED_AT_ONCE = 1000
# Once no call is in flight, workers get this long to confirm that their episodes have ended.
_LAST_WORDS = 0.5
# A longer gap between two steps means that something blocked the driver.
_STALL = 1.0


class Machine:
    """Plays one workload under one ledger. Its slower work, such as forecasts and batch rounds, runs once a `tick`."""

    def __init__(self, workload: Workload, ledger: Ledger, rng: Random, tick: float = 0.05) -> None:
        self.workload, self.ledger = workload, ledger
        self._context = context = Context(rng)
        self._notices = Notices(context, workload)
        self.episodes = Episodes(context, workload, ledger, self._notices)
        self.calls = Calls(context, workload, ledger, self.episodes, self._notices)
        self.batches = Batches(context, workload, ledger, self.episodes, self.calls)
        self._scheduler = Scheduler(workload)
        self._changes = Changes(context, workload, ledger, self.episodes, self.calls, self.batches, self._notices)
        self._tick = tick
        self._ticks_at = self._starts_at = -math.inf
        self._deadline = math.inf
        self._is_storage_behind = False
        for route in workload.routes:
            route.health = Health(route.health.served_at)

    def step(self, now: float, wall: float, happened: Iterable[events.Event] = ()) -> Effects:
        """`now` is on a steady clock, and `wall` is the same moment on the calendar."""
        context = self._context
        if self.workload.episode_timeout and now - context.now > _STALL + self._tick:
            self._excuse_stall(context.now, now)
        context.now, context.wall, context.effects = now, wall, Effects()
        for event in happened:
            if type(event) is events.Reported:
                self._receive(event.worker, event.reports)
            else:
                self._handle(event)
        if self.workload.state not in (RunState.STARTING, RunState.DONE):
            self._advance()
        return context.effects

    def _excuse_stall(self, began: float, ended: float) -> None:
        """An episode that got its reply just before the driver was blocked is not to blame for the wait."""
        for episode in self.episodes.active.values():
            if not episode.calls and episode.idle_since >= began - self._tick:
                episode.idle_since += ended - began

    def _receive(self, worker: WorkerState, reports: Sequence[Report]) -> None:
        for report in reports:
            if type(report) is Done:
                worker.warm_at = 0.0
                if call := worker.calls.get(report.serial):
                    self.calls.answer(call, report.answer, report.latency)
            elif type(report) is Cancelled:
                if call := worker.calls.get(report.serial):
                    self.calls.cancel(call)
            elif type(report) is Warned:
                self._notices.warn(report.text, report.key)
            elif episode := worker.episodes.get(report.episode):  # type: ignore[union-attr]
                if episode.is_silent:
                    episode.is_silent, lane = False, episode.pending.progress.lane
                    lane.silent = max(0, lane.silent - 1)
                episode.step = report.name if type(report) is StepStarted else None
                if type(report) is Asked:
                    self.calls.ask(episode, report)
                elif type(report) is Stepped or type(report) is Copied:
                    self.episodes.record(episode, report)
                elif type(report) is StepEnded:
                    self.episodes.record(episode, report.row)
                    self._context.effects.orders[worker].releases.append(report.serial)
                elif type(report) is Delayed:
                    episode.idle_seconds -= report.seconds
                elif type(report) is Checking:
                    episode.idle_seconds = -math.inf
                elif type(report) is LookUp:
                    self._context.effects.lookups.append(report)
                elif type(report) is Muted:
                    episode.mute_model = report.model
                elif type(report) is Ended:
                    self.episodes.ended_on_worker(episode, report)

    def _handle(self, event: events.Event) -> None:
        episodes = self.episodes
        match event:
            case events.WorkerReady(worker):
                worker.cells.clear()
                if worker not in episodes.workers:
                    episodes.workers.append(worker)
            case events.WorkerDraining(worker):
                worker.is_draining = True
            case events.WorkerLost(worker, why):
                if worker in episodes.workers:
                    episodes.lose_worker(worker, why)
            case events.Started(open_batches):
                if self.workload.state is RunState.STARTING:
                    self.workload.state = RunState.RUNNING
                    self.batches.inherit(open_batches)
            case events.StopRequested(reason, exit_code, grace):
                self._stop(reason, exit_code, grace)
            case events.JournalBroken(reason):
                self._stop(reason, 3, grace=0)
            case events.StorageBehind(is_behind):
                self._is_storage_behind = is_behind
            case events.Recalled(lane, recalled, found, metrics, inherited):
                for pending in recalled:
                    pending.earlier, pending.recorded = found[pending.id]
                    pending.expected = metrics.get(pending.id)
                    pending.inherited = inherited.get(pending.id, [])
                lane.is_recalling = False
                lane.ready += recalled
            case events.LookedUp(found):
                for id, stored in found:
                    if episode := episodes.active.get(id):
                        self._context.effects.orders[episode.worker].found.append((id, stored))
            case events.ModelStopped(route, reason):
                episodes.stop_model(route, reason)
            case events.ShareRead(pool, others):
                self._divide(pool, others)
            case events.Reported():
                raise AssertionError("Reports are received apart.")
            case _ if isinstance(event, events.ChangeEvent):
                self._changes.handle(event)
                self._scheduler.forecast(episodes.active.values(), self.ledger.left_usd)
            case _:
                self.batches.handle(event)

    def _divide(self, pool: QuotaPool, others: Sequence[ShareNote]) -> None:
        assert pool.share
        waiting = 0 if self.workload.is_paused else self.calls.admission.waiting_for(pool)
        note = pool.share.divide(others, waiting, pool.typical, self._context.now)
        self._context.effects.share_note = pool.share.name, note

    def _stop(self, reason: str, exit_code: int, grace: float) -> None:
        self._deadline = min(self._deadline, self._context.now + grace)
        if self.workload.state not in (RunState.STOPPING, RunState.DONE):
            self.workload.state = RunState.STOPPING
            self._notices.stopped(reason, exit_code)
            self.episodes.abort_waiting()

    def _advance(self) -> None:
        context, workload, episodes, calls = self._context, self.workload, self.episodes, self.calls
        if context.now >= self._ticks_at:
            self._ticks_at = context.now + self._tick
            self._do_slower_work()
        if workload.state is RunState.STOPPING:
            self._wind_down()
        for call in calls.admission.rested():
            calls.queue(call)
        probe_at = calls.retries.tend() if calls.admission.held else math.inf
        admit_at = math.inf if workload.is_paused else calls.admission.admit(self._scheduler.cutoff)
        may_start = workload.state is RunState.RUNNING and not (self._is_storage_behind or workload.is_paused)
        if may_start and (episodes.has_new_room or context.now >= self._starts_at):
            self._starts_at, episodes.has_new_room = context.now + _BETWEEN_STARTS, False
            self._start_episodes()
        if not (episodes.active or self.batches.running or self._has_more()):
            workload.state = RunState.DONE
        else:
            context.effects.wake_at = min(self._ticks_at, probe_at, admit_at)

    def _has_more(self) -> bool:
        is_running = self.workload.state is RunState.RUNNING
        waiting = self.episodes.suspects or self.episodes.unfunded
        return is_running and bool(waiting or any(lane.is_open for lane in self.workload.lanes))

    def _do_slower_work(self) -> None:
        workload = self.workload
        if self.ledger.is_capped:
            self._scheduler.forecast(self.episodes.active.values(), self.ledger.left_usd)
        if workload.episode_timeout:
            self.episodes.fail_overdue(workload.episode_timeout)
        if workload.is_paused:
            return
        if workload.state is RunState.RUNNING:
            self.episodes.take_back_unfunded()
        self.calls.forbidden.tend(self.calls.is_short_of_money)
        if workload.state is RunState.STOPPING:
            return
        self.batches.tend(self._scheduler.cutoff)
        for lane in workload.lanes:
            lane.silent //= 2
            if lane.unrecalled and (episodes := lane.take_unrecalled(_RECALLED_AT_ONCE)):
                self._context.effects.recalls.append((lane, episodes))

    def _wind_down(self) -> None:
        if not (self.ledger.in_flight or self.batches.running):
            self._deadline = min(self._deadline, self._context.now + _LAST_WORDS)
        if self._context.now >= self._deadline:
            self.episodes.abandon(self.episodes.workers, "The run stopped before the answer came.")
            self._context.effects.abandons_batches = True

    def _start_episodes(self) -> None:
        workers, suspects = self.episodes.workers, self.episodes.suspects
        for worker in workers:
            worker.isolation_size = worker.isolation_size if worker.episodes else None
            while suspects and (worker.isolation_size or not worker.episodes) and not worker.is_draining:
                size = min(filter(None, [worker.isolation_size, suspects[0].isolation_size or 1]))
                if len(worker.episodes) >= size:
                    break
                worker.isolation_size = size
                self._start(suspects.popleft(), worker)
        active = len(self.episodes.active)
        # Suspects need an empty worker.
        if active >= self.workload.concurrency or (suspects and not any(worker.isolation_size for worker in workers)):
            return
        free = [worker for worker in workers if not worker.isolation_size and not worker.is_draining]
        slots = sum(max(0, worker.capacity - len(worker.episodes)) for worker in free)
        for pending in self._scheduler.next_episodes(active, min(slots, _STARTS_AT_ONCE), self._room):
            self._start(pending, min(free, key=lambda each: (len(each.episodes) >= each.capacity, len(each.episodes))))

    def _room(self, lane: Lane) -> int:
        if lane.is_held or self.calls.forbidden.has_enough(lane):
            return 0
        return self.calls.admission.room(lane) - lane.silent

    def _start(self, pending: PendingEpisode, worker: WorkerState) -> None:
        if pending.place is None:
            pending.place = pending.progress.started
            pending.progress.started += 1
        if not (pending.progress.is_dropped or self.batches.keeps_back(pending)):
            self.episodes.start(pending, worker, keeps_texts=bool(self.calls.batch_queues))
