"""What the processes of a Ray that Episweep starts have in common, on one machine or in a Slurm job."""

import signal
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

OBJECT_STORE_BYTES = 256 << 20


def scratch_folder() -> Path:
    """Socket paths below it must stay short, so it cannot lie under a long TMPDIR."""
    return Path(tempfile.mkdtemp(prefix="es", dir="/tmp"))


@contextmanager
def shielded() -> Iterator[None]:
    """Processes that start within this inherit a signal mask, so that they stay while the driver records their calls.

    A terminal that closes signals the whole group, and `scancel` signals every process of a job.
    A blocked SIGCONT still continues a process, and stays for a worker to see.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGTERM, signal.SIGCONT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def started_with(scratch: Path) -> set[psutil.Process]:
    """The children of this process that name the folder, and all below them."""
    found = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if str(scratch) in " ".join(child.cmdline()):
                found |= {child, *child.children(recursive=True)}
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
