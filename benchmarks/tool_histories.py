"""Peak memory and disk for agents with long histories of tool results.

    python benchmarks/tool_histories.py [--only growth turns screenshots calls] [--size 0.1]

Memory is that of the largest process. The long runs are killed after 70% of their calls, read in that state,
resumed and read again.
"""

import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from urllib.request import urlopen

import harness
from harness import DIALOGUE, EPISWEEP, HERE, Figure

TASK = [f"task='{HERE}/dialogue/long_history.py'", *DIALOGUE[1:]]
MB = "{:,.0f} MB"
UNDER_1_GB = ("under", 1000)
# It reads every prompt in both of its forms, and through a join.
EVERY_PROMPT = """
    SELECT count(*) AS calls, sum(strlen(messages_json)) AS bytes, max(len(messages)) AS messages
    FROM calls LEFT JOIN episodes USING (episode_id) WHERE calls.status = 'ok'
"""


def sweep(run: Path, server: harness.FastServer, episodes: int, turns: int, *more: str) -> list[str]:
    size = [f"seed=range({episodes})", f"task.turns={turns}"]
    return [*EPISWEEP, "run", *TASK, *size, *server.overrides(), f"out={run}", *more]


def disk_mb(run: Path) -> float:
    return sum(path.stat().st_size for path in run.rglob("*") if path.is_file()) / 1e6


def growth(size: float) -> Iterator[Figure]:
    peaks = []
    for episodes in (max(1, round(10 * size)), round(100 * size)):
        with harness.scratch() as folder, harness.fast_server() as server:
            peaks.append(harness.measure(sweep(folder, server, episodes, 60, "concurrency=20")).peak_mb)
            yield Figure(f"{episodes} episodes: memory", peaks[-1], MB, ("under", 500))
            yield Figure(f"{episodes} episodes: disk", disk_mb(folder), "{:,.1f} MB")
    yield Figure("Memory for ten times the episodes", peaks[1] / peaks[0], "{:.2f}", ("under", 2))


def killed_midway(command: list[str], server: harness.FastServer, calls: int) -> float:
    """Gives the peak memory in MB."""
    with harness.started(command, stdout=subprocess.DEVNULL) as process:
        harness.wait_for(process, lambda: server.ledger().calls >= calls * 0.7)
        return stopped(process)


def stopped(process: subprocess.Popen) -> float:
    os.kill(process.pid, signal.SIGKILL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return harness.peak_mb(usage)


def viewed(run: Path, episode: str, call: int) -> float:
    """Open the pages that read prompts, and give the viewer's peak memory in MB."""
    with harness.started([*EPISWEEP, "view", run, "--port=0"], stdout=subprocess.PIPE) as process:
        root = process.stdout.readline().decode().split()[-1].rstrip("/")
        for page in ("", "episodes?search=absent&prompts=1", f"episodes/{episode}", f"episodes/{episode}/calls/{call}"):
            with urlopen(f"{root}/{page}") as response:
                response.read()
        return stopped(process)


def reading(run: Path, state: str) -> Iterator[Figure]:
    [last] = harness.rows(run, "SELECT episode_id, number FROM calls ORDER BY number DESC LIMIT 1")
    episode, call = last.values()
    commands = {
        "sql over every prompt": ["sql", run, EVERY_PROMPT],
        "status": ["status", run],
        "report": ["report", run],
        "verify": ["verify", run],
        "show": ["show", run, episode],
        "show --call": ["show", run, episode, f"--call={call}"],
    }
    for name, words in commands.items():
        usage = harness.measure([*EPISWEEP, *words], keeps_output=False)
        yield Figure(f"{state}: {name} ({usage.cpu:.1f} s of CPU)", usage.peak_mb, MB, UNDER_1_GB)
    yield Figure(f"{state}: view", viewed(run, episode, call), MB, UNDER_1_GB)


def long_run(episodes: int, turns: int, result_bytes: int, screenshots: bool = False) -> Iterator[Figure]:
    calls, results_mb = episodes * (turns + 1), episodes * turns * result_bytes / 1e6
    task = f"task.result_bytes={result_bytes}", f"task.screenshots={screenshots}"
    with harness.scratch() as folder, harness.fast_server() as server:
        whole = harness.measure(sweep(folder / "whole", server, episodes, turns, *task))
        yield Figure("Unbroken: run", whole.peak_mb, MB, UNDER_1_GB)
    with harness.scratch() as run, harness.fast_server(latency=0.01) as server:
        peak = killed_midway(sweep(run, server, episodes, turns, *task), server, calls)
        yield Figure("Killed: run", peak, MB, UNDER_1_GB)
        yield from reading(run, "Killed")
        yield Figure("resume", harness.measure([*EPISWEEP, "resume", run]).peak_mb, MB, UNDER_1_GB)
        yield from reading(run, "Resumed")
        yield Figure("rescore", harness.measure([*EPISWEEP, "rescore", run]).peak_mb, MB, UNDER_1_GB)
        [found] = harness.rows(run, EVERY_PROMPT)
        yield Figure("Calls answered", found["calls"], target=("exactly", calls))
        yield Figure("The prompts, spelled out", found["bytes"] / 1e6, MB)
        yield Figure("The tool's results", results_mb, "{:,.1f} MB")
        yield Figure("Disk", disk_mb(run), "{:,.1f} MB", ("at most", 1.5 * results_mb) if screenshots else None)
        (run / "manifest.json").unlink()
        repair = harness.measure([*EPISWEEP, "verify", run, "--repair"])
        yield Figure("verify --repair without a manifest", repair.peak_mb, MB, UNDER_1_GB)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--size", type=float, default=1, help="multiplies the numbers of episodes")
    parser.add_argument("--only", nargs="+", choices=["growth", "turns", "screenshots", "calls"])
    given = parser.parse_args()

    def episodes(count: int) -> int:
        return max(1, round(count * given.size))

    parts = {
        "growth": ("60 turns of 4 KB, 20 episodes at a time", growth(given.size)),
        "turns": (f"{episodes(30)} episodes of 200 turns of 4 KB", long_run(episodes(30), 200, 4000)),
        "screenshots": (f"{episodes(10)} episodes of 40 screenshots", long_run(episodes(10), 40, 250_000, True)),
        "calls": (f"{episodes(3)} episodes of 1,000 turns of 0.8 KB", long_run(episodes(3), 1000, 800)),
    }
    harness.print_machine()
    for name in given.only or parts:
        title, figures = parts[name]
        harness.note(title)
        harness.print_figures(title, list(figures))


if __name__ == "__main__":
    main()
