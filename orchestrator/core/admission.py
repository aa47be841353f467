"""Holds calls until their model, its quota and the budget let them go, oldest episode first."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from episweep.core.effects import Context
from episweep.core.episodes import Episodes
from episweep.core.health import ModelState
from episweep.core.ledger import Ledger
from episweep.core.quota import MOST_WAITING
from episweep.core.replicas import Replica, ReplicaSet
from episweep.core.routes import QuotaPool, Route
from episweep.core.state import Call, CallState, Lane, WorkerState
from episweep.storage.records import Sent
from episweep.worker.protocol import replica_key

_Queue = list[tuple[int, int, Call]]
# A new worker can be slow to send. Grants would pile up there meanwhile, and then leave in one burst.
_WARM_UP = 3.0
# A probe of a dropped replica holds up the call that carries it, so it gets only this many seconds.
_REPLICA_PROBE_SECONDS = 30.0


class Admission:
    """`queues` has the calls that wait for each quota, and `held` those that wait for a model that is not up.

    `parked` has those that wait for room on their agent's replica, or on any, so that a full one holds up no other.
    """

    def __init__(self, context: Context, ledger: Ledger, episodes: Episodes) -> None:
        self.queues: dict[QuotaPool, _Queue] = {}
        self.held: defaultdict[Route, _Queue] = defaultdict(list)
        self.parked: dict[Replica | ReplicaSet, _Queue] = {}
        self.backing_off: Counter[Route] = Counter()
        self.is_short_of_money = False
        self._context, self._ledger, self._episodes = context, ledger, episodes
        self._resting: list[tuple[float, int, Call]] = []
        self._warming: dict[WorkerState, list[Call]] = {}
        self._tickets = itertools.count()

    def queue(self, call: Call) -> None:
        """A probe goes before all else, since every call of its model waits for it."""
        call.state = CallState.QUEUED
        order = -1 if call.displaced else call.episode.order
        heapq.heappush(self.queues.setdefault(call.route.pool, []), (order, next(self._tickets), call))

    def hold(self, call: Call) -> None:
        call.state = CallState.HELD
        heapq.heappush(self.held[call.route], (call.episode.order, next(self._tickets), call))

    def take_held(self, route: Route) -> Call | None:
        """The oldest episode's held call."""
        held = self.held[route]
        while held:
            if (call := heapq.heappop(held)[2]).state is CallState.HELD:
                return call
        return None

    def back_off(self, call: Call, until: float) -> None:
        call.state = CallState.BACKING_OFF
        self.backing_off[call.route] += 1
        heapq.heappush(self._resting, (until, next(self._tickets), call))

    def rested(self) -> Iterator[Call]:
        """The calls whose backoff is over."""
        while self._resting and self._resting[0][0] <= self._context.now:
            call = heapq.heappop(self._resting)[2]
            self.backing_off[call.route] -= 1
            if call.state is CallState.BACKING_OFF:
                yield call

    def room(self, lane: Lane) -> int:
        """How many more episodes the lane should start: enough that its quotas never idle, and no more."""
        room, warming = MOST_WAITING, sum(map(len, self._warming.values()))
        for route in lane.routes:
            if self.held.get(route) and route.health.state is not ModelState.STOPPED:
                return 0
            if not route.is_batched:
                pool = route.pool
                room = min(room, pool.quota.line_length(pool.typical) - len(self.queues.get(pool, ())))
                if route.replicas and self.parked:
                    room = min(room, self._room_on(route.replicas))
        return room - warming

    def _room_on(self, replicas: ReplicaSet) -> int:
        """A new episode goes to the replica with the shortest line, so that one decides."""
        standing, parked = replicas.standing, self.parked
        wanted = max(2, int(min(sum(each.window for each in standing) / 2, MOST_WAITING)))
        return wanted - len(parked.get(replicas, ())) - min(len(parked.get(each, ())) for each in standing)

    def waiting_for(self, pool: QuotaPool) -> int:
        """How many calls only the quota holds back."""
        return 0 if self.is_short_of_money else len(self.queues.get(pool, ()))

    def admit(self, cutoff: float) -> float:
        """Grant every call that may go, and give when to try again. Episodes after `cutoff` get no money."""
        wait = self._resting[0][0] - self._context.now if self._resting else math.inf
        self.is_short_of_money = False
        if self._warming:
            self._queue_warm()
        if self.parked:
            self._queue_parked()
        if not self.queues:
            return self._context.now + wait
        for pool, queue in sorted(self.queues.items(), key=lambda item: item[1][0][0]):
            wait = min(wait, self._admit_from(pool, queue, cutoff))
            if not queue:
                del self.queues[pool]
        return self._context.now + wait

    def _queue_warm(self) -> None:
        for worker in [worker for worker in self._warming if (worker.warm_at or 0) <= self._context.now]:
            for call in self._warming.pop(worker):
                if call.state is CallState.QUEUED:
                    self.queue(call)

    def _queue_parked(self) -> None:
        for place, parked in list(self.parked.items()):
            if isinstance(place, Replica):
                room = place.room if place.dropped_at is None else math.inf
            else:
                room = place.room(self._context.now)
            while parked and room > 0:
                if (call := heapq.heappop(parked)[2]).state is CallState.QUEUED:
                    self.queue(call)
                    room -= 1
            if not parked:
                del self.parked[place]

    def unpark(self) -> None:
        """Let every parked call look for room anew, since the limits of its replicas may have changed."""
        while self.parked:
            for *_, call in self.parked.popitem()[1]:
                if call.state is CallState.QUEUED:
                    self.queue(call)

    def _place(self, call: Call, replicas: ReplicaSet) -> Replica | ReplicaSet | None:
        """Choose the call's replica. If that has no room, gives what the call has to wait for."""
        home = replicas.members[0]
        if replicas.has_choice:
            found = (call.episode.homes or {}).get((call.route, call.asked.agent))
            if not found or found.dropped_at is not None:
                call.replica = replicas.choose(self._context.now, call.avoided)
                return None if call.replica else replicas
            home = found
        call.replica = home
        return None if home.room > 0 else home

    def _admit_from(self, pool: QuotaPool, queue: _Queue, cutoff: float) -> float:
        ledger, quota, share, now = self._ledger, pool.quota, pool.share, self._context.now
        while queue:
            order, _, call = queue[0]
            if call.state is not CallState.QUEUED:
                heapq.heappop(queue)
                continue
            route, usd = call.route, call.max_cost_usd if ledger.is_capped else None
            if route.health.in_flight >= route.health.window and not call.displaced:
                heapq.heappop(queue)
                self.hold(call)
                continue
            if (warm_at := call.episode.worker.warm_at) and now < warm_at:
                heapq.heappop(queue)
                self._warming.setdefault(call.episode.worker, []).append(call)
                continue
            if route.replicas and not call.displaced and (full := self._place(call, route.replicas)):
                heapq.heappush(self.parked.setdefault(full, []), heapq.heappop(queue))
                continue
            charge = pool.typical = route.charge(call.asked)
            if charge[1] > quota.fewest_tokens and (excess := quota.too_large(charge)):
                self._episodes.abort(call.episode, "too_large", f"{excess} Shorten the prompt, or raise the quota.")
            elif usd and usd > ledger.left_usd:
                self._episodes.out_of_money(call.episode, usd)
            elif usd and (order > cutoff or not ledger.allows(usd)):
                self.is_short_of_money = True
                break
            elif share and not share.allows(now):
                break
            elif wait := quota.wait(charge, now):
                return wait
            else:
                heapq.heappop(queue)
                call.charge = charge
                if share:
                    share.take(charge)
                self._grant(call)
        return math.inf

    def _grant(self, call: Call) -> None:
        context, asked, worker = self._context, call.asked, call.episode.worker
        if worker.warm_at is None:
            worker.warm_at = context.now + _WARM_UP if worker.is_remote else 0.0
        self._ledger.reserve(call.max_cost_usd)
        call.state, call.number, call.sent_at = CallState.IN_FLIGHT, call.route.health.send(), context.now
        if call.first_sent_at is None:
            call.first_sent_at = context.now
        url = self._send_to(call, call.replica) if call.replica else call.route.base_url
        context.effects.records.append(Sent(asked.episode, asked.serial, context.wall, url, call.max_cost_usd))
        orders = context.effects.orders[worker]
        orders.grants.append(asked.serial)
        if call.displaced:
            orders.probes.append((asked.serial, asked.sampling))
        elif asked.sampling != call.wanted:
            orders.samplings.append((asked.serial, asked.sampling))

    def _send_to(self, call: Call, replica: Replica) -> str:
        """Count the call there, keep its agent there, and tell the worker. Gives the address."""
        route, episode = call.route, call.episode
        call.ticket = replica.send(self._context.now)
        if route.replicas and route.replicas.has_choice:
            seconds = None
            if not call.displaced:
                homes = episode.homes = episode.homes or {}
                replica.agents += homes.get((route, call.asked.agent)) is not replica
                homes[route, call.asked.agent] = replica
            elif route.health.state is not ModelState.DOWN:
                seconds = _REPLICA_PROBE_SECONDS
            order = call.asked.serial, replica_key(route.key, replica.url), seconds
            self._context.effects.orders[episode.worker].replicas.append(order)
        return replica.url
