"""An episode in a dry replay, which stores nothing, and notes how the present code treats the record."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from episweep.storage.records import Ended
from episweep.storage.step_kinds import STEP
from episweep.worker.episode import RunningEpisode, WorkerServices
from episweep.worker.protocol import Start
from episweep.worker.replay import Divergence


class Halt(Enum):
    """Why a replay could not go on."""

    REQUEST = auto()  # a request or a tool's result is not in the record
    STEP = auto()  # a step would have to run


class DryEpisode(RunningEpisode):
    """`skipped` has the steps and `once` tools that it came to: each name, with the function and its arguments.

    Once it has ended, `unused` has the keys of the recorded replies that it did not ask for, and `is_cut_short` says
    whether it had to ask for some of them.
    """

    def __init__(self, worker: WorkerServices, start: Start) -> None:
        self.skipped: dict[tuple[str, object], tuple[Any, ...]] = {}
        self.unused: set[str] = set()
        self.is_cut_short = False
        self.halt: Halt | None = None
        super().__init__(worker, start)

    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kind: str = STEP,
        timeout: float | None = None,
    ) -> Any:
        if kind == STEP:
            self.skipped[name, getattr(function, "__qualname__", None)] = function, *args
        return await super().step(name, function, args, kind, timeout)

    async def tool(
        self, agent: str, name: str, arguments: str, run: Callable[[], Any], render: Callable[[Any], Any], once: bool
    ) -> Any:
        if once:
            self.skipped[name, None] = (run,)
        return await super().tool(agent, name, arguments, run, render, once)

    def halt_at_step(self, error: str) -> None:
        self.halt = self.halt or Halt.STEP
        super().halt_at_step(error)

    def _diverge(self, divergence: Divergence) -> None:
        self._note_unused()
        super()._diverge(divergence)

    def _end(self, ended: Ended) -> None:
        if not self.is_over:
            self._note_unused()
        if ended.cause == "diverged":
            self.halt = self.halt or Halt.REQUEST
        super()._end(ended)

    def _note_unused(self) -> None:
        if self.replay:
            self.unused, self.is_cut_short = self.replay.unused(), bool(self.replay.unclaimed())
