"""Sees batches through at their providers: written down, submitted, watched, and handed to the core as events."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec.structs import replace

from episweep.core import events
from episweep.core.effects import Notice
from episweep.core.notices import retry_notice
from episweep.core.state import Call, ProviderBatch
from episweep.errors import ConfigError
from episweep.providers import endpoints
from episweep.providers.codecs.parts import without_signed
from episweep.providers.wire import HALTING, TEMPORARY, Answer, BatchError, BatchResults
from episweep.runtime.history import History
from episweep.storage import batch_receipts
from episweep.storage.batch_receipts import BatchEntry, BatchReceipt
from episweep.storage.files import StoreError
from episweep.storage.records import Tally
from episweep.storage.store import Store

if TYPE_CHECKING:
    from episweep.providers.batches import BatchClient

T = TypeVar("T")
_SLOWEST_POLL = 60.0
_RESULTS_KEPT = 29 * 86400
_RATE_LIMITS = 40
# How long a submission that was cut off may take to show in the provider's list.
_LISTED_WITHIN, _LISTED_LOCALLY_WITHIN = 120.0, 2.0


class _LeftOpen(Exception):
    """The batch's receipt stays on disk for a later command."""


class BatchRunner:
    """Runs the provider batches of one workload."""

    def __init__(
        self, store: Store, history: History, post: Callable[[events.Event], None], tell: Callable[[Notice], None]
    ) -> None:
        self.store, self.history, self.post, self.tell = store, history, post, tell
        self.stopping = asyncio.Event()
        self._tasks: set[asyncio.Task[object]] = set()

    def left_open(self) -> list[tuple[BatchReceipt, list[BatchEntry]]]:
        """The batches of earlier commands that have no rows yet."""
        found, folder = [], self.store.folder
        try:
            for receipt in batch_receipts.read_all(folder):
                if receipt.batch_id and self.history.has_batch(receipt.batch_id, receipt.at):
                    batch_receipts.remove(folder, receipt)
                else:
                    found.append((receipt, batch_receipts.read_entries(folder, receipt)))
        except StoreError as error:
            raise ConfigError(str(error)) from error
        return found

    def warn_of_open(self) -> None:
        if calls := sum(receipt.calls for receipt in batch_receipts.read_all(self.store.folder)):
            text = f"{calls:,} calls stay in open batches, which the provider goes on serving and billing."
            self.tell(Notice(f"{text} Resume within 29 days to collect them.", text))

    def stop(self, at_once: bool) -> None:
        """Batches stay open for a resume, or are cancelled if the user asked for that."""
        self.stopping.set()
        while at_once and self._tasks:
            self._tasks.pop().cancel()

    async def see_through(self, batch: ProviderBatch) -> None:
        from episweep.providers.batches import open_batches

        route, receipt, endpoint, task = (
            batch.queue.route,
            batch.receipt,
            batch.queue.route.endpoint,
            asyncio.current_task(),
        )
        if not endpoint or (receipt.base_url, receipt.key_env) != (route.api.url, route.api.key_env):
            where = receipt.base_url, receipt.key_env, receipt.header_env
            endpoint = endpoints.endpoint(receipt.model_id, base_url=where[0], key_env=where[1], header_env=where[2])
        client, is_local = open_batches(endpoint), endpoints.host(endpoint) in ("127.0.0.1", "localhost", "::1")
        assert task
        self._tasks.add(task)
        try:
            await _BatchJob(self, batch, client, _LISTED_LOCALLY_WITHIN if is_local else _LISTED_WITHIN).run()
        except _LeftOpen:
            pass
        except OSError as error:
            self.store.failure = self.store.failure or error
        finally:
            self._tasks.discard(task)
            await client.close()


class _BatchJob:
    """The requests that take one batch from its first line to its results."""

    def __init__(self, runner: BatchRunner, batch: ProviderBatch, client: "BatchClient", listed_within: float) -> None:
        self._runner, self._batch, self._client, self._listed_within = runner, batch, client, listed_within
        self._route, self._receipt, self._folder = batch.queue.route, batch.receipt, runner.store.folder
        self._is_stopping = runner.stopping.is_set
        self._is_cancelled = self._may_be_too_large = False

    async def run(self) -> None:
        batch, receipt, results = self._batch, self._receipt, None
        if not batch.is_inherited:
            try:
                if lines := await self._write_lines():
                    await asyncio.to_thread(self._write_receipt, batch.entries)
                    results = await self._submit(lines)
                del lines
            finally:
                self._runner.post(events.BatchSubmitted(batch))
        elif not receipt.batch_id:
            results = await self._find(min(time.time(), receipt.at + 3600))
        if receipt.batch_id:
            await asyncio.to_thread(self._write_receipt)
            results = results or await self._watch(receipt.batch_id)
        if results:
            await self._book(results)
        else:
            self._runner.post(events.BatchUnsent(batch, self._may_be_too_large))
        await asyncio.to_thread(batch_receipts.remove, self._folder, receipt)

    def _write_receipt(self, entries: list[BatchEntry] | None = None) -> None:
        batch_receipts.write(self._folder, self._receipt, entries)
        self._runner.store.commit_files()

    async def _write_lines(self) -> list[bytes]:
        """Write the requests, as many as fit. Until this returns, each call can still be dropped."""
        client, size = self._client, 0
        entries: dict[Call, BatchEntry] = {}
        lines: dict[Call, bytes] = {}
        rejected: dict[Call, str | None] = {}
        for place, call in enumerate(filter(None, self._batch.calls[: client.most_requests])):
            texts = [(call.episode.texts or [])[at] for at in call.asked.prompt]
            asked = replace(call.asked, fresh=texts, prompt=list(range(len(texts))))
            entry = BatchEntry(f"{self._receipt.name}-{place}", asked, call.max_cost_usd)
            messages = [msgspec.json.decode(raw) if raw else {"role": r, "content": c} for r, c, raw in texts]
            sent = without_signed(messages) if call.is_unsigned else messages
            if (line := client.line(entry.custom_id, sent, msgspec.json.decode(asked.sampling))) is None:
                continue
            if isinstance(line, Answer):
                rejected[call] = line.error
            elif ((size := size + len(line) + 1) > client.most_bytes and lines) or self._is_stopping():
                break
            else:
                entries[call], lines[call] = entry, line
            if not place % 100:
                await asyncio.sleep(0)
        self._runner.post(events.BatchWritten(self._batch, entries, rejected))
        return [lines[call] for call in self._batch.places]

    async def _submit(self, lines: list[bytes]) -> BatchResults | None:
        """Gives results if there are some already. Afterwards, a receipt without an id has no batch."""
        receipt, failures = self._receipt, 0
        while not self._is_stopping():
            try:
                receipt.batch_id = await self._client.submit(receipt.name, lines)
                return None
            except BatchError as error:
                answer, unsure = error.answer, error.unsure
            if unsure and ((results := await self._find(time.time())) or receipt.batch_id):
                return results
            failures += 1
            if answer.cause in HALTING - {"model"}:
                return BatchResults({}, answer)
            if answer.cause not in (*TEMPORARY, "rate_limit", "model") and len(lines) > 1:  # perhaps only too large
                self._may_be_too_large = True
                return None
            if not self._may_retry(answer, failures):
                self._stop_model(
                    "does not accept a batch. Check that it has a batch API, or set api.batch=false", answer
                )
                return None
            await self._rest(max(answer.retry_after or 0, min(0.1 * 2**failures, _SLOWEST_POLL)))
        return None

    def _may_retry(self, answer: Answer, failures: int) -> bool:
        patience = {"rate_limit": _RATE_LIMITS} | dict.fromkeys(TEMPORARY, self._route.api.retries)
        if may := failures <= patience.get(answer.cause or "", 0):
            self._runner.tell(retry_notice(self._route, answer))
        return may

    async def _find(self, cut_at: float) -> BatchResults | None:
        """Learn whether a submission that was cut off took place, and if so set the receipt's id."""
        receipt, client, others = self._receipt, self._client, set[str]()
        while True:
            is_sure = time.time() >= cut_at + self._listed_within
            candidates = await self._retrying(lambda: client.find(receipt.name, receipt.calls, receipt.at))
            if candidates and client.finds_exactly:
                receipt.batch_id = candidates[0]
                return None
            for batch_id in [each for each in candidates if each not in others]:
                if results := await self._retrying(lambda: client.collect(batch_id)):  # noqa: B023
                    if self._batch.entries[0].custom_id in results.answers:
                        receipt.batch_id = batch_id
                        return results
                    others.add(batch_id)
            if is_sure and others.issuperset(candidates):
                return None
            if self._is_stopping():
                raise _LeftOpen
            await self._rest(min(max(self._listed_within / 8, (time.time() - cut_at) / 5), _SLOWEST_POLL))

    async def _watch(self, batch_id: str) -> BatchResults:
        pause = 0.05
        while True:
            if self._is_stopping() and not self._is_cancelled:
                if not self._route.api.batch_cancel:
                    raise _LeftOpen
                self._is_cancelled, pause = True, 0.05
                with suppress(BatchError):  # it may have ended meanwhile
                    await self._client.cancel(batch_id)
            if results := await self._retrying(lambda: self._collect(batch_id)):
                return results
            await self._rest(pause := min(1.25 * pause, _SLOWEST_POLL))

    async def _collect(self, batch_id: str) -> BatchResults | None:
        try:
            return await self._client.collect(batch_id)
        except BatchError as error:
            # A wrong key also gets a 404, so a young batch is written off only if the user gives it up.
            is_given_up = self._route.api.batch_cancel or time.time() - self._receipt.at > _RESULTS_KEPT
            if error.answer.http_status == 404 and is_given_up:
                return BatchResults({}, Answer("reset", f"The provider no longer has the batch {batch_id}."))
            raise

    async def _retrying(self, request: Callable[[], Awaitable[T]]) -> T:
        failures, pause = 0, min(max(0.05, (time.time() - self._receipt.at) / 20), _SLOWEST_POLL)
        while True:
            try:
                return await request()
            except BatchError as error:
                answer, failures = error.answer, failures + 1
            if self._is_stopping():
                raise _LeftOpen
            if not self._may_retry(answer, failures):
                gone = ", with api.batch_cancel=true if the batch is gone for good" if answer.cause == "model" else ""
                self._stop_model(f"cannot be asked about an open batch. Check the key and the server{gone}", answer)
                raise _LeftOpen
            await self._rest(max(answer.retry_after or 0, pause := min(1.5 * pause, _SLOWEST_POLL)))

    async def _rest(self, seconds: float) -> None:
        """A stop cuts the pause short, unless the batch is being cancelled for that stop."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await (asyncio.Event() if self._is_cancelled else self._runner.stopping).wait()

    def _stop_model(self, problem: str, answer: Answer) -> None:
        reason = f"{self._route.name} {problem}, then resume. Its last error: {answer.error}"
        self._runner.post(events.ModelStopped(self._route, reason))

    async def _book(self, results: BatchResults) -> None:
        """The receipt may go only once the rows would survive a power cut."""
        runner, batch = self._runner, self._batch
        tallies: dict[str, Tally] = {}
        # The rows of an episode that is not in play continue its totals. More can leave while those are read.
        while absent := {
            entry.asked.episode: 0.0
            for entry, call in zip(batch.entries, batch.calls, strict=True)
            if not call and entry.asked.episode not in tallies
        }:
            found = await asyncio.to_thread(runner.history.recall, absent)
            tallies |= {episode: tally for episode, (tally, _) in found.items()}
        runner.post(events.BatchEnded(batch, results, tallies, self._is_cancelled))
        await asyncio.wrap_future(runner.store.sync())
        if runner.store.failure or batch.is_open:
            raise _LeftOpen
