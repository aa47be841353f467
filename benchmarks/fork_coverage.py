"""How often the interval of a fork run's effect covers a planted effect, and how wide it is.

Each row is one kind of metric. A column gives, for that many parents with 20 samples an arm, the share of simulated
runs whose interval covers the truth, and the interval's width over that of a normal one with the true spread.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.planted import BEYOND_REACH, SCENARIOS, simulate

PARENTS = (1, 2, 3, 5, 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    print(f"{'parents':32}" + "".join(f"{parents:>16}" for parents in PARENTS))
    for name, scenario in (SCENARIOS | BEYOND_REACH).items():
        found = [simulate(scenario, parents, runs) for parents in PARENTS]
        print(f"{name:32}" + "".join(f"{each.covered:>10.1%}{each.width:>6.1f}" for each in found), flush=True)


if __name__ == "__main__":
    main()
