"""Hosts one worker on the coordinator's own event loop."""

import asyncio
from typing import Protocol

from episweep.engine.coordinator import Coordinator
from episweep.engine.state import Link
from episweep.sweep.project import Project
from episweep.worker.protocol import Outfit
from episweep.worker.worker import Worker


class Crew(Protocol):
    """The workers of one session."""

    async def equip(self, outfit: Outfit, project: Project) -> None:
        """Return once workers that hold the outfit have joined the coordinator."""

    async def tend(self) -> None:
        """Runs beside each batch until it is cancelled, and raises what goes wrong in the coordinator."""

    async def close(self) -> None: ...

    def kill(self) -> None:
        """The process is about to exit. Called from the main thread."""


class LocalCrew:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._loop = coordinator, asyncio.get_running_loop()
        self._worker = Worker(lambda: self._loop.call_soon(self._exchange))
        self._link = Link(self._worker.name, self._worker.obey, self._worker.capacity)
        self._failure: asyncio.Future[None] = self._loop.create_future()
        coordinator.join(self._link)

    def _exchange(self) -> None:
        try:
            self._coordinator.receive(self._link, self._worker.collect())
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)

    async def equip(self, outfit: Outfit, project: Project) -> None:
        equipment = self._worker.equipment
        equipment.tasks |= project.tasks
        equipment.load(Outfit({}, outfit.files, outfit.inputs, {}), project.blobs.read)
        await equipment.connect(outfit.endpoints)
        self._link.cells.clear()

    async def tend(self) -> None:
        await asyncio.shield(self._failure)

    async def close(self) -> None:
        await self._worker.close()

    def kill(self) -> None:
        """The worker ends with the process."""
