"""Runs the engine on a thread of its own, so that the caller's thread is free for signals and may have its own loop."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any, TypeVar

import uvloop

from episweep import terminal
from episweep.engine import progress
from episweep.engine.coordinator import GRACE, Batch, Coordinator
from episweep.engine.local import Crew, LocalCrew
from episweep.engine.routes import Routes
from episweep.storage.store import Store
from episweep.sweep.project import Project
from episweep.sweep.schema import Engine
from episweep.terminal import say
from episweep.warning import Warnings
from episweep.worker.protocol import Outfit

T = TypeVar("T")
_OVERDUE = 10.0


class Driver:
    """`farewell` is printed if a second signal ends the process, which only a command allows."""

    def __init__(self, store: Store, routes: Routes, engine: Engine, warnings: Warnings, farewell: str) -> None:
        self.coordinator, self.routes, self.engine = Coordinator(store, warnings), routes, engine
        self.signal: int | None = None
        self._signalled_at = 0.0
        self._farewell, self._pid = farewell, os.getpid()
        self._crew: Crew | None = None
        self._reading: dict[str, Any] | None = None
        self._equipping: asyncio.Task[None] | None = None
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while True:
            try:
                return self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                continue  # Raised in a task's own subtask, which hands it on to the episode.

    def play(self, batch: Batch, outfit: Outfit, project: Project) -> None:
        self._reading, display = None, progress.Display()
        self.coordinator.begin(batch)

        def meanwhile() -> None:
            display.show(self._reading)
            # Task code that blocks the loop also blocks the coordinator's own deadline.
            if self.signal and terminal.is_command and time.monotonic() > self._signalled_at + GRACE + _OVERDUE:
                say("The run does not stop in time. If the task blocks, move that work into episode.step.")
                self._on_signal(self.signal, None)

        try:
            self._await(self._play(outfit, project), meanwhile)
        finally:
            display.close()

    async def _play(self, outfit: Outfit, project: Project) -> None:
        coordinator, engine = self.coordinator, self.engine
        if not self._crew and engine.name == "ray":
            from episweep.engine.cluster import RayCrew

            self._crew = RayCrew(coordinator, engine)
        crew = self._crew = self._crew or LocalCrew(coordinator)
        gauge = progress.Gauge(coordinator, self.routes)
        chores = [asyncio.create_task(self._watch(gauge))]
        try:
            self._equipping = asyncio.create_task(crew.equip(outfit, project))
            await asyncio.wait([self._equipping])
            if not self._equipping.cancelled():
                self._equipping.result()
                if isinstance(crew, LocalCrew):
                    self.routes.fit(coordinator.links[0].capacity)
                chores += [asyncio.create_task(crew.tend()), asyncio.create_task(coordinator.run())]
                done, _ = await asyncio.wait(chores, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
        finally:
            coordinator.is_stopping = True
            for chore in chores:
                chore.cancel()
            progress.publish(coordinator.store.folder, gauge.read())

    async def _watch(self, gauge: progress.Gauge) -> None:
        while True:
            reading = gauge.read()
            progress.publish(self.coordinator.store.folder, reading)
            self._reading = reading if reading["workers"] else None
            await asyncio.sleep(1)

    def _await(self, work: Coroutine[Any, Any, T], meanwhile: Callable[[], Any] = lambda: None) -> T:
        with self.catching_signals():
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            while not wait([future], timeout=0.25).done:
                meanwhile()
            return future.result()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        before = {each: signal.signal(each, self._on_signal) for each in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)

    def _on_signal(self, number: int, _: Any) -> None:
        if os.getpid() != self._pid:
            os._exit(128 + number)  # A process that a step forked has inherited this handler.
        if self.signal and terminal.is_command:
            os.write(2, f"\x1b[?25h\n{self._farewell}\n".encode() if os.isatty(2) else f"{self._farewell}\n".encode())
            if self._crew:
                self._crew.kill()
            os._exit(128 + number)
        if not self.signal:
            self._signalled_at = time.monotonic()
            say(f"Stopping. Calls in flight get {GRACE:.0f} s to be recorded; interrupt again to exit at once.")
        self._loop.call_soon_threadsafe(self._stop, 128 + number, 0 if self.signal else GRACE)
        self.signal = self.signal or number

    def _stop(self, exit_code: int, grace: float) -> None:
        self.coordinator.stop("Interrupted.", exit_code, grace)
        if self._equipping:
            self._equipping.cancel()

    def close(self) -> None:
        try:
            if self._crew:
                self._await(self._crew.close())
            self._await(_cancel_leftovers())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


async def _cancel_leftovers() -> None:
    """LiteLLM keeps a task running, which would print a traceback once its loop is closed."""
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=1)
