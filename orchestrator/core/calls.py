"""The life of a call: asked, queued, answered, and then released to its task or tried again."""

import heapq

from msgspec.structs import astuple, replace

from episweep.core.admission import Admission
from episweep.core.effects import Context
from episweep.core.episodes import Episodes
from episweep.core.forbidden import Forbidden
from episweep.core.health import ModelState
from episweep.core.ledger import Ledger
from episweep.core.notices import Notices, stop_reason
from episweep.core.retries import LONGEST_RATE_LIMIT, Retries
from episweep.core.routes import Route
from episweep.core.state import (
    AT_PROVIDER,
    ActiveEpisode,
    BatchQueue,
    Call,
    CallState,
    EpisodeState,
    RunState,
    Workload,
)
from episweep.providers.fitting import Fitted
from episweep.providers.wire import FINAL, HALTING, REFIT, REJECTED, SIGNATURE, Answer
from episweep.storage.records import Asked
from episweep.worker.protocol import Recorded

_NO_LIMIT = "Under budget.usd every call needs an output limit. Set sampling.max_tokens."


class Calls:
    def __init__(
        self, context: Context, workload: Workload, ledger: Ledger, episodes: Episodes, notices: Notices
    ) -> None:
        self.admission = Admission(context, ledger, episodes)
        self.retries = Retries(context, workload, episodes, self.admission, notices)
        self.forbidden = Forbidden(context, workload, episodes)
        batched = [] if workload.offline else [route for route in workload.routes if route.is_batched]
        self.batch_queues = {route: BatchQueue(route) for route in batched}
        self._context, self._workload, self._ledger, self._episodes, self._notices = (
            context,
            workload,
            ledger,
            episodes,
            notices,
        )
        self._last_fitted: dict[Route, Fitted] = {}
        self._unbounded: tuple[Route, Asked] | None = None

    @property
    def is_short_of_money(self) -> bool:
        """Whether a call waits for room in the budget."""
        return self.admission.is_short_of_money or any(each.is_short_of_money for each in self.batch_queues.values())

    def obstacle_to_budget(self) -> str | None:
        """Why a workload that has had no budget cannot be given one, going by its models and their calls so far."""
        if self._unbounded:
            route, asked = self._unbounded
            return route.obstacle(route.terms(asked.sampling), asked.has_documents) or _NO_LIMIT
        return next(filter(None, (route.obstacle(route.terms("{}")) for route in self._workload.routes)), None)

    def ask(self, episode: ActiveEpisode, asked: Asked) -> None:
        progress, now = episode.pending.progress, self._context.now
        if not episode.calls:
            episode.idle_seconds += now - episode.idle_since
        route = progress.routes[asked.model]
        self._fit(call := Call(asked, episode, route, asked.sampling, now))
        episode.calls[asked.serial] = episode.worker.calls[asked.serial] = call
        episode.asks += 1
        if episode.texts is not None:
            episode.texts += asked.fresh
        if asked.role not in progress.roles:
            self._notices.role_taken(progress, asked.role)
        if episode.state is not EpisodeState.PLAYING:
            self._episodes.drop_call(call)
        elif not self._episodes.is_within_call_limit(episode):
            return
        elif call.max_cost_usd is None and self._ledger.is_capped:
            obstacle = route.obstacle(route.terms(asked.sampling), asked.has_documents)
            self._episodes.abort(episode, "bad_request", obstacle or _NO_LIMIT)
        else:
            progress.lane.first_max_cost_usd = progress.lane.first_max_cost_usd or call.max_cost_usd or 0.0
            self.queue(call)

    def _fit(self, call: Call) -> None:
        """Fit the task's defaults to the model, and journal the request as it will be sent."""
        asked, route = call.asked, call.route
        fitted = route.fitter.fit(call.wanted, asked.defaults, call.adjustment)
        asked.sampling, asked.max_tokens = fitted.sampling, fitted.terms.max_tokens
        asked.visible_limit = fitted.visible_limit
        call.max_cost_usd = route.max_cost(asked, route.is_batched)
        if call.max_cost_usd is None:
            self._unbounded = route, asked
        self._context.effects.records.append(asked)
        if fitted is not self._last_fitted.get(route):
            self._last_fitted[route] = fitted
            self._notices.fitted(route, fitted)

    def queue(self, call: Call) -> None:
        """Let a call wait for its next attempt, unless there is to be none."""
        route, episode = call.route, call.episode
        call.state = CallState.QUEUED
        if episode.state is not EpisodeState.PLAYING or call.is_cancelled:
            self._episodes.drop_call(call)
            self._episodes.close_if_over(episode)
        elif route.health.state is ModelState.STOPPED or self._workload.state is RunState.STOPPING:
            self._episodes.abort(episode)
        elif not route.is_batched:
            if route.replicas and route.replicas.has_choice:
                self.retries.lend_to_dropped(call, route.replicas)
            self.admission.queue(call)
        elif (waiting := self.batch_queues[route]).is_direct:
            call.max_cost_usd = route.max_cost(call.asked)
            self.admission.queue(call)
        else:
            call.state, call.max_cost_usd = CallState.QUEUED_FOR_BATCH, route.max_cost(call.asked, batch=True)
            waiting.joined_at = self._context.now
            waiting.opened_at = waiting.opened_at if waiting.calls else waiting.joined_at
            heapq.heappush(waiting.calls, (episode.order, call.asked.serial, call))

    def cancel(self, call: Call) -> None:
        """The task has given up on a call. One that is at its provider is paid for, and still gets its row."""
        call.is_cancelled = True
        if call.state not in AT_PROVIDER:
            self._episodes.drop_call(call)

    def answer(self, call: Call, answer: Answer, latency: float) -> None:
        """A worker has the outcome of a request that it was granted."""
        route, quota, now, rest = call.route, call.route.pool.quota, self._context.now, 0.0
        route.health.in_flight -= 1
        call.is_cancelled |= answer.cause == "cancelled"  # This can overtake the report that says so.
        if call.replica:
            call.replica.ended(call.ticket, answer, 0.0 if call.displaced else latency, now)
        if answer.cause:
            answer = self.retries.in_context(call, answer)
        if answer.limits:
            quota.advertise(astuple(answer.limits), now)
        if answer.cause == "rate_limit":
            rest = quota.refuse(call.sent_at, min(answer.retry_after or 0, LONGEST_RATE_LIMIT), now)
        elif call.displaced or (answer.cause and answer.cause not in FINAL):
            quota.settle(call.charge, None)
        else:
            quota.settle(call.charge, route.observe(call.asked, answer, call.charge))
        if call.displaced:
            self._answer_probe(call, answer, latency)
            return
        if answer.cause or answer.finish_reason == "length" or answer.opens_thought:
            reviewed = self.review(call.asked, route, answer, call)
            if reviewed.text != answer.text:
                self._context.effects.orders[call.episode.worker].answers.append((call.asked.serial, reviewed))
            answer = reviewed
        self._episodes.book(call, answer, latency)
        self.conclude(call, answer, rest)

    def _answer_probe(self, call: Call, answer: Answer, latency: float) -> None:
        is_reply = answer.cause is None or answer.cause in FINAL
        row = replace(answer, cause="probe", error="A probe of a model that seemed to be down.") if is_reply else answer
        self._episodes.book(call, row, latency)
        self.retries.probed(call, answer)
        if answer.cause in HALTING:
            self._episodes.stop_model(call.route, stop_reason(call.route, answer.cause or "", answer.error))
        if call.state is CallState.HELD and not self._is_wanted(call):
            self.queue(call)
        self._episodes.close_if_over(call.episode)

    def _is_wanted(self, call: Call) -> bool:
        """Whether another attempt of the call may follow."""
        is_over = self._workload.state is RunState.STOPPING or call.route.health.state is ModelState.STOPPED
        return call.episode.state is EpisodeState.PLAYING and not (call.is_cancelled or is_over)

    def review(self, asked: Asked, route: Route, answer: Answer, call: Call | None) -> Answer:
        """The answer as it is to be booked. If a better fit to the model would have avoided it, it is no reply.

        `call` is None for a batch's answer whose episode is not in play.
        """
        fitter = route.fitter
        answer = fitter.with_thoughts_apart(answer)
        adjustment = fitter.adjust(asked, answer, call.adjustment if call else None)
        if not (adjustment or fitter.learn(asked, answer)):
            return answer
        if call:
            call.adjustment = adjustment or call.adjustment
            if fitter.fit(call.wanted, asked.defaults, call.adjustment).sampling == asked.sampling:
                return answer
        if not answer.cause:
            self.forbidden.billed.add(route)
            self._notices.once(f"{route.name} thinks before it answers, so default limits get room on top.")
        return replace(answer, cause=REFIT, error=answer.error or "The model's thoughts used up the output limit.")

    def conclude(self, call: Call, answer: Answer, rest: float = 0.0, batch: bool = False) -> None:
        """Act on an answer that is booked. After a rate limit, the call alone is to `rest` for so many seconds."""
        if answer.cause is None or answer.cause in FINAL:
            self._release(call, answer)
        else:
            call.state = CallState.HELD
            self._handle_failure(call, answer, rest, batch)
        if call.episode.state is EpisodeState.ENDED:
            self._episodes.close_if_over(call.episode)

    def _release(self, call: Call, answer: Answer) -> None:
        episode, route = call.episode, call.route
        route.health.served(call.number, self._context.now)
        self._episodes.finish_call(call)
        self._context.effects.orders[episode.worker].releases.append(call.asked.serial)
        if episode.worker.is_remote:
            episode.pending.recorded.append(Recorded(call.asked.key, answer, agent=call.asked.agent))
        if answer.cause is None:
            self._announce(call, answer)
            if call.adjustment and route.fitter.confirm(call.adjustment):
                self._notices.fitted(route, route.fitter.fit(call.wanted, call.asked.defaults))
        if route in self.forbidden.held:
            self.forbidden.fail(route)
        if answer.served_model not in episode.pending.progress.served.get(route.name, ()):
            self._notices.served(episode.pending.progress, route.name, answer.served_model)

    def _announce(self, call: Call, answer: Answer) -> None:
        """Warn of a reply that is not a whole one."""
        is_cut, is_empty = answer.finish_reason == "length", answer.is_empty
        if is_cut or is_empty:
            self._notices.incomplete(call, is_empty=is_empty, is_cut=is_cut)
        if answer.warning:
            self._notices.warn(f"{call.route.name} {answer.warning}")

    def _handle_failure(self, call: Call, answer: Answer, rest: float, batch: bool) -> None:
        cause, route = answer.cause or "", call.route
        if cause in HALTING and (cause, answer.http_status) != ("key", 403):
            self._episodes.stop_model(route, stop_reason(route, cause, answer.error))
        elif (cause in REJECTED or (cause == SIGNATURE and call.is_unsigned)) and not call.is_cancelled:
            self._episodes.abort(call.episode, cause if cause in REJECTED else "bad_request", answer.error or cause)
        elif not self._is_wanted(call):
            self.queue(call)
        elif cause == "key":
            self.forbidden.hold(call, answer)
        elif cause == REFIT:
            call.asked = replace(call.asked, fresh=[])
            self._fit(call)
            self.queue(call)
        elif cause == SIGNATURE:
            call.is_unsigned = True
            self._notices.unsigned(route)
            self.queue(call)
        elif cause == "rate_limit":
            self.retries.rate_limited(call, answer, rest)
        else:
            self.retries.failed(call, answer, batch)
