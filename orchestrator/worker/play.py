"""One episode in progress: turns what the task does into reports, and answers back into replies."""

import asyncio
import inspect
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import msgspec

from episweep.authoring.episode import Case, Episode
from episweep.authoring.reply import Message, Reply, Usage
from episweep.errors import ConfigError, ContextOverflow, Refusal, Unscorable
from episweep.providers.wire import Answer
from episweep.storage.records import Asked, Ended, Stepped
from episweep.sweep.blobs import canonical
from episweep.worker import values
from episweep.worker.equipment import Kit
from episweep.worker.prompts import Prompts
from episweep.worker.protocol import Start, route_key
from episweep.worker.replay import Replay

if TYPE_CHECKING:
    from episweep.worker.worker import Worker

_CAUSES = {Refusal: "refusal", ContextOverflow: "context_overflow", Unscorable: "unscorable"}
_DIVERGED = (
    "The task no longer asks what it asked before. If it was edited, restore it or raise its version. "
    "If it uses clocks or randomness, use episode.step or episode.rng. To buy the new calls, add accept_changes=true."
)
_MAX_REQUEST_BYTES = 64 << 20
_in_step = ContextVar("in_step", default=False)
_encode = msgspec.json.encode
# A step's argument that is no data, such as a model, counts by its type.
_encode_arguments = msgspec.json.Encoder(enc_hook=lambda value: type(value).__name__, order="deterministic").encode


class Request:
    """A call between being asked and being released."""

    __slots__ = ("answer", "channel", "future", "key", "messages", "sampling")

    def __init__(self, channel: "Line", key: str, sampling: Mapping[str, Any], future: "asyncio.Future[Reply]") -> None:
        self.channel, self.key, self.sampling, self.future = channel, key, sampling, future
        self.messages: Sequence[Message] = ()
        self.answer: Answer | None = None

    def deliver(self, answer: Answer) -> None:
        if self.future.done():
            return
        if answer.cause:
            kind = Refusal if answer.cause == "refusal" else ContextOverflow
            self.future.set_exception(kind(answer.error or answer.text or answer.cause))
        else:
            cached = answer.cache_read_tokens, answer.cache_write_tokens
            usage = Usage(answer.input_tokens, answer.output_tokens, *cached, answer.reasoning_tokens)
            self.future.set_result(
                Reply(answer.text or "", answer.finish_reason, usage, answer.tool_calls or [], answer.reasoning)
            )


class Line:
    """One agent's channel to its model."""

    def __init__(self, play: "Play", agent: str, role: str) -> None:
        cell, recipe = play.kit.cell, play.kit.recipe
        if not (isinstance(agent, str) and isinstance(role, str) and agent.isprintable() and role.isprintable()):
            raise TypeError(f"An agent's name and role must be printable text, not {agent!r:.80}.")
        if role not in cell.roles and not recipe.has_model:
            raise ConfigError(f"No model plays '{role}'. Set model or roles.{role}.")
        self.play, self.agent, self.role = play, agent, role
        self.model = cell.roles.get(role, cell.model)
        self.id = recipe.players[self.model].id
        self.route = route_key(self.model, self.id)
        self.sampling: Mapping[str, Any] = recipe.players[self.model].sampling
        self.thread = f"{play.id}/{agent}"
        self._given: Mapping[str, Any] | None = None

    def _settle(self, given: Mapping[str, Any]) -> None:
        sent = {name: value for name, value in given.items() if value is not None}
        # A task's own limit replaces the configuration's, under either name.
        for name, other in [("max_tokens", "max_completion_tokens"), ("max_completion_tokens", "max_tokens")]:
            if name in sent and other in sent and name in self.sampling and other not in self.sampling:
                del sent[name]
        self._sent = values.plain(sent)
        self._json = msgspec.json.encode(canonical(self._sent), order="sorted").decode()
        caps = [self._sent[name] for name in ("max_tokens", "max_completion_tokens") if name in sent]
        if not all(type(cap) is int and cap > 0 for cap in caps):
            raise ValueError(f"max_tokens must be a whole number above 0, not {caps[0]!r:.80}.")
        self._cap = max(caps, default=None)
        self._prefix = _encode([self.agent, self.role, self._json])
        self._given = given

    def call(
        self, messages: Sequence[Message], sampling: Mapping[str, Any], defaults: frozenset[str]
    ) -> Awaitable[Reply]:
        play = self.play
        future: asyncio.Future[Reply] = play.worker.loop.create_future()
        if play.is_over:
            return future
        if _in_step.get():
            raise RuntimeError("A step is not run again in a replay, so it cannot call a model. Call it outside.")
        if not messages or isinstance(messages, (str, dict)):
            raise TypeError("Give a list of messages, such as [{'role': 'user', 'content': 'Hello'}].")
        if sampling is not self._given:
            self._settle(sampling)
        prompt = (prompts := play.prompts).places(messages)
        if (size := sum(map(prompts.sizes.__getitem__, prompt), len(self._prefix))) > _MAX_REQUEST_BYTES:
            raise ValueError(f"The request has {size >> 20} MB, and the limit is 64 MB. Send less.")
        key = play.key(self._prefix + b"".join(map(prompts.digests.__getitem__, prompt)))
        request = Request(self, key, self._sent, future)
        if play.replay and play.replay.has(key):
            play.replay.claim(key, request.deliver)
        elif play.offline:
            play.abort("diverged", "It now sends a prompt that has no recorded reply.")
        else:
            fresh, rich = prompts.take_fresh(), prompts.is_rich(prompt)
            request.messages = list(map(prompts.messages.__getitem__, prompt))
            who = (self.agent, self.role, self.model, key)
            asked = Asked(play.id, 0, *who, fresh, prompt, self._json, size, self._cap, rich)
            if play.replay:
                play.replay.hold(partial(play.worker.ask, asked, request))
            else:
                play.worker.ask(asked, request)
        return future

    def took_text(self, reply: Reply) -> None:
        is_mute = reply.truncated and not (reply.text.strip() or reply.tool_calls)
        self.play.mute[self.model] = is_mute and self.play.mute.get(self.model, True)


class Play:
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

    def channel(self, agent: str, role: str) -> Line:
        return Line(self, agent, role)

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
