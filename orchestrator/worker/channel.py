"""One agent's calls on the worker: each gets its key, and then its recorded answer or a place in the queue."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import msgspec

from episweep.authoring.reply import Message, Reply, Usage
from episweep.errors import ConfigError, ContextOverflow, Refusal
from episweep.providers.charges import LIMITS
from episweep.providers.wire import Answer
from episweep.storage.records import Asked
from episweep.storage.step_kinds import CALL
from episweep.sweep.blobs import canonical
from episweep.worker import values
from episweep.worker.inbox import Inbox
from episweep.worker.prompts import Prompts, Thought
from episweep.worker.protocol import route_key
from episweep.worker.replay import Claim, Replay
from episweep.worker.resources import LoadedCell, WorkerResources

_MAX_REQUEST_BYTES = 64 << 20
_encode = msgspec.json.encode


class CallingEpisode(Protocol):
    """What a channel needs of its episode. `mute` has each agent's empty, cut-off replies, or None once it spoke."""

    id: str
    is_over: bool
    inbox: Inbox
    cell: LoadedCell
    prompts: Prompts
    replay: Replay | None
    resources: WorkerResources
    loop: asyncio.AbstractEventLoop
    mute: dict[tuple[str, str], list["MuteReply"] | None]
    ask: Callable[[Asked, "Request"], None]

    def key(self, request: bytes) -> str: ...
    def is_in_step(self) -> bool: ...
    def is_running(self) -> bool: ...


class MuteReply(Reply):
    """An empty, cut-off reply. It notes whether the task has asked how it ended, and so knows that it is no answer."""

    is_understood = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("finish_reason", "reasoning"):
            object.__setattr__(self, "is_understood", True)
        return object.__getattribute__(self, name)


class Request:
    """A call between being asked and being released. `stream` says that an earlier attempt went silent."""

    __slots__ = ("answer", "channel", "future", "key", "messages", "on_cancel", "route", "sampling", "stream")

    def __init__(
        self, channel: "AgentChannel", key: str, sampling: Mapping[str, Any], future: "asyncio.Future[Reply]"
    ) -> None:
        self.channel, self.key, self.sampling, self.future = channel, key, sampling, future
        self.messages: Sequence[Message] = ()
        self.answer: Answer | None = None
        self.stream = False
        self.route = channel.route  # the key of its transport, which a grant can change to a replica's
        self.on_cancel: Callable[[Any], None] | None = None

    def deliver(self, answer: Answer) -> None:
        if self.future.done():
            return
        if self.on_cancel:
            self.future.remove_done_callback(self.on_cancel)
        if answer.cause:
            kind = Refusal if answer.cause == "refusal" else ContextOverflow
            self.future.set_exception(kind(answer.error or answer.text or answer.cause))
            return
        if answer.signed:
            thought = Thought(self.channel.speaker, answer.signed, answer.output_tokens or 0)
            self.channel.episode.prompts.thoughts[self.key] = thought
        cached = answer.cache_read_tokens, answer.cache_write_tokens
        usage = Usage(answer.input_tokens, answer.output_tokens, *cached, answer.reasoning_tokens)
        shown = answer.tool_calls or [], answer.reasoning, answer.logprobs
        fields = answer.text or "", answer.finish_reason, usage, *shown, answer.signed and self.key
        mute, speaker = self.channel.episode.mute, self.channel.speaker
        if (
            answer.finish_reason == "length"
            and answer.is_empty
            and (replies := mute.setdefault(speaker, [])) is not None
        ):
            replies.append(MuteReply(*fields))
            self.future.set_result(replies[-1])
        else:
            mute[speaker] = None
            self.future.set_result(Reply(*fields))


class AgentChannel:
    """One agent's channel to its model."""

    def __init__(self, episode: CallingEpisode, agent: str, role: str) -> None:
        cell, spec = episode.cell.stored, episode.cell.spec
        if not (isinstance(agent, str) and isinstance(role, str) and agent.isprintable() and role.isprintable()):
            raise TypeError(f"An agent's name and role must be printable text, not {agent!r:.80}.")
        if role not in cell.roles and not spec.has_model:
            raise ConfigError(f"No model plays '{role}'. Set model or roles.{role}.")
        self.episode, self.agent, self.role = episode, agent, role
        self.model = cell.roles.get(role, cell.model)
        self.speaker = agent, self.model
        self.id = spec.models[self.model].id
        self.route = route_key(self.model, self.id)
        self.sampling: Mapping[str, Any] = spec.models[self.model].sampling
        self.thread = f"{episode.id}/{agent}"
        endpoint = episode.resources.endpoints.get(self.route)
        self._refuses_blanks = bool(endpoint and endpoint.traits.family in ("anthropic", "gemini"))
        self._given: Mapping[str, Any] | None = None

    def _set_sampling(self, given: Mapping[str, Any], defaults: frozenset[str]) -> None:
        asked = values.plain({name: value for name, value in given.items() if value is not None})
        for name in asked.keys() & LIMITS:
            if type(asked[name]) is not int or asked[name] < 1:
                raise ValueError(f"max_tokens must be a whole number above 0, not {asked[name]!r:.80}.")
        # A task's own limit replaces the configuration's, under either name. The key leaves the configuration's out
        # even beside a mere default, since stored keys cannot change.
        configured = self.sampling.keys() & LIMITS
        replaced = configured if len(configured) == 1 and asked.keys() >= set(LIMITS) else set()
        keyed = {name: value for name, value in asked.items() if name not in replaced}
        self._sent = keyed if defaults.isdisjoint(LIMITS) else asked
        self._defaults = tuple(sorted(defaults & asked.keys()))
        # A schema's properties stay in their order, because the model writes its answer in that order.
        self._json = _encode(dict(sorted(canonical(self._sent).items()))).decode()
        self._prefix = _encode([self.agent, self.role, _encode(canonical(keyed), order="sorted").decode()])
        self._given = given

    def call(
        self, messages: Sequence[Message], sampling: Mapping[str, Any], defaults: frozenset[str]
    ) -> Awaitable[Reply]:
        episode = self.episode
        future: asyncio.Future[Reply] = episode.loop.create_future()
        if episode.is_over:
            return future
        if episode.is_in_step():
            raise RuntimeError("A step is not run again in a replay, so it cannot call a model. Call it outside.")
        if not messages or isinstance(messages, (str, dict)):
            raise TypeError("Give a list of messages, such as [{'role': 'user', 'content': 'Hello'}].")
        if sampling is not self._given:
            self._set_sampling(sampling, defaults)
        prompt, size, digests = episode.prompts.prompt(messages, self.speaker)
        if (size := size + len(self._prefix)) > _MAX_REQUEST_BYTES:
            raise ValueError(f"The request has {size >> 20} MB, and the limit is 64 MB. Send less.")
        key = episode.key(self._prefix + digests)
        request = Request(self, key, self._sent, future)
        if not (replay := episode.replay):
            self._ask(request, prompt, size, self._json, self._defaults)
            return future
        replay.has_outside_caller |= not episode.is_running()
        ask = partial(self._ask, request, prompt, size, self._json, self._defaults)
        detail = prompt, self._sent
        replay.claim(key, Claim(CALL, self.agent, future, lambda found: request.deliver(found.answer), ask, detail))
        return future

    def _ask(self, request: Request, prompt: list[int], size: int, sampling: str, defaults: tuple[str, ...]) -> None:
        episode, prompts = self.episode, self.episode.prompts
        if self._refuses_blanks:
            prompt = prompts.without_blanks(prompt)
        request.messages = list(map(prompts.messages.__getitem__, prompt))
        who, what = (self.agent, self.role, self.model, request.key), (prompts.take_fresh(), prompt, sampling, size)
        episode.ask(Asked(episode.id, 0, *who, *what, None, *prompts.attachments(prompt), defaults), request)
