"""Compaction in a child process. In a thread, it takes half of the time that a busy coordinator has."""

import gc
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from episweep.storage import allocator
from episweep.storage.plan import read_plan

_DONE = b"."


class CompactionProcess:
    """Runs compactions in a child process.

    The child shares the writer's lock, so no later writer can start while it lives. It dies with its parent.
    """

    def __init__(self, folder: Path, lock: int) -> None:
        self._folder, self._lock = folder, lock
        self._process: subprocess.Popen[bytes] | None = None

    def compact(self, before: int, everything: bool) -> bool:
        """Whether it was done. If not, there is no child, and the caller can do the same work to learn why."""
        if everything and not self._process:  # A run that is this short would only wait for the child to start.
            return False
        with suppress(OSError):
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            process.stdin.write(b"%d %d\n" % (before, everything))
            if process.stdout.read(1) == _DONE:
                return True
        self.close()
        return False

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._folder, str(os.getpid())],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._lock],
            start_new_session=True,  # A terminal's Ctrl-C is for the driver.
        )

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()


def _exit_with_parent(parent: int) -> None:
    """The end of its input would come late in a long compaction, and never if the parent has forked."""
    while os.getppid() == parent:
        time.sleep(0.02)
    os._exit(1)


def _serve(folder: Path, parent: int) -> None:
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    allocator.keep_freed_memory()
    from episweep.storage import regroup
    from episweep.storage.compact import compact_if_needed

    regroup.MOST_HELD = 12
    gc.disable()  # It would search the same records over and over.
    for line in sys.stdin:
        before, everything = map(int, line.split())
        compact_if_needed(folder, before, read_plan(folder).cells, bool(everything))
        os.write(1, _DONE)
        gc.collect()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
