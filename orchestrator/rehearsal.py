"""This module plays a task against placeholder replies, to count its calls and measure its prompts without a model.

Outside its steps a task must be fit to replay at any time, so this is safe as long as it ends at the first step.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from episweep.authoring.episode import Case, Episode
from episweep.authoring.reply import Message, Reply, Usage
from episweep.episode_usage import EpisodeUsage, RoleUsage
from episweep.providers.charges import LIMITS
from episweep.providers.codecs.parts import schema_of
from episweep.providers.endpoints import endpoint
from episweep.providers.traits import will_think
from episweep.storage import seeds
from episweep.storage.plan import Cell
from episweep.sweep.cells import ModelSpec, restore, spec_of
from episweep.sweep.project import Project
from episweep.worker import scripted

REPLY_TOKENS = (20, 800)
# A model that is known to think does so for this many times a placeholder's tokens.
_THOUGHT = 3
_EPISODES = 4
_TIMEOUT_SECONDS = 3.0


class _RehearsalOver(BaseException):
    """This ends a rehearsal. A task that catches `Exception` cannot go on."""


def cap_of(sampling: Mapping[str, Any]) -> int | None:
    return sampling.get("max_completion_tokens") or sampling.get("max_tokens")


def thinks(project: Project, name: str, model_spec: ModelSpec) -> bool:
    """Whether the model is known to spend tokens on thought."""
    if model_spec.id.startswith(scripted.PREFIX):
        return False
    return will_think(endpoint(model_spec.id, base_url=project.api(name).url).traits, model_spec.sampling)


def latency_of(output_tokens: float) -> float:
    """Typical of a hosted model."""
    return 0.4 + output_tokens / 80


def rehearse(project: Project, cell: Cell) -> list[list[EpisodeUsage]]:
    """A few episodes with short replies, and the same with long ones. Empty if the task cannot be rehearsed."""
    return _play_all([_RehearsalHost(project, cell, tokens) for tokens in REPLY_TOKENS])


def models_without_limit(project: Project, cell: Cell) -> set[str]:
    """The models that the task calls without an output limit, as far as a rehearsal gets."""
    _play_all([host := _RehearsalHost(project, cell, REPLY_TOKENS[0])])
    return host.without_limit


def _play_all(hosts: Sequence["_RehearsalHost"]) -> list[list[EpisodeUsage]]:
    groups: list[list[EpisodeUsage]] = []

    def work() -> None:
        # A placeholder is not what the task asked for, so its failure says nothing about a real run.
        with suppress(BaseException):
            groups.extend([asyncio.run(host.play()) for host in hosts])

    # The task may block or sleep, and what it prints must not mix with the plan.
    with redirect_stdout(sys.stderr):
        thread = threading.Thread(target=work, name="rehearsal", daemon=True)
        thread.start()
        thread.join(_TIMEOUT_SECONDS)
    for host in hosts:
        host.calls_left = 0
    return groups[:]


def _placeholder(schema: Mapping[str, Any], texts: Iterator[str]) -> Any:
    """A value that fits a schema without references. Its first text stands for the length of the whole reply."""
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if "anyOf" in schema:
        return _placeholder(schema["anyOf"][0], texts)
    match schema["type"]:
        case "object":
            return {name: _placeholder(inner, texts) for name, inner in schema["properties"].items()}
        case "array":
            return [_placeholder(schema["items"], texts) for _ in range(schema.get("minItems", 1))]
        case "string":
            return next(texts, "and")
        case "boolean":
            return False
    return schema.get("minimum", 1)


class _RehearsalHost:
    """This stands in for a worker."""

    def __init__(self, project: Project, cell: Cell, reply_tokens: int) -> None:
        self._project, self._cell, self._reply_tokens = project, cell, reply_tokens
        self._task, self._spec = project.tasks[cell.task], spec_of(cell)
        self.calls_left = _EPISODES * (project.operation.max_calls or self._task.max_calls)
        self.without_limit: set[str] = set()
        self._uses: dict[str, RoleUsage] = {}
        self._sample = EpisodeUsage(0, None, [])
        self._thinkers = {name for name, model_spec in self._spec.models.items() if thinks(project, name, model_spec)}

    async def play(self) -> list[EpisodeUsage]:
        project, cell, spec = self._project, self._cell, self._spec
        params = restore(self._task, cell, {root: Path(root) for root in spec.files})
        inputs = msgspec.msgpack.decode(project.blobs.read(spec.inputs)) if spec.inputs else {}
        cases = list(project.cases(cell).values())
        spread: list[Case | None] = [Case(*case) for case in cases[:: max(1, len(cases) // _EPISODES)]]
        samples = []
        for seed, case in islice(zip(cycle(seeds.each(cell.seeds or ((0, 1),))), cycle(spread or [None])), _EPISODES):
            self._uses, self._sample = {}, EpisodeUsage(seed, case.id if case else None, [])
            await self._task.play(params, Episode(cell.episode_id("", seed), seed, case, inputs, cell.roles, self))
            self._sample.uses += self._uses.values()
            samples.append(self._sample)
        return samples

    def channel(self, agent: str, role: str) -> "_RehearsalChannel":
        model = self._cell.roles.get(role, self._cell.model)
        return _RehearsalChannel(self, role, model, self._spec.models[model].sampling)

    async def answer(
        self, role: str, model: str, messages: Sequence[Message], sampling: Mapping[str, Any], defaults: frozenset[str]
    ) -> Reply:
        if self.calls_left <= 0:
            raise _RehearsalOver
        self.calls_left -= 1
        if not cap_of(sampling):
            self.without_limit.add(model)
        sample, id = self._sample, self._spec.models[model].id
        thought = _THOUGHT * self._reply_tokens if model in self._thinkers else 0
        calls: list[dict[str, Any]] = []
        if id.startswith(scripted.PREFIX):
            sent = {name: value for name, value in sampling.items() if value is not None}
            said = scripted.answer(self._task, id, messages, sent, str(self.calls_left))
            text, calls, latency = said.text or "", said.tool_calls or [], 0.0
        elif sampling.get("tools"):  # A placeholder would answer at once, where a model may go on for many turns.
            raise _RehearsalOver
        else:
            text = "and " * min(self._reply_tokens, cap_of(sampling) or self._reply_tokens)
            if schema := schema_of(sampling.get("response_format") or {}):
                text = msgspec.json.encode(_placeholder(schema, iter([text]))).decode()
            if (cap := cap_of(sampling)) and defaults.isdisjoint(LIMITS):  # only a default gets room on top
                thought = min(thought, cap - len(text) // 4)
            latency = latency_of(len(text) / 4 + thought)
        usage = Usage(sum(len(str(message.get("content") or "")) // 4 + 4 for message in messages), len(text) // 4)
        use = self._uses.setdefault(role, RoleUsage(role))
        use.calls, use.latency = use.calls + 1, use.latency + latency
        use.input = (use.input or 0) + (usage.input_tokens or 0)
        use.output = (use.output or 0) + (usage.output_tokens or 0) + thought
        depth, ends = sample.depth + 1, sample.seconds + latency
        # Calls that are asked together get to start before this one ends, and so count as one step in time.
        await asyncio.sleep(0)
        sample.depth, sample.seconds = max(sample.depth, depth), max(sample.seconds, ends)
        return Reply(text, "stop", usage, calls)

    def record(self, table: str, row: dict[str, Any]) -> None:
        """Nothing is kept."""

    def is_in_step(self) -> bool:
        return False

    async def step(self, *_: Any, **__: Any) -> NoReturn:
        raise _RehearsalOver

    async def tool(self, *_: Any, **__: Any) -> NoReturn:
        raise _RehearsalOver

    async def shared(self, key: Hashable, load: Callable[[], Any]) -> NoReturn:
        raise _RehearsalOver


@dataclass
class _RehearsalChannel:
    """This passes one agent's calls to the rehearsal's host."""

    host: _RehearsalHost
    role: str
    model: str
    sampling: Mapping[str, Any]
    changes: Mapping[str, Any] = field(default_factory=dict)

    async def call(self, messages: Sequence[Message], sampling: Mapping[str, Any], defaults: frozenset[str]) -> Reply:
        return await self.host.answer(self.role, self.model, messages, sampling, defaults)
