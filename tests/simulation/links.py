"""The ways between the driver and a worker: within one process, or over a network that delays, reorders and loses."""

import itertools

from episweep.core import events
from episweep.core.state import WorkerState
from episweep.worker.protocol import InOrder
from simulation.worker import Worker

_CAPACITY = 1000


class LocalLink:
    def __init__(self, driver, name):
        self.state = WorkerState(name, _CAPACITY)
        self.worker = Worker(driver.world, lambda reports: driver.step(events.Reported(self.state, reports)), None)
        self.send = self.worker.obey
        self.close = self.worker.end


class RemoteLink:
    """A lost message blocks all later ones, until the driver gives the worker up. The worker may live on meanwhile."""

    def __init__(self, driver, name):
        self.state = WorkerState(name, _CAPACITY, is_remote=True)
        self.worker = Worker(driver.world, self._report, self._break)
        self.is_alive = True
        self._driver, self._world, self._is_broken = driver, driver.world, False
        self._orders, self._reports = (itertools.count(), InOrder()), (itertools.count(), InOrder())

    def send(self, orders):
        self._transmit(orders, *self._orders, self.worker, self.worker.obey)
        if self._world.faults.strikes("worker_deaths"):
            self._world.clock.after(self._world.rng.random() / 2, self.worker, self.worker.die)

    def _report(self, reports):
        self._transmit(events.Reported(self.state, reports), *self._reports, self, self._driver.step)

    def _transmit(self, message, numbers, in_order, receiver, handle):
        world, number = self._world, next(numbers)
        if world.faults.strikes("lost_messages"):
            self._break()
        else:
            lag = world.scenario.lag * 2 * world.rng.random()
            world.clock.after(lag, receiver, self._arrive, in_order, number, message, handle)

    def _arrive(self, in_order, number, message, handle):
        for due in in_order.take(number, message):
            handle(due)

    def _break(self):
        if not self._is_broken:
            self._is_broken = True
            self._world.clock.after(self._world.rng.choice([0.1, 3]), self, self._give_up)

    def _give_up(self):
        self.close()
        self._driver.replace(self)

    def close(self):
        """The worker still follows the orders that are on their way."""
        self.is_alive = False
        self._world.clock.after(0.2, self.worker, self.worker.end)
