"""What follows a temporary failure: another attempt, a wait for the model to come back, or giving up."""

import math

from msgspec.structs import replace

from episweep.core.admission import Admission
from episweep.core.effects import Context
from episweep.core.episodes import Episodes
from episweep.core.health import ModelState
from episweep.core.notices import Notices, stop_reason
from episweep.core.replicas import Replica, ReplicaSet
from episweep.core.routes import Route
from episweep.core.state import Call, CallState, Workload
from episweep.providers.wire import TEMPORARY, Answer
from episweep.storage.records import PROBE, Asked

_FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_HINT = 0.25, 20.0, 120.0
# A provider that asks for a longer wait, or refuses everything for as long, has run out for today.
LONGEST_RATE_LIMIT = 1800.0
# A call that went silent has probably been billed, and is likely to take as long again.
_RETRIES_AFTER_SILENCE = 2
_RETRIES_OF_A_NEW_ADDRESS = 5
# A model's only call shows an outage by failing this often.
_LONE_FAILURES = 3
# A model that answers only probes stops once it has failed so many episodes in a row.
_MOST_GIVEN_UP = 20
_PROBE_SAMPLING = '{"max_tokens":16}'


class Retries:
    """While a model is down, its calls are held, and the oldest of them lends its place to a probe.

    A probe is a request of a few tokens. It costs next to nothing if it is lost, and it tells an outage from a prompt
    that the server cannot take. A dropped replica is probed in the same way, while the others serve the calls.
    """

    def __init__(
        self, context: Context, workload: Workload, episodes: Episodes, admission: Admission, notices: Notices
    ) -> None:
        self._context, self._workload, self._episodes = context, workload, episodes
        self._admission, self._notices = admission, notices
        self._probes: dict[Route | Replica, Call] = {}

    def in_context(self, call: Call, answer: Answer) -> Answer:
        """What an error means for this model. A proxy answers 404, or redirects, while its server restarts."""
        route, replica = call.route, call.replica
        if replica and route.replicas and (answer.cause in TEMPORARY or answer.cause == "model"):
            self._blame(call, route.replicas, replica, answer)
        may_pass = route.health.served_at > -math.inf or (replica and replica.dropped_at is not None)
        return replace(answer, cause="temporary") if answer.cause == "model" and may_pass else answer

    def _blame(self, call: Call, replicas: ReplicaSet, replica: Replica, answer: Answer) -> None:
        """The agent leaves a replica that has failed it, and all agents leave one that is dropped."""
        now = self._context.now
        if call.episode.homes and not call.displaced:
            call.episode.homes.pop((call.route, call.asked.agent), None)
            call.avoided = replica
        if replicas.should_drop(replica, None if call.displaced else call.episode.id, answer.cause, call.sent_at):
            # One that fails again soon after a probe must not take agents at every turn.
            replica.failed_probes = replica.failed_probes + 1 if now < replica.probe_at + _LONGEST_BACKOFF else 0
            replica.dropped_at, replica.probe_at = now, now + self._backoff(replica.failed_probes + 2, None)
            self._notices.dropped(call.route, replica, answer)

    def lend_to_dropped(self, call: Call, replicas: ReplicaSet) -> None:
        """If a dropped replica is due for a probe, let this call carry it."""
        for replica in replicas.members:
            is_due = replica.dropped_at is not None and self._context.now >= replica.probe_at
            if is_due and not self._is_probing(replica) and call.route.health.state is not ModelState.DOWN:
                self._lend(call, replica, replica)
                return

    def _is_probing(self, target: Route | Replica) -> bool:
        return target in self._probes and self._probes[target].state is not CallState.DONE

    def rate_limited(self, call: Call, answer: Answer, rest: float) -> None:
        now, route = self._context.now, call.route
        self._notices.retrying(route, answer)
        refused_for = now - max(route.health.answered_at, now if call.first_sent_at is None else call.first_sent_at)
        self._admission.back_off(call, now + rest)
        if max(answer.retry_after or 0, refused_for) > LONGEST_RATE_LIMIT:
            self._episodes.stop_model(route, stop_reason(route, "daily_quota", answer.error))

    def failed(self, call: Call, answer: Answer, batch: bool) -> None:
        now, route, health = self._context.now, call.route, call.route.health
        health.says_loading |= answer.is_loading
        if call.replica and call.replica.dropped_at is not None and self._excuses(call, answer):
            self._admission.back_off(call, now)
            return
        self._notices.retrying(route, answer)
        health.failing.add(call.episode.id)
        call.failures += 1
        call.silences += answer.went_silent
        call.last_failure = answer.cause or "", answer.error
        if not batch and self._suggests_outage(call):
            health.go_down(now, now + self._backoff(1, answer.retry_after))
        if health.state is ModelState.DOWN:
            self._admission.hold(call)
        elif self._is_exhausted(call):
            self._give_up(call)
        else:
            self._admission.back_off(call, now + self._backoff(call.failures, answer.retry_after))

    def _excuses(self, call: Call, answer: Answer) -> bool:
        """Whether a failure on a dropped replica is none of the call's. Its prompt may be what brings replicas down."""
        call.excused += 1
        replicas = len(call.route.replicas.members) if call.route.replicas else 0
        return answer.cause == "unreachable" or call.excused <= replicas

    def _suggests_outage(self, call: Call) -> bool:
        health = call.route.health
        if health.ends_a_row_of_failures(call.number):
            return True
        if self._is_exhausted(call):
            return health.is_worth_waiting_for or len(health.failing) > 1
        is_alone = call.failures >= _LONE_FAILURES and not (health.in_flight or call.fails_alone)
        return is_alone and health.is_worth_waiting_for and health.served_at < call.sent_at

    def _retries(self, route: Route, cause: str | None) -> int:
        is_new = cause == "unreachable" and not route.health.is_worth_waiting_for
        return min(route.api.retries, _RETRIES_OF_A_NEW_ADDRESS) if is_new else route.api.retries

    def _is_exhausted(self, call: Call) -> bool:
        return call.failures > self._retries(call.route, call.last_failure[0]) or call.silences > _RETRIES_AFTER_SILENCE

    def _backoff(self, failures: int, hint: float | None) -> float:
        longest = min(_FIRST_BACKOFF * 2 ** min(failures - 1, 10), _LONGEST_BACKOFF)
        return float(max(longest * self._context.rng.uniform(0.5, 1), min(hint or 0, _LONGEST_HINT)))

    def _give_up(self, call: Call) -> None:
        """The call has had its retries, and nothing shows that its model is down."""
        (cause, error), route, health = call.last_failure, call.route, call.route.health
        call.state = CallState.HELD
        is_absent = cause == "unreachable" and not health.is_worth_waiting_for
        if is_absent or (health.given_up >= _MOST_GIVEN_UP and self._workload.has_more_for(route)):
            self._episodes.stop_model(route, stop_reason(route, "outage", error))
        else:
            # A resume begins with the episodes that failed so before, and must get past them.
            health.given_up += call.episode.pending.was != "failed"
            self._episodes.abort(call.episode, cause, f"After {call.failures} attempts: {error}")

    def tend(self) -> float:
        """Send the probes that are due, and let go of the calls of models that are back. Gives when to look again."""
        due = float("inf")
        for route, held in self._admission.held.items():
            health = route.health
            if not held or health.state is ModelState.STOPPED:
                continue
            if health.state is not ModelState.DOWN:
                for _ in range(int(min(len(held), health.window - health.in_flight))):
                    if call := self._admission.take_held(route):
                        self._admission.queue(call)
            elif not self._is_probing(route):
                if self._context.now < health.probe_at:
                    due = min(due, health.probe_at)
                elif call := self._admission.take_held(route):
                    self._probe_with(call)
        return due

    def _probe_with(self, call: Call) -> None:
        """Any replica may be the first to come back, so they take turns."""
        route, replica = call.route, None
        if route.replicas and route.health.failed_probes:
            replica = min(route.replicas.members, key=lambda each: each.probed_at)
        elif route.replicas:
            replica = max(route.replicas.standing, key=lambda each: each.served_at)
        self._lend(call, route, replica)
        self._admission.queue(call)

    def _lend(self, call: Call, target: Route | Replica, replica: Replica | None) -> None:
        fitted = call.route.fitter.fit(_PROBE_SAMPLING, ())
        what = {"sampling": fitted.sampling, "max_tokens": fitted.terms.max_tokens, "size": len(str(PROBE))}
        plain = {"rich": False, "images": 0, "has_documents": False, "defaults": (), "visible_limit": None}
        call.displaced, call.replica, self._probes[target] = replace(call.asked, fresh=[]), replica, call
        self._ask(call, replace(call.displaced, prompt=[], key="probe", is_probe=True, **what, **plain))

    def _ask(self, call: Call, asked: Asked) -> None:
        call.asked, call.max_cost_usd = asked, call.route.max_cost(asked)
        self._context.effects.records.append(asked)

    def probed(self, call: Call, answer: Answer) -> None:
        """A probe has ended, and the call that carried it is held again. Any answer but a fault shows a live server."""
        now, route, health = self._context.now, call.route, call.route.health
        assert call.displaced
        self._ask(call, call.displaced)
        call.displaced = None
        self._admission.hold(call)
        if replica := call.replica:
            self._replica_probed(route, replica, answer)
            if self._probes.get(replica) is call:
                del self._probes[replica]
                return
        del self._probes[route]
        if answer.cause not in TEMPORARY:
            self._recover(route)
            return
        health.failed_probes += 1
        health.says_loading |= answer.is_loading
        health.probe_at = now + self._backoff(health.failed_probes + 1, answer.retry_after)
        is_over = now - (now if health.down_since is None else health.down_since) >= route.api.outage_wait
        if not (is_over or health.is_worth_waiting_for):
            has_exhausted = any(self._is_exhausted(held) for *_, held in self._admission.held[route])
            hangs = answer.went_silent and health.failed_probes > _RETRIES_AFTER_SILENCE
            # One probe may fail by chance, while the exhausted call fails for its prompt.
            is_confirmed = has_exhausted and (health.failed_probes > 1 or answer.went_silent)
            is_over = is_confirmed or hangs or health.failed_probes >= self._retries(route, answer.cause)
        if is_over and health.failed_probes >= (len(route.replicas.members) if route.replicas else 0):
            self._episodes.stop_model(route, stop_reason(route, "outage", answer.error))
        elif health.is_worth_waiting_for:
            self._notices.down(route, answer)

    def _replica_probed(self, route: Route, replica: Replica, answer: Answer) -> None:
        replica.probed_at = self._context.now
        if replica.dropped_at is None:
            return
        if answer.cause in TEMPORARY:
            replica.failed_probes += 1
            replica.probe_at = self._context.now + self._backoff(replica.failed_probes + 2, answer.retry_after)
        else:
            self._notices.taken_back(route, replica)
            replica.dropped_at, replica.probe_at = None, self._context.now
            replica.failing.clear()

    def _recover(self, route: Route) -> None:
        now, was_down = self._context.now, route.health.failed_probes > 0
        route.health.recover(now)
        if was_down:
            self._notices.back(route)
            for call in self._episodes.calls_to(route):  # the failures were not their own
                call.failures, call.silences, call.fails_alone = 0, 0, False
            return
        for call in list(iter(lambda: self._admission.take_held(route), None)):
            if call.state is not CallState.HELD:  # its episode has just been given up
                continue
            if not call.failures:
                self._admission.hold(call)
            elif self._is_exhausted(call):
                self._give_up(call)
            else:
                call.fails_alone = True
                self._admission.back_off(call, call.sent_at + self._backoff(call.failures, None))
