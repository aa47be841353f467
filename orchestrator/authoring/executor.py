"""The threads behind `asyncio.to_thread`, in which a task's work can hang without holding up the run."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

# All episodes of a worker share these, so asyncio's own handful would be too few.
_AT_ONCE = 64
# Work that was given up on gets this many seconds to end when the loop closes.
_LAST_WAIT = 2.0


class _ThreadJob(Future[Any]):
    def __init__(self, work: Callable[[], Any], release: Callable[["_ThreadJob"], None]) -> None:
        super().__init__()
        self._work, self._release = work, release

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        self._release(self)
        return is_cancelled

    def run(self) -> None:
        try:
            self.set_result(self._work())
        except BaseException as error:
            self.set_exception(error)
        finally:
            self._release(self)


class DaemonExecutor(ThreadPoolExecutor):
    """Runs `at_once` jobs at a time. One that was cancelled no longer counts, and does not keep the process alive.

    It uses nothing of its base class, which asyncio requires of a loop's default executor.
    """

    def __init__(self, at_once: int = _AT_ONCE) -> None:
        super().__init__(1)
        self._at_once, self._lock = at_once, threading.Lock()
        self._waiting: deque[_ThreadJob] = deque()
        self._running: dict[_ThreadJob, threading.Thread] = {}
        self._given_up: list[threading.Thread] = []

    def submit(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        job = _ThreadJob(partial(function, *args, **keywords), self._release)
        with self._lock:
            self._waiting.append(job)
            self._start_waiting()
        return job

    def _release(self, job: _ThreadJob) -> None:
        with self._lock:
            if (thread := self._running.pop(job, None)) and not job.done():
                self._given_up = [*filter(threading.Thread.is_alive, self._given_up), thread]
            self._start_waiting()

    def _start_waiting(self) -> None:
        while self._waiting and len(self._running) < self._at_once:
            if (job := self._waiting.popleft()).set_running_or_notify_cancel():
                thread = self._running[job] = threading.Thread(target=job.run, name="asyncio", daemon=True)
                thread.start()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        deadline = time.monotonic() + _LAST_WAIT
        with self._lock:
            threads = [*self._running.values(), *self._given_up]
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
