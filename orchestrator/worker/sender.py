"""Holds a worker's requests from when they are asked until they are released, and sends those that are granted."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from time import perf_counter

import msgspec

from episweep.providers.codecs.parts import without_signed
from episweep.providers.wire import LOST, SIGNATURE, Answer
from episweep.storage.records import PROBE, Asked, Stepped
from episweep.worker import scripted
from episweep.worker.channel import AgentChannel, Request
from episweep.worker.protocol import Cancelled, Copied, Done, Orders, Report, StepEnded
from episweep.worker.resources import WorkerResources

# A call that is lost after this many seconds was probably dropped on the way for its silence.
_LONG_SILENCE = 30.0
_PROBE_MESSAGES = [{"role": PROBE[0], "content": PROBE[1]}]
_decode_sampling = lru_cache(256)(msgspec.json.decode)


class Sender:
    """At most `sockets` requests are open at a time, since one episode may make many calls at once."""

    def __init__(self, resources: WorkerResources, post: Callable[[Report], None], sockets: int) -> None:
        self._resources, self._post = resources, post
        self._sockets = sockets
        self._loop = asyncio.get_running_loop()
        self._requests: dict[int, Request] = {}
        self._sending: dict[int, asyncio.Task[None]] = {}
        self._waiting: deque[int] = deque()  # granted, but without a socket
        self._rows: dict[int, Callable[[], None]] = {}
        self._serials = itertools.count()

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    @property
    def is_sending(self) -> bool:
        return bool(self._sending)

    def ask(self, asked: Asked, request: Request) -> None:
        asked.serial = serial = next(self._serials)
        self._requests[serial] = request
        self._post(asked)
        request.on_cancel = partial(self._report_cancelled, serial, request.channel, request.key)
        request.future.add_done_callback(request.on_cancel)

    def _report_cancelled(self, serial: int, channel: AgentChannel, key: str, _: object) -> None:
        self._post(Cancelled(serial))
        channel.note_cancelled(key)

    def commit(self, row: Stepped | Copied, on_release: Callable[[], None]) -> None:
        self._rows[serial := next(self._serials)] = on_release
        self._post(StepEnded(row.episode, serial, row))

    def obey(self, orders: Orders) -> None:
        requests = self._requests
        for serial, answer in orders.answers:
            requests[serial].answer = answer
        for serial in orders.releases:
            if request := requests.pop(serial, None):
                assert request.answer
                channel = request.channel
                channel.episode.inbox.put_reply(request.key, channel.agent, request.answer, request.deliver)
            else:
                self._rows.pop(serial)()
        for serial, sampling in orders.samplings:
            requests[serial].sampling = _decode_sampling(sampling)
        probes, limits = dict(orders.probes), {}
        for serial, replica, seconds in orders.replicas:
            requests[serial].route, limits[serial] = replica, seconds
        for serial in orders.grants:
            if serial in probes:
                self._start(serial, (probes[serial], limits.get(serial)))
            elif len(self._sending) < self._sockets:
                self._start(serial)
            else:
                self._waiting.append(serial)

    def _start(self, serial: int, probe: tuple[str, float | None] | None = None) -> None:
        """In a task of its own: a call that the episode gives up on has been paid for, and must be recorded."""
        sending = self._send(serial, self._requests[serial], probe)
        self._sending[serial] = asyncio.Task(sending, loop=self._loop, name="send")

    def _start_waiting(self) -> None:
        while self._waiting and len(self._sending) < self._sockets:
            if (serial := self._waiting.popleft()) in self._requests:
                self._start(serial)

    def drop(self, serial: int) -> None:
        self._requests.pop(serial).future.cancel()
        if sending := self._sending.pop(serial, None):
            sending.cancel()
            self._start_waiting()

    async def _send(self, serial: int, request: Request, probe: tuple[str, float | None] | None) -> None:
        began = perf_counter()
        try:
            if probe:
                answer = await self._probe(request, *probe)
            elif request.future.cancelled():
                answer = Answer("cancelled", "The task gave up on this call before it was sent.")
            else:
                answer = request.answer = await self._attempt(request)
        except Exception as error:
            answer = Answer("reset", self._resources.hide_keys(f"{type(error).__name__}: {error}"))
        latency = perf_counter() - began
        if answer.cause in LOST or answer.may_be_billed:
            answer.went_silent = answer.cause == "timeout" or (latency > _LONG_SILENCE and not answer.input_tokens)
        del self._sending[serial]
        self._post(Done(serial, answer, latency))
        if self._waiting:
            self._start_waiting()

    async def _probe(self, request: Request, sampling: str, seconds: float | None) -> Answer:
        transport = self._resources.transports[request.route]
        try:
            async with asyncio.timeout(seconds):
                return await transport.send(_PROBE_MESSAGES, _decode_sampling(sampling), "probe", False)
        except TimeoutError:
            return Answer("timeout", f"No reply to a probe within {seconds} s.")

    async def _attempt(self, request: Request) -> Answer:
        channel, resources = request.channel, self._resources
        if failed := request.answer:
            endpoint = resources.endpoints.get(channel.route)
            request.stream |= failed.went_silent and bool(endpoint and endpoint.traits.can_stream)
            if failed.cause == SIGNATURE:
                request.messages = without_signed(request.messages)
        if transport := resources.transports.get(request.route):
            return await transport.send(request.messages, request.sampling, channel.thread, request.stream)
        seed = f"{channel.episode.id}/{request.key}"
        return scripted.answer(channel.episode.cell.task, channel.id, request.messages, request.sampling, seed)

    def close(self) -> None:
        self._waiting.clear()
        for sending in self._sending.values():
            sending.cancel()
