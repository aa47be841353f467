"""Measures how the CPU of `plan`, `run` and `resume` grows with the number of cells.

Each sweep is measured at two sizes, ten times apart. A ratio of 10 is linear, and one of 100 is quadratic.
Start-up is included, which lowers the ratios of the quickest commands.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
from harness import EPISWEEP, Figure, measure

TASK = """
from dataclasses import dataclass
from episweep import task

@dataclass
class Params:
    level: int = 0

@task
async def ask(params: Params, episode):
    return {"length": len(await episode.agent("solver").reply(f"Level {params.level}"))}
"""
# The ways in which a sweep file can come to so many cells.
SWEEPS: dict[str, Callable[[int], dict[str, Any]]] = {
    "values": lambda cells: {"model": "openai/m", "sweep": {"task.level": list(range(cells))}},
    "grids": lambda cells: {"model": "openai/m", "sweep": [{"task.level": level} for level in range(cells)]},
    "models": lambda cells: {
        "models": {f"m{at}": {"id": "openai/m", "sampling": {"seed": at}} for at in range(cells)},
        "sweep": {"model": [f"m{at}" for at in range(cells)]},
    },
}
# Linear growth, with room for a busy machine.
MOST_RATIO = 15


def commands(folder: Path, sweep: str, cells: int, server: list[str]) -> Iterator[tuple[str, list[Any]]]:
    """The commands to measure, in the order in which they must run."""
    (folder / "ask.py").write_text(TASK)
    whole, half, out = folder / "whole.yaml", folder / "half.yaml", folder / "run"
    for file, size in ((whole, cells), (half, cells // 2)):
        file.write_text(json.dumps({"task": "ask.py", "sampling": {"max_tokens": 200}} | SWEEPS[sweep](size)))
    settings = [*server, f"out='{out}'"]
    yield "plan", ["plan", whole, *settings]
    yield "run half", ["run", half, *settings]
    yield "plan the rest", ["plan", whole, *settings, "seed=0,1"]
    yield "run the rest", ["run", whole, *settings]
    yield "resume", ["resume", out]


def cpu_of(sweep: str, cells: int) -> dict[str, float]:
    with harness.scratch() as folder, harness.fast_server() as server:
        return {
            name: measure([*EPISWEEP, *words]).cpu for name, words in commands(folder, sweep, cells, server.overrides())
        }


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--cells", type=int, default=10_000, help="the larger size")
    parser.add_argument("--only", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    arguments = parser.parse_args()
    harness.print_machine()
    for sweep in arguments.only:
        small, large = cpu_of(sweep, arguments.cells // 10), cpu_of(sweep, arguments.cells)
        figures = [
            Figure(f"{name}: {cpu:.1f} and {large[name]:.1f} s", large[name] / cpu, "{:.1f}", ("at most", MOST_RATIO))
            for name, cpu in small.items()
        ]
        harness.print_figures(f"CPU for {arguments.cells // 10:,} and {arguments.cells:,} {sweep}", figures)
