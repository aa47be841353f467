"""An episode in a dry replay, which stores nothing, and notes how the present code treats the record."""

import json
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import msgspec

from episweep.authoring.episode import Case, Episode
from episweep.storage.records import Ended
from episweep.storage.step_kinds import STEP
from episweep.worker.channel import AgentChannel, Request
from episweep.worker.episode import RunningEpisode, WorkerServices
from episweep.worker.protocol import Recorded, Start
from episweep.worker.replay import Divergence


class Halt(Enum):
    """Why a replay could not go on."""

    REQUEST = auto()  # a request or a tool's result is not in the record
    STEP = auto()  # a step would have to run


class Skipped(NamedTuple):
    """A step or a `once` tool whose result the replay took from the record.

    `function` is None if it has arguments that are no plain data, which the record does not hold.
    """

    name: str
    function: object
    is_tool: bool


class DryEpisode(RunningEpisode):
    """`replies` are the recorded ones by key, with their origins. Once it has ended, it holds what the replay found.

    `unused` has the keys of the replies that it did not ask for, and `is_cut_short` says whether it had to ask for
    some of them. `other_baseline` names a scripted model that would now say something else.
    """

    def __init__(self, worker: WorkerServices, start: Start, replies: Mapping[str, Recorded]) -> None:
        self.replies = replies
        self.skipped: list[Skipped] = []
        self.unused: set[str] = set()
        self.is_cut_short = self.has_timers = self.has_read_its_id = False
        self.other_baseline: str | None = None
        self.halt: Halt | None = None
        super().__init__(worker, start)

    def _for_task(
        self, id: str, seed: int, case: Case | None, inputs: Mapping[str, Any], roles: Mapping[str, str]
    ) -> Episode:
        return _WatchedEpisode(id, seed, case, inputs, roles, self)

    def channel(self, agent: str, role: str) -> AgentChannel:
        return _CheckingChannel(self, agent, role)

    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kind: str = STEP,
        timeout: float | None = None,
    ) -> Any:
        if kind == STEP:
            self.skipped.append(Skipped(name, function if _is_data(args) else None, is_tool=False))
        return await super().step(name, function, args, kind, timeout)

    async def tool(
        self, agent: str, name: str, arguments: str, run: Callable[[], Any], render: Callable[[Any], Any], once: bool
    ) -> Any:
        if once:
            # A tool is bound to the model's arguments. Any others that it was given before are then among those.
            is_plain = isinstance(run, partial) and run.keywords.keys() <= _names_in(arguments) and not run.args
            self.skipped.append(Skipped(name, getattr(run, "func", None) if is_plain else None, is_tool=True))
        return await super().tool(agent, name, arguments, run, render, once)

    def halt_at_step(self, error: str) -> None:
        self.halt = self.halt or Halt.STEP
        super().halt_at_step(error)

    def _diverge(self, divergence: Divergence) -> None:
        self._take_stock()
        super()._diverge(divergence)

    def _end(self, ended: Ended) -> None:
        if not self.is_over:
            self._take_stock()
        if ended.cause == "diverged":
            self.halt = self.halt or Halt.REQUEST
        super()._end(ended)

    def _take_stock(self) -> None:
        self.has_timers = self._timers is not None
        if self.replay:
            self.unused, self.is_cut_short = self.replay.unused(), bool(self.replay.unclaimed())


class _WatchedEpisode(Episode):
    """Notes whether the task reads its id."""

    def __getattribute__(self, name: str) -> Any:
        if name == "id":
            object.__getattribute__(self, "_host").has_read_its_id = True
        return object.__getattribute__(self, name)


class _CheckingChannel(AgentChannel):
    """Asks a scripted model again for each of its recorded replies."""

    episode: DryEpisode

    def _deliver(
        self, request: Request, prompt: list[int], size: int, sampling: str, defaults: tuple[str, ...], found: Recorded
    ) -> None:
        episode = self.episode
        request.messages = list(map(episode.prompts.messages.__getitem__, prompt))
        # What a fork has copied may be another model's, or the user's own.
        is_its_own = not (episode.start.parent and found.is_reused)
        if is_its_own and not self._would_repeat(request, episode.replies[found.key]):
            episode.other_baseline = self.id
        super()._deliver(request, prompt, size, sampling, defaults, found)


def _is_data(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _names_in(arguments: str) -> set[str]:
    try:
        return set(msgspec.json.decode(arguments, type=dict[str, Any]))
    except ValueError:
        return set()
