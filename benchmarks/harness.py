"""What the benchmarks share: the servers, the measuring of a command, and the tables."""

import argparse
import json
import operator
import os
import platform
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
from server import Ledger

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build"
EPISWEEP = [sys.executable, "-P", "-m", "episweep"]
DIALOGUE = [f"task='{HERE}/dialogue/with_episweep.py'", "model=openai/m", "sampling.max_tokens=200"]
# The limiter and the cost ledger do all their work, on a quota that never binds.
METERED = ["api.price.input=1", "api.price.output=2", "api.rpm=1e8", "api.tpm=1e12"]
_COMPARISONS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge, "exactly": operator.eq}


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder on the project's disk. The system's temporary one may be in memory, where syncing is free."""
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=BUILD) as folder:
        yield Path(folder)


@dataclass(frozen=True)
class FastServer:
    root: str

    def overrides(self) -> list[str]:
        return [f"api.base_url={self.root}/v1", *METERED]

    def ledger(self) -> Ledger:
        with closing(HTTPConnection(self.root.removeprefix("http://"))) as connection:
            connection.request("GET", "/ledger")
            return Ledger(**json.load(connection.getresponse()))


@contextmanager
def fast_server(latency: float = 0) -> Iterator[FastServer]:
    command = [sys.executable, HERE / "server.py", f"--latency={latency}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield FastServer(process.stdout.readline().strip())


def billing_server(**settings: Any) -> Any:
    """The tests' provider, which is slower but enforces quotas and keeps every request."""
    sys.path.append(str(HERE.parent / "tests"))
    from support.server import Server

    return Server(**settings)


@dataclass(frozen=True)
class Usage:
    """`cpu` is the seconds of all its processes, and `peak_mb` the resident memory of the largest."""

    started_at: float
    seconds: float
    cpu: float
    peak_mb: float
    output: str


@contextmanager
def started(command: Sequence[Any], **options: Any) -> Iterator[subprocess.Popen]:
    """A command that does not outlive the block. `process.log()` gives its standard error."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([str(word) for word in command], stderr=log, start_new_session=True, **options)
        process.log = lambda: os.pread(log.fileno(), 1 << 24, 0).decode(errors="replace")
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def check(process: subprocess.Popen) -> None:
    """A command that failed has no figures worth printing."""
    if process.wait():
        sys.exit(f"{process.log()[-4000:]}\nExit code {process.returncode} from: {' '.join(process.args)}")


def wait_for(process: subprocess.Popen, condition: Callable[[], Any]) -> None:
    while not condition():
        if process.poll() is not None:
            check(process)
            sys.exit("The sweep ended too early. Make it larger.")
        time.sleep(0.002)


def measure(
    command: Sequence[Any],
    meanwhile: Callable[[float], Any] = lambda cpu: None,
    keeps_output: bool = True,
    **options: Any,
) -> Usage:
    """Run a command to its end. `meanwhile` is told its CPU so far, ten times a second."""
    started_at = time.time()
    with tempfile.TemporaryFile("w+") as output, started(command, stdout=output, **options) as process:
        # The kernel's total leaves out processes that nobody waits for, such as Ray's, so watch those too.
        root, seen, look_at = psutil.Process(process.pid), {}, 0.0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if time.time() >= look_at:
                _watch(root, seen)
                meanwhile(sum(seen.values()))
                look_at = time.time() + 0.1
            time.sleep(0.01)
        seconds, (_, status, usage) = time.time() - started_at, ended
        process.returncode = os.waitstatus_to_exitcode(status)
        check(process)
        output.seek(0)
        cpu = max(usage.ru_utime + usage.ru_stime, sum(seen.values()))
        return Usage(started_at, seconds, cpu, peak_mb(usage), output.read() if keeps_output else "")


def peak_mb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def _watch(root: psutil.Process, seen: dict[psutil.Process, float]) -> None:
    with suppress(psutil.Error):
        for process in {root, *seen, *root.children(recursive=True)}:
            with suppress(psutil.Error):
                seen[process] = sum(process.cpu_times()[:2])


def rows(run: Path, query: str) -> list[dict[str, Any]]:
    """Asked from another process: a child's peak memory starts at its parent's, so this one must stay small."""
    return json.loads(measure([*EPISWEEP, "sql", run, query, "--format=json"]).output)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Figure:
    """`form` formats the value and the target's bound. A target reads like ("at most", 2)."""

    name: str
    value: float
    form: str = "{:,.0f}"
    target: tuple[str, float] | None = None

    def cells(self) -> list[str]:
        if not self.target:
            return [self.name, self.form.format(self.value), "", ""]
        words, bound = self.target
        verdict = "met" if _COMPARISONS[words](self.value, bound) else "MISSED"
        return [self.name, self.form.format(self.value), f"{words} {self.form.format(bound)}", verdict]


def print_table(head: Sequence[str], body: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    for first, *others in [head, ["-" * width for width in widths], *body]:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())
    print(flush=True)


def print_figures(title: str, figures: Sequence[Figure]) -> None:
    print_table([title, "measured", "target", ""], [figure.cells() for figure in figures])


def print_machine() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(
        f"{cores} cores, load {os.getloadavg()[0]:.1f} at the start, Python {platform.python_version()}\n", flush=True
    )
