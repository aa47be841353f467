"""The lock that lets one process at a time write to a run. It ends with that process."""

import errno
import fcntl
import os
import time
from pathlib import Path

from episweep.storage.files import StoreError
from episweep.storage.folder import NO_FLOCK

_TRIES = 10
_held: set[int] = set()


def acquire(folder: Path) -> int:
    """Give the descriptor that holds the lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / "writer.lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        raise StoreError(
            f"{folder} is read-only for you ({error.strerror}). A run there can be read but not changed. "
            "Use a folder that you can write to, and copy the run there if it exists."
        ) from error
    try:
        _lock(folder, descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    _held.add(descriptor)
    return descriptor


def _lock(folder: Path, descriptor: int) -> None:
    # A reader holds the lock for an instant, to see whether there is a writer.
    for _ in range(_TRIES):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.03)
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            raise StoreError(
                f"The file system of {folder} has no file locks (flock: {error.strerror}), so two drivers could "
                "buy the same calls. Keep the run on another disk, or mount this one with locks. Reading works here."
            ) from error
    raise StoreError(f"Another Episweep process is running in {folder}. Wait for it or stop it; `status` shows it.")


def release(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)


def _release_in_child() -> None:
    """A forked process, such as one of a step's pool, would otherwise hold the lock after its parent was killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_release_in_child)
