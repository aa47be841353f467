"""The first process inside a sandbox: it lays out the files, runs one command within its limits, and reports.

It reads a line of JSON and the packed folder, and writes a line of JSON and the compressed changes. The system's
Python runs it, so it uses the standard library alone. The kernel ends all of the sandbox when this process ends.
"""

import ctypes
import errno
import json
import os
import resource
import select
import signal
import stat
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from typing import Any

from episweep.sandbox.folder import MAX_FILES, MAX_PATH_BYTES, MB, ROOT, Folder, FolderEntry, pack, space_for, unpack

WRITABLE = (ROOT, "/tmp", "/dev/shm")
# As `timeout` and a shell report them.
TIMED_OUT, CANNOT_START, KILLED = 124, 126, 137
_LOOK_EVERY = 0.02
_MAX_OPEN_FILES = 1024
_PR_SET_DUMPABLE = 4


class PastLimit(Exception):
    """A command went past a limit. The text is for whoever wrote the command."""

    def __init__(self, text: str, exit_code: int = KILLED) -> None:
        super().__init__(text)
        self.exit_code = exit_code


def main() -> None:
    # Commands have this process's user id. They must not read its memory or write to its pipes.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("The supervisor cannot shield itself from the command.")
    # The first process of a namespace gets no signal from inside it, unless it has a handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.umask(0o022)
    request = json.loads(sys.stdin.buffer.readline())
    before = unpack({}, sys.stdin.buffer.read())
    lay_out(before)

    command, changes = Command(request), b""
    try:
        command.run()
    except PastLimit as limit:
        command.fail(limit)
    try:
        changes = changes_since(before, request)
    except PastLimit as limit:
        command.fail(PastLimit(f"{limit} The command's changes to {ROOT} were undone."))

    sys.stdout.buffer.write(json.dumps(command.report()).encode() + b"\n")
    sys.stdout.buffer.write(changes)


class Command:
    """One shell command, with all the processes that it starts."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._outputs = (bytearray(), bytearray())
        self._request = request
        self._exit_code = 0
        self._reasons: list[str] = []
        self._pipes: dict[int, bytearray] = {}
        self._poll = select.poll()
        self._was_over_memory = False

    def run(self) -> None:
        """Run it to its end, or raise `PastLimit`. Either way, none of its processes is left."""
        pipes = [os.pipe() for _ in self._outputs]
        try:
            shell = subprocess.Popen(
                ["bash", "-c", self._request["command"]],
                stdin=subprocess.DEVNULL,
                stdout=pipes[0][1],
                stderr=pipes[1][1],
                start_new_session=True,
                preexec_fn=self._restrict,
            )
        except ValueError:
            raise PastLimit("A command must be valid Unicode without a NUL character.", CANNOT_START) from None
        except OSError as error:
            if error.errno != errno.E2BIG:
                raise
            raise PastLimit("A command can be 128 KB long. Split it.", CANNOT_START) from None
        for (reading, writing), output in zip(pipes, self._outputs, strict=True):
            os.close(writing)
            self._pipes[reading] = output
            self._poll.register(reading, select.POLLIN)
        try:
            self._exit_code = self._watch(shell.pid)
        finally:
            _end_all_processes()
        while self._pipes:
            self._read(next(iter(self._pipes)))

    def fail(self, limit: PastLimit) -> None:
        """A reason that repeats the one before it, and adds to it, takes its place."""
        self._reasons = [reason for reason in self._reasons if not str(limit).startswith(reason)] + [str(limit)]
        self._exit_code = limit.exit_code

    def report(self) -> dict[str, Any]:
        stdout, stderr = (output.decode(errors="replace") for output in self._outputs)
        if self._reasons:
            stderr += "\n" if stderr and not stderr.endswith("\n") else ""
            stderr += f"sandbox: {' '.join(self._reasons)}\n"
        return {"exit_code": self._exit_code, "stdout": stdout, "stderr": stderr}

    def _restrict(self) -> None:
        """The kernel holds these between two looks. Runs in the child."""
        limits = {
            resource.RLIMIT_DATA: int(self._request["memory_mb"] * MB),
            # One for the supervisor, and one by which a look can tell that the limit was passed.
            resource.RLIMIT_NPROC: self._request["processes"] + 2,
            resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        for kind, wanted in limits.items():
            hard = resource.getrlimit(kind)[1]
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(kind, (allowed, allowed))

    def _watch(self, shell: int) -> int:
        seconds = self._request["timeout"]
        next_look = time.monotonic() + _LOOK_EVERY
        deadline = time.monotonic() + seconds
        self._poll.register(os.pidfd_open(shell), select.POLLIN)
        # This reports an error once nobody reads, which covers a worker that died before bubblewrap began to watch it.
        self._poll.register(sys.stdout.fileno(), 0)
        while True:
            for descriptor, _ in self._poll.poll(max(0, next_look - time.monotonic()) * 1000):
                if descriptor == sys.stdout.fileno():
                    sys.exit(1)
                if descriptor in self._pipes:
                    self._read(descriptor)
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid == shell:
                    self._look()
                    return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)
                os.waitpid(ended.si_pid, 0)
            if time.monotonic() >= deadline:
                raise PastLimit(f"The command timed out at its time limit of {seconds:g} s.", TIMED_OUT)
            if time.monotonic() >= next_look:
                self._look()
                next_look = time.monotonic() + _LOOK_EVERY

    def _read(self, pipe: int) -> None:
        megabytes = self._request["output_mb"]
        room = int(megabytes * MB) - sum(map(len, self._outputs))
        if not (chunk := os.read(pipe, 1 << 16)):
            self._poll.unregister(pipe)
            del self._pipes[pipe]
            return
        self._pipes[pipe] += chunk[:room]
        if len(chunk) > room:
            raise PastLimit(f"The command went past its output limit of {megabytes:g} MB, and the rest was cut.")

    def _look(self) -> None:
        """Check the limits that apply to all processes together."""
        threads = _threads_by_process()
        if sum(map(len, threads)) > (most := self._request["processes"]):
            raise PastLimit(f"The command went past its limit of {most} processes and threads.")

        # A process's first thread shows no memory once it has ended, though the others go on.
        latest, megabytes = [each[-1] for each in threads if each], self._request["memory_mb"]
        is_over = sum(map(_resident, latest)) > megabytes * MB and sum(map(_proportional, latest)) > megabytes * MB
        # Two looks must agree, since a child that is about to exec shows all of its parent's memory.
        if is_over and self._was_over_memory:
            raise PastLimit(f"The command went past its memory limit of {megabytes:g} MB.")
        self._was_over_memory = is_over

        for place in WRITABLE:
            usage = os.statvfs(place)
            used, files = (usage.f_blocks - usage.f_bfree) * usage.f_frsize, usage.f_files - usage.f_ffree - 1
            _check_space(place, used, files, self._request["disk_mb"])


def _check_space(place: str, used: int, files: int, disk_mb: float) -> None:
    if used > disk_mb * MB:
        raise PastLimit(f"{place} went past its disk limit of {disk_mb:g} MB.")
    if files > MAX_FILES:
        raise PastLimit(f"{place} went past its limit of {MAX_FILES:,} files.")


def _threads_by_process() -> list[list[str]]:
    found = []
    for pid in os.listdir("/proc"):
        if pid.isdigit() and pid != "1":
            with suppress(OSError):
                found.append([f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")])
    return found


def _resident(thread: str) -> int:
    """Quick to read, but it counts a page once for each process that shares it."""
    try:
        return _sum_of(f"{thread}/status", (b"RssAnon:", b"RssShmem:", b"VmSwap:"))
    except OSError:
        return 0


def _proportional(thread: str) -> int:
    try:
        return _sum_of(f"{thread}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:"))
    except OSError:
        return _resident(thread)


def _sum_of(path: str, fields: tuple[bytes, ...]) -> int:
    with open(path, "rb") as lines:
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(fields))


def _end_all_processes() -> None:
    """In the first process of a namespace, -1 means every other process of that namespace."""
    assert os.getpid() == 1
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()


def lay_out(folder: Folder) -> None:
    """Create the entries in the current folder. A parent sorts before what it holds."""
    paths, first_names = sorted(folder), dict[str, str]()
    for path in paths:
        entry = folder[path]
        if stat.S_ISDIR(entry.mode):
            os.mkdir(path)
        elif stat.S_ISLNK(entry.mode):
            os.symlink(entry.data, path)
        elif stat.S_ISFIFO(entry.mode):
            os.mkfifo(path)
        elif entry.hard_link and first_names.setdefault(entry.hard_link, path) != path:
            os.link(first_names[entry.hard_link], path)
        else:
            with open(path, "xb") as file:
                file.write(entry.data)
    for path in reversed(paths):
        entry = folder[path]
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if not stat.S_ISLNK(entry.mode):
            os.chmod(path, stat.S_IMODE(entry.mode))


def changes_since(before: Folder, request: dict[str, Any]) -> bytes:
    after = scan(request["disk_mb"])
    if after == before:
        return b""
    changes = zlib.compress(pack(before, after), 1)
    if request["recorded"] + len(changes) > request["record_mb"] * MB:
        raise PastLimit(f"The changes of all commands went past their record limit of {request['record_mb']:g} MB.")
    return changes


def scan(disk_mb: float) -> Folder:
    """Read the current folder, which no process can change any more. A socket is left out."""
    folder: Folder = {}
    first_names: dict[int, str] = {}
    used, unread = 0, [""]
    os.chmod(ROOT, 0o700)
    while unread:
        parent = unread.pop()
        for path in (parent + name for name in sorted(os.listdir(parent or "."))):
            if len(os.fsencode(path)) > MAX_PATH_BYTES:
                raise PastLimit(f"A path went past its limit of {MAX_PATH_BYTES:,} bytes.")
            status, data, hard_link = os.lstat(path), b"", None
            # Holes and hard links count in full, since they are read in full.
            used += 0 if stat.S_ISDIR(status.st_mode) else space_for(status.st_size)
            _check_space(ROOT, used, len(folder) + 1, disk_mb)
            if stat.S_ISDIR(status.st_mode):
                os.chmod(path, 0o700)
                unread.append(f"{path}/")
            elif stat.S_ISLNK(status.st_mode):
                data = os.readlink(os.fsencode(path))
            elif stat.S_ISREG(status.st_mode):
                if status.st_nlink > 1:
                    hard_link = first_names.setdefault(status.st_ino, path)
                if hard_link and hard_link != path:
                    folder[path] = folder[hard_link]
                    continue
                os.chmod(path, 0o600)
                with open(path, "rb") as file:
                    data = file.read()
            elif not stat.S_ISFIFO(status.st_mode):
                continue
            folder[path] = FolderEntry(status.st_mode, status.st_mtime_ns, data, hard_link)
    return folder
