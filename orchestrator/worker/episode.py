"""One episode in progress: runs the task, with its steps and tables, and reports how it ended."""

import asyncio
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from episweep.authoring.episode import Case, Episode
from episweep.errors import ContextOverflow, Refusal, Unscorable
from episweep.providers.wire import Answer
from episweep.storage.records import Asked, Ended, Stepped
from episweep.worker import values
from episweep.worker.channel import AgentChannel, MuteReply, Request
from episweep.worker.prompts import Prompts
from episweep.worker.protocol import Muted, Report, Start, StepStarted
from episweep.worker.replay import Replay
from episweep.worker.resources import WorkerResources
from episweep.worker.steps import StepRunner
from episweep.worker.watchdog import EpisodeOverdue, Watchdog

_CAUSES = {
    Refusal: "refusal",
    ContextOverflow: "context_overflow",
    Unscorable: "unscorable",
    EpisodeOverdue: "episode_timeout",
}
_DIVERGED = (
    "The task no longer asks what it asked before. If it was edited, restore it or raise its version. "
    "If it uses clocks or randomness, use episode.step or episode.rng. To buy the new calls, add accept_changes=true."
)
_KILLED = (
    "The process died 3 times while this episode's code was running. Look for os._exit, a crash in a library or a lack "
    "of memory. To play it again, add accept_changes=true, or use engine=ray, where only a worker would die."
)
_OVERDUE = "Its code held the event loop for longer than episode_timeout. If meant, raise that."
_in_step = ContextVar("in_step", default=False)
_encode = msgspec.json.encode
# A step's argument that is no data, such as a model, counts by its type.
_encode_arguments = msgspec.json.Encoder(enc_hook=lambda value: type(value).__name__, order="deterministic").encode


class WorkerServices(NamedTuple):
    """What a worker lends to each of its episodes."""

    resources: WorkerResources
    steps: StepRunner
    watchdog: Watchdog
    ask: Callable[[Asked, Request], None]
    post: Callable[[Report], None]
    end: Callable[[Ended], None]


class RunningEpisode:
    """The host of one `Episode`. It starts to play at once."""

    def __init__(self, worker: WorkerServices, start: Start) -> None:
        self.id, self.offline, self.is_over = start.episode, start.offline, False
        self.resources, self.ask, self.loop = worker.resources, worker.ask, asyncio.get_running_loop()
        self.prompts = Prompts()
        self.mute: dict[tuple[str, str], list[MuteReply] | None] = {}
        self.replay = Replay(start.recorded) if start.recorded else None
        self._worker = worker
        self._repeats: dict[str, int] = {}
        self._tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._tasks = [worker.watchdog.follow(self.id, self._run(start.cell, start.seed, start.case))]
        if self.replay:
            self._tasks.append(self.loop.create_task(self._replay(self.replay)))

    async def _run(self, cell_id: str, seed: int, case: tuple[str, dict[str, Any]] | None) -> None:
        if self._worker.watchdog.crashes.is_killer(self.id):
            self.abort("killed_worker", _KILLED)
            return
        try:
            cell = self.cell = self.resources.cell(cell_id)
            episode = Episode(self.id, seed, case and Case(*case), cell.inputs, cell.stored.roles, self)
            metrics = values.metrics(await cell.task.play(cell.params, episode))
            self._check_that_all_spoke()
        except GeneratorExit:
            raise
        except BaseException as error:
            if not self.is_over:
                self._end(self._failure(error))
        else:
            if self.replay and self.replay.unclaimed() and not self.offline:
                self.abort("diverged", _DIVERGED)
            self._end(Ended(self.id, time.time(), metrics, dict(self._tables)))

    def _check_that_all_spoke(self) -> None:
        """A task that never asked whether its replies were cut off has scored an agent that did not get to speak."""
        for (agent, model), replies in self.mute.items():
            if replies and not any(reply.is_understood for reply in replies):
                raise Unscorable(
                    f"Every reply of {model} as '{agent}' was empty and cut off. Raise sampling.max_tokens."
                )

    async def _replay(self, replay: Replay) -> None:
        if await replay.run():
            self.replay = None
        else:
            self.abort("diverged", _DIVERGED)

    def _failure(self, error: BaseException) -> Ended:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        details = "".join(traceback.format_exception(type(error), error, frames))
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "exception")
        line = "".join(traceback.format_exception_only(error)).strip().removeprefix("episweep.errors.")
        line, hide = _OVERDUE if cause == "episode_timeout" else line, self.resources.hide_keys
        return Ended(self.id, time.time(), cause=cause, error=hide(line)[:2000], traceback=hide(details)[-20_000:])

    def abort(self, cause: str, error: str) -> None:
        """End the episode. Whatever the task does from now on has no effect."""
        self._end(Ended(self.id, time.time(), cause=cause, error=error))

    def _end(self, ended: Ended) -> None:
        if not self.is_over:
            self.is_over = True
            if model := next((model for (_, model), replies in self.mute.items() if replies), None):
                self._worker.post(Muted(self.id, model))
            self._worker.end(ended)
            for task in self._tasks:
                if task is not asyncio.current_task():
                    task.cancel()
            self._tasks = []

    def key(self, request: bytes) -> str:
        """Taken before any await, so that identical requests are numbered as the task made them."""
        digest = sha256(request).hexdigest()[:16]
        self._repeats[digest] = count = self._repeats.get(digest, -1) + 1
        return f"{digest}.{count}" if count else digest

    def is_in_step(self) -> bool:
        return _in_step.get()

    def channel(self, agent: str, role: str) -> AgentChannel:
        return AgentChannel(self, agent, role)

    def record(self, table: str, row: dict[str, Any]) -> None:
        if not self.is_over:
            row = values.row(table, row)
            self._tables[table].append(row)

    async def step(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kind: str = "step") -> Any:
        if _in_step.get():
            return await self._work(self._worker.steps.run(self.id, function, args))
        try:
            arguments = _encode_arguments(args)
        except (TypeError, ValueError, RecursionError):
            arguments = b""
        key = self.key(_encode(["step", name]) + arguments)
        recorded: asyncio.Future[Answer] = self.loop.create_future()
        if self.is_over:
            await recorded
        if self.replay and self.replay.has(key):
            self.replay.claim(key, lambda answer: None if recorded.done() else recorded.set_result(answer))
            return msgspec.json.decode((await recorded).text or "")
        self._worker.post(StepStarted(self.id, values.text(str(name))))
        token = _in_step.set(True)
        try:
            returned = await self._work(self._worker.steps.run(f"{self.id} {key}", function, args))
            result = _encode(values.plain(returned)).decode()
        finally:
            _in_step.reset(token)
        # Reports keep their order, so this is in the journal before any call that depends on it is admitted.
        if not self.is_over:
            self._worker.post(Stepped(self.id, key, str(name), result))
        return msgspec.json.decode(result)

    async def tool(
        self, agent: str, name: str, arguments: str, run: Callable[[], Any], render: Callable[[Any], Any], once: bool
    ) -> Any:
        async def rendered(*_: Any) -> Any:
            return render(await self._work(self._worker.steps.run(self.id, run, ())))

        return await (self.step(name, rendered, (agent, arguments)) if once else rendered())

    async def shared(self, key: Hashable, load: Callable[[], Any]) -> Any:
        return await self._work(self._worker.steps.shared(f"{self.id} shared", key, load))

    async def _work(self, work: Awaitable[Any]) -> Any:
        if not (replay := self.replay):
            return await work
        replay.working += 1
        try:
            return await work
        finally:
            replay.working -= 1
