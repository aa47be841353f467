"""The driver's end of one Ray actor."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import msgspec

from episweep.core import events
from episweep.core.state import WorkerState
from episweep.errors import ConfigError
from episweep.sweep.blobs import Blobs
from episweep.worker.protocol import Orders, Report

_decode = msgspec.msgpack.Decoder(list[Report]).decode
_SEND_AFTER = 0.01


class RemoteWorker:
    """Keeps one exchange open with an actor. It carries the orders so far, and returns when the worker has reports.

    `state` is set once the worker has loaded a first `spec`. Where Ray chooses the `node`, it is None until `greet`.
    """

    def __init__(self, actor: Any, node: str | None, host: str | None) -> None:
        self.actor, self.node, self.host = actor, node, host
        self.state: WorkerState | None = None
        self.spec: bytes | None = None
        self._orders: list[bytes] = []
        self._numbers = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    async def greet(self, own_build: str | None) -> WorkerState:
        theirs, name, capacity = await self.actor.hello.remote()
        self.host = self.host or name.rpartition(":")[0]
        if own_build and theirs != own_build:
            raise ConfigError(
                f"The node {self.host} has Episweep {theirs}, and this process has {own_build}. Install one on all."
            )
        self.node = self.node or await self.actor.node.remote()
        return WorkerState(name, capacity, is_remote=True)

    async def load(self, spec: bytes, blobs: Blobs) -> None:
        lacking = await self.actor.lacks.remote(spec)
        contents = await asyncio.to_thread(lambda: {digest: blobs.read(digest) for digest in lacking})
        if problem := await self.actor.load.remote(spec, contents):
            raise ConfigError(f"The node {self.host} cannot play this sweep. Install there what it lacks. {problem}")
        self.spec = spec

    def deliver(self, orders: Orders) -> None:
        """The next exchange takes them, or a call of their own if that does not come soon."""
        self._orders.append(msgspec.msgpack.encode(orders))
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_SEND_AFTER, self._send)

    def _send(self) -> None:
        self.actor.obey.remote(*self._take_orders())

    def _take_orders(self) -> tuple[int, list[bytes]]:
        if self._timer:
            self._timer.cancel()
        orders, self._orders, self._timer = self._orders, [], None
        return next(self._numbers), orders

    async def serve(self, state: WorkerState, post: Callable[[events.Event], None]) -> None:
        """Until the actor dies. Its later reports can reach nobody, so a worker that comes back counts for nothing."""
        try:
            while True:
                post(events.Reported(state, _decode(await self.actor.exchange.remote(*self._take_orders()))))
        finally:
            self._take_orders()
