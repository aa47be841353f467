"""A real run through a long outage, with no command from anybody.

    python benchmarks/outage.py
    python benchmarks/outage.py --errors 20 --resets 10 engine=ray

The provider first answers every request with a 503, works for a moment, and then resets every connection. Calls have no
output limit, so each lost one holds the model's whole output against the budget.
"""

import time
from collections.abc import Iterator, Sequence

import harness
from harness import EPISWEEP, HERE, Figure

EPISODES, TURNS, BUDGET, USD = 2000, 10, 1000, "${:,.2f}"
TOTALS = """
    SELECT count(*) AS rows, count(*) FILTER (request_key = 'probe') AS probes, sum(cost_usd) AS cost,
        count(*) FILTER (is_lost(status, cost_usd)) AS lost,
        coalesce(sum(reserved_usd) FILTER (is_lost(status, cost_usd)), 0) AS held,
        (SELECT count(*) FROM episodes WHERE status = 'ok') AS scored
    FROM calls
"""


def outage(errors: float, resets: float, overrides: Sequence[str]) -> Iterator[Figure]:
    with harness.scratch() as folder, harness.billing_server(latency=1, jitter=0.5, prices="table") as server:
        from support.server import Canned

        sweep = [f"task='{HERE}/dialogue/with_episweep.py'", f"task.turns={TURNS}", f"seed=range({EPISODES})"]
        model = ["model=anthropic/claude-sonnet-5-5", "api.rpm=1e6", f"budget.usd={BUDGET}"]
        command = [*EPISWEEP, "run", *sweep, *model, f"out='{folder}/run'", *server.overrides(), *overrides]
        with harness.started(command) as process:
            for fault, seconds in [(Canned(503, "Unavailable"), errors), (Canned(reset=True), resets)]:
                enough = server.ledger()["billed"] + EPISODES * TURNS // 3
                harness.wait_for(process, lambda enough=enough: server.ledger()["billed"] >= enough)
                server.configure(replies=lambda _, fault=fault: fault)
                time.sleep(seconds)
                server.configure(replies="distinct")
            harness.check(process)
        [ours], bill = harness.rows(folder / "run", TOTALS), server.ledger()

    yield Figure("Episodes scored", ours["scored"], target=("exactly", EPISODES))
    yield Figure("Rows in `calls`, against requests received", ours["rows"], target=("exactly", bill["requests"]))
    yield Figure("Probes", ours["probes"])
    yield Figure("Lost calls", ours["lost"])
    yield Figure("What they hold of the budget", ours["held"], USD, ("under", BUDGET / 3))
    yield Figure("Ledger, against the bill", round(ours["cost"], 6), USD, ("exactly", round(bill["usd"], 6)))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--errors", type=float, default=600, help="seconds of 503s (default: 600)")
    parser.add_argument("--resets", type=float, default=60, help="seconds of resets (default: 60)")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="for Episweep, such as engine=ray")
    given = parser.parse_args()
    harness.print_machine()
    figures = list(outage(given.errors, given.resets, given.overrides))
    harness.print_figures(f"{given.errors:g} s of 503s and {given.resets:g} s of resets", figures)


if __name__ == "__main__":
    main()
