"""Hosts one worker on the coordinator's own event loop."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from episweep.core import events
from episweep.core.effects import Notice
from episweep.core.state import WorkerState
from episweep.runtime.loop import Coordinator
from episweep.storage.records import Asked
from episweep.sweep.project import Project
from episweep.worker.crashes import CrashLog
from episweep.worker.protocol import Done, WorkerSpec
from episweep.worker.worker import Worker

_OF_CALLS = frozenset({Asked, Done})


class WorkerPool(Protocol):
    """The workers of one session."""

    async def load(self, spec: WorkerSpec, project: Project) -> None:
        """Return once workers that hold what the workload needs have told the coordinator that they are ready."""

    async def tend(self) -> None:
        """Runs beside each workload until it is cancelled."""

    async def close(self) -> None: ...

    def kill(self) -> None:
        """The process is about to exit. Called from the main thread."""


class LocalPool:
    """The pool of `engine=local`. `is_signalled` says whether the process has got a signal to stop."""

    def __init__(self, coordinator: Coordinator, is_signalled: Callable[[], bool]) -> None:
        self._is_signalled, self._is_stopping = is_signalled, False
        self._coordinator, loop = coordinator, asyncio.get_running_loop()
        self._worker = Worker(lambda: loop.call_soon(self._exchange), coordinator.warnings.add)
        self._state = WorkerState(self._worker.name, self._worker.capacity)
        self.capacity = self._worker.capacity
        coordinator.workers[self._state] = self._worker.obey

    def _exchange(self) -> None:
        reports = self._worker.collect()
        # The same signal may have killed a process that a task was waiting for. What the task makes of that must not
        # be recorded, so its episode is left to a resume.
        self._is_stopping |= not _OF_CALLS.issuperset(map(type, reports)) and self._is_signalled()
        if self._is_stopping:
            reports = [report for report in reports if type(report) is Done]
        self._coordinator.post(events.Reported(self._state, reports))

    async def load(self, spec: WorkerSpec, project: Project) -> None:
        self._is_stopping = False
        resources, watchdog = self._worker.resources, self._worker.watchdog
        resources.tasks |= project.tasks
        resources.load(WorkerSpec({}, spec.files, spec.inputs, {}), project.blobs.read)
        await resources.connect(spec.endpoints)
        watchdog.episode_timeout = spec.episode_timeout
        watchdog.crashes.close()
        watchdog.crashes = CrashLog(self._coordinator.store.folder, forgets=project.operation.accept_changes)
        if found := watchdog.crashes.found:
            text = f"The last process died while it ran the task's code for {', '.join(found[:3])}."
            self._coordinator.tell(Notice(f"{text} An episode fails once that has happened to it 3 times.", text))
        self._coordinator.post(events.WorkerReady(self._state))

    async def tend(self) -> None:
        await asyncio.Event().wait()

    async def close(self) -> None:
        await self._worker.close()

    def kill(self) -> None:
        self._worker.watchdog.crashes.close()
