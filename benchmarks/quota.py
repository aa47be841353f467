"""How much of a provider's quota Episweep uses, and how many of its requests are refused.

    python benchmarks/quota.py
    python benchmarks/quota.py engine=ray --only bare-429 --seconds 20

The provider allows a burst of one second, as the strictest do. Each sweep is sized to last `--seconds` at the full
quota, and is judged from its first call to its last, so learning the quota counts against it. The first second's
burst comes on top of the quota, so a short sweep can pass 100%.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from subprocess import DEVNULL
from typing import Any

import harness
from harness import DIALOGUE, EPISWEEP, Figure

RPM, TPM, TURNS, SHARE = 3000, 600_000, 6, "{:.1%}"
# The mean over the dialogue's calls, which only sizes the sweep.
TOKENS_A_CALL = 320


@dataclass(frozen=True)
class Scenario:
    """`limits` follow one another, each for `--seconds`. A changing limit has the targets of a steady one."""

    label: str
    least_used: float
    most_refused: float
    overrides: tuple[str, ...] = ()
    unit: str = "rpm"
    limits: tuple[int, ...] = (RPM,)
    server: dict[str, Any] = field(default_factory=dict)
    runs: int = 1


SILENT, BARE = {"headers": False}, {"headers": False, "retry_after": None}
SHARED = "api.share=benchmark-{port}"
CHANGING = (RPM, RPM // 3, RPM)
SCENARIOS = {
    "rpm": Scenario("Stated api.rpm", 0.95, 0.01, (f"api.rpm={RPM}",), server=SILENT),
    "tpm": Scenario("Stated api.tpm", 0.85, 0.02, (f"api.tpm={TPM}",), "tpm", (TPM,), SILENT),
    "headers": Scenario("Learned from headers", 0.90, 0.03),
    "bare-429": Scenario("Bare 429s", 0.80, 0.05, server=BARE),
    "changing": Scenario("Drops and rises, with headers", 0.90, 0.03, limits=CHANGING),
    "changing-429": Scenario("Drops and rises, bare 429s", 0.80, 0.05, limits=CHANGING, server=BARE),
    "share": Scenario("Two runs, stated", 0.90, 0.01, (SHARED, f"api.rpm={RPM}"), server=SILENT, runs=2),
    "share-headers": Scenario("Two runs, from headers", 0.90, 0.01, (SHARED,), runs=2),
    "share-429": Scenario("Two runs, bare 429s", 0.90, 0.01, (SHARED,), server=BARE, runs=2),
}


def play(scenario: Scenario, seconds: float, overrides: Sequence[str]) -> list[Figure]:
    unit, (first, *later) = scenario.unit, scenario.limits
    calls = sum(scenario.limits) * seconds / 60 / (TOKENS_A_CALL if unit == "tpm" else 1)
    settings = {"latency": 0.3, "jitter": 0.5, "words": 60, "output_tokens": 80, unit: first, **scenario.server}
    with harness.scratch() as folder, harness.billing_server(**settings) as server:
        sweep = [f"task.turns={TURNS}", f"seed=range({max(1, round(calls / TURNS / scenario.runs))})"]
        own = [override.format(port=server.port) for override in scenario.overrides]
        command = [*EPISWEEP, "run", *DIALOGUE, *sweep, *server.overrides(), *own, *overrides]
        with ExitStack() as stack:
            commands = ([*command, f"out=run{number}"] for number in range(scenario.runs))
            processes = [stack.enter_context(harness.started(each, cwd=folder, stdout=DEVNULL)) for each in commands]
            harness.wait_for(processes[0], lambda: server.ledger()["billed"])
            marks = [server.ledger()["first_at"]]
            for limit in later:
                time.sleep(max(0, marks[-1] + seconds - time.time()))
                server.configure(**{unit: limit})
                marks.append(time.time())
            for process in processes:
                harness.check(process)  # also that no episode failed
        ledger, requests = server.ledger(), server.requests()
    spans = list(zip(scenario.limits, marks, [*marks[1:], ledger["last_at"]], strict=True))
    allowed = [limit / 60 * (end - start) for limit, start, end in spans]
    used = ledger["tokens" if unit == "tpm" else "billed"] / sum(allowed)
    refused = ledger["rate_limited"] / ledger["requests"]
    figures = [
        Figure(f"{scenario.label}: quota used", used, SHARE, ("at least", scenario.least_used)),
        Figure(f"{scenario.label}: requests refused", refused, SHARE, ("under", scenario.most_refused)),
    ]
    for (limit, start, end), allowance in zip(spans if later else [], allowed, strict=False):
        served = sum(start <= request.at < end and request.reply is not None for request in requests)
        figures.append(Figure(f"  used while the limit was {limit:,} a minute", served / allowance, SHARE))
    return figures


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each limit (default: 60)")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="for Episweep, such as engine=ray")
    given = parser.parse_args()
    harness.print_machine()
    # The sweeps wait most of the time, so two at a time can share the machine.
    with ThreadPoolExecutor(2) as pool:
        tables = pool.map(lambda name: play(SCENARIOS[name], given.seconds, given.overrides), given.only)
        figures = [figure for table in tables for figure in table]
    harness.print_figures(f"{RPM:,} requests or {TPM:,} tokens a minute", figures)


if __name__ == "__main__":
    main()
