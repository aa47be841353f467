"""Starts and closes episodes, and holds the one rule: nothing reaches a worker before its record is in the journal."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from episweep.engine.batch_queue import Batches
from episweep.engine.calls import Calls
from episweep.engine.history import History
from episweep.engine.lanes import Lane, Scheduler, recall
from episweep.engine.notices import Notices, likeness
from episweep.engine.routes import Route
from episweep.engine.state import Job, Link, Play, Track
from episweep.limits.purse import Purse
from episweep.providers.wire import Answer
from episweep.storage.records import Asked, Began, Ended, Record, Stepped
from episweep.storage.store import Store
from episweep.warning import Warnings
from episweep.worker.protocol import Done, Orders, Recorded, Report, Start

_TICK = 0.05
_STARTS_AT_ONCE = 128
_ALIKE = 20
_MUTE = 10
GRACE = 20.0


@dataclass
class Batch:
    """Episodes to play, and what has come of them. An `offline` batch replays, and leaves `mismatched` ones alone."""

    scheduler: Scheduler
    history: History
    planned: int
    scored: int
    failed: int
    todo: int
    offline: bool = False
    ended: int = 0
    reasons: dict[str, None] = field(default_factory=dict)
    exit_code: int = 0
    mismatched: list[Ended] = field(default_factory=list)


class Coordinator:
    def __init__(self, store: Store, warnings: Warnings) -> None:
        self.store, self.purse, self.notices = store, Purse(), Notices(warnings)
        self.calls, self.batches = Calls(self), Batches(self)
        self.links: list[Link] = []
        self.plays: dict[str, Play] = {}
        self.records: list[Record] = []
        self.batch: Batch
        self.is_stopping = True
        self._ordered: dict[Link, None] = {}
        self._orders = itertools.count()
        self._suspects: deque[Job] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._wakes_at = self._deadline = self._starts_at = math.inf
        self._is_broke = False
        self._stirred = asyncio.Event()

    def begin(self, batch: Batch) -> None:
        self.batch, self.is_stopping, self._is_broke = batch, False, False
        self._deadline, self._starts_at = math.inf, 0.0
        self.batches.begin()

    async def run(self) -> None:
        """Play the batch until nothing more can be done."""
        scheduler = self.batch.scheduler
        async with asyncio.TaskGroup() as group:
            while self.plays or self.batches.trips or self._has_work():
                now = time.monotonic()
                self.store.tend()
                if self.store.failure:
                    self._disk_failed()
                if self.purse.cap < math.inf:
                    scheduler.forecast(list(self.plays.values()), self.purse.left)
                for lane in scheduler.lanes:
                    lane.silent //= 2
                    if lane.needs_recall and not self.is_stopping:
                        group.create_task(self._recall(lane, lane.begin_recall()))
                self.batches.tend(now, group)
                self.calls.forbidden.tend(now)
                if self.is_stopping and not (self.calls.in_flight or self.batches.trips):
                    self._deadline = min(self._deadline, now + 0.5)
                if now >= self._deadline:
                    self._abandon("The run stopped before the answer came.", self.links)
                    self.batches.interrupt(at_once=True)
                self.pump()
                self._stirred.clear()
                timer = asyncio.get_running_loop().call_later(_TICK, self._stirred.set)
                await self._stirred.wait()
                timer.cancel()
        self.is_stopping = True
        self._suspects.clear()
        self.calls.clear()
        self.batches.end()
        self.pump()

    def _has_work(self) -> bool:
        lanes = self.batch.scheduler.lanes
        return not (self.is_stopping or self._is_broke) and bool(self._suspects or any(lane.is_open for lane in lanes))

    async def _recall(self, lane: Lane, jobs: list[Job]) -> None:
        async with self.batch.history.turn:
            await asyncio.to_thread(recall, self.batch.history, jobs)
        lane.end_recall(jobs)
        self._stirred.set()

    def receive(self, link: Link, reports: Sequence[Report]) -> None:
        now, calls = time.monotonic(), self.calls
        for report in reports:
            if type(report) is Done:
                if call := link.calls.get(report.serial):
                    calls.answer(call, report.answer, report.latency, now)
            elif play := link.plays.get(report.episode):  # type: ignore[union-attr]
                if play.silent:
                    play.silent, lane = False, play.job.track.lane
                    lane.silent = max(0, lane.silent - 1)
                if type(report) is Asked:
                    calls.ask(play, report)
                elif type(report) is Stepped:
                    self.records.append(report)
                    if link.mortal:
                        play.job.recorded.append(Recorded(report.key, Answer(text=report.result), optional=True))
                elif type(report) is Ended:
                    play.ended = report
                    self._drop_waiting(play)
                    self.close(play)
        self.pump()

    def orders(self, link: Link) -> Orders:
        self._ordered[link] = None
        return link.orders

    def pump(self) -> None:
        now = time.monotonic()
        wait = self.calls.admit(now, self.batch.scheduler.cutoff)
        if now >= self._starts_at and not (self.is_stopping or self._is_broke or self.store.is_behind):
            self._starts_at = now + 0.002
            self._start_episodes()
        records, self.records = self.records, []
        if records and not self.store.append(records):
            self._disk_failed()
            for link in self._ordered:
                link.orders.grants.clear()
            self._abandon("The disk is full.", self.links)
            self.records.clear()
        ordered, self._ordered = self._ordered, {}
        for link in ordered:
            orders, link.orders = link.orders, Orders()
            link.deliver(orders)
        if wait < _TICK and now + wait < self._wakes_at:
            if self._timer:
                self._timer.cancel()
            self._wakes_at, self._timer = (
                now + wait,
                asyncio.get_running_loop().call_later(max(wait, 0.002), self._wake),
            )

    def _wake(self) -> None:
        self._wakes_at, self._timer = math.inf, None
        self.pump()

    def _start_episodes(self) -> None:
        scheduler = self.batch.scheduler
        for link in self.links:
            link.crowd = link.crowd if link.plays else None
            while self._suspects and (link.crowd or not link.plays) and not link.draining:
                if len(link.plays) >= (crowd := min(link.crowd or 1 << 30, self._suspects[0].crowd or 1)):
                    break
                link.crowd = crowd
                self._start(self._suspects.popleft(), link)
        # Suspects need an empty worker.
        if len(self.plays) >= scheduler.concurrency or (self._suspects and not any(link.crowd for link in self.links)):
            return
        links = [link for link in self.links if not link.crowd and not link.draining]
        room = sum(max(0, link.capacity - len(link.plays)) for link in links)
        for job in scheduler.jobs(len(self.plays), min(room, _STARTS_AT_ONCE)):
            self._start(job, min(links, key=lambda link: (len(link.plays) >= link.capacity, len(link.plays))))

    def _start(self, job: Job, link: Link) -> None:
        track, id, orders = job.track, job.id, self.orders(link)
        if job.place is None:
            job.place, track.started = track.started, track.started + 1
        if self.batches.holds(job):
            return
        spent = job.earlier.cost_usd or 0.0
        self.plays[id] = link.plays[id] = Play(id, job, link, next(self._orders), spent, len(job.recorded))
        if self.batches.desks:
            self.plays[id].texts = []
        track.lane.active += 1
        track.lane.silent += 1
        if track.cell.id not in link.cells:
            link.cells.add(track.cell.id)
            orders.cells.append(track.cell)
        case = track.cases.get(job.case)
        orders.starts.append(Start(id, track.cell.id, job.seed, case, job.recorded[:], self.batch.offline))
        replaces = job.was not in ("new", "begun")
        self.records.append(
            Began(id, track.cell.id, case and case[0], job.seed, link.name, time.time(), job.earlier, replaces)
        )

    def abort(self, play: Play, cause: str = "aborted", error: str | None = None) -> None:
        """Fail an episode for a cause, or leave it pending without one. Its task cannot prevent that."""
        if not play.verdict and not play.ended:
            play.verdict = Ended(play.id, time.time(), cause=cause, error=error)
            self.orders(play.link).aborts.append(play.id)
        self._drop_waiting(play)

    def _drop_waiting(self, play: Play) -> None:
        for call in [call for call in play.calls.values() if call.sent_at is None]:
            self.calls.drop(call)

    def close(self, play: Play) -> None:
        if not play.calls and self.plays.get(play.id) is play:
            self._forget(play)
            if (ended := play.verdict or play.ended) and ended.cause != "aborted":
                self._end(play.job, ended, play.spent)
                if not all(play.spoke.values()):
                    self._watch_silence(play)

    def _forget(self, play: Play) -> None:
        del self.plays[play.id], play.link.plays[play.id]
        play.job.track.lane.active -= 1
        self._starts_at = 0.0
        if not self.plays:
            self._stirred.set()

    def _end(self, job: Job, ended: Ended, spent: float) -> None:
        batch, track = self.batch, job.track
        batch.ended += 1
        if batch.offline and (ended.cause == "diverged" or (ended.cause == "exception" and job.was == "ok")):
            batch.mismatched.append(ended)
            return
        self.records.append(ended)
        batch.scored += (not ended.cause) - (job.was == "ok")
        batch.failed += bool(ended.cause) - (job.was not in ("new", "begun", "ok"))
        if ended.cause:
            self.notices.failed(ended)
            self._watch_failures(job, ended)
            return
        self.notices.scored(track)
        track.first = None
        track.ended, track.spent = track.ended + 1, track.spent + spent
        track.lane.ended += 1
        track.lane.spent_on_ended += spent

    def _watch_failures(self, job: Job, ended: Ended) -> None:
        """Failures end sooner than successes, so judge a cell by the episodes that it started first."""
        track = job.track
        if track.first is None or (job.place or 0) >= _ALIKE:
            return
        track.first.append(likeness(ended))
        if len(track.first) == _ALIKE < track.todo and len(set(track.first)) == 1:
            self._stop_cell(track, f"Its first {_ALIKE} episodes all failed alike: {ended.error}")

    def _watch_silence(self, play: Play) -> None:
        """A model never got to speak in this episode. If that is so in all the first, the rest would be waste."""
        track = play.job.track
        track.mute += (play.job.place or 0) < _MUTE
        if track.mute == _MUTE < track.todo and not track.stopped:
            model = next(model for model, spoke in play.spoke.items() if not spoke)
            reason = f"In its first {_MUTE} episodes, every reply of {model} was empty and cut off."
            self._stop_cell(track, f"{reason} Raise sampling.max_tokens, or lower sampling.reasoning_effort.")

    def _stop_cell(self, track: Track, reason: str) -> None:
        self.store.plan.cells[track.cell.id].stopped = reason
        self._report(f"Cell {track.cell.id} ({track.cell.task}, {track.cell.model}) stopped. {reason}", 1)
        track.stopped = True
        for play in [play for play in self.plays.values() if play.job.track is track]:
            self.abort(play)

    def _report(self, reason: str, exit_code: int) -> None:
        self.batch.reasons[reason] = None
        self.batch.exit_code = max(self.batch.exit_code, exit_code)
        self.notices.once(reason)

    def halt(self, route: Route, reason: str) -> None:
        """Stop one model. Its episodes stay pending, and the others go on."""
        if not route.halted:
            route.halted = reason
            self._report(reason, 3)
            for track in (track for lane in self.batch.scheduler.lanes for track in lane.tracks):
                track.stopped = track.stopped or route in track.routes.values()
        self._abort_waiting(route)

    def _abort_waiting(self, route: Route | None) -> None:
        for link in self.links:
            for call in [call for call in link.calls.values() if call.sent_at is None and route in (None, call.route)]:
                self.abort(call.play)

    def out_of_money(self, play: Play, bound: float) -> None:
        if not self._is_broke:
            self._is_broke = True
            smaller = " A new sweep with lower max_tokens would reserve less." if bound > self.purse.cap / 20 else ""
            self._report(
                f"The budget of ${self.purse.cap:g} has ${max(0, self.purse.left):.4f} left, and the next call could "
                f"cost ${bound:.4f}. Resume with a higher budget.usd.{smaller}",
                3,
            )
        self.abort(play)

    def _disk_failed(self) -> None:
        if not isinstance(error := self.store.failure, OSError):
            raise RuntimeError("Compaction failed. The journal is intact.") from error
        self.stop(disk_message(self.store, error), 3)

    def stop(self, reason: str, exit_code: int, grace: float = GRACE) -> None:
        """Admit nothing new, and record the calls in flight for at most `grace` seconds."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        if not self.is_stopping:
            self.is_stopping = True
            self._report(reason, exit_code)
            self._abort_waiting(None)
            self.batches.interrupt()
        self._stirred.set()

    def _abandon(self, why: str, links: Sequence[Link]) -> list[Job]:
        """Close these workers' episodes without them. Gives those that could go on elsewhere."""
        unfinished = []
        for play in [play for link in links for play in link.plays.values()]:
            self.calls.lose(play, why)
            self.orders(play.link).aborts.append(play.id)
            if not play.verdict and not play.ended:
                unfinished.append(play.job)
            self.close(play)
        return unfinished

    def join(self, link: Link) -> None:
        self.links.append(link)
        self._stirred.set()

    def leave(self, link: Link, why: str) -> None:
        """A worker is gone. Episodes that have outlived two go on in ever smaller groups, until one dies alone."""
        self.links.remove(link)
        count = len(link.plays)
        if count and not self.is_stopping:
            self.notices.once(f"The worker {link.name} is gone ({why}). Its {count} episodes go on elsewhere.")
        for job in self._abandon(f"The worker {link.name} died with this call in flight.", [link]):
            job.deaths += 1
            job.lone_deaths += count == 1
            if job.lone_deaths >= 3:
                error = f"Its worker died {job.deaths} times, the last 3 with no other episode: {why}"
                self._end(job, Ended(job.id, time.time(), cause="killed_worker", error=error), 0.0)
            elif job.deaths >= 2 or count == 1:
                job.crowd = max(1, count // 8)
                self._suspects.appendleft(job)
            else:
                job.track.lane.ready.appendleft(job)
        self._ordered.pop(link, None)
        if count:
            self.pump()


def disk_message(store: Store, error: OSError) -> str:
    remedy = "Restore it" if isinstance(error, FileNotFoundError) else "Make room"
    return f"Cannot write to the disk at {store.folder}: {error.strerror or error}. {remedy}, then resume."
