"""How long the viewer's pages take on a large run, and as a multiple of the same page on a run of 1,000 episodes.

    python benchmarks/viewer.py [--episodes 1000000] [--folder runs/viewer-benchmark]

Both runs are real sweeps of a scripted model. They stay in the folder, so only the first use has to play them.
"""

import argparse
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import psutil

from episweep import Episode, task

CELLS = 20
WORDS = ["amber", "bridge", "cedar", "delta", "ember", "field", "grove", "harbor", "inlet", "juniper", "kiln", "lake"]


@dataclass(frozen=True)
class Params:
    level: int = 0


@task(baselines={"talker": lambda messages, sampling, rng: " ".join(rng.choices(WORDS, k=30))})
async def exchange(params: Params, episode: Episode) -> dict[str, float]:
    said = await episode.agent("host", system="You are the host.").reply(f"Topic {episode.seed}.")
    answer = await episode.agent("guest", system="You are the guest.").reply(said)
    return {"won": len(answer) > 170 + params.level, "length": len(answer), "luck": episode.rng.random()}


def seconds(viewer: psutil.Process, address: str) -> tuple[float, float]:
    """The time that a page takes on the clock, and on the viewer's CPUs, which other work disturbs less."""
    started, cpu = time.perf_counter(), sum(viewer.cpu_times()[:2])
    with urlopen(address) as response:
        response.read()
    return time.perf_counter() - started, sum(viewer.cpu_times()[:2]) - cpu


def measure(run: Path, episodes: int) -> tuple[dict[str, tuple[float, float, float]], float]:
    """For each page, a first request's clock and CPU time and the median of three more. Also the viewer's MB."""
    episweep = [sys.executable, "-m", "episweep"]
    sweep = [f"task.level=range({CELLS})", f"seed=range({episodes // CELLS})", "model=scripted/talker"]
    if not run.exists():
        subprocess.run([*episweep, "run", f"task={__file__}", *sweep, f"out={run}"], check=True, stdout=sys.stderr)
    with psutil.Popen([*episweep, "view", str(run), "--port", "0"], stdout=subprocess.PIPE, text=True) as viewer:
        try:
            root = viewer.stdout.readline().strip()
            pages = {
                "overview": "",
                "episode list": "episodes",
                "filtered and sorted": "episodes?filter=params.level=3&filter=metrics.won=1&sort=-metrics.luck",
                "middle page, sorted": f"episodes?sort=metrics.luck&page={episodes // 100}",
                "search of all replies": "episodes?search=amber+bridge+cedar",
                "cells": "cells",
                "compare": "compare",
                "unfinished": "unfinished",
            }
            times = {name: [seconds(viewer, root + path) for _ in range(4)] for name, path in pages.items()}
            with urlopen(f"{root}episodes?sort=metrics.luck") as response:
                ids = re.findall(r'class="id" href="/([^"]+)"', response.read().decode())
            times["transcript"] = [seconds(viewer, root + path) for path in ids[:4]]
            times["exact prompt"] = [seconds(viewer, f"{root}{path}/calls/1") for path in ids[4:8]]
            memory = viewer.memory_info().rss / 1e6
        finally:
            viewer.terminate()
    return {name: (*first, median(clock for clock, _ in later)) for name, (first, *later) in times.items()}, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, default=Path("runs/viewer-benchmark"))
    arguments = parser.parse_args()
    (small, small_mb), (large, large_mb) = (
        measure(arguments.folder / str(size), size) for size in (1000, arguments.episodes)
    )
    print(f"{'page':24}{'first, s':>10}{'its CPU, s':>12}{'again, s':>10}{'first / small run':>20}")
    for name, (first, cpu, again) in large.items():
        print(f"{name:24}{first:10.2f}{cpu:12.2f}{again:10.2f}{first / small[name][0]:20.1f}")
    print(f"memory: {large_mb:.0f} MB, {large_mb / small_mb:.1f} times the small run's")


if __name__ == "__main__":
    main()
