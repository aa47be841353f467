"""The worker as a Ray actor. Messages cross as msgpack, which costs far less than pickling them."""

import asyncio
import gc
import hashlib
import os
import signal
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import msgspec

from episweep.authoring.executor import DaemonExecutor
from episweep.errors import ConfigError
from episweep.version import __version__
from episweep.worker.protocol import Done, InOrder, Orders, Report, WorkerSpec
from episweep.worker.termination import Termination
from episweep.worker.worker import Worker

# An exchange costs as much as ten calls, so a busy worker lets reports gather for a moment.
_LINGER = 0.003
_HEARTBEAT = 5.0
# Seconds for which a worker that is to exit waits for grants that are on their way.
_LAST_GRANTS = 1.0
# Seconds within which Slurm's SIGTERM reaches a worker. A step's process may get it first.
_SIGNAL_SPREAD = 2.0
_decode = msgspec.msgpack.Decoder(Orders).decode


def build() -> str:
    """The version, and a hash of the code: a checkout changes without its version."""
    code = hashlib.sha256()
    for package in ("episweep", "episweep.storage", "episweep.tasks"):
        root = Path(import_module(package).__file__ or "").parent
        for path in sorted(root.rglob("*.py")):
            # An installed package holds the other two, and a checkout has them beside it.
            if package != "episweep" or path.relative_to(root).parts[0] not in ("storage", "tasks", "conf"):
                code.update(path.read_bytes())
    return f"{__version__} ({code.hexdigest()[:8]})"


class Actor:
    """Runs one worker in a process of the cluster. `home` is the user's, if Ray was started under another."""

    def __init__(self, home: str | None) -> None:
        self._home = home

    async def hello(self) -> tuple[str, str, int]:
        """The build, the worker's name and how many episodes it can hold. Every release keeps this method."""
        if self._home:
            os.environ["HOME"] = self._home
        asyncio.get_running_loop().set_default_executor(DaemonExecutor())
        self._ready, self._orders = asyncio.Event(), InOrder[list[bytes]]()
        self._termination, self._answered_at = Termination(), 0.0
        self._worker = Worker(self._ready.set)
        return build(), self._worker.name, self._worker.capacity

    async def node(self) -> str:
        return str(import_module("ray").get_runtime_context().get_node_id())

    async def lacks(self, spec: bytes) -> list[str]:
        return self._worker.resources.lacks(msgspec.msgpack.decode(spec, type=WorkerSpec))

    async def load(self, packed: bytes, blobs: dict[str, bytes]) -> str | None:
        """Gives what is wrong, if anything. Ray would log an exception."""
        spec = msgspec.msgpack.decode(packed, type=WorkerSpec)
        try:
            self._worker.resources.load(spec, blobs.__getitem__)
            await self._worker.resources.connect(spec.endpoints)
        except Exception as error:
            return self._worker.resources.hide_keys(str(error) if isinstance(error, ConfigError) else repr(error))
        self._worker.watchdog.episode_timeout = spec.episode_timeout
        gc.freeze()
        return None

    async def obey(self, number: int, orders: list[bytes]) -> None:
        """Takes the orders that arise while an exchange waits for reports."""
        for due in self._orders.take(number, orders):
            for each in due:
                self._worker.obey(_decode(each))

    async def exchange(self, number: int, orders: list[bytes]) -> bytes:
        await self.obey(number, orders)
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT):
                await self._ready.wait()
        await asyncio.sleep(_LINGER)
        if self._termination.take_warning():
            await asyncio.sleep(_SIGNAL_SPREAD)
        self._ready.clear()
        reports = self._worker.collect()
        return msgspec.msgpack.encode(self._only_answers(reports) if self._termination.is_requested else reports)

    def _only_answers(self, reports: list[Report]) -> list[Report]:
        """After SIGTERM, hand over the calls in flight, and then exit.

        The same signal may have killed a process that a step was waiting for. What the task makes of that must not
        be recorded, so its episodes go on elsewhere from what is on record.
        """
        answers: list[Report] = [report for report in reports if type(report) is Done]
        if answers or self._worker.is_sending or not self._answered_at:
            self._answered_at = time.monotonic()
        elif time.monotonic() - self._answered_at > _LAST_GRANTS:
            os._exit(128 + signal.SIGTERM)
        return answers

    async def close(self) -> None:
        await self._worker.close()
