"""Gives an episode that starts again its recorded answers back, and notices if it asks for other things."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from episweep.providers.wire import Answer
from episweep.worker.protocol import Recorded

# How long a task may make a new request, and nothing else, while recorded answers go unclaimed.
_PATIENCE = 3.0
_TURNS = 30


class Replay:
    """Answers come back in the order in which they first came, so that concurrent branches interleave as before.

    New requests are `held` until every recorded answer is claimed: if one never is, buying more would be waste.
    """

    def __init__(self, recorded: Sequence[Recorded]) -> None:
        self.held: list[Callable[[], None]] = []
        self.working = 0
        self._left = {each.key: each for each in recorded}
        self._claims: dict[str, Callable[[Answer], None]] = {}
        self._stirred = asyncio.Event()

    def has(self, key: str) -> bool:
        return key in self._left

    def claim(self, key: str, deliver: Callable[[Answer], None]) -> None:
        self._claims[key] = deliver
        self._stirred.set()

    def hold(self, ask: Callable[[], None]) -> None:
        if self.unclaimed():
            self.held.append(ask)
            self._stirred.set()
        else:
            self._release()
            ask()

    def unclaimed(self) -> bool:
        """Whether a call that must be asked for again has not been. A step costs nothing to leave out."""
        return any(not each.optional and key not in self._claims for key, each in self._left.items())

    def _release(self) -> None:
        held, self.held = self.held, []
        for ask in held:
            ask()

    async def run(self) -> bool:
        """Deliver for as long as the task claims. False means that it has diverged."""
        progressed = time.monotonic()
        while self._left:
            first = next(iter(self._left))
            for _ in range(_TURNS):
                await asyncio.sleep(0)
                if first in self._claims:
                    break
            if key := next((key for key in self._left if key in self._claims), None):
                self._claims.pop(key)(self._left.pop(key).answer)
                progressed = time.monotonic()
                continue
            if not self.unclaimed():
                self._release()
            if self.working or not self.held:
                progressed = time.monotonic()
            elif time.monotonic() - progressed > _PATIENCE:
                return False
            self._stirred.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stirred.wait(), 0.5 if self.held else None)
            if len(self.held) <= 1 and not self._claims and self._stirred.is_set():
                progressed = time.monotonic()
        self._release()
        return True
