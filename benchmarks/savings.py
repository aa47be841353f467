"""What prompt caching and batch APIs save, by the bill of a stand-in provider.

Each sweep runs with the saving off and on. The server charges a tenth for a cache read, a quarter extra for one of
Anthropic's writes, and half in a batch; it caches prefixes of 1,024 tokens or more.
"""

from typing import Any

from harness import HERE, billing_server, parser, print_table, scratch

import episweep

DIALOGUE = f"task='{HERE}/dialogue/with_episweep.py'"
# Replies of about 300 tokens.
REPLIES = {"replies": "deterministic", "words": 190, "output_tokens": 300}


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


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--episodes", type=int, default=20)
    episodes = arguments.parse_args().episodes
    caching(episodes)
    batches(5 * episodes, calls=6)
