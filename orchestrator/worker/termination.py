"""Lets a Ray worker notice SIGTERM and live on, while the processes that its tasks start still die of it."""

import faulthandler
import os
import select
import signal


class Termination:
    """Takes over SIGTERM, if Ray was started with it blocked. Make it on the thread that runs the tasks.

    Left blocked, the signal would be blocked in every child too, and a task's `process.terminate()` would do nothing.
    """

    def __init__(self) -> None:
        self._signals = select.poll()
        if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
            return
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        self._signals.register(read_end, select.POLLIN)
        # This is not the main thread, so `signal.signal` is refused. All that matters is that something gets written.
        faulthandler.register(signal.SIGTERM, write_end, all_threads=True)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    @property
    def is_requested(self) -> bool:
        return bool(self._signals.poll(0))
