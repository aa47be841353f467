"""The working folder as a value, and the form in which its changes travel and are recorded.

The supervisor imports this inside the sandbox, so it uses the standard library alone.
"""

import errno
import json
import mmap
import stat
from typing import NamedTuple

ROOT = "/work"
MB = 1 << 20
MAX_FILES = 20_000
MAX_PATH_BYTES = 1000
_MAX_NAME_BYTES = 255
_MAX_LINKS = 40


class FolderEntry(NamedTuple):
    """A file, folder, link or pipe. `mode` holds its type, and a link's `data` is its target.

    Files with the same `hard_link` label are one file.
    """

    mode: int
    mtime_ns: int
    data: bytes = b""
    hard_link: str | None = None


# Paths are relative to ROOT, which has no entry.
Folder = dict[str, FolderEntry]


def pack(old: Folder, new: Folder) -> bytes:
    """What turns `old` into `new`: a line of JSON, then each content that `old` lacks."""
    changed = {path: entry for path, entry in new.items() if old.get(path) != entry}
    # A content is named by a path in `old` that has it, or else by its number among those that follow.
    sources: dict[bytes, str | int] = {entry.data: path for path, entry in old.items()} if changed else {}
    contents: list[bytes] = []
    entries = {}
    for path, entry in changed.items():
        if entry.data not in sources:
            sources[entry.data] = len(contents)
            contents.append(entry.data)
        entries[path] = (entry.mode, entry.mtime_ns, sources[entry.data], entry.hard_link)
    header = {"deleted": sorted(old.keys() - new.keys()), "entries": entries, "sizes": list(map(len, contents))}
    return b"".join([json.dumps(header).encode(), b"\n", *contents])


def unpack(old: Folder, packed: bytes) -> Folder:
    """The folder that `pack` was given as `new`."""
    start = packed.index(b"\n") + 1
    header, contents = json.loads(packed[:start]), []
    for size in header["sizes"]:
        contents.append(packed[start : start + size])
        start += size
    new = dict(old)
    for path in header["deleted"]:
        del new[path]
    for path, (mode, mtime_ns, source, hard_link) in header["entries"].items():
        data = old[source].data if isinstance(source, str) else contents[source]
        new[path] = FolderEntry(mode, mtime_ns, data, hard_link)
    return new


def space_for(size: int) -> int:
    """The bytes that a content takes in the sandbox's file system, which hands out whole pages."""
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def relative(path: str) -> str:
    """The name of an entry, from a path that a task wants to write."""
    parts = [part for part in path.removeprefix(f"{ROOT}/").split("/") if part not in ("", ".")]
    if not parts or ".." in parts or "\0" in path or (path.startswith("/") and not path.startswith(f"{ROOT}/")):
        raise ValueError(f"{path!r:.200} is not a file in the sandbox's folder. Give a path such as 'src/main.py'.")
    sizes = [len(encode_path(part)) for part in parts]
    if max(sizes) > _MAX_NAME_BYTES or sum(sizes) + len(sizes) - 1 > MAX_PATH_BYTES:
        raise ValueError(
            f"{path!r:.200} is too long. A name can have {_MAX_NAME_BYTES} bytes, and a path {MAX_PATH_BYTES:,}."
        )
    return "/".join(parts)


def encode_path(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def put(folder: Folder, path: str, data: bytes, mtime_ns: int) -> None:
    """Make `path` a plain file. Whatever is in its way is replaced, so that no command can redirect or block it."""
    parent = path
    while parent := parent.rpartition("/")[0]:
        if parent not in folder or not stat.S_ISDIR(folder[parent].mode):
            folder[parent] = FolderEntry(stat.S_IFDIR | 0o755, mtime_ns)
    if path in folder and stat.S_ISDIR(folder[path].mode):
        for inner in [each for each in folder if each.startswith(f"{path}/")]:
            del folder[inner]
    folder[path] = FolderEntry(stat.S_IFREG | (0o755 if data.startswith(b"#!") else 0o644), mtime_ns, data)


def content(folder: Folder, path: str) -> bytes:
    """What the plain file at `path` holds. Links are followed within the mapping, so none can lead to the machine."""

    def missing(why: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, why, path)

    def from_root(absolute: str) -> list[str]:
        if not f"{absolute}/".startswith(f"{ROOT}/"):
            raise missing("The path leads out of the sandbox's folder")
        return absolute.removeprefix(ROOT).split("/")

    reached: list[str] = []
    ahead, links = from_root(path) if path.startswith("/") else path.split("/"), 0
    while ahead:
        part = ahead.pop(0)
        if part in ("", "."):
            continue
        if part == "..":
            if not reached:
                raise missing("The path leads out of the sandbox's folder")
            reached.pop()
            continue
        entry = folder.get("/".join([*reached, part]))
        if entry and stat.S_ISDIR(entry.mode):
            reached.append(part)
        elif entry and stat.S_ISLNK(entry.mode):
            if (links := links + 1) > _MAX_LINKS:
                raise missing("The path leads through too many links")
            target = entry.data.decode(errors="surrogateescape")
            if target.startswith("/"):
                reached, ahead = [], from_root(target) + ahead
            else:
                ahead = target.split("/") + ahead
        elif not entry or ahead:
            raise missing("No such file in the sandbox")
        elif stat.S_ISREG(entry.mode):
            return entry.data
        else:
            raise missing("The path leads to a pipe, not to a file")
    raise missing("The path leads to a folder, not to a file")
