"""Gathers the calls of batched models into rounds, and keeps episodes back while a batch of theirs is open.

A call in a batch gets its journal records only with its result. Until then its docket stands for it, so that a
crash loses nothing. If its play is gone by then, the row is written all the same, and a later play replays it.
"""

import asyncio
import heapq
import math
import time
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from episweep.engine.batch_trip import Arrived, Desk, Trip
from episweep.engine.routes import Route
from episweep.engine.state import Call, Job
from episweep.errors import ConfigError
from episweep.storage import dockets
from episweep.storage.files import StoreError
from episweep.worker.protocol import Recorded

if TYPE_CHECKING:
    from episweep.engine.coordinator import Coordinator

# A round leaves once no call has joined it for this long and every episode waits for a batch.
_QUIET = 0.3
# Episodes that are busy with something else hold it back no longer than this.
_PATIENCE = 120.0


class Batches:
    def __init__(self, coordinator: "Coordinator") -> None:
        self.desks: dict[Route, Desk] = {}
        self.trips: dict[Trip, asyncio.Task[None] | None] = {}
        self.arrived: dict[str, Arrived] = {}
        # For each episode, its calls in open batches that no play waits for.
        self.unattended: Counter[str] = Counter()
        self._parked: dict[str, Job] = {}
        self._coordinator = coordinator

    def begin(self) -> None:
        """Take over the batches that earlier commands left open. Those of other models only hold their money."""
        coordinator, folder, batch = self._coordinator, self._coordinator.store.folder, self._coordinator.batch
        lanes = [] if batch.offline else batch.scheduler.lanes
        routes = {(route.name, route.id): route for lane in lanes for route in lane.routes}
        self.desks = {route: Desk(route) for route in routes.values() if route.is_batched}
        self.trips, self.arrived, self.unattended, self._parked = {}, {}, Counter(), {}
        coordinator.purse.batched = 0.0
        try:
            for docket in dockets.read_all(folder):
                if docket.batch_id and batch.history.has_batch(docket.batch_id, docket.at):
                    dockets.remove(folder, docket)
                elif route := routes.get((docket.model, docket.model_id)):
                    trip = Trip(coordinator, self.desks.get(route) or Desk(route))
                    trip.inherit(docket, dockets.read_entries(folder, docket))
                    self.trips[trip] = None
                else:
                    coordinator.purse.spent += docket.reserved_usd
        except StoreError as error:
            raise ConfigError(str(error)) from error
        self._hold_lanes()

    def _hold_lanes(self) -> None:
        """Under a budget, episodes that have begun must get the money before new ones take it."""
        waiting = {trip.desk.route for trip in self.trips if trip.is_inherited}
        for lane in self._coordinator.batch.scheduler.lanes:
            lane.is_held = self._coordinator.purse.cap < math.inf and not waiting.isdisjoint(lane.routes)

    def holds(self, job: Job) -> bool:
        """Whether the episode must wait for a batch before it starts. If not, it gets what has arrived for it."""
        if job.id in self.unattended:
            self._parked[job.id] = job
            return True
        if arrived := self.arrived.get(job.id):
            job.earlier = arrived.tally
            job.recorded += (Recorded(each.key, each.answer, at < job.track.accepted) for at, each in arrived.answers)
            arrived.answers.clear()
        return False

    def release(self, episodes: Iterable[str]) -> None:
        """One unattended call of each of these episodes is settled."""
        for episode in episodes:
            self.unattended[episode] -= 1
            if not self.unattended[episode]:
                del self.unattended[episode]
                if job := self._parked.pop(episode, None):
                    job.track.lane.ready.append(job)

    def takes(self, call: Call) -> bool:
        """Queue a call for the next round, unless its model's last episodes go by the ordinary route."""
        desk = self.desks[call.route]
        call.bound = call.route.bound(call.asked, batch=not desk.is_direct)
        if not desk.is_direct:
            desk.joined_at = time.monotonic()
            desk.opened_at = desk.opened_at if desk.queue else desk.joined_at
            heapq.heappush(desk.queue, (call.play.order, call.asked.serial, call))
        return not desk.is_direct

    def tend(self, now: float, group: asyncio.TaskGroup) -> None:
        for desk in self.desks.values():
            if desk.queue and not desk.is_submitting and now >= desk.looks_at and not self._coordinator.is_stopping:
                desk.looks_at = now + _QUIET / 2
                if self._is_due(desk, now) and (calls := self._next_round(desk)):
                    desk.is_submitting = True
                    self.trips[Trip(self._coordinator, desk, calls)] = None
        for trip, task in list(self.trips.items()):
            if not task:
                self.trips[trip] = group.create_task(trip.run())
            elif task.done():
                del self.trips[trip]
                self._hold_lanes()

    def _is_due(self, desk: Desk, now: float) -> bool:
        if now - desk.opened_at > _PATIENCE:
            return True
        if now - desk.joined_at < _QUIET or desk.open >= desk.window:
            return False
        queued = {call for each in self.desks.values() for *_, call in each.queue}
        return all(
            any(call.trip or call in queued for call in play.calls.values())
            for play in self._coordinator.plays.values()
            if desk.route in play.job.track.lane.routes
        )

    def _next_round(self, desk: Desk) -> list[Call]:
        coordinator, purse, queue = self._coordinator, self._coordinator.purse, desk.queue
        desk.is_direct = self._are_stragglers(desk.route)
        room = min(desk.most, desk.window - desk.open)
        calls: list[Call] = []
        while queue and (len(calls) < room or desk.is_direct):
            order, serial, call = queue[0]
            bound = call.bound or 0.0
            if serial not in call.play.calls:
                pass
            elif desk.is_direct:
                coordinator.calls.queue(call)
            elif bound > purse.left and bound:
                coordinator.out_of_money(call.play, bound)
            elif bound and (order > coordinator.batch.scheduler.cutoff or not purse.allows_batch(bound)):
                break
            else:
                purse.batched += bound
                calls.append(call)
            heapq.heappop(queue)
        return calls

    def _are_stragglers(self, route: Route) -> bool:
        lanes = [lane for lane in self._coordinator.batch.scheduler.lanes if route in lane.routes]
        left = sum(lane.active + len(lane.ready) + max(0, lane.total - lane.taken) for lane in lanes)
        return left + len(self._parked) <= route.api.batch_stragglers

    def interrupt(self, at_once: bool = False) -> None:
        """The run is stopping. Batches stay open for a resume, or are cancelled if the user asked for that."""
        for trip, task in self.trips.items():
            trip.stirred.set()
            if at_once and task:
                task.cancel()

    def waiting_for(self) -> str | None:
        if self.trips:
            calls = sum(len(trip.calls) for trip in self.trips)
            return f"{calls:,} calls in {len(self.trips):,} {'batch' if len(self.trips) == 1 else 'batches'}"
        return "the next batch to fill" if any(desk.queue for desk in self.desks.values()) else None

    def end(self) -> None:
        if left := dockets.read_all(self._coordinator.store.folder) if not self._coordinator.batch.offline else []:
            self._coordinator.notices.once(
                f"{sum(docket.calls for docket in left):,} calls stay in open batches, which the provider goes on "
                "serving and billing. Resume within 29 days to collect them."
            )
