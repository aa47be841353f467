"""The life of one batch at a provider: written down, submitted, watched, and turned into rows."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec.structs import replace

from episweep.engine.routes import Route
from episweep.engine.state import Call
from episweep.providers import endpoints
from episweep.providers.codecs.parts import without_signed
from episweep.providers.wire import FINAL, HALTING, TEMPORARY, UNSERVED, Answer, BatchError, BatchResults
from episweep.storage import dockets
from episweep.storage.dockets import Docket, Entry
from episweep.storage.records import Began, Ended, Sent, Tally
from episweep.worker.protocol import Recorded

if TYPE_CHECKING:
    from episweep.engine.coordinator import Coordinator
    from episweep.providers.batches import BatchClient

T = TypeVar("T")
_SLOWEST_POLL = 60.0
_RESULTS_KEPT = 29 * 86400
_RATE_LIMITS = 40
# How long a submission that was cut off may take to show in the provider's list.
_LISTED_WITHIN, _LISTED_LOCALLY_WITHIN = 120.0, 2.0


@dataclass(eq=False)
class Desk:
    """One model's waiting calls. `most` bounds a batch and `window` all open ones; refusals lower them."""

    route: Route
    queue: list[tuple[int, int, Call]] = field(default_factory=list)
    opened_at: float = 0.0
    joined_at: float = 0.0
    looks_at: float = 0.0
    most: int = 100_000
    window: float = math.inf
    open: int = 0
    refusals: int = 0
    is_submitting: bool = False
    is_direct: bool = False


@dataclass
class Arrived:
    """What came for an episode while it was not in play, each answer with the time it was asked for."""

    tally: Tally
    answers: list[tuple[float, Recorded]] = field(default_factory=list)


class _Left(Exception):
    """The batch stays on disk for a later command."""


class Trip:
    """`calls` has, for each entry, the call that waits for it, or None if its play is gone."""

    def __init__(self, coordinator: "Coordinator", desk: Desk, calls: Sequence[Call] = ()) -> None:
        self.desk, self.is_inherited = desk, False
        self.calls: list[Call | None] = list(calls)
        self.stirred = asyncio.Event()
        self._coordinator, self._route, self._folder = coordinator, desk.route, coordinator.store.folder
        api = self._route.api
        self._docket = Docket(os.urandom(12).hex(), self._route.name, self._route.id, api.base_url, api.key_env)
        self._docket.header_env = api.header_env
        self._entries: list[Entry] = []
        self._places: dict[Call, int] = {}
        self._flying = 0
        self._is_cancelled = False
        self._client: BatchClient

    def inherit(self, docket: Docket, entries: list[Entry]) -> None:
        self.is_inherited, self._docket, self._entries, self.calls = True, docket, entries, [None] * len(entries)
        self._coordinator.purse.batched += docket.reserved_usd
        self._coordinator.batches.unattended.update(entry.asked.episode for entry in entries)

    def detach(self, call: Call) -> None:
        """The call's play is closing. Its episode must not end before the result has a row."""
        self.calls[self._places[call]] = call.trip = call.sent_at = None
        self._coordinator.batches.unattended[call.play.id] += 1

    async def run(self) -> None:
        from episweep.providers.batches import open_batches

        route, docket, endpoint = self._route, self._docket, self._route.endpoint
        if not endpoint or (docket.base_url, docket.key_env) != (route.api.base_url, route.api.key_env):
            endpoint = endpoints.endpoint(
                docket.model_id, base_url=docket.base_url, key_env=docket.key_env, header_env=docket.header_env
            )
        is_local = endpoints.host(endpoint) in ("127.0.0.1", "localhost", "::1")
        self._listed_within = _LISTED_LOCALLY_WITHIN if is_local else _LISTED_WITHIN
        self._client = open_batches(endpoint)
        try:
            await self._travel()
        except _Left:
            pass
        except OSError as error:
            self._coordinator.store.failure = self._coordinator.store.failure or error
        finally:
            self._leave()
            await self._client.close()

    async def _travel(self) -> None:
        docket, results = self._docket, None
        if self.is_inherited:
            self._take_off()
            if not docket.batch_id:
                results = await self._find(min(time.time(), docket.at + 3600))
        else:
            try:
                if not (lines := await self._load()):
                    return
                await asyncio.to_thread(dockets.write, self._folder, docket, self._entries)
                results = await self._submit(lines)
                del lines
            finally:
                self.desk.is_submitting = False
        if docket.batch_id:
            await asyncio.to_thread(dockets.write, self._folder, docket)
            results = results or await self._watch(docket.batch_id)
        if results:
            await self._book(results)
        else:
            for call in filter(None, self._land()):
                self._again(call)
        await asyncio.to_thread(dockets.remove, self._folder, docket)

    async def _load(self) -> list[bytes]:
        """Write the requests, as many as fit. Until this returns, each call can still be dropped."""
        coordinator, client, docket, size = self._coordinator, self._client, self._docket, 0
        offered = list(filter(None, self.calls))
        written: dict[Call, tuple[Entry, bytes]] = {}
        for place, call in enumerate(offered[: client.most_requests]):
            texts = [(call.play.texts or [])[at] for at in call.asked.prompt]
            asked = replace(call.asked, fresh=texts, prompt=list(range(len(texts))))
            entry = Entry(f"{docket.name}-{place}", asked, call.bound)
            messages = [msgspec.json.decode(raw) if raw else {"role": r, "content": c} for r, c, raw in texts]
            sent = without_signed(messages) if call.is_unsigned else messages
            if (line := client.line(entry.custom_id, sent, msgspec.json.decode(asked.sampling))) is None:
                continue
            if isinstance(line, Answer):
                coordinator.abort(call.play, "bad_request", line.error)
            elif ((size := size + len(line) + 1) > client.most_bytes and written) or coordinator.is_stopping:
                break
            else:
                written[call] = entry, line
            if not place % 100:
                await asyncio.sleep(0)

        going = [call for call in written if call.asked.serial in call.play.calls]
        self.calls, self._places = list(going), {call: place for place, call in enumerate(going)}
        self._entries = [written[call][0] for call in going]
        docket.at, docket.calls, docket.round = time.time(), len(going), min((c.play.asks for c in going), default=0)
        for call in offered:
            if call in self._places:
                call.trip, call.sent_at = self, time.monotonic()
                docket.reserved_usd += call.bound or 0.0
            else:
                coordinator.purse.batched -= call.bound or 0.0
                if call.asked.serial in call.play.calls:
                    coordinator.calls.queue(call)
        self._take_off()
        return [written[call][1] for call in going]

    def _take_off(self) -> None:
        self._flying = len(self._entries)
        self.desk.open += self._flying
        self._coordinator.calls.in_flight += self._flying

    async def _submit(self, lines: list[bytes]) -> BatchResults | None:
        """Gives results if there are some already. Afterwards, a docket without an id has no batch."""
        docket, failures = self._docket, 0
        while not self._coordinator.is_stopping:
            try:
                docket.batch_id = await self._client.submit(docket.name, lines)
                return None
            except BatchError as error:
                answer, unsure = error.answer, error.unsure
            if unsure and ((results := await self._find(time.time())) or docket.batch_id):
                return results
            failures += 1
            if answer.cause in HALTING - {"model"}:
                return BatchResults({}, answer)
            if answer.cause not in (*TEMPORARY, "rate_limit", "model") and len(lines) > 1:  # perhaps only too large
                self.desk.most = len(lines) // 2
                return None
            if not self._may_retry(answer, failures):
                self._halt("does not accept a batch. Check that it has a batch API, or set api.batch=false", answer)
                return None
            await self._rest(max(answer.retry_after or 0, min(0.1 * 2**failures, _SLOWEST_POLL)))
        return None

    def _may_retry(self, answer: Answer, failures: int) -> bool:
        patience = {"rate_limit": _RATE_LIMITS} | dict.fromkeys(TEMPORARY, self._route.api.retries)
        if may := failures <= patience.get(answer.cause or "", 0):
            self._coordinator.notices.retrying(self._route, answer)
        return may

    async def _find(self, cut_at: float) -> BatchResults | None:
        """Learn whether a submission that was cut off took place, and if so set the docket's id."""
        docket, client, others = self._docket, self._client, set[str]()
        while True:
            is_sure = time.time() >= cut_at + self._listed_within
            candidates = await self._insist(lambda: client.find(docket.name, docket.calls, docket.at))
            if candidates and client.finds_exactly:
                docket.batch_id = candidates[0]
                return None
            for batch_id in [each for each in candidates if each not in others]:
                if results := await self._insist(lambda: client.collect(batch_id)):  # noqa: B023
                    if self._entries[0].custom_id in results.answers:
                        docket.batch_id = batch_id
                        return results
                    others.add(batch_id)
            if is_sure and others.issuperset(candidates):
                return None
            if self._coordinator.is_stopping:
                raise _Left
            await self._rest(min(max(self._listed_within / 8, (time.time() - cut_at) / 5), _SLOWEST_POLL))

    async def _watch(self, batch_id: str) -> BatchResults:
        pause = 0.05
        while True:
            if self._coordinator.is_stopping and not self._is_cancelled:
                if not self._route.api.batch_cancel:
                    raise _Left
                self._is_cancelled, pause = True, 0.05
                with suppress(BatchError):  # it may have ended meanwhile
                    await self._client.cancel(batch_id)
            if results := await self._insist(lambda: self._collect(batch_id)):
                return results
            await self._rest(pause := min(1.25 * pause, _SLOWEST_POLL))

    async def _collect(self, batch_id: str) -> BatchResults | None:
        try:
            return await self._client.collect(batch_id)
        except BatchError as error:
            # A wrong key also gets a 404, so a young batch is written off only if the user gives it up.
            is_given_up = self._route.api.batch_cancel or time.time() - self._docket.at > _RESULTS_KEPT
            if error.answer.http_status == 404 and is_given_up:
                return BatchResults({}, Answer("reset", f"The provider no longer has the batch {batch_id}."))
            raise

    async def _insist(self, request: Callable[[], Awaitable[T]]) -> T:
        failures, pause = 0, min(max(0.05, (time.time() - self._docket.at) / 20), _SLOWEST_POLL)
        while True:
            try:
                return await request()
            except BatchError as error:
                answer, failures = error.answer, failures + 1
            if self._coordinator.is_stopping:
                raise _Left
            if not self._may_retry(answer, failures):
                gone = ", with api.batch_cancel=true if the batch is gone for good" if answer.cause == "model" else ""
                self._halt(f"cannot be asked about an open batch. Check the key and the server{gone}", answer)
                raise _Left
            await self._rest(max(answer.retry_after or 0, pause := min(1.5 * pause, _SLOWEST_POLL)))

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.stirred.wait(), seconds)
        self.stirred.clear()

    def _halt(self, problem: str, answer: Answer) -> None:
        self._coordinator.halt(
            self._route, f"{self._route.name} {problem}, then resume. Its last error: {answer.error}"
        )

    def _land(self) -> list[Call | None]:
        """Give back what the batch held, and let go of its calls."""
        coordinator, calls, self.calls = self._coordinator, self.calls, []
        coordinator.purse.batched -= self._docket.reserved_usd
        coordinator.calls.in_flight -= self._flying
        self.desk.open, self._flying = self.desk.open - self._flying, 0
        coordinator.batches.release(e.asked.episode for e, call in zip(self._entries, calls, strict=True) if not call)
        for call in filter(None, calls):
            call.trip = None
        return calls

    def _again(self, call: Call) -> None:
        """Queue a call that was not served, through no fault of its own."""
        call.sent_at, play = None, call.play
        if play.verdict or play.ended:
            self._coordinator.calls.drop(call)
        else:
            self._coordinator.calls.queue(call)
        if play.ended:
            self._coordinator.close(play)

    async def _book(self, results: BatchResults) -> None:
        await self._recall()
        coordinator, docket, now = self._coordinator, self._docket, time.monotonic()
        latency, size = time.time() - docket.at, len(self._entries)
        base_url = self._route.base_url if docket.base_url == self._route.api.base_url else docket.base_url
        booked: list[tuple[Call, Answer]] = []
        # Nothing here awaits, so the whole batch goes into one frame of the journal, which counts whole or not at all.
        for entry, call in zip(self._entries, self._land(), strict=True):
            asked, answer = entry.asked, results.answers.get(entry.custom_id, results.otherwise)
            answer = coordinator.calls.review(asked, self._route, answer, call)
            sent = Sent(asked.episode, asked.serial, docket.at, base_url, entry.reserved_usd, docket.batch_id)
            coordinator.purse.reserve(entry.reserved_usd or 0.0)
            coordinator.calls.in_flight += 1
            if call:
                coordinator.records.append(sent)
                coordinator.calls.book(call, answer, latency, batch=True)
                booked.append((call, answer))
            else:
                self._book_unattended(entry, sent, answer, latency)
        self._adapt(results, size, now)
        # All of a play's calls are booked before any is concluded, since a failure drops the play's waiting calls.
        for call, _ in booked:
            call.sent_at = call.first_at = now
        for call, answer in sorted(booked, key=lambda pair: pair[1].cause is not None):
            call.sent_at = None
            if answer.cause in UNSERVED or answer.cause == "rate_limit":
                self._again(call)
                continue
            coordinator.orders(call.play.link).answers.append((call.asked.serial, answer))
            coordinator.calls.conclude(call, answer, now)
        coordinator.pump()
        await asyncio.wrap_future(coordinator.store.sync())
        if coordinator.store.failure:
            raise _Left

    async def _recall(self) -> None:
        """Fetch the totals of episodes that are not in play, which their new rows continue."""
        arrived, history = self._coordinator.batches.arrived, self._coordinator.batch.history
        episodes = [entry.asked.episode for entry in self._entries]
        while absent := {e: 0.0 for e, call in zip(episodes, self.calls, strict=True) if not call and e not in arrived}:
            async with history.turn:
                recalling = asyncio.ensure_future(asyncio.to_thread(history.recall, absent))
                try:
                    found = await asyncio.shield(recalling)
                finally:  # the history is closed once the run has stopped
                    await asyncio.wait([recalling])
            for episode, (tally, _) in found.items():
                arrived.setdefault(episode, Arrived(tally))

    def _book_unattended(self, entry: Entry, sent: Sent, answer: Answer, latency: float) -> None:
        coordinator, asked = self._coordinator, entry.asked
        arrived = coordinator.batches.arrived[asked.episode]
        coordinator.records += [Began(asked.episode, "", None, 0, "", sent.at, arrived.tally, False), asked, sent]
        row, _ = coordinator.calls.pay(asked, self._route, entry.reserved_usd, answer, latency, batch=True)
        arrived.tally = replace(arrived.tally, rows=arrived.tally.rows + 1)
        arrived.tally.count(row.status, row.cost_usd, row.input_tokens, row.output_tokens)
        if answer.cause is None or answer.cause in FINAL:
            arrived.answers.append((sent.at, Recorded(asked.key, answer)))

    def _adapt(self, results: BatchResults, size: int, now: float) -> None:
        desk, answer = self.desk, results.otherwise
        if answer.cause == "rate_limit":  # the provider's queue is full, and its limit is in no header
            desk.refusals += not desk.open
            desk.window = max(1, (desk.open + size) // 2)
            desk.looks_at = now + min(0.05 * 2**desk.refusals, 10 * _SLOWEST_POLL)
            if desk.refusals > _RATE_LIMITS:
                self._halt("has no room in its batch queue. Wait for other batches to end", answer)
            return
        desk.refusals, desk.window = 0, desk.window * 1.1
        is_cancelled = any(each.cause == "cancelled" for each in (answer, *results.answers.values()))
        if is_cancelled and not (self._is_cancelled or self.is_inherited):
            reason = f"The batch {self._docket.batch_id} was cancelled at the provider. Resume to send the rest again."
            self._coordinator.halt(self._route, reason)

    def _leave(self) -> None:
        """Close the plays that still wait. Their money stays reserved, and their episodes pending."""
        coordinator = self._coordinator
        coordinator.calls.in_flight -= self._flying
        self.desk.open -= self._flying
        if self._flying:
            coordinator.purse.batched -= self._docket.reserved_usd
            coordinator.purse.spent += self._docket.reserved_usd
        for call in [call for call in self.calls if call and call.trip]:
            play = call.play
            self.detach(call)
            coordinator.abort(play)
            play.verdict = Ended(play.id, time.time(), cause="aborted")
            if play.ended:
                coordinator.close(play)
