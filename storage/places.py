"""Turns what a user names as a run into a folder: the folder itself, or this process's mirror of a bucket."""

import atexit
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from episweep.storage import ids
from episweep.storage.files import StoreError
from episweep.storage.folder import JUDGE_RUN
from episweep.terminal import MIRRORS, with_urls

if TYPE_CHECKING:
    from episweep.storage.bucket.mirror import Mirror
    from episweep.storage.bucket.uploads import Uploader

# `Path` makes one slash of two, so one will do after the schemes that are surely no folder's name.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://+(.*)|(s3a?|gs|gcs|az|abfss?|r2|hdfs|https?|file):/(.*)", re.DOTALL)
_mirrors: dict[Path, "Mirror"] = {}


def url_of(run: str | os.PathLike[str]) -> str | None:
    """The address of a run in a bucket, also from the path of its mirror. For a folder it is None."""
    if not (found := _URL.fullmatch(with_urls(os.fspath(run)))):
        return None
    return f"{(found[1] or found[3]).lower()}://{(found[2] or found[4] or '').strip('/')}"


def name_of(run: str | os.PathLike[str]) -> str:
    """A name for the run that holds in any folder, and for a bucket on any machine."""
    return url_of(run) or str(Path(run).expanduser().resolve())


def folder_of(run: str | os.PathLike[str]) -> Path:
    """Given an address, it brings the mirror up to date. Given the mirror's path, it leaves that as it is."""
    if mirror_of(Path(run)) or not (url := url_of(run)):
        return Path(run).expanduser()
    from episweep.storage.bucket.mirror import Mirror

    if {"", ".", ".."} & set(url.partition("://")[2].split("/")):
        raise StoreError(f"{url} has an empty or relative part. Write it as s3://BUCKET/PREFIX.")
    if not url.isprintable() or set(url) & set("#?%\\"):
        raise StoreError(f"{url!r} has a character that an address cannot hold. Leave out any #, ?, % or backslash.")
    if url.endswith(f"/{JUDGE_RUN}"):
        return folder_of(url.removesuffix(f"/{JUDGE_RUN}")) / JUDGE_RUN
    # One run's prefix may lie below another's, but their mirrors must not.
    if (folder := _home(os.getpid()) / ids.digest(url.encode()) / url) not in _mirrors:
        _mirrors[folder] = Mirror(url, folder)
    _mirrors[folder].refresh()
    return folder


def mirror_of(path: Path) -> "Mirror | None":
    """The mirror that a file or folder lies in."""
    return next((_mirrors[each] for each in (path, *path.parents) if each in _mirrors), None) if _mirrors else None


def fetch(path: Path) -> Path:
    """Make sure that a file of a run is here, if the run has it."""
    if mirror := mirror_of(path):
        mirror.fetch([path])
    return path


def open_file(path: Path) -> BinaryIO:
    """Open a run's Parquet file. One that is still in its bucket is read from there, a part at a time."""
    if (mirror := mirror_of(path)) and (found := mirror.object_of(path)):
        from episweep.storage.bucket.ranges import RemoteFile

        return cast(BinaryIO, RemoteFile(mirror.objects, *found, str(path)))
    return path.open("rb")


@contextmanager
def writing(folder: Path) -> Iterator["Uploader | None"]:
    """For a run in a bucket: take it, fetch all its files, and at the end upload what has changed."""
    if not (mirror := mirror_of(folder)):
        yield None
        return
    uploader = mirror.open(folder)
    try:
        yield uploader
    finally:
        mirror.close(folder)


@cache
def _home(process: int) -> Path:
    """This process's folder for mirrors. A mirror is only a copy, so those of processes that were killed go."""
    for lock in Path(tempfile.gettempdir()).glob(f"{MIRRORS}*/lock"):
        with suppress(OSError), lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    home = Path(tempfile.mkdtemp(prefix=MIRRORS)).resolve()
    fcntl.flock(os.open(home / "lock.tmp", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
    (home / "lock.tmp").rename(home / "lock")
    atexit.register(_remove_home, home, process)
    return home


def _remove_home(home: Path, process: int) -> None:
    if os.getpid() == process:  # A forked child inherits this.
        shutil.rmtree(home, ignore_errors=True)
