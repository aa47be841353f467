"""Measures `episweep plan`: its time for a million episodes, and its ranges against a sweep that is then played."""

import json
import sys
from pathlib import Path

from harness import DIALOGUE, EPISWEEP, billing_server, measure, parser, scratch

RAMBLE = """
from episweep import task

@task
async def ramble(params, episode):
    agent = episode.agent("rambler")
    for _ in range(episode.rng.randint(1, 12)):
        await agent.reply("And then? " * episode.rng.randint(1, 50))
"""


def speed(folder: Path) -> None:
    sweep = [*DIALOGUE, "model=scripted/echo", "task.turns=range(1,11)", "sampling.top_p=range(0,1,0.1)"]
    sweep += [f"out='{folder}/large'", "seed=range(10000)"]
    for when in ("before any episode", "after a 5% pilot"):
        usage = measure([*EPISWEEP, "plan", *sweep, "--json"])
        found = json.loads(usage.output)
        print(f"{found['planned']:,} episodes in {len(found['cells'])} cells, {when}: ", end="")
        print(f"{usage.seconds:.1f} s, {usage.cpu:.1f} s of CPU", flush=True)
        if found["scored"] == 0:
            measure([*EPISWEEP, "run", *sweep, "seed=range(500)"])


def accuracy(folder: Path) -> None:
    (folder / "ramble.py").write_text(RAMBLE)
    with billing_server(latency=0.05) as server:
        sweep = [f"task='{folder}/ramble.py'", "model=openai/a,openai/b", "api.rpm=6000", *server.overrides()]
        sweep += [f"out='{folder}/small'", "seed=range(400)"]
        measure([*EPISWEEP, "run", *sweep, "seed=range(20)"])
        found = json.loads(measure([*EPISWEEP, "plan", *sweep, "--json"]).output)
        seconds = measure([*EPISWEEP, "run", *sweep]).seconds
        cost, hours = found["total_usd"], found["hours"]
        print(f"After a 5% pilot: ${cost['low']:.2f} to ${cost['high']:.2f}; billed ${server.ledger()['usd']:.2f}")
        print(f"{3600 * hours['low']:.0f} to {3600 * hours['high']:.0f} s, by {found['limit']}; took {seconds:.0f} s")


if __name__ == "__main__":
    parser(__doc__).parse_args(sys.argv[1:])
    with scratch() as folder:
        speed(folder)
        accuracy(folder)
