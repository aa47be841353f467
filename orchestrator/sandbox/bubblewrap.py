"""Starts the supervisor under bubblewrap for one command. This file decides what a command can see."""

import asyncio
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import threading
from base64 import b64encode
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from episweep.errors import SandboxFailed
from episweep.sandbox import seccomp, slots
from episweep.sandbox.folder import MB, ROOT, Folder, pack, space_for
from episweep.sandbox.limits import SandboxLimits

_NOBODY = "65534"
# Seconds past a command's limit in which the supervisor must have copied the files in and out.
_GRACE = 120
# Programs and libraries only. /usr/src is left out, since many container images keep a project and its keys there.
_SYSTEM = (
    *(f"{prefix}/{name}" for prefix in ("", "/usr") for name in ("bin", "sbin", "lib", "lib32", "lib64")),
    *(f"/usr/{name}" for name in ("libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "lib64", "libexec", "include", "share")),
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "USER": "agent",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    # What a program printed before it was stopped is then not lost in its buffer.
    "PYTHONUNBUFFERED": "1",
    # Numeric libraries would start a thread for each core, and so meet the limits on large machines only.
    "OMP_NUM_THREADS": "1",
}
_START = "import sys; sys.path.append('/run'); from episweep.sandbox.supervisor import main; main()"
_NEEDS = (
    "It needs bubblewrap 0.8 or later, bash, and Python 3.11 or later in /usr (apt install bubblewrap python3), and "
    "the right to create user namespaces, which a container's or Ubuntu's security profile may withhold. "
    "See docs/sandbox.md, then resume the run."
)

_trials: dict[tuple[str, ...], Future[dict[str, Any]]] = {}


async def check() -> None:
    """Raise `SandboxFailed` unless commands can run here. All episodes share one trial, unless it fails."""
    launcher = tuple(_launcher())
    trial = _trials.get(launcher)
    if not trial or (trial.done() and trial.exception()):
        trial = _trials[launcher] = _Job("", {}, SandboxLimits(), 0).submit()
    await asyncio.shield(asyncio.wrap_future(trial))


async def run(command: str, folder: Folder, limits: SandboxLimits, recorded: int) -> dict[str, Any]:
    """Run a command on a copy of the folder. Give its `exit_code`, `stdout`, `stderr` and `changes` (base64).

    `recorded` is how much of `limits.record_mb` earlier commands have used, in bytes.
    """
    job = _Job(command, folder, limits, recorded)
    try:
        return await asyncio.wrap_future(job.submit())
    finally:
        job.cancel()


class _Job:
    """One command, which a thread runs and the event loop may cancel."""

    def __init__(self, command: str, folder: Folder, limits: SandboxLimits, recorded: int) -> None:
        self._launcher, self._folder, self._limits = _launcher(), folder, limits
        self._request = {"command": command, "recorded": recorded, **vars(limits)}
        self._cancelled = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None

    def submit(self) -> Future[dict[str, Any]]:
        count = slots.count()
        return slots.threads(count).submit(self._in_slot, count)

    def cancel(self) -> None:
        self._cancelled.set()
        if (process := self._process) and process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _in_slot(self, count: int) -> dict[str, Any]:
        try:
            with slots.take(count, self._cancelled):
                return self._run()
        except OSError as error:
            raise SandboxFailed(f"The sandbox could not start ({error}). {_NEEDS}") from None
        except subprocess.TimeoutExpired:
            raise SandboxFailed(
                f"The sandbox gave no answer {_GRACE} s after the command's time limit. "
                f"If the machine is overloaded, lower {slots.VARIABLE}. Then resume the run."
            ) from None

    def _run(self) -> dict[str, Any]:
        request = json.dumps(self._request).encode() + b"\n" + pack({}, self._folder)
        with self._start() as process:
            self._process = process
            try:
                if self._cancelled.is_set():
                    raise CancelledError
                report, complaint = process.communicate(request, self._limits.timeout + _GRACE)
            finally:
                self.cancel()
        if process.returncode < 0 or process.returncode > 128:
            raise SandboxFailed("The sandbox was killed from outside, perhaps for lack of memory. Resume the run.")
        if process.returncode:
            cause = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxFailed(f"The sandbox cannot run here ({cause:.500}). {_NEEDS}")
        line, _, changes = report.partition(b"\n")
        return {**json.loads(line), "changes": b64encode(changes).decode()}

    def _start(self) -> "subprocess.Popen[bytes]":
        with ExitStack() as stack:
            descriptors = []

            def descriptor_of(data: bytes) -> str:
                descriptors.append(descriptor := os.memfd_create("sandbox"))
                stack.callback(os.close, descriptor)
                os.pwrite(descriptor, data, 0)
                return str(descriptor)

            arguments = ["--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--as-pid-1"]
            arguments += ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox", "--cap-drop", "ALL"]
            arguments += ["--seccomp", descriptor_of(seccomp.program(platform.machine()))]
            for path in _SYSTEM:
                arguments += ["--ro-bind-try", path, path]
            for path, data in _own_files().items():
                arguments += ["--file", descriptor_of(data), path]
            arguments += ["--proc", "/proc", "--dev", "/dev"]
            # The page on top lets the supervisor tell a folder that went past its limit from one that is just full.
            size = space_for(int(self._limits.disk_mb * MB) + 1)
            for path in (ROOT, "/tmp", "/dev/shm"):
                arguments += ["--size", str(size), "--tmpfs", path]
            arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", ROOT]
            # The new session takes the terminal away, and with it the Ctrl-C that is meant for the driver.
            return subprocess.Popen(
                [*self._launcher, *arguments, "python3", "-ISB", "-Xutf8", "-c", _START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd="/",
                env=_ENVIRONMENT,
                pass_fds=descriptors,
                start_new_session=True,
            )


def _launcher() -> list[str]:
    """The start of the command line. Root first becomes `nobody`, since the kernel limits no process of root's."""
    if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
        raise SandboxFailed(
            f"The sandbox needs Linux on {' or '.join(seccomp.MACHINES)}, not {sys.platform} on {platform.machine()}. "
            "Run this task in a Linux virtual machine or on a Ray cluster."
        )
    bwrap = _program("bwrap", "bubblewrap")
    if os.getuid():
        return [bwrap]
    return [_program("setpriv", "util-linux"), "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", bwrap]


def _program(name: str, package: str) -> str:
    if not (path := shutil.which(name)):
        raise SandboxFailed(
            f"The sandbox needs {package}, and {name} is not on the PATH of {platform.node()}. "
            f"Install it (apt install {package}), then resume the run."
        )
    return str(Path(path).absolute())


@cache
def _own_files() -> dict[str, bytes]:
    """The supervisor's source, and stand-ins for the files in /etc that programs expect."""
    sources = [Path(__file__).with_name(name) for name in ("folder.py", "supervisor.py")]
    return {f"/run/episweep/sandbox/{source.name}": source.read_bytes() for source in sources} | {
        "/etc/passwd": b"agent:x:1000:1000::/tmp:/bin/bash\n",
        "/etc/group": b"agent:x:1000:\n",
        "/etc/hosts": b"127.0.0.1 localhost sandbox\n",
    }
