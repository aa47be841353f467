"""Simulates stopping at a precision: how often the final interval holds the truth, and how many seeds it takes.

python benchmarks/precision.py [TRIALS]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.stopping_rule import SKEWED, rate, simulate


def main(trials: int) -> None:
    kinds = [(f"rate {chance}", rate(chance), 0.05) for chance in (0.0015, 0.005, 0.02, 0.1, 0.2, 0.5)]
    kinds += [(name, kind, half_width) for name, kind in SKEWED.items() for half_width in (0.5, 0.2)]
    print("| Metric | Half-width | Coverage | Median seeds | Rounds |\n|---|---|---|---|---|")
    for name, kind, half_width in kinds:
        coverage, seeds, rounds = simulate(kind, half_width, trials)
        print(f"| {name} | {half_width} | {coverage:.1%} | {seeds:,} | {rounds:.1f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
