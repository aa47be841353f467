"""What prompt caching, batch APIs and all savings over one whole study save, by the bill of a stand-in provider.

Each sweep runs with the saving off and on. The server charges a tenth for a cache read, a quarter extra for one of
Anthropic's writes, and half in a batch; it caches prefixes of 1,024 tokens or more.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from harness import HERE, billing_server, parser, print_table, scratch

import episweep
from episweep.session import rescore

DIALOGUE = f"task='{HERE}/dialogue/with_episweep.py'"
# Replies of about 300 tokens.
REPLIES = {"replies": "deterministic", "words": 190, "output_tokens": 300}
RATES = "0.05,0.2,0.5,0.9"
# With this many seeds, any rate is known to within 0.05.
HALF_WIDTH, ENOUGH_SEEDS = 0.05, 385
SCORING_EDIT = [("len(answer)", "len(answer.split())")]
PROMPT_EDIT = [("Is there anything else?", "What would you add?"), ("version=1", "version=2")]
QUESTION = {"polite": {"ask": "Was the guest polite?", "answer": "yes_no"}}


def bill(model: str, episodes: int, calls: int, *settings: str, **server_settings: Any) -> dict[str, float]:
    with scratch() as folder, billing_server(**REPLIES | server_settings) as server:
        sweep = [DIALOGUE, f"model={model}", f"seed=range({episodes})", f"task.turns={calls}", "api.rpm=1e6"]
        summary = episweep.run(*sweep, *settings, *server.overrides(), f"out='{folder}/run'")
        ledger = server.ledger()
    if summary.scored != episodes or abs(summary.cost_usd - ledger["usd"]) > 1e-9:
        raise SystemExit(f"The run disagrees with the server's bill: {summary}, {ledger}")
    return ledger


def caching(episodes: int) -> None:
    body = []
    for calls, concurrency in [(40, episodes), (20, episodes), (6, episodes), (8, episodes), (8, 2)]:
        settings = "anthropic/m", episodes, calls, f"concurrency={concurrency}"
        off, on = (bill(*settings, f"api.cache={switch}", cache=True) for switch in ("false", "true"))
        read, change = on["cache_read_tokens"] / on["input_tokens"], on["input_usd"] / off["input_usd"] - 1
        costs = (f"${each['input_usd']:.4f}" for each in (off, on))
        body.append([f"{calls} calls, {concurrency} at a time", *costs, f"{read:.0%}", f"{change:+.1%}"])
    print_table([f"Caching, {episodes} episodes", "input cost off", "on", "read from cache", "change"], body)


def batches(episodes: int, calls: int) -> None:
    body = []
    for model in ("openai/m", "anthropic/m"):
        off = bill(model, episodes, calls)
        for name, faults in {"": {}, ", a tenth unserved": {"batch_errors": 0.05, "batch_expired": 0.05}}.items():
            on = bill(model, episodes, calls, "api.batch=true", **faults)
            costs = (f"${each['usd']:.4f}" for each in (off, on))
            body.append([model + name, *costs, str(on["batches"]), f"{on['usd'] / off['usd'] - 1:+.1%}"])
    print_table([f"Batches, {episodes} episodes of {calls} calls", "cost off", "on", "rounds", "change"], body)


class Study:
    """One study's task file and runs. Each way of playing it yields the name of each stage that it has finished."""

    def __init__(self, folder: Path, settings: list[str], pilot_seeds: int, size: float) -> None:
        self.folder, self.file = folder, folder / "study.py"
        self.file.write_text((HERE / "dialogue/study.py").read_text())
        self.api = ["api.rpm=1e6", *settings]
        self.sweep = [f"task='{self.file}'", "model=anthropic/m", f"task.rate={RATES}", *self.api]
        self.pilot, self.most_seeds = f"seed=range({pilot_seeds})", f"seed=range({round(ENOUGH_SEEDS * size)})"

    def edit(self, changes: list[tuple[str, str]]) -> None:
        for old, new in changes:
            self.file.write_text(self.file.read_text().replace(old, new))

    def play(self, run: str, *settings: str) -> None:
        if (summary := episweep.run(*self.sweep, *settings, out=self.folder / run)).exit_code:
            raise SystemExit(f"A stage did not finish: {summary}")

    def judge(self, run: str, model: str) -> None:
        if (summary := episweep.judge(self.folder / run, QUESTION, f"model={model}", *self.api)).exit_code:
            raise SystemExit(f"A judge did not finish: {summary}")

    def in_full(self) -> Iterator[str]:
        """As with a script: each edit plays the pilot again, and each judge is part of a run of its own."""
        self.play("pilot", self.pilot)
        yield "Pilot"
        self.edit(SCORING_EDIT)
        self.play("rescored", self.pilot)
        yield "An edit to the scoring"
        self.edit(PROMPT_EDIT)
        self.play("reworded", self.pilot)
        yield "An edit to the last prompt"
        self.play("real", self.most_seeds)
        self.judge("real", "anthropic/first-judge")
        yield "The real run, with a judge"
        self.play("again", self.most_seeds)
        self.judge("again", "anthropic/second-judge")
        yield "A second judge"

    def with_savings(self) -> Iterator[str]:
        self.play("pilot", self.pilot)
        yield "Pilot"
        self.edit(SCORING_EDIT)
        rescore(self.folder / "pilot")
        yield "An edit to the scoring"
        self.edit(PROMPT_EDIT)
        self.play("pilot", self.pilot, "reuse=true")
        yield "An edit to the last prompt"
        precision = "precision.metric=hired", f"precision.half_width={HALF_WIDTH}"
        self.play("real", self.most_seeds, *precision, f"reuse='{self.folder}/pilot'")
        self.judge("real", "anthropic/first-judge")
        yield "The real run, with a judge"
        self.judge("real", "anthropic/second-judge")
        yield "A second judge"


def whole_study(pilot_seeds: int, size: float) -> None:
    ways = {
        "in full": (Study.in_full, "api.cache=false"),
        "saving, not cached": (Study.with_savings, "api.cache=false"),
        "saving, cached": (Study.with_savings, "api.cache=true"),
        "saving, batched": (Study.with_savings, "api.batch=true"),
    }
    bills: dict[str, list[float]] = {}
    replies = {"replies": lambda body: "Yes" if "judge" in body["model"] else None, "cache": True}
    for way, setting in ways.values():
        with scratch() as folder, billing_server(**REPLIES | replies) as server:
            before = 0.0
            for stage in way(Study(folder, [setting, *server.overrides()], pilot_seeds, size)):
                bills.setdefault(stage, []).append((total := server.ledger()["usd"]) - before)
                before = total
            with closing(episweep.connect(folder)) as db:
                [(recorded,)] = db.sql("SELECT sum(cost_usd) FROM calls").fetchall()
            if abs(recorded - total) > 1e-6:
                raise SystemExit(f"The runs record ${recorded}, and the server has billed ${total}.")
    totals = [sum(column) for column in zip(*bills.values(), strict=True)]
    body = [[stage, *(f"${usd:.2f}" for usd in row)] for stage, row in (bills | {"The whole study": totals}).items()]
    print_table(
        ["One study", *ways], [*body, ["Share of the full bill", *(f"{usd / totals[0]:.1%}" for usd in totals)]]
    )


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--episodes", type=int, default=20)
    arguments.add_argument("--size", type=float, default=1, help="the share of the study's seeds to play")
    arguments.add_argument("--only", nargs="+", choices=(parts := ["caching", "batches", "study"]), default=parts)
    options = arguments.parse_args()
    if "caching" in options.only:
        caching(options.episodes)
    if "batches" in options.only:
        batches(5 * options.episodes, calls=6)
    if "study" in options.only:
        whole_study(max(1, round(options.episodes * options.size)), options.size)
