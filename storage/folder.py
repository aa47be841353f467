"""Recognises the folders that hold runs, and whether a run is being written."""

import errno
import fcntl
from pathlib import Path

from episweep.storage.files import StoreError
from episweep.storage.manifest import MANIFEST_COPY, SERIAL

NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
SET_ASIDE = "set-aside"
# The judges of a run keep their record in a run of their own, inside it. No table can have this name.
JUDGE_RUN = "judge-run"
# In a bucket, the folder of the run's log. No table can have this name.
BUCKET_LOG = "run-log"
# In the mirror of a run in a bucket, this file says that a driver elsewhere has the folder open.
REMOTE_WRITER = "writer.remote"
# Views and folders of Episweep's own, which a task's table cannot be named after.
RESERVED = frozenset(
    {
        "artifacts",
        "batches",
        "blobs",
        "calls",
        "cell_episodes",
        "cells",
        "episodes",
        "journal",
        "launches",
        "prices",
        "steps",
    }
)


def is_run(folder: Path) -> bool:
    """Whether the folder holds a run, even one that has lost its manifest."""
    if (folder / "manifest.json").is_file() or (folder / MANIFEST_COPY).is_file():
        return True
    patterns = (f"calls/part-{SERIAL}.parquet", f"journal/{SERIAL}.log")
    is_ours = (folder / "plan.json").is_file() or (folder / "writer.lock").is_file()
    return is_ours and any(any(folder.glob(pattern)) for pattern in patterns)


def judge_record(run: Path) -> Path | None:
    """The folder of the run's judges, if it has had any."""
    return run / JUDGE_RUN if is_run(run / JUDGE_RUN) and is_run(run) else None


def runs_in(folder: Path) -> list[Path]:
    """The folder itself if it is a run, else the runs up to three levels below it."""
    if is_run(folder):
        return [folder]
    found = (path.parent for depth in ("*", "*/*", "*/*/*") for path in folder.glob(f"{depth}/journal"))
    found = (run for run in found if run.parent.name != SET_ASIDE and run != judge_record(run.parent))
    if runs := sorted(filter(is_run, found)):
        return runs
    raise StoreError(f"{folder} is neither a run nor a folder of runs. Give the folder that was `out` in `run`.")


def has_writer(folder: Path) -> bool:
    if (folder / REMOTE_WRITER).exists():
        return True
    try:
        with (folder / "writer.lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    except OSError as error:
        # No writer can start on a file system without locks.
        if error.errno not in NO_FLOCK:
            raise
    return False
