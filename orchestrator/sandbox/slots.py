"""Bounds how many commands run at once on a machine, so that a command's time does not depend on the concurrency."""

import errno
import os
import socket
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache

from episweep.errors import SandboxFailed

VARIABLE = "EPISWEEP_SANDBOX_SLOTS"
_MOST = 1024
_TRY_EVERY = 0.005


def count() -> int:
    text = os.environ.get(VARIABLE) or str(len(os.sched_getaffinity(0)))
    if not (text.isdecimal() and 1 <= int(text) <= _MOST):
        raise SandboxFailed(f"{VARIABLE} must be a whole number from 1 to {_MOST:,}, not {text!r:.80}.")
    return int(text)


@cache
def threads(slots: int) -> ThreadPoolExecutor:
    """Where this process's commands queue. The threads must last: bubblewrap dies with the one that started it."""
    return ThreadPoolExecutor(slots, "sandbox")


os.register_at_fork(after_in_child=threads.cache_clear)


def take(slots: int, cancelled: threading.Event) -> socket.socket:
    """Wait for one of the slots that all of this user's workers share. Closing the socket gives it back.

    A slot is a name among Linux's abstract sockets: it needs no file, and is free again if its holder is killed.
    """
    slot = socket.socket(socket.AF_UNIX)
    try:
        # The pause comes first, or a worker would take back the slot that it has just left, and starve the others.
        while not cancelled.wait(_TRY_EVERY):
            for number in range(slots):
                try:
                    slot.bind(f"\0episweep-sandbox-{os.getuid()}-{number}")
                    return slot
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
        raise CancelledError
    except BaseException:
        slot.close()
        raise
