"""A run in a bucket that is 30 ms away, beside the same run on the local disk. It needs SeaweedFS; see .ci/run."""

import os
import sys
import time
from importlib import import_module

from harness import DIALOGUE, HERE, fast_server, parser, print_table, scratch

import episweep

sys.path.append(str(HERE.parent / "tests"))
bucket = import_module("support.bucket")

LATENCY, DISTANCE, LEAST_SHARE = 2.0, 0.03, 0.85


def seconds(out: str, episodes: int, turns: int) -> float:
    with fast_server(LATENCY) as server:
        sweep = [*DIALOGUE, f"seed=range({episodes})", f"task.turns={turns}", *server.overrides()]
        began = time.monotonic()
        summary = episweep.run(*sweep, out=out)
    if summary.scored != episodes:
        raise SystemExit(f"The run did not finish: {summary}")
    return time.monotonic() - began


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--episodes", type=int, default=1000)
    arguments.add_argument("--turns", type=int, default=20)
    options = arguments.parse_args()
    with scratch() as folder, bucket.seaweedfs(folder) as store, bucket.Proxy(store, DISTANCE) as proxy:
        os.environ |= proxy.variables()
        local = seconds(str(folder / "run"), options.episodes, options.turns)
        remote = seconds(f"s3://{bucket.BUCKET}/run", options.episodes, options.turns)
    share, writes = local / remote, sum(each.method != "GET" for each in proxy.seen)
    rows = [
        ["On the disk", f"{local:.1f} s"],
        ["In the bucket", f"{remote:.1f} s"],
        ["Share of the disk's speed", f"{share:.1%}, target {LEAST_SHARE:.0%}"],
        ["Writes an hour", f"{3600 * writes / remote:,.0f}"],
        ["Reads and listings an hour", f"{3600 * (len(proxy.seen) - writes) / remote:,.0f}"],
    ]
    print_table([f"{options.episodes:,} episodes of {options.turns} calls of {LATENCY:g} s", ""], rows)
