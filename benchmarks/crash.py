"""What SIGKILLs cost: the calls bought twice, and the run's ledger against the provider's bill.

    python benchmarks/crash.py
    python benchmarks/crash.py --episodes 100 --kills 3 --seed 1 engine=ray

The driver is killed at seeded points of one sweep and resumed each time. Every third kill falls at a random moment
of the resume's start-up instead. The provider gives a different reply to every request, and bills it on arrival.
"""

import json
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import harness
from harness import DIALOGUE, EPISWEEP, Figure

TURNS, CONCURRENCY, USD = 10, 100, "${:.6f}"
TOTALS = """
    SELECT count(*) FILTER (status = 'ok') AS ok, count(*) FILTER (status = 'lost') AS lost, count(*) AS rows,
        sum(cost_usd) AS cost, coalesce(sum(reserved_usd) FILTER (status = 'lost'), 0) AS held,
        (SELECT count(*) FROM episodes) AS episodes,
        (SELECT count(DISTINCT episode_id) FROM episodes WHERE status = 'ok') AS scored
    FROM calls
"""


def prompt_of(request: Any) -> str:
    return json.dumps(request.body["messages"])


def recorded_replies(run: Path) -> set[str]:
    """The serial that starts each reply."""
    query = "SELECT split_part(reply, ' ', 1) AS serial FROM calls WHERE status = 'ok'"
    return {row["serial"] for row in harness.rows(run, query)}


def kill_again_and_again(server: Any, run: Path, command: list[Any], points: list[int], rng: random.Random) -> Iterator:
    """For each kill: how many calls the provider was working on, how many it had seen, and the replies recorded."""
    start_up = 0.0
    for number, point in enumerate(points, 1):
        began, seen = time.monotonic(), server.ledger()["billed"]
        with harness.started(command, stdout=DEVNULL) as process:
            if number % 3:
                harness.wait_for(process, lambda seen=seen: server.ledger()["billed"] > seen)
                start_up = time.monotonic() - began
                harness.wait_for(process, lambda point=point: server.ledger()["billed"] >= point)
            else:
                time.sleep(rng.uniform(0, start_up))
            in_flight = server.ledger()["in_flight"]
            process.kill()
            process.wait()
            # Workers that outlive the driver get as long as this query takes to do harm.
            replies = recorded_replies(run)
        yield in_flight, len(server.requests()), replies
        command = [*EPISWEEP, "resume", run]


def crash(episodes: int, kills: int, seed: int, overrides: Sequence[str]) -> Iterator[Figure]:
    rng, needed = random.Random(seed), episodes * TURNS
    points = sorted(rng.randrange(1, int(0.8 * needed)) for _ in range(kills))
    with harness.scratch() as folder, harness.billing_server(latency=0.2, jitter=0.5, words=60) as server:
        run = folder / "run"
        sweep = [f"task.turns={TURNS}", f"seed=range({episodes})", f"concurrency={CONCURRENCY}", "api.rpm=1e6"]
        command = [*EPISWEEP, "run", *DIALOGUE, *sweep, f"out='{run}'", *server.overrides(), *overrides]
        deaths = list(kill_again_and_again(server, run, command, points, rng))
        harness.measure([*EPISWEEP, "resume", run])
        [ours], bill, requests = harness.rows(run, TOTALS), server.ledger(), server.requests()
        kept = recorded_replies(run)

    repeated = set()
    for _, seen, replies in deaths:
        prompts = {prompt_of(request) for request in requests[:seen] if request.reply.split()[0] in replies}
        repeated |= {at for at in range(seen, len(requests)) if prompt_of(requests[at]) in prompts}
    kept_usd = sum(request.usd for request in requests if request.reply.split()[0] in kept)

    yield Figure("Episodes scored", ours["scored"], target=("exactly", episodes))
    yield Figure("Rows in `episodes`", ours["episodes"], target=("exactly", episodes))
    yield Figure("Replies recorded", ours["ok"], target=("exactly", needed))
    yield Figure("Recorded replies bought again", len(repeated), target=("exactly", 0))
    yield Figure("In flight at the kills: at the provider", sum(in_flight for in_flight, *_ in deaths))
    yield Figure("In flight at the kills: marked lost", ours["lost"], target=("at most", kills * CONCURRENCY))
    yield Figure("Calls bought twice, against those lost", bill["billed"] - needed, target=("at most", ours["lost"]))
    yield Figure("Rows in `calls`, against requests received", ours["rows"], target=("at least", bill["requests"]))
    yield Figure(
        "Ledger, against the bill for its replies", round(ours["cost"], 6), USD, ("exactly", round(kept_usd, 6))
    )
    bound = round(ours["cost"] + ours["held"], 6)
    yield Figure("Whole bill, against the ledger and its reserve", round(bill["usd"], 6), USD, ("at most", bound))
    yield Figure("Share of the bill that the kills cost", 1 - kept_usd / bill["usd"], "{:.1%}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--episodes", type=int, default=1000, help=f"of {TURNS} calls (default: 1000)")
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="for Episweep, such as engine=ray")
    given = parser.parse_args()
    harness.print_machine()
    figures = list(crash(given.episodes, given.kills, given.seed, given.overrides))
    harness.print_figures(f"{given.kills} kills at concurrency {CONCURRENCY}", figures)


if __name__ == "__main__":
    main()
