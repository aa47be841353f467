"""How a batch stands: for the terminal, and in `live.json` for other processes."""

import os
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from episweep.engine.coordinator import Coordinator
from episweep.engine.routes import Routes
from episweep.terminal import money, say

_WINDOW = 30
_LINE_EVERY = 10.0


class Gauge:
    """Rates are over the last half minute. Read it once a second, on the coordinator's thread."""

    def __init__(self, coordinator: Coordinator, routes: Routes) -> None:
        self._coordinator, self._routes = coordinator, routes
        self._began = time.monotonic()
        self._samples: deque[tuple[float, int, dict[str, list[float]]]] = deque(maxlen=_WINDOW)

    def read(self) -> dict[str, Any]:
        coordinator, now, pools = self._coordinator, time.monotonic(), self._routes.pools
        batch, purse = coordinator.batch, coordinator.purse
        self._samples.append((now, coordinator.calls.count, {name: p.quota.used[:] for name, p in pools.items()}))
        then, calls, used = self._samples[0]
        seconds = max(now - then, 1e-3)
        return {
            "pid": os.getpid(),
            **{name: getattr(batch, name) for name in ("planned", "scored", "failed")},
            "running": len(coordinator.plays),
            "in_flight": coordinator.calls.in_flight,
            "workers": len(coordinator.links),
            "calls_per_second": (coordinator.calls.count - calls) / seconds,
            "seconds_left": (batch.todo - batch.ended) * (now - self._began) / batch.ended if batch.ended else None,
            **{name: getattr(purse, name) for name in ("cost_usd", "unpriced_calls", "lost_calls")},
            "waiting_for": self._waiting_for(now),
            "stopped": " ".join(batch.reasons) or None,
            "quotas": [
                {"pool": name, "rpm": pool.quota.limits[0], "tpm": pool.quota.limits[1]}
                | {
                    f"used_{unit}": 60 * (pool.quota.used[at] - used.get(name, [0, 0])[at]) / seconds
                    for at, unit in enumerate(["rpm", "tpm"])
                }
                for name, pool in pools.items()
            ],
        }

    def _waiting_for(self, now: float) -> str | None:
        coordinator = self._coordinator
        calls = coordinator.calls
        if not coordinator.links:
            return None if coordinator.is_stopping else "workers"
        if calls.short_of_money:
            return "room in the budget"
        causes = [f"{pool.name}: {pool.quota.binding(pool.typical, now)}" for pool in calls.waiting]
        causes += [f"{route.name}: retries" for route in self._routes.by_key.values() if route.resting]
        causes += filter(None, [coordinator.batches.waiting_for()])
        if causes:
            return "; ".join(causes[:3])
        if len(coordinator.plays) >= coordinator.batch.scheduler.concurrency:
            return "replies, with every slot of `concurrency` in use"
        return "replies" if calls.in_flight else "the task's own work" if coordinator.plays else None


def publish(folder: Path, reading: dict[str, Any]) -> None:
    """A full disk loses only this reading."""
    with suppress(OSError):
        (draft := folder / "live.tmp").write_bytes(msgspec.json.encode(reading))
        draft.replace(folder / "live.json")


def line(reading: dict[str, Any]) -> str:
    left = reading["seconds_left"]
    parts = [
        f"{reading['scored']:,}/{reading['planned']:,} done",
        f"{reading['failed']:,} failed",
        f"{reading['running']:,} running",
        f"{reading['calls_per_second']:,.1f} calls/s",
        money(reading["cost_usd"], reading["unpriced_calls"], reading["lost_calls"]),
        "time left unknown"
        if left is None
        else f"{left // 3600:.0f}:{left // 60 % 60:02.0f}:{left % 60 // 1:02.0f} left",
    ]
    return ", ".join(parts)


class Display:
    """A live bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _LINE_EVERY / 2
        self._live: Any = None

    def show(self, reading: dict[str, Any] | None) -> None:
        if not reading:
            return
        waiting = f"Waiting for {reading['waiting_for']}" if reading["waiting_for"] else ""
        if sys.stderr.isatty() or self._live:
            self._draw(reading, waiting)
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + _LINE_EVERY
            say(f"{line(reading)}. {waiting}".rstrip())

    def _draw(self, reading: dict[str, Any], waiting: str) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        bar = ProgressBar(reading["planned"], reading["scored"] + reading["failed"], width=60)
        view = Group(bar, Text(), Text(line(reading)), Text(waiting, style="dim"))
        if not self._live:
            console = Console(stderr=True, markup=False, highlight=False, emoji=False)
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        with suppress(OSError):
            self._live.update(view, refresh=True)

    def close(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()
