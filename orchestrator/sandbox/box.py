"""The sandbox as a task sees it: commands, reads and writes, each of which is a recorded step."""

import asyncio
import errno
import json
import stat
import time
import zlib
from base64 import b64decode
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from os import fspath
from typing import Any, Protocol

from episweep.errors import SandboxFailed
from episweep.sandbox import bubblewrap
from episweep.sandbox.folder import MAX_FILES, MB, Folder, content, put, relative, space_for, unpack
from episweep.sandbox.limits import SandboxLimits

# The first files are dated 2000, so that a listing is the same in every run. ZIP takes no date before 1980.
_FIRST_MTIME_NS = 946_684_800 * 10**9
Outcome = dict[str, Any]


class Recorder(Protocol):
    """The part of an episode's host that a sandbox needs."""

    def is_in_step(self) -> bool: ...
    async def step(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kind: str = "step") -> Any: ...


@dataclass(frozen=True)
class CommandResult:
    """How a command ended. If it went past a limit, the last line of `stderr` says which."""

    exit_code: int
    stdout: str
    stderr: str


class Sandbox:
    """A private folder in which commands run. Get one from `Episode.sandbox`.

    Commands, reads and writes take effect one at a time, in the order in which they were called.
    """

    def __init__(self, host: Recorder, files: Mapping[str, str | bytes], limits: Mapping[str, Any]) -> None:
        if unknown := limits.keys() - asdict(SandboxLimits()).keys():
            raise TypeError(f"A sandbox has no limit '{min(unknown)}'. It has {', '.join(asdict(SandboxLimits()))}.")
        self._host, self._limits = host, SandboxLimits(**limits)
        self._folder: Folder = {}
        first = {relative(fspath(path)): _bytes(path, data) for path, data in files.items()}
        for path in sorted(first):
            put(self._folder, path, first[path], _FIRST_MTIME_NS)
        if clash := next((path for path in first if not stat.S_ISREG(self._folder[path].mode)), None):
            raise ValueError(f"'{clash}' is both a file and a folder in the sandbox's files. Rename one of them.")
        self._check_space(self._folder)
        # Limits at their default stay out, so that a release with other defaults still finds the recorded steps.
        self._origin = _digest(
            json.dumps([limits, {path: _digest(data) for path, data in first.items()}], sort_keys=True)
        )
        # Names the folder's present state. Every outcome is recorded with the version that it came from.
        self._version = self._origin
        self._recorded = 0
        self._turns: dict[asyncio.Future[None], asyncio.Task[Any] | None] = {}
        self._is_open = self._opened_in_step = False
        self._failure: SandboxFailed | None = None

    async def __aenter__(self) -> "Sandbox":
        await self._host.step("sandbox.open", bubblewrap.check, (), kind="sandbox")
        self._is_open, self._opened_in_step = True, self._host.is_in_step()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_open, self._folder = False, {}
        for task in self._turns.values():
            if task:
                task.cancel()
        # `gather(return_exceptions=True)` can swallow it, and the episode must not be scored.
        if self._failure and not kind:
            raise self._failure

    async def run(self, command: str, timeout: float | None = None) -> CommandResult:
        """Run a bash command in /work, and return its exit code and output.

        Only the files in /work last from one command to the next. There is no network.

        Args:
            command: The command, such as `python3 test.py`.
            timeout: Seconds after which to stop the command, if that is sooner than the sandbox's own limit.
        """
        if not isinstance(command, str):
            raise TypeError(f"A command is one string for bash, not {type(command).__name__}. Use shlex.join.")
        limits = self._limits
        if timeout is not None and timeout < limits.timeout:
            limits = replace(limits, timeout=max(float(timeout), 0.001))

        async def execute() -> Outcome:
            return {"command": command, **await bubblewrap.run(command, self._folder, limits, self._recorded)}

        # As JSON, a command that is not valid Unicode can enter the step's key too.
        outcome = await self._in_turn("run", json.dumps([command, timeout], default=float), execute)
        if changes := b64decode(outcome["changes"]):
            self._folder = unpack(self._folder, zlib.decompress(changes))
            self._version = _digest(self._version.encode() + changes)
            self._recorded += len(changes)
        return CommandResult(outcome["exit_code"], outcome["stdout"], outcome["stderr"])

    async def read(self, path: str) -> str:
        """Return the text of a file in /work."""
        return (await self.read_bytes(path)).decode(errors="replace")

    async def read_bytes(self, path: str) -> bytes:
        """Return the content of a file in /work. Anything but a plain file inside it raises `FileNotFoundError`."""
        # This step records only the read's place among the commands.
        await self._in_turn("read", json.dumps(fspath(path)), _now)
        return content(self._folder, fspath(path))

    async def write(self, path: str, content: str | bytes) -> None:
        """Create or replace a file in /work."""
        name, data = relative(fspath(path)), _bytes(path, content)
        what = json.dumps([name, _digest(data)])
        outcome = await self._in_turn("write", what, _now)
        folder = dict(self._folder)
        put(folder, name, data, outcome["time_ns"])
        self._check_space(folder)
        self._folder, self._version = folder, _digest(self._version + what)

    async def _in_turn(self, name: str, what: str, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Do `work` after all that was called earlier, or find its recorded outcome. Apply that before any await.

        The wait is inside the step, so that a cancellation during it is recorded as well.
        """
        if not self._is_open:
            raise RuntimeError("The sandbox is closed. Use it inside its `async with` block.")
        if self._host.is_in_step() and not self._opened_in_step:
            self._failure = SandboxFailed(
                f"box.{name} was called inside episode.step or episweep.once. A replay skips those, and would lose the "
                "sandbox's files. Call it directly: the sandbox records its own work."
            )
            raise self._failure
        earlier = list(self._turns)

        async def perform(*_: str) -> Outcome:
            if earlier:
                await asyncio.wait(earlier)
            return {"version": self._version, **await work()}

        turn = asyncio.get_running_loop().create_future()
        self._turns[turn] = asyncio.current_task()
        try:
            outcome: Outcome = await self._host.step(f"sandbox.{name}", perform, (self._origin, what), kind="sandbox")
            # An edited task can reach a recorded command with other files. Its outcome then says nothing about them.
            while outcome["version"] != self._version:
                outcome = await self._host.step(f"sandbox.{name}", perform, (self._version, what), kind="sandbox")
            return outcome
        except SandboxFailed as failure:
            self._failure = failure
            raise
        finally:
            del self._turns[turn]
            turn.set_result(None)

    def _check_space(self, folder: Folder) -> None:
        if len(folder) > MAX_FILES:
            raise OSError(errno.ENOSPC, f"A sandbox holds at most {MAX_FILES:,} files and folders")
        if (size := sum(space_for(len(entry.data)) for entry in folder.values()) / MB) > self._limits.disk_mb:
            raise OSError(
                errno.ENOSPC,
                f"The sandbox's files would take {size:.4g} MB. Raise its disk_mb, which is {self._limits.disk_mb:g}",
            )


async def _now() -> Outcome:
    return {"time_ns": time.time_ns()}


def _bytes(path: str, data: str | bytes) -> bytes:
    if not isinstance(data, str | bytes):
        raise TypeError(f"The content of '{path}' must be text or bytes, not {type(data).__name__}.")
    return data.encode(errors="replace") if isinstance(data, str) else data


def _digest(data: str | bytes) -> str:
    return sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:16]
