"""Holds thousands of episodes as asyncio tasks, and sends the requests that the coordinator grants."""

import asyncio
import gc
import itertools
import os
import socket
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from time import perf_counter
from typing import Any

import msgspec

from episweep.providers.codecs.parts import without_signed
from episweep.providers.scrubber import secrets_of
from episweep.providers.wire import LOST, SIGNATURE, Answer
from episweep.storage.files import raise_file_limit
from episweep.storage.plan import Cell
from episweep.storage.records import Asked, Ended
from episweep.worker import scripted, values
from episweep.worker.equipment import Equipment, Kit
from episweep.worker.line import Request
from episweep.worker.play import RunningEpisode
from episweep.worker.protocol import Done, Orders, Report

_STEP_THREADS = 64
# A call that is lost after this many seconds was probably dropped on the way for its silence.
_LONG_SILENCE = 30.0
_decode_sampling = lru_cache(256)(msgspec.json.decode)


class _Threads(ThreadPoolExecutor):
    """An asyncio future cannot hold a StopIteration: before Python 3.12, whoever awaits it would wait for ever."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        def work() -> Any:
            try:
                return function(*args, **keywords)
            except StopIteration as error:
                raise RuntimeError("The function raised StopIteration.") from error

        return super().submit(work)


class Worker:
    """`notify` is called when the first report of a batch is ready for `collect`."""

    def __init__(self, notify: Callable[[], Any]) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.loop = asyncio.get_running_loop()
        self.threads = _Threads(_STEP_THREADS, "step")
        self.equipment = Equipment()
        self.capacity = tune_process()
        # The coordinator bounds a worker's episodes, and each of those may make many calls at once.
        self._sockets = asyncio.Semaphore(self.capacity)
        self._notify = notify
        self._reports: list[Report] = []
        self._cells: dict[str, Cell | Kit] = {}
        self._plays: dict[str, RunningEpisode] = {}
        self._requests: dict[int, Request] = {}
        self._sending: dict[int, asyncio.Task[None]] = {}
        self._serials = itertools.count()
        self._shared: dict[Hashable, asyncio.Future[Any]] = {}
        self.loop.set_exception_handler(_unless_orphaned)

    def obey(self, orders: Orders) -> None:
        for cell in orders.cells:
            self._cells[cell.id] = cell
        for serial, answer in orders.answers:
            self._requests[serial].answer = answer
        for serial in orders.releases:
            request = self._requests.pop(serial)
            assert request.answer
            request.deliver(request.answer)
        for serial, sampling in orders.samplings:
            self._requests[serial].sampling = _decode_sampling(sampling)
        for serial in orders.grants:
            self._sending[serial] = self.loop.create_task(self._send(serial, self._requests[serial]))
        for start in orders.starts:
            self._plays[start.episode] = RunningEpisode(self, start)
        for episode in orders.aborts:
            if play := self._plays.get(episode):
                play.abort("aborted", "")
        for serial in orders.drops:
            self._requests.pop(serial).future.cancel()
            if sending := self._sending.pop(serial, None):
                sending.cancel()

    async def _send(self, serial: int, request: Request) -> None:
        """In a task of its own: a call that the episode gives up on has been paid for, and must be recorded."""
        line, began = request.channel, perf_counter()
        if failed := request.answer:
            endpoint = self.equipment.endpoints.get(line.route)
            request.stream |= failed.went_silent and bool(endpoint and endpoint.traits.can_stream)
            if failed.cause == SIGNATURE:
                request.messages = without_signed(request.messages)
        try:
            if transport := self.equipment.transports.get(line.route):
                async with self._sockets:
                    answer = await transport.send(request.messages, request.sampling, line.thread, request.stream)
            else:
                seed = f"{line.play.id}/{request.key}"
                answer = scripted.answer(line.play.kit.task, line.id, request.messages, request.sampling, seed)
        except Exception as error:
            answer = Answer("reset", self.hide_keys(f"{type(error).__name__}: {error}"))
        request.answer, latency = answer, perf_counter() - began
        if answer.cause in LOST or answer.may_be_billed:
            answer.went_silent = answer.cause == "timeout" or (latency > _LONG_SILENCE and not answer.input_tokens)
        del self._sending[serial]
        self.post(Done(serial, answer, latency))

    def post(self, report: Report) -> None:
        self._reports.append(report)
        if len(self._reports) == 1:
            self._notify()

    def collect(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def ask(self, asked: Asked, request: Request) -> None:
        asked.serial = next(self._serials)
        self._requests[asked.serial] = request
        self.post(asked)

    def end(self, ended: Ended) -> None:
        del self._plays[ended.episode]
        self.post(ended)

    def kit(self, cell: str) -> Kit:
        if isinstance(found := self._cells[cell], Cell):
            found = self._cells[cell] = self.equipment.kit(found)
        return found

    def shared(self, key: Hashable, load: Callable[[], Any]) -> Awaitable[Any]:
        if key not in self._shared:
            self._shared[key] = self.loop.run_in_executor(self.threads, load)
        return asyncio.shield(self._shared[key])

    def hide_keys(self, text: str) -> str:
        for endpoint in self.equipment.endpoints.values():
            for secret in secrets_of(endpoint):
                text = text.replace(secret, "[key]") if len(secret) >= 8 else text
        return values.text(text)

    async def close(self) -> None:
        for play in list(self._plays.values()):
            play.abort("aborted", "")
        for sending in self._sending.values():
            sending.cancel()
        await asyncio.sleep(0)
        self.threads.shutdown(wait=False, cancel_futures=True)
        await self.equipment.close()


def _unless_orphaned(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """An episode that ends can leave tasks and futures that nobody awaits. That is no news."""
    if not any(words in context["message"] for words in ("destroyed but it is pending", "never retrieved")):
        loop.default_exception_handler(context)


def tune_process() -> int:
    """Fit the process to thousands of open calls. Gives how many it can hold."""
    gc.set_threshold(max(20_000, gc.get_threshold()[0]), 10, 20)
    soft = raise_file_limit()
    return max(soft - 256, soft // 3)
