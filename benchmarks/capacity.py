"""How much of a simulated model server's capacity the real core uses with no setting.

    python benchmarks/capacity.py

Each figure is the worst of `--seeds` runs, over the whole run. A request that times out ends the program.
"""

import sys

import harness
from harness import HERE, Figure

sys.path.insert(0, str(HERE.parent / "tests"))
from simulation.own_servers import play, use_of_capacity

SERVERS = {
    "1 slot": {"slots": (1,), "episodes": 200},
    "32 slots": {"slots": (32,), "episodes": 1500},
    "512 slots": {"slots": (512,), "episodes": 8000},
    "32 slots, replies of very uneven length": {"slots": (32,), "episodes": 3000, "unevenness": 1.3},
    "32 slots, prompts that grow": {"slots": (32,), "episodes": 400, "turns": 20, "prompt_growth": 3000, "prefill": 1},
    "Throughput rises smoothly up to a batch of 256": {"slots": (256,), "episodes": 2000, "knee": 16},
    "Replicas with 32 and 2 slots": {"slots": (32, 2), "episodes": 1500},
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--size", type=float, default=1, help="a factor for the number of episodes")
    given = parser.parse_args()
    figures = []
    for label, server in SERVERS.items():
        sized = server | {"episodes": round(given.size * server["episodes"])}
        used = min(use_of_capacity(play(seed=seed, latency=4, **sized)) for seed in range(given.seeds))
        figures.append(Figure(f"{label}: capacity used", used, "{:.1%}", ("at least", 0.9)))
    for latency in (0.5, 2, 30):
        own, hosted = (play(1000, slots=slots, latency=latency).drivers[0].ended_at for slots in [(10**6,), ()])
        figures.append(Figure(f"No limit, replies of {latency} s: seconds lost to the search", own - hosted, "{:.1f}"))
    harness.print_figures("A server of the user's own", figures)


if __name__ == "__main__":
    main()
