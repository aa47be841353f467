"""An event loop on a thread of its own, so that the caller's thread is free for signals and may have its own loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

import uvloop

from episweep.authoring.executor import DaemonExecutor

T = TypeVar("T")


class LoopThread:
    def __init__(self, name: str) -> None:
        self.loop = uvloop.new_event_loop()
        self.loop.set_default_executor(DaemonExecutor())
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while True:
            try:
                return self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                continue  # Raised in a task's own subtask, which hands it on to the episode.

    def run(self, work: Coroutine[Any, Any, T], meanwhile: Callable[[], Any] = lambda: None) -> T:
        """Wait for the work's result, and call `meanwhile` a few times a second."""
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        while not wait([future], timeout=0.25).done:
            meanwhile()
        return future.result()

    def close(self, timeout: float | None = None) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(timeout)
        if not self._thread.is_alive():
            self.loop.close()
