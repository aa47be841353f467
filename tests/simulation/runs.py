"""Several runs on one machine, which call one provider and see one board."""

from simulation.driver import Driver
from simulation.scenario import Scenario
from simulation.world import World


class Runs:
    def __init__(self, model, seed=0):
        """`model` is as the provider has it."""
        self._seed, self._host = seed, World(Scenario((model,)), seed)
        self.clock, self.provider = self._host.clock, self._host.provider

    def start(self, model, **scenario):
        self._seed += 1
        world = World(
            Scenario((model,), **{"episodes": 20_000, "turns": ("ask",) * 4, "tick": 0.1} | scenario), self._seed
        )
        world.clock, world.provider, world.board = self.clock, self.provider, self._host.board
        world.drivers.append(driver := Driver(world))
        driver.start()
        return driver

    def kill(self, driver):
        driver.crashed = True
        driver.exit()

    def measure(self, seconds, *drivers):
        """Let time pass. Gives the replies a second, the share refused, and each driver's calls a second."""
        begin, calls = len(self.provider.log), [driver.ledger.calls for driver in drivers]
        self.clock.sleep(seconds)
        log = self.provider.log[begin:]
        refused = sum(request.outcome == "429" for request in log)
        each = [(driver.ledger.calls - before) / seconds for driver, before in zip(drivers, calls, strict=True)]
        return (len(log) - refused) / seconds, refused / max(1, len(log)), *each
