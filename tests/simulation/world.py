"""One simulated run: the user starts it, and resumes it until nothing more can be done."""

from random import Random

from simulation import promises
from simulation.board import Board
from simulation.clock import Clock
from simulation.disk import Disk
from simulation.driver import Driver
from simulation.faults import Crash, Faults
from simulation.provider import Provider
from simulation.scenario import draw

QUICK_SEEDS = range(200)
_MOST_EVENTS = 100_000
_MOST_SPARE_COMMANDS = 40


class World:
    def __init__(self, scenario, seed=0, most_events=None):
        self.scenario, self.budget, self._most_events = scenario, scenario.budget, most_events or _MOST_EVENTS
        self.rng, self.clock, self.disk = Random(seed), Clock(), Disk()
        self.provider = Provider(scenario, self.clock, self.rng)
        self.faults = Faults(scenario, self.rng)
        self.board = Board(self.clock)
        self.drivers = []
        for neighbour in scenario.neighbours:
            self.board.invite(neighbour)

    def command(self, stop_after=None):
        """Run or resume once, until the driver ends or crashes. Gives the driver."""
        self.drivers.append(driver := Driver(self))
        if stop_after is not None:
            self.clock.after(stop_after, driver, driver.stop)
        try:
            driver.start()
            for _ in range(self._most_events):
                if driver.is_done:
                    break
                self.clock.advance()
            else:
                promises.never_ends(driver)
        except Crash:
            driver.crashed = True
        driver.exit()
        self.clock.sleep(0.25)
        self.disk.compact()
        promises.check_command(self, driver)
        return driver

    def finish(self):
        """Resume until a command ends well, with more money if it asks for that. Then check the promises."""
        for _ in range(self.scenario.crashes + _MOST_SPARE_COMMANDS):
            driver = self.command()
            if driver.crashed:
                continue
            # The runner gives a failed write its exit code, also when the core had nothing left to do.
            if not (driver.workload.exit_code or driver.is_journal_broken or promises.unexpected_failures(self)):
                promises.check_run(self)
                return self
            if any("budget" in reason for reason in driver.workload.reasons):
                self.budget *= 2
            if not driver.is_journal_broken and "Interrupted." not in driver.workload.reasons:
                self._wait_out_outages()
        raise promises.Broken(f"No resume finishes the run. The last one said: {list(driver.notices.values())}")

    def _wait_out_outages(self):
        now = self.clock.now
        outages = [outage for model in self.scenario.models for outage in model.outages]
        self.clock.sleep(max((outage.end - now for outage in outages if outage.start <= now < outage.end), default=0))


def simulate(seed):
    """Play the scenario of this seed to its end. Gives the world, if every promise was kept."""
    try:
        return World(draw(seed), seed).finish()
    except Exception as error:
        error.add_note(f"Seed {seed}. To repeat it: python benchmarks/simulation.py --seed={seed}")
        raise
