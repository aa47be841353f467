"""The life of a call on the coordinator: queued, admitted, recorded, and then released or tried again."""

import heapq
import itertools
import math
import random
import time
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from episweep.engine.forbidden import Forbidden
from episweep.engine.routes import Pool, Route
from episweep.engine.state import Call, Play
from episweep.providers.wire import FINAL, HALTING, LOST, REFIT, REJECTED, SIGNATURE, Answer
from episweep.storage.records import Answered, Asked, Sent
from episweep.worker.protocol import Recorded

if TYPE_CHECKING:
    from episweep.engine.coordinator import Coordinator

_LONGEST_BACKOFF = 20.0
# A provider that asks for a longer wait, or refuses everything for as long, has run out for today.
_LONGEST_WAIT = 1800.0
# A call that went silent has probably been billed, and is likely to take as long again.
_RETRIES_AFTER_SILENCE = 2
_REMEDIES = {
    "credit": "has no credit left. Add some",
    "key": "does not accept the key. Check it, and api.key_env",
    "model": "is unknown to its provider. Check its name and api.base_url",
    "package": "needs a package that is not installed. Install it",
    "daily_quota": "has used up a long-term quota. Wait for that to renew",
    "outage": "does not answer. Check the server and api.base_url",
}


class Calls:
    def __init__(self, coordinator: "Coordinator") -> None:
        self.count = self.in_flight = 0
        self.waiting: dict[Pool, None] = {}
        self.short_of_money = False
        self._coordinator, self._purse = coordinator, coordinator.purse
        self.forbidden = Forbidden(coordinator)
        self._resting: list[tuple[float, int, Call]] = []
        self._tickets = itertools.count()

    def ask(self, play: Play, asked: Asked) -> None:
        coordinator, track = self._coordinator, play.job.track
        route = track.routes[asked.model]
        self._fit(call := Call(asked, play, route, asked.sampling))
        play.calls[asked.serial] = play.link.calls[asked.serial] = call
        play.asks += 1
        if play.texts is not None:
            play.texts += asked.fresh
        if asked.role not in track.roles:
            coordinator.notices.role_taken(track, asked.role)
        if play.verdict:
            self.drop(call)
        elif play.asks > track.max_calls:
            coordinator.abort(play, "call_limit", f"More than {track.max_calls:,} calls. If meant, raise max_calls.")
        elif call.bound is None and self._purse.cap < math.inf:
            obstacle = route.obstacle(route.terms(asked.sampling), asked.has_documents)
            no_limit = "Under budget.usd every call needs an output limit. Set sampling.max_tokens."
            coordinator.abort(play, "bad_request", obstacle or no_limit)
        else:
            track.lane.first_bound = track.lane.first_bound or call.bound or 0.0
            self.queue(call)

    def _fit(self, call: Call) -> None:
        """Fit the task's defaults to the model, and journal the request as it will be sent."""
        asked, route = call.asked, call.route
        fitted = route.fitter.fit(call.wanted, asked.defaults, call.ceiling)
        asked.sampling, asked.max_tokens, asked.visible_limit = (
            fitted.sampling,
            fitted.terms.max_tokens,
            fitted.visible_limit,
        )
        call.bound = route.bound(asked, route.is_batched)
        self._coordinator.records.append(asked)
        if fitted is not route.last_fitted:
            route.last_fitted = fitted
            self._coordinator.notices.fitted(route, fitted)

    def queue(self, call: Call) -> None:
        if call.route.halted or self._coordinator.is_stopping:
            self._coordinator.abort(call.play)
        elif not (call.route.is_batched and self._coordinator.batches.takes(call)):
            call.route.pool.add(call)
            self.waiting[call.route.pool] = None

    def drop(self, call: Call) -> None:
        """Forget a call that is not in flight."""
        link = call.play.link
        del call.play.calls[call.asked.serial], link.calls[call.asked.serial]
        self._coordinator.orders(link).drops.append(call.asked.serial)

    def admit(self, now: float, cutoff: float) -> float:
        """Grant every call that may go. Gives the seconds until the next one can."""
        while self._resting and self._resting[0][0] <= now:
            (call := heapq.heappop(self._resting)[2]).route.resting -= 1
            if call.asked.serial in call.play.calls:
                self.queue(call)
        wait = self._resting[0][0] - now if self._resting else math.inf
        self.short_of_money = False
        for pool in sorted(self.waiting, key=lambda pool: pool.queue[0][0]):
            wait = min(wait, self._admit_from(pool, now, cutoff))
            if not pool.queue:
                del self.waiting[pool]
        return wait

    def _admit_from(self, pool: Pool, now: float, cutoff: float) -> float:
        coordinator, purse, quota, queue, clock = self._coordinator, self._purse, pool.quota, pool.queue, time.time()
        while queue:
            order, serial, call = queue[0]
            play, bound = call.play, call.bound or 0.0
            if serial not in play.calls:
                heapq.heappop(queue)
                continue
            charge = pool.typical = call.route.charge(call.asked)
            if excess := quota.too_large(charge):
                coordinator.abort(play, "too_large", f"{excess} Shorten the prompt, or raise the quota.")
            elif bound > purse.left and bound:
                coordinator.out_of_money(play, bound)
            elif bound and (order > cutoff or not purse.allows(bound)):
                self.short_of_money = True
                break
            elif wait := quota.wait(charge, now):
                return wait
            else:
                heapq.heappop(queue)
                purse.reserve(bound)
                self.in_flight += 1
                call.charge, call.sent_at, call.first_at = charge, now, call.first_at or now
                coordinator.records.append(Sent(play.id, serial, clock, call.route.base_url, call.bound))
                (orders := coordinator.orders(play.link)).grants.append(serial)
                if call.asked.sampling != call.wanted:
                    orders.samplings.append((serial, call.asked.sampling))
        return math.inf

    def answer(self, call: Call, answer: Answer, latency: float | None, now: float) -> None:
        route, quota, rest = call.route, call.route.pool.quota, 0.0
        if answer.limits:
            quota.advertise(msgspec.structs.astuple(answer.limits), now)
        if answer.cause is None or answer.cause in FINAL:
            quota.settle(call.charge, route.observe(call.asked, answer, call.charge))
        elif answer.cause == "rate_limit":
            rest = quota.refuse(call.sent_at or now, min(answer.retry_after or 0, _LONGEST_WAIT), now)
        else:
            quota.settle(call.charge, None)
        answer = self.review(call.asked, route, answer, call)
        self.book(call, answer, latency)
        self.conclude(call, answer, now, rest)

    def review(self, asked: Asked, route: Route, answer: Answer, call: Call | None) -> Answer:
        """The answer as it is to be booked. If a better fit to the model would have avoided it, it is no reply.

        `call` is None for a batch's answer whose episode is not in play.
        """
        if not (answer.cause or answer.finish_reason == "length") or not route.fitter.learn(asked, answer):
            return answer
        if call:
            if answer.cause == "context_overflow":
                call.ceiling = (asked.max_tokens or 0) // 2
            if route.fitter.fit(call.wanted, asked.defaults, call.ceiling).sampling == asked.sampling:
                return answer
        if not answer.cause:
            self._coordinator.notices.once(f"{route.name} thinks before it answers, so default limits get room on top.")
        return replace(answer, cause=REFIT, error=answer.error or "The model's thoughts used up the output limit.")

    def book(self, call: Call, answer: Answer, latency: float | None, batch: bool = False) -> None:
        """Journal the answer, and charge it to its episode."""
        _, charged = self.pay(call.asked, call.route, call.bound, answer, latency, batch)
        play, call.sent_at = call.play, None
        lane = play.job.track.lane
        play.spent += charged
        lane.spent += charged
        lane.answers += answer.cause is None

    def pay(
        self, asked: Asked, route: Route, bound: float | None, answer: Answer, latency: float | None, batch: bool
    ) -> tuple[Answered, float]:
        """Gives the answer's record, and what it counts against the budget."""
        cause, (cost, saved) = answer.cause, route.cost(asked, answer, batch)
        # Without a whole answer or its usage, nobody knows what the provider did with the request.
        is_lost = cost is None and (
            cause in LOST or (answer.may_be_billed and cause not in FINAL and not answer.input_tokens)
        )
        status = "ok" if cause is None else "lost" if is_lost else "error"
        logprobs = msgspec.json.encode(answer.logprobs).decode() if answer.logprobs else None
        self.count += 1
        self.in_flight -= 1
        tools = msgspec.json.encode(answer.tool_calls).decode() if answer.tool_calls else None
        record = Answered(
            asked.episode, asked.serial, status, cause, answer.error, answer.http_status,
            answer.text, answer.reasoning, tools, answer.finish_reason, answer.served_model, answer.fingerprint,
            answer.input_tokens, answer.output_tokens, answer.cache_read_tokens, answer.cache_write_tokens,
            answer.reasoning_tokens, cost, saved, latency, logprobs, answer.signed,
        )  # fmt: skip
        self._coordinator.records.append(record)
        if cost is not None and bound is not None and cost > bound and self._purse.cap < math.inf:
            self._coordinator.notices.overcharged(route, cost, bound)
            route.overran(asked, cost, batch)
        return record, self._purse.settle(bound or 0.0, cost, status == "lost")

    def conclude(self, call: Call, answer: Answer, now: float, rest: float = 0.0) -> None:
        """Act on an answer that is booked."""
        coordinator, play, route = self._coordinator, call.play, call.route
        cause, serial = answer.cause, call.asked.serial
        if cause is None or cause in FINAL:
            route.served_at = now
            route.failing.clear()
            del play.calls[serial], play.link.calls[serial]
            coordinator.orders(play.link).releases.append(serial)
            if play.link.mortal:
                play.job.recorded.append(Recorded(call.asked.key, answer))
            if cause is None:
                self._hear(call, answer)
            if route in self.forbidden.held:
                self.forbidden.fail(route)
            if answer.served_model not in play.job.track.served.get(route.name, ()):
                coordinator.notices.served(play.job.track, route.name, answer.served_model)
        elif cause in HALTING and (cause, answer.http_status) != ("key", 403):
            self.halt(route, cause, answer)
        elif play.verdict or play.ended:
            self.drop(call)
        elif cause == "key":
            self.forbidden.hold(call, answer, now)
        elif cause == REFIT:
            call.asked = replace(call.asked, fresh=[])
            self._fit(call)
            self.queue(call)
        elif cause == SIGNATURE and not call.is_unsigned:
            call.is_unsigned = True
            coordinator.notices.unsigned(route)
            self.queue(call)
        elif cause in REJECTED or cause == SIGNATURE:
            coordinator.abort(play, cause if cause in REJECTED else "bad_request", answer.error or cause)
        elif cause == "rate_limit":
            coordinator.notices.retrying(route, answer)
            if max(answer.retry_after or 0, now - max(route.served_at, call.first_at or now)) > _LONGEST_WAIT:
                self.halt(route, "daily_quota", answer)
            else:
                self._rest(call, now + rest)
        else:
            self._retry(call, answer, now)
        if play.ended:
            coordinator.close(play)

    def _hear(self, call: Call, answer: Answer) -> None:
        """Note whether the model got to speak, and announce a reply that is not a whole one."""
        play, model, is_cut = call.play, call.route.name, answer.finish_reason == "length"
        is_empty = not (answer.tool_calls or answer.logprobs or (answer.text and not answer.text.isspace()))
        play.spoke[model] = not (is_empty and is_cut) or play.spoke.get(model, False)
        if is_cut or is_empty:
            self._coordinator.notices.incomplete(call, is_empty=is_empty, is_cut=is_cut)
        if answer.warning:
            self._coordinator.notices.warn(f"{model} {answer.warning}")

    def _retry(self, call: Call, answer: Answer, now: float) -> None:
        route, cause = call.route, answer.cause or ""
        route.failing.add(call.play.id)
        call.failures += 1
        call.silences += answer.went_silent
        self._coordinator.notices.retrying(route, answer)
        # Replies can come in after an outage has begun, so only the later half of the retries counts as silence.
        since = (call.failed_at + now) / 2 if call.failed_at else call.first_at or now
        call.failed_at = call.failed_at or now
        # An address that has never answered is more likely wrong than down.
        never = cause == "unreachable" and route.served_at == -math.inf
        retries = min(route.api.retries, 5) if never else route.api.retries
        if call.failures <= retries and call.silences <= _RETRIES_AFTER_SILENCE:
            backoff = min(0.25 * 2 ** min(call.failures - 1, 10), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
            self._rest(call, now + max(backoff, min(answer.retry_after or 0, 120)))
        elif route.served_at < since and (cause == "unreachable" or len(route.failing) > 1):
            self.halt(route, "outage", answer)
        else:
            self._coordinator.abort(call.play, cause, f"After {call.failures} attempts: {answer.error}")

    def _rest(self, call: Call, until: float) -> None:
        call.route.resting += 1
        heapq.heappush(self._resting, (until, next(self._tickets), call))

    def halt(self, route: Route, cause: str, answer: Answer) -> None:
        self._coordinator.halt(route, f"{route.name} {_REMEDIES[cause]}, then resume. Its last error: {answer.error}")

    def lose(self, play: Play, why: str) -> None:
        """Give up on the episode's calls. Those in flight may have been billed."""
        for call in list(play.calls.values()):
            if call.trip:
                call.trip.detach(call)
                play.verdict = play.ended = None
            elif call.sent_at is not None:
                call.route.pool.quota.settle(call.charge, None)
                self.book(call, Answer("crash", why), None)
            self.drop(call)

    def clear(self) -> None:
        for pool in self.waiting:
            pool.queue.clear()
        for _, _, call in self._resting:
            call.route.resting -= 1
        self.waiting, self._resting, self.forbidden = {}, [], Forbidden(self._coordinator)
