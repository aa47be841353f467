"""What a task sees while it plays: the episode, which hands out agents and records its own work."""

import random
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar, overload

from episweep.authoring.agent import Agent, Channel
from episweep.authoring.endpoint.address import Address
from episweep.authoring.toolbox import MAX_RESULT_CHARACTERS
from episweep.sandbox.box import Sandbox

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    """One problem instance. `data` is JSON-like, and its content enters the episode's id."""

    id: str
    data: Mapping[str, Any]


class Host(Protocol):
    """What an episode needs from the worker that plays it."""

    def channel(self, agent: str, role: str) -> Channel: ...
    def record(self, table: str, row: dict[str, Any]) -> None: ...
    def is_in_step(self) -> bool: ...
    async def shared(self, key: Hashable, load: Callable[[], Any]) -> Any: ...

    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kind: str = "step",
        timeout: float | None = None,
    ) -> Any:
        """Run a function once, and record its result. A `kind` other than "step" is Episweep's own work."""
        ...

    async def tool(
        self, agent: str, name: str, arguments: str, run: Callable[[], Any], render: Callable[[Any], Any], once: bool
    ) -> Any:
        """Run a tool, and record what `render` makes of its result. `arguments` is the JSON that the model wrote."""
        ...


class Episode:
    """One play of a task: its seed, its case, what the task's `inputs` loaded, and the way to its models."""

    def __init__(
        self, id: str, seed: int, case: Case | None, inputs: Mapping[str, Any], roles: Mapping[str, str], host: Host
    ) -> None:
        self.id = id
        self.seed = seed
        self.case = case
        self.inputs = inputs
        self.roles = roles
        self._host = host
        self._streams: dict[str, random.Random] = {}

    @cached_property
    def rng(self) -> random.Random:
        """A generator fixed by the seed alone, so that every model meets the same instances."""
        return random.Random(self.seed)

    def stream(self, name: str) -> random.Random:
        """A further generator, fixed by the seed and the name. The same name gives the same object."""
        if name not in self._streams:
            self._streams[name] = random.Random(f"{self.seed}/{name}")
        return self._streams[name]

    def agent(
        self,
        name: str,
        system: str | None = None,
        *,
        role: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        pinned: Mapping[str, Any] | None = None,
        max_tool_turns: int | None = None,
        max_tool_result: int = MAX_RESULT_CHARACTERS,
        **sampling: Any,
    ) -> Agent:
        """A new agent, played by the model of `role` (by default its name).

        `sampling` beats the configuration's, which beats `defaults`. A value of None is not sent.
        `pinned` holds defaults that only a null in the configuration beats. Defaults are fitted to the model.

        `tools=[function, ...]` are run by `reply`, for at most `max_tool_turns` turns each time. A result is cut to
        `max_tool_result` characters.
        """
        channel = self._host.channel(name, role or name)
        own = {**(defaults or {}), **(pinned or {})}

        def unpinned(configured: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in configured.items() if k not in sampling and (v is None or k not in (pinned or ()))}

        given, channel.changes = unpinned(channel.sampling) | sampling, unpinned(channel.changes)
        yielding = frozenset(own.keys() - given.keys() | channel.changes.keys())
        tool_loop = partial(self._host.tool, name), max_tool_turns, max_tool_result
        return Agent(name, channel, system, own | given, yielding, *tool_loop)

    def endpoint(self, name: str, *, role: str | None = None) -> AbstractAsyncContextManager[Address]:
        """An OpenAI-compatible address on loopback, at which other code can call as the agent `name`."""
        from episweep.authoring.endpoint.block import open_endpoint  # aiohttp is slow to import

        return open_endpoint(self, name, role)

    def record(self, table: str, /, **row: Any) -> None:
        """Add a row to a table of the task's own. It is stored when the episode ends, with `episode_id`."""
        self._host.record(table, row)

    @overload
    async def step(
        self, name: str, function: Callable[..., Awaitable[T]], /, *args: Any, timeout: float | None = None
    ) -> T: ...
    @overload
    async def step(self, name: str, function: Callable[..., T], /, *args: Any, timeout: float | None = None) -> T: ...
    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, timeout: float | None = None) -> Any:
        """Run blocking or unrepeatable work in a thread, and journal its result for replay.

        The result must be JSON-like, and comes back as JSON gives it: tuples as lists, keys as text.
        An async function is awaited on the event loop instead. An exception is recorded too, and so is the
        `TimeoutError` after `timeout` seconds. A replay skips the work, so it must not change the episode's state.
        """
        return await self._host.step(name, function, args, timeout=timeout)

    def sandbox(self, files: Mapping[str, str | bytes] | None = None, **limits: float) -> Sandbox:
        """A private folder in which to run commands, for `async with`. It starts with `files`, by their paths.

        The limits are `timeout`, `memory_mb`, `processes`, `output_mb`, `disk_mb` and `record_mb`.
        """
        return Sandbox(self._host, files or {}, limits)

    async def shared(self, key: Hashable, load: Callable[[], T]) -> T:
        """A heavy object that loads once for each worker and key, in a thread."""
        loaded: T = await self._host.shared(key, load)
        return loaded
