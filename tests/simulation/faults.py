"""Decides when each of a scenario's faults strikes."""

from collections import Counter

KINDS = (
    "crashes",
    "write_failures",
    "stops",
    "worker_deaths",
    "lost_messages",
    "drains",
    "slow_compactions",
    "changes",
)


class Crash(Exception):
    """The driver is killed."""


class Faults:
    """Spreads each kind over the moments at which it could strike. `struck` counts what has happened."""

    def __init__(self, scenario, rng):
        self.struck = Counter()
        self._rng = rng
        self._left = {kind: getattr(scenario, kind) for kind in KINDS}
        # Roughly the steps of an undisturbed run. Each has several moments for a crash, and each crash adds steps.
        steps = scenario.episodes * len(scenario.models) * len(scenario.turns)
        self._gaps = {kind: 2 + 2 * steps // (1 + count) for kind, count in self._left.items()}
        self._gaps["crashes"] = 3 * self._gaps["crashes"] + 10
        self._countdowns = {kind: rng.randint(1, gap) for kind, gap in self._gaps.items() if kind != "changes"}
        self._countdowns["changes"] = 1

    def strikes(self, kind):
        if not self._left[kind]:
            return False
        self._countdowns[kind] -= 1
        if self._countdowns[kind]:
            return False
        self._countdowns[kind] = self._rng.randint(1, self._gaps[kind])
        self._left[kind] -= 1
        self.struck[kind] += 1
        return True

    def may_crash(self, moment):
        if self.strikes("crashes"):
            self.struck[f"crashes {moment}"] += 1
            raise Crash
