"""CPU per call and time to the first call, for Episweep and its peers, on a dialogue and on a tool loop.

    make bench
    python benchmarks/speed.py --only episweep bare --repeats 5
    python benchmarks/speed.py --only tools tools-inspect
    python benchmarks/speed.py --only episweep --earlier ../older-checkout/.venv/bin/python

Every process that a runner starts is counted. Start-up lasts until the runner has read a reply and called again, so
it covers imports that wait for a first call. With it set aside, slow runners lose nothing by playing fewer episodes.
"""

import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import harness
from harness import DIALOGUE, EPISWEEP, HERE, Figure


@dataclass(frozen=True)
class Workload:
    """An episode of `turns` makes `calls` calls. It plays one episode for every `divisor` that are asked for."""

    turns: int
    calls: int
    concurrency: int
    divisor: int


TALK = Workload(turns=20, calls=20, concurrency=200, divisor=1)
TOOL_LOOP = Workload(turns=60, calls=61, concurrency=20, divisor=10)


@dataclass(frozen=True)
class Runner:
    """A peer is a `script`. Any other runner is Episweep on Chat Completions, unless `overrides` say otherwise."""

    label: str
    script: str | None = None
    overrides: tuple[str, ...] = ()
    is_slow: bool = False
    workload: Workload = TALK
    python: str = sys.executable


RUNNERS = {
    "bare": Runner("bare aiohttp loop", "with_aiohttp.py"),
    "episweep": Runner("Episweep"),
    "ray": Runner("Episweep on Ray", overrides=("engine=ray",)),
    "responses": Runner("Episweep on Responses", overrides=("model=openai/responses/m",)),
    "anthropic": Runner("Episweep on Anthropic", overrides=("model=anthropic/m",)),
    "gemini": Runner("Episweep on Gemini", overrides=("model=gemini/m",)),
    "route": Runner(
        "Episweep through LiteLLM",
        overrides=("model=anthropic/claude-haiku-4-5", "api.transport=litellm"),
        is_slow=True,
    ),
    "litellm": Runner("LiteLLM script", "with_litellm.py", is_slow=True),
    "inspect": Runner("Inspect AI", "with_inspect.py", is_slow=True),
    "tools": Runner(
        "Episweep, tool loop", overrides=(f"task='{HERE}/dialogue/tools_with_episweep.py'",), workload=TOOL_LOOP
    ),
    "tools-inspect": Runner("Inspect AI, tool loop", "tools_with_inspect.py", is_slow=True, workload=TOOL_LOOP),
}


@dataclass(frozen=True)
class Result:
    calls: float
    request_kb: float
    seconds: float
    cpu: float
    first_call: float
    peak_mb: float
    start_up_cpu: float
    start_up_calls: float

    @property
    def ms_in_all(self) -> float:
        return 1000 * self.cpu / self.calls

    @property
    def ms(self) -> float:
        return 1000 * (self.cpu - self.start_up_cpu) / (self.calls - self.start_up_calls)


# Each is one runner's figure over another's.
TARGETS = [
    ("CPU per call, whole process", "ms_in_all", "episweep", "bare", ("at most", 2)),
    ("CPU per call, start-up aside", "ms", "inspect", "episweep", ("at least", 25)),
    ("CPU per call, start-up aside", "ms", "episweep", "earlier", ("at most", 1)),
    ("CPU per call, start-up aside", "ms", "ray", "episweep", ("at most", 2)),
    ("CPU per call, start-up aside", "ms", "responses", "episweep", ("at most", 1.5)),
    ("CPU per call, start-up aside", "ms", "anthropic", "episweep", ("at most", 1.5)),
    ("CPU per call, start-up aside", "ms", "gemini", "episweep", ("at most", 1.5)),
    ("CPU per call, start-up aside", "ms", "route", "litellm", ("at most", 1.15)),
    ("CPU per call, start-up aside", "ms", "tools-inspect", "tools", ("at least", 15)),
    ("Start to first call", "first_call", "episweep", "inspect", ("at most", 1 / 3)),
]


def play(runner: Runner, episodes: int, peers: Path) -> Result:
    start_up, workload = [], runner.workload
    episodes, turns, concurrency = max(1, episodes // workload.divisor), workload.turns, workload.concurrency

    def note_start_up(cpu: float) -> None:
        if not start_up and (calls := server.ledger().calls) > min(episodes, concurrency):
            start_up.extend([cpu, calls])

    with harness.scratch() as folder, harness.fast_server() as server:
        if runner.script:
            command = [peers, HERE / "dialogue" / runner.script, server.root, episodes, turns, concurrency]
        else:
            sweep = [f"task.turns={turns}", f"seed=range({episodes})", f"concurrency={concurrency}", "out=run"]
            command = [runner.python, *EPISWEEP[1:], "run", *DIALOGUE, *sweep, *server.overrides(), *runner.overrides]
        # Inspect writes traces to the user's data folder, and Ray would join a cluster that the shell names.
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        usage = harness.measure(command, note_start_up, cwd=folder, env=environment | {"XDG_DATA_HOME": str(folder)})
        ledger = server.ledger()
    if ledger.calls != episodes * workload.calls:
        sys.exit(f"{runner.label} made {ledger.calls:,} calls instead of {episodes * workload.calls:,}.")
    request_kb, first_call = ledger.request_bytes / ledger.calls / 1000, ledger.first_at - usage.started_at
    return Result(
        ledger.calls, request_kb, usage.seconds, usage.cpu, first_call, usage.peak_mb, *start_up or (0, ledger.calls)
    )


def compare(names: list[str], episodes: int, slow_episodes: int, repeats: int, peers: Path) -> dict[str, Result]:
    """Medians. The runners take turns, so that a busy spell does not fall on one alone."""
    samples = defaultdict(list)
    for repeat in range(repeats):
        for name in names:
            runner = RUNNERS[name]
            harness.note(f"{runner.label} ({repeat + 1} of {repeats})")
            if not repeat:
                play(runner, 1, peers)  # fills the caches of bytecode and disk
            whole = play(runner, slow_episodes if runner.is_slow else episodes, peers)
            if whole.start_up_calls > 0.75 * whole.calls:
                sys.exit(f"{runner.label} was too quick to tell its calls from its start-up. Play more episodes.")
            samples[name].append(vars(whole))
    return {
        name: Result(**{field: median(sample[field] for sample in each) for field in each[0]})
        for name, each in samples.items()
    }


def print_results(results: dict[str, Result]) -> None:
    columns = {
        "calls": "{0.calls:,.0f}",
        "KB/request": "{0.request_kb:.1f}",
        "wall s": "{0.seconds:.1f}",
        "CPU s": "{0.cpu:.1f}",
        "start-up CPU s": "{0.start_up_cpu:.2f}",
        "ms/call": "{0.ms_in_all:.3f}",
        "start-up aside": "{0.ms:.3f}",
        "first call s": "{0.first_call:.2f}",
        "peak MB": "{0.peak_mb:,.0f}",
    }
    body = [[RUNNERS[name].label, *(form.format(each) for form in columns.values())] for name, each in results.items()]
    harness.print_table(["Runner", *columns], body)
    ratios = [
        Figure(
            f"{what}: {RUNNERS[over].label} / {RUNNERS[under].label}",
            getattr(results[over], figure) / getattr(results[under], figure),
            "{:.2f}",
            target,
        )
        for what, figure, over, under, target in TARGETS
        if over in results and under in results
    ]
    if ratios:
        harness.print_figures("Ratio", ratios)


def print_versions(python: Path | str, title: str, *packages: str) -> None:
    code = "import sys, importlib.metadata as m; print(*(f'{n} {m.version(n)}' for n in sys.argv[1:]), sep=', ')"
    print(f"{title}:", subprocess.check_output([python, "-c", code, *packages], text=True), end="")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--episodes", type=int, default=2000, help="of the dialogue; tool loops are a tenth (default: 2000)"
    )
    parser.add_argument("--slow-episodes", type=int, help="for Inspect and LiteLLM (default: a tenth)")
    parser.add_argument("--only", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--repeats", type=int, default=1, help="print the median of this many rounds")
    parser.add_argument("--peers", type=Path, default=harness.BUILD / "peers/bin/python", help="the peers' Python")
    parser.add_argument("--earlier", type=Path, help="the Python of an earlier Episweep, to measure in the same run")
    given = parser.parse_args()
    if given.earlier:
        RUNNERS["earlier"] = Runner("The earlier Episweep", python=str(given.earlier.absolute()))
        given.only.append("earlier")
    peers, slow_episodes = given.peers.absolute(), given.slow_episodes or max(1, given.episodes // 10)
    print_versions(sys.executable, "Episweep", "episweep", "aiohttp", "litellm", "ray")
    if any(RUNNERS[name].script for name in given.only):
        if not peers.exists():
            parser.error(f"{peers} does not exist. `make bench` makes it.")
        print_versions(
            peers, "Peers", "aiohttp", "litellm", *["inspect-ai"] * any("inspect" in name for name in given.only)
        )
    harness.print_machine()
    print_results(compare(given.only, given.episodes, slow_episodes, given.repeats, peers))


if __name__ == "__main__":
    main()
