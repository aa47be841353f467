"""The coordinator's end of one Ray actor."""

import asyncio
from typing import Any

import msgspec

from episweep.engine.coordinator import Coordinator
from episweep.engine.state import Link
from episweep.errors import ConfigError
from episweep.sweep.blobs import Blobs
from episweep.worker.protocol import Orders, Report

_decode = msgspec.msgpack.Decoder(list[Report]).decode
_NUDGE_AFTER = 0.01


class Remote:
    """One exchange is open at a time. It carries the orders so far, and returns when the worker has reports."""

    def __init__(self, actor: Any, node: str, host: str, coordinator: Coordinator) -> None:
        self.actor, self.node, self.host = actor, node, host
        self.link: Link | None = None
        self.outfit: bytes | None = None
        self._coordinator = coordinator
        self._orders: list[bytes] = []
        self._nudge: asyncio.TimerHandle | None = None

    async def greet(self, own_build: str | None) -> Link:
        theirs, name, capacity = await self.actor.hello.remote()
        if own_build and theirs != own_build:
            raise ConfigError(
                f"The node {self.host} has Episweep {theirs}, and this process has {own_build}. Install one on all."
            )
        return Link(name, self._deliver, capacity, mortal=True)

    async def equip(self, outfit: bytes, blobs: Blobs) -> None:
        lacking = await self.actor.lacks.remote(outfit)
        contents = await asyncio.to_thread(lambda: {digest: blobs.read(digest) for digest in lacking})
        if problem := await self.actor.equip.remote(outfit, contents):
            raise ConfigError(f"The node {self.host} cannot play this sweep. Install there what it lacks. {problem}")
        self.outfit = outfit

    def _deliver(self, orders: Orders) -> None:
        self._orders.append(msgspec.msgpack.encode(orders))
        if not self._nudge:
            self._nudge = asyncio.get_running_loop().call_later(_NUDGE_AFTER, self._send_nudge)

    def _take_orders(self) -> list[bytes]:
        if self._nudge:
            self._nudge.cancel()
        orders, self._orders, self._nudge = self._orders, [], None
        return orders

    def _send_nudge(self) -> None:
        self.actor.nudge.remote(self._take_orders())

    async def serve(self, link: Link) -> None:
        """Until the actor dies. Its later reports can reach nobody, so a worker that comes back counts for nothing."""
        try:
            while True:
                self._coordinator.receive(link, _decode(await self.actor.exchange.remote(self._take_orders())))
        finally:
            self._take_orders()
