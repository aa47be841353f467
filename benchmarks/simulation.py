"""The real core in many simulated runs, each with its own crashes, outages and quotas.

    python benchmarks/simulation.py
    python benchmarks/simulation.py --seed=4711

Each run is judged against the simulated provider's own bill. `--seed` repeats one, and prints what it plays.
"""

import sys
import time
import traceback
from collections import Counter
from pprint import pprint

import harness
from harness import HERE, Figure

# In front, because this program has the name of the package.
sys.path.insert(0, str(HERE.parent / "tests"))
from simulation.scenario import draw
from simulation.world import simulate

_CRASHES_PER_RUN = 10


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--runs", type=int, default=10_000, help="play the seeds below this (default: 10,000)")
    parser.add_argument("--seed", type=int, help="play only this one")
    given = parser.parse_args()
    seeds = range(given.runs) if given.seed is None else [given.seed]
    harness.print_machine()
    if given.seed is not None:
        pprint(draw(given.seed), width=120)

    struck, requests, hours, broken = Counter(), 0, 0.0, 0
    for seed in seeds:
        try:
            world = simulate(seed)
        except Exception:
            broken += 1
            traceback.print_exc()
        else:
            struck += world.faults.struck
            requests += len(world.provider.log)
            hours += world.clock.now / 3600

    enough = ("at least", _CRASHES_PER_RUN * len(seeds)) if given.seed is None else None
    figures = [
        Figure("Runs", len(seeds)),
        Figure("Runs that broke a promise, or did not end", broken, target=("exactly", 0)),
        Figure("Crashes", struck.pop("crashes", 0), target=enough),
        *(Figure(kind.replace("_", " ").capitalize(), count) for kind, count in sorted(struck.items())),
        Figure("Requests", requests),
        Figure("Simulated hours", hours),
        Figure("Seconds of CPU", time.process_time()),
    ]
    harness.print_figures("The simulation", figures)
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
