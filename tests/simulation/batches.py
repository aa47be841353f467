"""Sees a provider batch through, as the runtime does."""

import msgspec
from msgspec.structs import replace

from episweep.core import events
from episweep.core.state import RunState
from episweep.storage.batch_receipts import BatchEntry, BatchReceipt
from simulation.provider import Prompt

_MOST_REQUESTS = 12
_RECEIPT = tuple[BatchReceipt, list[BatchEntry]]


def left_open(disk):
    """The receipts and entries of the batches that have no rows yet."""
    booked = {row.batch_id for row in disk.calls} - {None} if disk.receipts else ()
    found = [msgspec.msgpack.decode(stored, type=_RECEIPT) for stored in disk.receipts.values()]
    return [(receipt, entries) for receipt, entries in found if receipt.batch_id not in booked]


class BatchJob:
    def __init__(self, driver, batch):
        self._driver, self._world, self._batch = driver, driver.world, batch
        self._stages = self._see_through()
        self._is_closed = self._was_cancelled = False
        self._world.clock.after(0, driver, self._go_on)

    def _go_on(self):
        if self._is_closed:
            return
        self._world.faults.may_crash("around a batch")
        if (seconds := next(self._stages, None)) is None:
            self.close()
        else:
            self._world.clock.after(seconds, self._driver, self._go_on)

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self._driver.step(events.BatchClosed(self._batch))

    def _see_through(self):
        """Yields the seconds until its next stage."""
        batch, driver, world = self._batch, self._driver, self._world
        if not batch.is_inherited:
            yield from self._submit()
        if not (submitted := world.provider.batches.get(batch.receipt.name)):
            driver.step(events.BatchUnsent(batch))
        else:
            batch.receipt.batch_id = submitted.id
            self._store()
            while (left := submitted.ends_at - world.clock.now) > 0:
                if driver.workload.state is RunState.STOPPING:
                    if not batch.queue.route.api.batch_cancel:
                        return
                    self._was_cancelled = True
                    break
                yield min(left + 0.01, max(2, left / 3))
            episodes = (entry.asked.episode for entry in batch.entries)
            tallies = {episode: world.disk.recall(episode)[0] for episode in episodes}
            driver.step(events.BatchEnded(batch, submitted.results, tallies, self._was_cancelled))
        yield 0.01
        if not driver.is_journal_broken:
            world.disk.receipts.pop(batch.receipt.name, None)

    def _submit(self):
        batch, driver = self._batch, self._driver
        entries = {
            call: BatchEntry(f"{batch.receipt.name}-{place}", replace(call.asked), call.max_cost_usd)
            for place, call in enumerate(batch.calls[:_MOST_REQUESTS])
        }
        yield 0.05
        driver.step(events.BatchWritten(batch, entries, {}))
        if batch.entries and not driver.is_journal_broken:
            self._store()
            yield 0.05
            if driver.workload.state is not RunState.STOPPING:
                prompts = {entry.custom_id: _prompt(entry.asked) for entry in batch.entries}
                self._world.provider.submit(batch.receipt.name, prompts)
                yield 0.05
        driver.step(events.BatchSubmitted(batch))

    def _store(self):
        batch = self._batch
        self._world.disk.receipts[batch.receipt.name] = msgspec.msgpack.encode((batch.receipt, batch.entries))


def _prompt(asked):
    return Prompt(asked.model, asked.episode, asked.key, asked.size, asked.max_tokens)
