"""Sandboxes outside a run, and a way to see whether their processes are gone."""

import asyncio
import uuid
from contextlib import suppress

import psutil

from episweep import Episode


class Unrecorded:
    """A host that runs every step."""

    def is_in_step(self):
        return False

    async def step(self, name, function, args, kind="step"):
        return await function(*args)


def sandbox(files=None, **limits):
    return Episode("test", 0, None, {}, {}, Unrecorded()).sandbox(files, **limits)


def with_box(script, files=None, **limits):
    """Give what `await script(box)` returns."""

    async def play():
        async with sandbox(files, **limits) as box:
            return await script(box)

    return asyncio.run(play())


def run(*commands, files=None, **limits):
    """The results of the commands, one after another in one sandbox."""

    async def script(box):
        return [await box.run(command) for command in commands]

    return with_box(script, files, **limits)


class Sleeper:
    """A command that sleeps for a minute, and can be found among the machine's processes."""

    def __init__(self):
        self._seconds = f"60.{uuid.uuid4().int % 10**12}"

    def __str__(self):
        return f"sleep {self._seconds}"

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.cmdline() == ["sleep", self._seconds])
        return found

    async def started(self, count=1):
        async with asyncio.timeout(30):
            while len(self.processes()) < count:
                await asyncio.sleep(0.01)
