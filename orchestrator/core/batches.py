"""Gathers the calls of batched models into rounds, and turns a batch's results into rows.

A call in a batch gets its journal records only with its result. Until then its receipt stands for it, so that a crash
loses nothing. If its episode is not in play by then, the row is written all the same, and a later start replays it.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from episweep.core import events
from episweep.core.calls import Calls
from episweep.core.effects import Context
from episweep.core.episodes import Episodes
from episweep.core.ledger import Ledger
from episweep.core.routes import Route
from episweep.core.state import BatchQueue, Call, CallState, PendingEpisode, ProviderBatch, Workload
from episweep.providers.wire import FINAL, UNSERVED, Answer, BatchResults
from episweep.storage.batch_receipts import BatchEntry, BatchReceipt
from episweep.storage.records import Began, Sent, Tally
from episweep.worker.protocol import Recorded

# A round leaves once no call has joined it for this long and every episode waits for a batch.
_QUIET = 0.3
# Episodes that are busy with something else hold it back no longer than this.
_PATIENCE = 120.0
_MOST_REFUSALS, _LONGEST_PAUSE = 40, 600.0


@dataclass
class _Arrived:
    """What came for an episode while it was not in play, each answer with the time it was asked for."""

    tally: Tally
    answers: list[tuple[float, Recorded]] = field(default_factory=list)


class Batches:
    """`running` has the provider batches that the runtime is seeing through."""

    def __init__(self, context: Context, workload: Workload, ledger: Ledger, episodes: Episodes, calls: Calls) -> None:
        self.running: dict[ProviderBatch, None] = {}
        self._context, self._workload, self._ledger, self._episodes, self._calls = (
            context,
            workload,
            ledger,
            episodes,
            calls,
        )
        self._queues = calls.batch_queues
        self._arrived: dict[str, _Arrived] = {}
        self._parked: dict[str, PendingEpisode] = {}

    def inherit(self, left_open: Sequence[tuple[BatchReceipt, list[BatchEntry]]]) -> None:
        """Take over the batches that earlier commands left open. Those of other models only hold their money."""
        routes = {} if self._workload.offline else {(route.name, route.id): route for route in self._workload.routes}
        for receipt, entries in left_open:
            if not (route := routes.get((receipt.model, receipt.model_id))):
                self._ledger.hold(receipt.reserved_usd)
                continue
            queue = self._queues.get(route) or BatchQueue(route)
            batch = ProviderBatch(queue, receipt, [None] * len(entries), entries, is_inherited=True, is_open=True)
            queue.open += len(entries)
            self._ledger.reserve_batched(receipt.reserved_usd)
            self._episodes.unattended.update(entry.asked.episode for entry in entries)
            self._run(batch)
        self.hold_lanes()

    def _run(self, batch: ProviderBatch) -> None:
        self.running[batch] = None
        self._context.effects.batches.append(batch)

    def hold_lanes(self) -> None:
        """Under a budget, episodes that have begun must get the money before new ones take it."""
        waiting = {batch.queue.route for batch in self.running if batch.is_inherited}
        for lane in self._workload.lanes:
            lane.is_held = self._ledger.is_capped and not waiting.isdisjoint(lane.routes)

    def keeps_back(self, pending: PendingEpisode) -> bool:
        """Whether the episode must wait for a batch before it starts. If not, it gets what has arrived for it."""
        if not (self._episodes.unattended or self._arrived):
            return False
        if (id := pending.id) in self._episodes.unattended:
            self._parked[id] = pending
            return True
        if arrived := self._arrived.get(id):
            pending.earlier, accepted_at = arrived.tally, pending.progress.accepted_at
            pending.recorded += (replace(each, optional=at < accepted_at) for at, each in arrived.answers)
            arrived.answers.clear()
        return False

    def tend(self, cutoff: float) -> None:
        """Send off the rounds that are due."""
        now = self._context.now
        for queue in self._queues.values():
            if queue.calls and not queue.is_submitting and now >= queue.looks_at:
                queue.looks_at = now + _QUIET / 2
                if self._is_due(queue) and (calls := self._next_round(queue, cutoff)):
                    queue.is_submitting, route, api = True, queue.route, queue.route.api
                    name = f"{self._context.rng.getrandbits(96):024x}"
                    receipt = BatchReceipt(name, route.name, route.id, api.url, api.key_env, header_env=api.header_env)
                    self._run(ProviderBatch(queue, receipt, list(calls)))

    def _is_due(self, queue: BatchQueue) -> bool:
        if self._context.now - queue.opened_at > _PATIENCE:
            return True
        if self._context.now - queue.joined_at < _QUIET or queue.open >= queue.window:
            return False
        return all(
            any(call.state in (CallState.IN_BATCH, CallState.QUEUED_FOR_BATCH) for call in episode.calls.values())
            for episode in self._episodes.active.values()
            if queue.route in episode.pending.progress.lane.routes
        )

    def _next_round(self, queue: BatchQueue, cutoff: float) -> list[Call]:
        ledger, waiting, room = self._ledger, queue.calls, min(queue.most, queue.window - queue.open)
        queue.is_direct, queue.is_short_of_money = self._has_only_stragglers(queue.route), False
        calls: list[Call] = []
        while waiting and (len(calls) < room or queue.is_direct):
            order, _, call = waiting[0]
            usd = call.max_cost_usd
            if call.state is not CallState.QUEUED_FOR_BATCH:
                pass
            elif queue.is_direct:
                self._calls.queue(call)
            elif usd and usd > ledger.left_usd:
                self._episodes.out_of_money(call.episode, usd)
            elif usd and (order > cutoff or not ledger.allows_batch(usd)):
                queue.is_short_of_money = True
                break
            else:
                ledger.reserve_batched(usd)
                calls.append(call)
            heapq.heappop(waiting)
        return calls

    def _has_only_stragglers(self, route: Route) -> bool:
        lanes = [lane for lane in self._workload.lanes if route in lane.routes]
        left = sum(lane.active + len(lane.ready) + max(0, lane.total - lane.taken) for lane in lanes)
        return left + len(self._parked) <= route.api.batch_stragglers

    def handle(self, event: events.BatchEvent) -> None:
        match event:
            case events.BatchWritten(batch, entries, rejected):
                self._open(batch, entries, rejected)
            case events.BatchSubmitted(batch):
                batch.queue.is_submitting = False
            case events.BatchUnsent(batch, may_be_too_large):
                if may_be_too_large:
                    batch.queue.most = max(1, len(batch.entries) // 2)
                for call in filter(None, self._give_back(batch)):
                    self._calls.queue(call)
            case events.BatchEnded():
                self._book(event)
            case events.BatchClosed(batch):
                self._close(batch)

    def _open(
        self, batch: ProviderBatch, entries: Mapping[Call, BatchEntry], rejected: Mapping[Call, str | None]
    ) -> None:
        """From here on, the batch's calls can no longer be dropped."""
        offered, receipt = list(filter(None, batch.calls)), batch.receipt
        for call, error in rejected.items():
            self._episodes.abort(call.episode, "bad_request", error)
        going = [call for call in entries if call.state is CallState.QUEUED_FOR_BATCH]
        batch.calls, batch.entries, batch.is_open = list(going), [entries[call] for call in going], True
        batch.places = {call: place for place, call in enumerate(going)}
        batch.queue.open += len(going)
        receipt.at, receipt.calls = self._context.wall, len(going)
        receipt.round = min((call.episode.asks for call in going), default=0)
        for call in offered:
            if call in batch.places:
                call.state, call.batch = CallState.IN_BATCH, batch
                receipt.reserved_usd += call.max_cost_usd or 0.0
            else:
                self._ledger.release_batched(call.max_cost_usd)
                if call.state is CallState.QUEUED_FOR_BATCH:
                    self._calls.queue(call)

    def _give_back(self, batch: ProviderBatch) -> list[Call | None]:
        """Free the money and the room that the batch held, and let go of its calls."""
        calls, batch.calls, batch.is_open = batch.calls, [], False
        self._ledger.release_batched(batch.receipt.reserved_usd)
        batch.queue.open -= len(batch.entries)
        self._unpark(entry.asked.episode for entry, call in zip(batch.entries, calls, strict=True) if not call)
        for call in filter(None, calls):
            call.state, call.batch = CallState.ANSWERED, None
        return calls

    def _unpark(self, episodes: Iterable[str]) -> None:
        """One unattended call of each of these episodes is no longer open."""
        unattended = self._episodes.unattended
        for episode in episodes:
            unattended[episode] -= 1
            if not unattended[episode]:
                del unattended[episode]
                if pending := self._parked.pop(episode, None):
                    pending.progress.lane.ready.append(pending)

    def _book(self, ended: events.BatchEnded) -> None:
        """Book the whole batch in one step, and so in one frame of the journal, which counts whole or not at all."""
        context, batch, results = self._context, ended.batch, ended.results
        receipt, route = batch.receipt, batch.queue.route
        base_url = route.base_url if receipt.base_url == route.api.url else receipt.base_url
        booked: list[tuple[Call, Answer]] = []
        for entry, call in zip(batch.entries, self._give_back(batch), strict=True):
            asked = entry.asked
            answer = self._calls.review(asked, route, results.answers.get(entry.custom_id, results.otherwise), call)
            sent = Sent(asked.episode, asked.serial, receipt.at, base_url, entry.reserved_usd, receipt.batch_id)
            self._ledger.reserve(entry.reserved_usd)
            if call:
                context.effects.records.append(sent)
                call.sent_at = call.first_sent_at = context.now
                self._episodes.book(call, answer, context.wall - receipt.at, batch=True)
                booked.append((call, answer))
            else:
                arrived = self._arrived.setdefault(asked.episode, _Arrived(ended.tallies.get(asked.episode, Tally())))
                self._book_unattended(arrived, route, entry, sent, answer)
        self._adapt(batch, results, ended.was_cancelled)
        # Replies go first, since a failure drops its episode's waiting calls.
        for call, answer in sorted(booked, key=lambda pair: pair[1].cause is not None):
            if answer.cause in UNSERVED or answer.cause == "rate_limit":  # through no fault of its own
                self._calls.queue(call)
            else:
                context.effects.orders[call.episode.worker].answers.append((call.asked.serial, answer))
                self._calls.conclude(call, answer, batch=True)

    def _book_unattended(self, arrived: _Arrived, route: Route, entry: BatchEntry, sent: Sent, answer: Answer) -> None:
        asked, latency = entry.asked, self._context.wall - sent.at
        row, _ = self._ledger.book(asked, route, entry.reserved_usd, answer, latency, batch=True)
        began = Began(asked.episode, "", None, 0, "", sent.at, arrived.tally, replaces=False)
        self._context.effects.records += [began, asked, sent, row]
        arrived.tally = replace(arrived.tally, rows=arrived.tally.rows + 1)
        arrived.tally.count(row.status, row.cost_usd, row.input_tokens, row.output_tokens)
        if answer.cause is None or answer.cause in FINAL:
            route.health.served(0, self._context.now)
            arrived.answers.append((sent.at, Recorded(asked.key, answer, agent=asked.agent)))

    def _adapt(self, batch: ProviderBatch, results: BatchResults, was_cancelled: bool) -> None:
        queue, answer, route = batch.queue, results.otherwise, batch.queue.route
        if answer.cause == "rate_limit":  # the provider's queue is full, and its limit is in no header
            queue.refusals += not queue.open
            queue.window = max(1, (queue.open + len(batch.entries)) // 2)
            queue.looks_at = self._context.now + min(0.05 * 2**queue.refusals, _LONGEST_PAUSE)
            if queue.refusals > _MOST_REFUSALS:
                problem = "has no room in its batch queue. Wait for other batches to end, then resume."
                self._episodes.stop_model(route, f"{route.name} {problem} Its last error: {answer.error}")
            return
        queue.refusals, queue.window = 0, queue.window * 1.1
        is_cancelled = any(each.cause == "cancelled" for each in (answer, *results.answers.values()))
        if is_cancelled and not (was_cancelled or batch.is_inherited):
            reason = f"The batch {batch.receipt.batch_id} was cancelled at the provider. Resume to send the rest again."
            self._episodes.stop_model(route, reason)

    def _close(self, batch: ProviderBatch) -> None:
        """If the batch stays open at its provider, its money stays counted, and its episodes stay pending."""
        if not batch.is_open and batch.calls:  # it was never written
            self._open(batch, {}, {})
        del self.running[batch]
        self.hold_lanes()
        if batch.is_open:
            batch.queue.open -= len(batch.entries)
            self._ledger.release_batched(batch.receipt.reserved_usd)
            self._ledger.hold(batch.receipt.reserved_usd)
            waiting = list(filter(None, batch.calls))
            for call in waiting:
                self._episodes.detach_call(call)
            for episode in dict.fromkeys(call.episode for call in waiting):
                self._episodes.abort(episode)
                episode.outcome = None
                self._episodes.close_if_over(episode)
