"""The real coordinator, journal and compaction, with stand-in workers that answer every order at once.

    python benchmarks/ceiling.py [--ending N] OVERRIDE...

scale.py starts this, to find how many calls a second a cluster's one coordinator can take, and to write large runs
quickly. Orders and reports cross as msgpack, as on a cluster; Ray's own cost is not included. It prints JSON.
"""

import asyncio
import itertools
import json
import math
import os
import random
import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import harness
import msgspec
from dialogue.lines import MAX_TOKENS, SYSTEMS, opening
from server import OUTPUT_TOKENS, fresh_reply

import episweep
from episweep.core import events
from episweep.core.state import WorkerState
from episweep.providers.wire import Answer
from episweep.runtime.loop import Coordinator
from episweep.storage.records import Asked, Ended
from episweep.worker.protocol import Done, Orders, Report, Start
from episweep.worker.worker import tune_process

WORKERS = 8
_SAMPLING = f'{{"max_tokens":{MAX_TOKENS}}}'
# Drawing words is the stand-ins' main cost. A reply returns only after far more text than compression looks back on.
_replies = itertools.cycle(fresh_reply() for _ in range(100_000))
_encode = msgspec.msgpack.Encoder().encode
_decode_orders = msgspec.msgpack.Decoder(Orders).decode
_decode_reports = msgspec.msgpack.Decoder(list[Report]).decode


def reports_of(start: Start, turns: int, serials: Iterator[int]) -> Iterator[Report]:
    """All that a real worker reports for one episode of the dialogue, one report for each order."""
    agents = [(name, [], [("system", system, None)]) for name, system in SYSTEMS.items()]
    text, known, sizes = opening(start.seed), 0, [150, 150]
    for turn in range(turns):
        name, prompt, fresh = agents[turn % 2]
        fresh.append(("user", text, None))
        prompt += range(known, known := known + len(fresh))
        size = sizes[turn % 2] = sizes[turn % 2] + 2 * len(text) + 60
        who = name, name, "openai/m", random.randbytes(8).hex()
        yield Asked(start.episode, serial := next(serials), *who, fresh[:], prompt, _SAMPLING, size, MAX_TOKENS, False)
        text = next(_replies)
        fresh[:] = [("assistant", text, None)]
        answer = Answer(http_status=200, text=text, finish_reason="stop", served_model="m-0001")
        answer.input_tokens, answer.output_tokens = size // 4, OUTPUT_TOKENS
        yield Done(serial, answer, random.random())
    yield Ended(start.episode, time.time(), {"last_length": float(len(text))})


class StandIn:
    def __init__(self, pool: "StandInPool", name: str) -> None:
        self.state = WorkerState(name, capacity=100_000, is_remote=True)
        pool.coordinator.workers[self.state] = self._deliver
        self._pool, self._serials = pool, itertools.count()
        self._inbox: list[bytes] = []
        self._asking: dict[int, Iterator[Report]] = {}

    def _deliver(self, orders: Orders) -> None:
        self._inbox.append(_encode(orders))
        if len(self._inbox) == 1:
            asyncio.get_running_loop().call_soon(self._exchange)

    def _exchange(self) -> None:
        pool, began = self._pool, time.thread_time()
        inbox, self._inbox = self._inbox, []
        packed = _encode([report for orders in inbox for report in self._obey(_decode_orders(orders))])
        pool.own_cpu += time.thread_time() - began
        pool.exchanges += 1
        pool.coordinator.post(events.Reported(self.state, _decode_reports(packed)))
        if pool.coordinator.machine.workload.ended >= pool.ending:
            os._exit(0)  # as in a crash, the journal is left for the resume to compact

    def _obey(self, orders: Orders) -> Iterator[Report]:
        pool = self._pool
        pool.turns |= {cell.id: cell.params["turns"] for cell in orders.cells}
        starts = [start for start in orders.starts if next(pool.starts) < pool.ending]
        episodes = [reports_of(start, pool.turns[start.cell], self._serials) for start in starts]
        for episode in episodes + [self._asking.pop(serial) for serial in orders.grants + orders.releases]:
            yield (report := next(episode))
            if type(report) is not Ended:
                self._asking[report.serial] = episode


class StandInPool:
    """Takes the place of the local engine's pool. The process dies once `ending` episodes have ended."""

    ending: float
    made: "StandInPool"

    def __init__(self, coordinator: Coordinator) -> None:
        StandInPool.made, self.starts = self, itertools.count()
        self.turns: dict[str, int] = {}
        self.own_cpu, self.exchanges = 0.0, 0
        tune_process()
        coordinator.store.compact_apart()
        self.coordinator, self.began, self.began_cpu = coordinator, time.perf_counter(), time.process_time()
        self.workers = [StandIn(self, f"stand-in:{number}") for number in range(WORKERS)]

    async def load(self, *_: Any) -> None:
        self.coordinator.post(*(events.WorkerReady(worker.state) for worker in self.workers))

    async def tend(self) -> None:
        loop = asyncio.get_running_loop()
        failure = loop.create_future()
        loop.set_exception_handler(lambda _, context: failure.done() or failure.set_result(context))
        context = await failure
        raise RuntimeError(context["message"]) from context.get("exception")

    async def close(self) -> None:
        """A stand-in holds nothing."""


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--ending", type=int, default=math.inf, help="die once this many episodes have ended")
    parser.add_argument("overrides", nargs="+")
    given = parser.parse_args()
    StandInPool.ending = given.ending
    with patch("episweep.runtime.driver.Driver._open_pool", lambda driver: StandInPool(driver.coordinator)):
        # Nothing is sent to this address.
        summary = episweep.run(
            *harness.DIALOGUE, *harness.METERED, "api.base_url=http://127.0.0.1/v1", *given.overrides
        )
    pool = StandInPool.made
    # Timed to the end, so that compaction cannot fall behind unseen.
    seconds, cpu = time.perf_counter() - pool.began, time.process_time() - pool.began_cpu
    others = {"stand_in_cpu": pool.own_cpu, "compaction_cpu": os.times().children_user + os.times().children_system}
    print(json.dumps({"seconds": seconds, "cpu": cpu, "exchanges": pool.exchanges, **others}))
    raise SystemExit(summary.exit_code)


if __name__ == "__main__":
    main()
