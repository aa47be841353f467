"""Tells any thread that a signal has come. A Python handler runs only later, when the main thread gets its turn."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STOPS = {signal.SIGINT, signal.SIGTERM}


class SignalArrivals:
    def __init__(self) -> None:
        self._pipe: int | None = None
        self._has_stop, self._lock = False, threading.Lock()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Use it on the main thread. It does nothing if something else there, such as an event loop, watches too."""
        reading, writing = os.pipe()
        for end in (reading, writing):
            os.set_blocking(end, False)
        if (other := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) == -1:
            self._pipe = reading
        else:
            signal.set_wakeup_fd(other)
        try:
            yield
        finally:
            if other == -1:
                with self._lock:
                    self._pipe, self._has_stop = None, False
                signal.set_wakeup_fd(-1)
            os.close(reading)
            os.close(writing)

    def has_stop(self) -> bool:
        with self._lock, suppress(BlockingIOError):
            if self._pipe is not None:
                self._has_stop |= _is_stop_pending() or not _STOPS.isdisjoint(os.read(self._pipe, 256))
        return self._has_stop


def _is_stop_pending() -> bool:
    """On a busy machine, a signal waits for the main thread to get a core. Only a thread that blocks it can see it."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        return not _STOPS.isdisjoint(signal.sigpending() - blocked)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


# A process that a step forks would write its own signals into the pipe.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
