"""Memory, time and disk of very large runs, and the most calls a second that one coordinator can take.

    python benchmarks/scale.py
    python benchmarks/scale.py --only growth disk --size 0.1

The targets are for the full size. `resume` first has to write its run, which `--keep` saves for the next time.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import harness
from harness import DIALOGUE, EPISWEEP, HERE, Figure, Usage
from server import Ledger

CELLS = 100
# Linear time keeps the time per episode level. This leaves room for noise.
LINEAR = 1.2
SECONDS, TIMES = "{:,.2f} s", "{:.2f}"


def command(*arguments: object, latency: float = 0) -> tuple[Usage, Ledger]:
    with harness.fast_server(latency) as server:
        return harness.measure([*EPISWEEP, *arguments, *server.overrides()]), server.ledger()


def sweep(run: Path, episodes: int, turns: int, cells: int = 1) -> list[str]:
    return [f"task.turns={turns}", f"task.topic=range({cells})", f"seed=range({episodes // cells})", f"out='{run}'"]


def in_flight(folder: Path, episodes: int) -> Iterator[Figure]:
    """episodes of 20 calls, all at once on one worker, with replies that take 5 s"""
    run = folder / "run"
    usage, ledger = command("run", *DIALOGUE, *sweep(run, episodes, 20), f"concurrency={episodes}", latency=5)
    [calls] = harness.rows(run, "SELECT count(*) FILTER (status != 'ok') AS bad, max(latency_s) AS slowest FROM calls")
    yield Figure("Calls in flight at the server's peak", ledger.peak_in_flight, target=("exactly", episodes))
    yield Figure("Peak memory", usage.peak_mb, "{:,.0f} MB", ("under", 1000))
    yield Figure("Calls that timed out, failed or were lost", calls["bad"], target=("exactly", 0))
    yield Figure("Slowest call", calls["slowest"], SECONDS)
    yield Figure("Whole run, of which 100 s is latency", usage.seconds, SECONDS)


def growth(folder: Path, episodes: int) -> Iterator[Figure]:
    """episodes of 2 calls, after a hundredth and a tenth as many"""
    steps = []
    for size in (max(1, episodes // 100), max(1, episodes // 10), episodes):
        usage, ledger = command("run", *DIALOGUE, *sweep(folder / str(size), size, 2))
        seconds = usage.started_at + usage.seconds - ledger.first_at
        steps.append((size, usage.peak_mb, seconds / size))
        yield Figure(f"{size:,}: peak memory", usage.peak_mb, "{:,.0f} MB")
        yield Figure(f"{size:,}: first call to exit", seconds, SECONDS)
    for (small, small_mb, small_pace), (large, large_mb, large_pace) in pairwise(steps):
        yield Figure(f"{large:,} / {small:,}: memory", large_mb / small_mb, TIMES, ("at most", 1.5))
        yield Figure(f"{large:,} / {small:,}: time per episode", large_pace / small_pace, TIMES, ("at most", LINEAR))


def plan(folder: Path, episodes: int) -> Iterator[Figure]:
    """episodes in 100 cells, planned"""
    usage, ledger = command("plan", *DIALOGUE, *sweep(folder / "run", episodes, 20, CELLS))
    if f"{episodes:,}" not in usage.output:
        sys.exit(f"The plan does not count {episodes:,} episodes:\n{usage.output}")
    yield Figure("episweep plan", usage.seconds, SECONDS, ("under", 5))
    yield Figure("Peak memory", usage.peak_mb, "{:,.0f} MB")
    yield Figure("Calls made", ledger.calls, target=("exactly", 0))


def resume(folder: Path, episodes: int, keep: bool = False) -> Iterator[Figure]:
    """episodes of 2 calls in 100 cells, resumed after a crash with one in a thousand left"""
    run, kept, left = folder / "run", harness.BUILD / f"nearly-finished-{episodes}", max(1, episodes // 1000)
    if keep and kept.exists():
        shutil.copytree(kept, run)
    else:
        ending = f"--ending={episodes - left}"
        harness.measure([sys.executable, HERE / "ceiling.py", ending, *sweep(run, episodes, 2, CELLS)])
        if keep:
            shutil.copytree(run, kept)
    usage, ledger = command("resume", run)
    yield Figure("Start to first call", ledger.first_at - usage.started_at, SECONDS, ("at most", 10))
    yield Figure("Whole resume", usage.seconds, SECONDS)
    yield Figure("Peak memory", usage.peak_mb, "{:,.0f} MB")
    yield Figure("Calls made", ledger.calls, target=("exactly", 2 * left))
    query = "SELECT params.topic, count(*) AS n, avg(metrics.last_length), sum(cost_usd) FROM episodes GROUP BY ALL"
    usage = harness.measure([*EPISWEEP, "sql", run, query, "--format=json"])
    yield Figure("episweep sql with a group-by", usage.seconds, SECONDS, ("under", 2))
    yield Figure("Episodes in it", sum(row["n"] for row in json.loads(usage.output)), target=("exactly", episodes))


def disk(folder: Path, episodes: int) -> Iterator[Figure]:
    """episodes of 40 calls with fresh 60-word replies"""
    _, ledger = command("run", *DIALOGUE, *sweep(folder / "run", episodes, 40))
    stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    yield Figure("Mean request", ledger.request_bytes / ledger.calls, "{:,.0f} B")
    yield Figure("The run's folder, per call", stored / ledger.calls, "{:,.0f} B", ("under", 1000))


def coordinator(folder: Path, episodes: int) -> Iterator[Figure]:
    """episodes of 20 calls through the coordinator alone, at concurrency 2,000"""
    run = folder / "run"
    usage = harness.measure([sys.executable, HERE / "ceiling.py", *sweep(run, episodes, 20), "concurrency=2000"])
    spent, [recorded] = json.loads(usage.output), harness.rows(run, "SELECT count(cost_usd) AS calls FROM calls")
    calls, stand_ins = recorded["calls"], spent["stand_in_cpu"]
    yield Figure("Calls recorded and priced", calls, target=("exactly", 20 * episodes))
    yield Figure("Calls for each exchange with a worker", calls / spent["exchanges"])
    yield Figure("Calls a second, with the stand-in workers' time", calls / spent["seconds"])
    # Compaction goes on while the stand-ins work, so their time cannot be taken off its own.
    seconds = max(spent["seconds"] - stand_ins, spent["compaction_cpu"])
    yield Figure("Calls a second, without it", calls / seconds, target=("at least", 20_000))
    yield Figure("The coordinator's CPU per call", 1e6 * (spent["cpu"] - stand_ins) / calls, "{:,.1f} µs")
    yield Figure("The compacting process's CPU per call", 1e6 * spent["compaction_cpu"] / calls, "{:,.1f} µs")


# Each measure, and its episodes at full size. Its title is that number and its docstring.
MEASURES = {
    "in-flight": (in_flight, 10_000),
    "growth": (growth, 300_000),
    "plan": (plan, 1_000_000),
    "resume": (resume, 1_000_000),
    "disk": (disk, 1_000),
    "coordinator": (coordinator, 20_000),
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--size", type=float, default=1, help="the share of the full size to run (default: 1)")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--keep", action="store_true", help="keep and reuse the run that `resume` needs, in build/")
    given = parser.parse_args()
    harness.print_machine()
    for name in given.only:
        measure, full_size = MEASURES[name]
        episodes = CELLS * max(1, round(given.size * full_size / CELLS))
        options = {"keep": given.keep} if measure is resume else {}
        harness.note(f"{name}...")
        with harness.scratch() as folder:
            figures = list(measure(folder, episodes, **options))
        print(f"{episodes:,} {measure.__doc__}")
        harness.print_figures(name, figures)


if __name__ == "__main__":
    main()
