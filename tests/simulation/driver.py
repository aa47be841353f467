"""Stands in for the runtime during one command: it steps the real core, writes its records, and delivers its orders."""

import itertools
import math
from dataclasses import replace

from episweep.core import events
from episweep.core.ledger import Ledger
from episweep.core.machine import Machine
from episweep.core.shares import BEAT
from episweep.core.state import RunState
from episweep.worker.protocol import Orders
from simulation import batches, workload
from simulation.links import LocalLink, RemoteLink

# The shortest sleep of an event loop.
_TIMER_GRAIN = 0.001
INTERRUPTED = 130


class Driver:
    def __init__(self, world):
        self.world, self.is_alive = world, True
        self.crashed = self.is_journal_broken = False
        self.workload = workload.build(world.scenario, world.disk)
        self.ledger = Ledger(world.budget, world.disk.spend())
        self.machine = Machine(self.workload, self.ledger, world.rng, world.scenario.tick)
        self.started_at = self.ended_at = world.clock.now
        self.notices = {}
        self.links = {}
        self._jobs = []
        self._names = (f"worker-{number}" for number in itertools.count())
        self._wake_at = math.inf

    @property
    def is_done(self):
        return self.workload.state is RunState.DONE

    def start(self):
        remote = self.world.scenario.remote_workers
        for kind in [RemoteLink] * remote or [LocalLink]:
            self._add_worker(kind)
        self.step(events.Started(batches.left_open(self.world.disk)))
        for pool in dict.fromkeys(route.pool for route in self.workload.routes if route.pool.share):
            self._follow_share(pool)

    def _follow_share(self, pool):
        self.step(events.ShareRead(pool, self.world.board.read(pool.share.name, self)))
        self.world.clock.after(BEAT, self, self._follow_share, pool)

    def _add_worker(self, kind):
        link = kind(self, next(self._names))
        self.links[link.state] = link
        self.step(events.WorkerReady(link.state))

    def replace(self, link):
        del self.links[link.state]
        self.step(events.WorkerLost(link.state, "its connection broke"))
        self.world.clock.after(self.world.rng.choice([0.1, 2]), self, self._add_worker, RemoteLink)

    def stop(self):
        self.step(events.StopRequested("Interrupted.", INTERRUPTED, self.world.scenario.grace))

    def set_budget(self, usd):
        """Gives the core's refusal, if any. As in the runtime, a higher budget is stored before it can be spent."""
        before = self.world.budget
        is_raised = usd is None or (before is not None and usd >= before)
        if is_raised:
            self.world.budget = usd
        if not (refusal := self.step(events.BudgetSet(usd)).refusal):
            self.world.budget = usd
        return refusal

    def set_quota(self, **limits):
        self.step(events.QuotasSet({route: replace(route.api, **limits) for route in self.workload.routes}))

    def pause(self, seconds):
        self.step(events.PauseSet(True))
        self.world.clock.after(seconds, self, self.step, events.PauseSet(False))

    def _change(self):
        """The user sets something, and may well ask for a budget that is too low."""
        rng, world = self.world.rng, self.world
        match rng.choice(["budget", "budget", "budget", "concurrency", "pause", "quota"]):
            case "budget":
                self.set_budget(
                    rng.choice([1, 1.05, 1.3, 3]) * rng.choice([world.provider.bill, world.budget or 0.02]) + 1e-3
                )
            case "concurrency":
                self.step(events.ConcurrencySet(rng.choice([1, 3, 1000])))
            case "pause":
                self.pause(rng.choice([0.1, 5]))
            case "quota" if not any(model.slots for model in world.scenario.models):
                self.set_quota(rpm=rng.choice([None, 120, 6000]), max_in_flight=rng.choice([None, 2]))

    def step(self, *happened):
        clock = self.world.clock
        effects = self.machine.step(clock.now, clock.wall, happened)
        if effects.records or effects.orders:
            self._commit(effects)
        if effects.share_note:
            self.world.board.write(self, *effects.share_note)
        for notice in effects.notices:
            self.notices.setdefault(notice.key, notice.text)
        for lane, episodes in effects.recalls:
            found = {pending.id: self.world.disk.recall(pending.id, pending.has_run_dry) for pending in episodes}
            clock.after(0.01, self, self.step, events.Recalled(lane, episodes, found))
        for batch in effects.batches:
            self._jobs.append(batches.BatchJob(self, batch))
        while effects.abandons_batches and self._jobs:
            clock.after(0, self, self._jobs.pop().close)
        if effects.wake_at < self._wake_at - _TIMER_GRAIN:
            seconds = max(effects.wake_at - clock.now, _TIMER_GRAIN)
            self._wake_at = clock.now + seconds
            clock.after(seconds, self, self._wake, self._wake_at)
        return effects

    def _wake(self, due_at):
        if due_at == self._wake_at:
            self._wake_at = math.inf
            self.step()

    def _commit(self, effects):
        world, faults = self.world, self.world.faults
        if effects.records and not self.is_journal_broken:
            # A frame counts whole or not at all, so a torn one is as if it had never been written.
            faults.may_crash("that tear a frame")
            if faults.strikes("write_failures"):
                self.is_journal_broken = True
                world.clock.after(0, self, self.step, events.JournalBroken("The disk is full."))
            else:
                world.disk.append(effects.records)
                faults.may_crash("between a write and its orders")
        for worker, orders in effects.orders.items():
            if link := self.links.get(worker):
                link.send(Orders(drops=orders.drops, aborts=orders.aborts) if self.is_journal_broken else orders)
                faults.may_crash("after orders")
        if faults.strikes("stops"):
            world.clock.after(world.rng.random() / 2, self, self.stop)
        if faults.strikes("changes"):
            world.clock.after(world.rng.random() / 2, self, self._change)
        if faults.strikes("drains") and self.links:
            world.clock.after(0, self, self._drain, world.rng.choice(list(self.links.values())))
        if faults.strikes("slow_compactions"):
            world.clock.after(0, self, self.step, events.StorageBehind(True))
            world.clock.after(5, self, self.step, events.StorageBehind(False))

    def _drain(self, link):
        self.step(events.WorkerDraining(link.state))
        self.world.clock.after(5, link.worker, link.worker.die)

    def exit(self):
        self.is_alive, self.ended_at = False, self.world.clock.now
        if not self.crashed:
            self.world.board.leave(self)
        for link in self.links.values():
            link.close()
