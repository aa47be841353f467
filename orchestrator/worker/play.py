"""One episode in progress: runs the task, with its steps and tables, and reports how it ended."""

import asyncio
import inspect
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import msgspec

from episweep.authoring.episode import Case, Episode
from episweep.errors import ContextOverflow, Refusal, Unscorable
from episweep.providers.wire import Answer
from episweep.storage.records import Ended, Stepped
from episweep.worker import values
from episweep.worker.equipment import Kit
from episweep.worker.line import AgentChannel
from episweep.worker.prompts import Prompts
from episweep.worker.protocol import Start
from episweep.worker.replay import Replay

if TYPE_CHECKING:
    from episweep.worker.worker import Worker

_CAUSES = {Refusal: "refusal", ContextOverflow: "context_overflow", Unscorable: "unscorable"}
_DIVERGED = (
    "The task no longer asks what it asked before. If it was edited, restore it or raise its version. "
    "If it uses clocks or randomness, use episode.step or episode.rng. To buy the new calls, add accept_changes=true."
)
_in_step = ContextVar("in_step", default=False)
_encode = msgspec.json.encode
# A step's argument that is no data, such as a model, counts by its type.
_encode_arguments = msgspec.json.Encoder(enc_hook=lambda value: type(value).__name__, order="deterministic").encode


class RunningEpisode:
    def __init__(self, worker: "Worker", start: Start) -> None:
        self.worker, self.id, self.offline = worker, start.episode, start.offline
        self.is_over = False
        self.prompts = Prompts()
        # For each model, whether every answer that the task took as plain text was empty and cut off.
        self.mute: dict[str, bool] = {}
        self.replay = Replay(start.recorded) if start.recorded else None
        self._repeats: dict[str, int] = {}
        self._tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._tasks = [worker.loop.create_task(self._run(start.cell, start.seed, start.case))]
        if self.replay:
            self._tasks.append(worker.loop.create_task(self._replay(self.replay)))

    async def _run(self, cell: str, seed: int, case: tuple[str, dict[str, Any]] | None) -> None:
        try:
            self.kit: Kit = self.worker.kit(cell)
            episode = Episode(self.id, seed, case and Case(*case), self.kit.inputs, self.kit.cell.roles, self)
            metrics = values.metrics(await self.kit.task.play(self.kit.params, episode))
            for model in (model for model, is_mute in self.mute.items() if is_mute):
                raise Unscorable(f"Every reply of {model} was empty and cut off. Raise sampling.max_tokens.")
        except GeneratorExit:
            raise
        except BaseException as error:
            if not self.is_over:
                self._end(self._failure(error))
        else:
            if self.replay and self.replay.unclaimed() and not self.offline:
                self.abort("diverged", _DIVERGED)
            self._end(Ended(self.id, time.time(), metrics, dict(self._tables)))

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
        hide = self.worker.hide_keys
        return Ended(self.id, time.time(), cause=cause, error=hide(line)[:2000], traceback=hide(details)[-20_000:])

    def abort(self, cause: str, error: str) -> None:
        """End the episode. Whatever the task does from now on has no effect."""
        self._end(Ended(self.id, time.time(), cause=cause, error=error))

    def _end(self, ended: Ended) -> None:
        if not self.is_over:
            self.is_over = True
            self.worker.end(ended)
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

    async def step(self, name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if _in_step.get():
            return await self._work(self._call(function, args))
        try:
            arguments = _encode_arguments(args)
        except (TypeError, ValueError, RecursionError):
            arguments = b""
        key = self.key(_encode(["step", name]) + arguments)
        recorded: asyncio.Future[Answer] = self.worker.loop.create_future()
        if self.is_over:
            await recorded
        if self.replay and self.replay.has(key):
            self.replay.claim(key, lambda answer: None if recorded.done() else recorded.set_result(answer))
            return msgspec.json.decode((await recorded).text or "")
        token = _in_step.set(True)
        try:
            result = _encode(values.plain(await self._work(self._call(function, args)))).decode()
        finally:
            _in_step.reset(token)
        # Reports keep their order, so this is in the journal before any call that depends on it is admitted.
        if not self.is_over:
            self.worker.post(Stepped(self.id, key, str(name), result))
        return msgspec.json.decode(result)

    async def _call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        result = await self.worker.loop.run_in_executor(self.worker.threads, function, *args)
        return await result if inspect.isawaitable(result) else result

    async def shared(self, key: Hashable, load: Callable[[], Any]) -> Any:
        return await self._work(self.worker.shared(key, load))

    async def _work(self, work: Awaitable[Any]) -> Any:
        if not (replay := self.replay):
            return await work
        replay.working += 1
        try:
            return await work
        finally:
            replay.working -= 1
