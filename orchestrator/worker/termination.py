"""Handles SIGTERM beside Ray. That happens off the main thread, where the `signal` module may not set a handler."""

import ctypes
import os
import signal

# They give and take the address of a handler in C. None stands for the default action.
get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class Termination:
    """Lets a worker notice SIGTERM and live on, if Ray was started with it blocked. Make it on the tasks' thread.

    Left blocked, the signal would be blocked in every child too, and a task's `process.terminate()` would do nothing.
    """

    def __init__(self) -> None:
        self._is_caught = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])
        if not self._is_caught:
            return
        # The C library's `sigignore` serves as the handler. It is safe in any thread, and it leaves a mark: from
        # then on, the signal is ignored.
        set_handler(signal.SIGTERM, ctypes.cast(ctypes.CDLL(None).sigignore, ctypes.c_void_p))
        os.register_at_fork(after_in_child=self._restore_in_child)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    @property
    def is_requested(self) -> bool:
        return self._is_caught and get_handler(signal.SIGTERM) == signal.SIG_IGN

    def take_warning(self) -> bool:
        """Whether a SIGCONT has come. Slurm sends that to all of a job's processes before any gets SIGTERM."""
        if is_pending := self._is_caught and signal.SIGCONT in signal.sigpending():
            signal.sigwait([signal.SIGCONT])
        return is_pending

    def _restore_in_child(self) -> None:
        """A fork of a fork comes here too, and keeps whatever its parent has chosen since."""
        if not self._is_caught:
            return
        self._is_caught = False
        if set_handler(signal.SIGTERM, None) == signal.SIG_IGN:  # It came before the child got this far.
            os.kill(os.getpid(), signal.SIGTERM)
