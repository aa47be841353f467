"""The servers of one model: which of them a call goes to, and which are dropped for now."""

import math
from collections.abc import Sequence

from episweep.core.capacity import Capacity
from episweep.providers.wire import FINAL, Answer

# Failures of so many episodes in a row drop a replica. Those of one episode may be the fault of its prompt.
_FAILING_EPISODES = 3


class Replica:
    """One server. It takes `most` calls at once, or as many as its `capacity` has found."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.most = math.inf
        self.capacity: Capacity | None = None
        self.in_flight = self.agents = 0
        self.served_at = self.probed_at = -math.inf
        self.latency = 0.0  # of its latest reply
        self._busy_since = 0.0
        self.failing: set[str] = set()  # the episodes that have met a failure since its last reply
        self.dropped_at: float | None = None
        self.failed_probes = 0
        self.probe_at = 0.0

    @property
    def window(self) -> float:
        return self.capacity.window if self.capacity else self.most

    @property
    def room(self) -> float:
        return self.window - self.in_flight

    @property
    def busyness(self) -> tuple[float, int]:
        """Calls count for more on a server that makes them wait. Among idle servers, agents take turns."""
        waits = max(1.0, self.capacity.stretch / 2) if self.capacity else 1.0
        return self.in_flight * waits, self.agents

    def will_have_room(self, now: float, latency: float) -> bool:
        """Whether its window is about to grow, if it is as quick as a replica with this latency."""
        is_alive = now - max(self._busy_since, self.served_at) < 2 * latency
        return is_alive and self.capacity is not None and self.capacity.may_take_more

    def send(self, now: float) -> tuple[int, int]:
        """A request goes out. Gives the ticket for `ended`."""
        if not self.in_flight:
            self._busy_since = now
        self.in_flight += 1
        return self.capacity.send() if self.capacity else 0, self.in_flight

    def ended(self, ticket: tuple[int, int], answer: Answer, latency: float, now: float) -> None:
        self.in_flight -= 1
        if answer.cause is None or answer.cause in FINAL:
            self.served_at, self.latency = now, latency
            self.failing.clear()
        if not self.capacity:
            return
        self.capacity.ended(*ticket, answer, latency)
        if answer.limits:
            self.capacity = None  # A server that states a quota refuses what it cannot take.
        elif answer.cause == "timeout" and not -math.inf < self.served_at < now - latency:  # else it hangs
            self.capacity.timed_out(*ticket)


class ReplicaSet:
    """A model's replicas, of which there may be only one. Models with one quota share those at the same address.

    The last one is never dropped: if it fails too, the model is down, which is the business of its `Health`.
    """

    def __init__(self, members: Sequence[Replica]) -> None:
        self.members = members
        self.has_choice = len(members) > 1

    @property
    def standing(self) -> Sequence[Replica]:
        return [each for each in self.members if each.dropped_at is None] or self.members

    def room(self, now: float) -> float:
        """For calls whose agents have no replica yet."""
        return sum(max(0, each.room) for each in self.standing) if self.choose(now) else 0

    def choose(self, now: float, avoided: Replica | None = None) -> Replica | None:
        """The least busy replica for an agent that has none, or None if the agent has to wait.

        It waits for one that is about to get room. Otherwise the first whose window grew would take every agent.
        """
        standing = self.standing
        latency = max(each.latency for each in standing)
        choices = (each for each in standing if each.room > 0 or each.will_have_room(now, latency))
        best = min(choices, key=lambda each: (each is avoided, each.busyness), default=None)
        return best if best and best.room > 0 else None

    def should_drop(self, replica: Replica, episode: str | None, cause: str | None, sent_at: float) -> bool:
        """Note that a request failed, and say whether the replica is to blame. A probe has no `episode`."""
        if episode:
            replica.failing.add(episode)
        others = [each for each in self.members if each is not replica and each.dropped_at is None]
        if not others or replica.dropped_at is not None:
            return False
        hangs = cause == "timeout" and replica.served_at < sent_at
        return hangs or not episode or cause in ("unreachable", "model") or len(replica.failing) >= _FAILING_EPISODES
