"""The life of one `async with episode.endpoint(...)` block."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from episweep.authoring.agent import Agent
from episweep.authoring.endpoint.address import Address
from episweep.authoring.endpoint.memory import AgentMemory
from episweep.authoring.endpoint.relay import Relay
from episweep.authoring.endpoint.server import EndpointServer
from episweep.authoring.endpoint.wire import Json
from episweep.authoring.executor import DaemonExecutor
from episweep.authoring.reply import Reply

# Without these a request would ask another question, so the sweep's sampling does not replace them.
_QUESTION = ("tools", "tool_choice", "response_format")
_MAX_THREADS = 100_000
_UNUSED = (
    "The endpoint got no call, so the model never spoke. Give the client this episode's api.base_url and api.key "
    "directly, and not through a global or the environment, which all episodes of a worker share."
)


class OpeningEpisode(Protocol):
    """What an endpoint needs of its `Episode`."""

    def agent(self, name: str, *, role: str | None, defaults: Json | None = None) -> Agent: ...
    async def shared(self, key: Hashable, load: Callable[[], Any]) -> Any: ...
    async def step(self, name: str, function: Callable[..., Any], /) -> Any: ...


@dataclass
class _EpisodeEndpoints:
    """What the endpoints of one episode share. A history may pass from one block to a later one of the same agent."""

    memories: dict[str, AgentMemory] = field(default_factory=dict)
    open: int = 0
    were_called: bool = False


_episodes: WeakKeyDictionary[OpeningEpisode, _EpisodeEndpoints] = WeakKeyDictionary()
_keepers: dict[EndpointServer, asyncio.Task[None]] = {}


@asynccontextmanager
async def open_endpoint(episode: OpeningEpisode, name: str, role: str | None) -> AsyncIterator[Address]:
    model = episode.agent(name, role=role).model
    server = await _server(episode)
    endpoints = _episodes.setdefault(episode, _EpisodeEndpoints())
    memory = endpoints.memories.setdefault(name, AgentMemory(name))
    address = Address(server.base_url)
    relay = Relay(model, partial(_complete, episode, name, role), memory, episode.step.__code__)
    server.relays[address.key] = relay
    endpoints.open += 1
    try:
        async with relay.alarm:
            yield address
    except Exception as raised:
        if error := relay.verdict(raised):
            raise error from error.__cause__
        raise
    except asyncio.CancelledError:
        relay.cancel_calls()
        raise
    finally:
        del server.relays[address.key]
        relay.close()
        endpoints.open -= 1
        endpoints.were_called |= bool(relay.calls)
    if error := relay.verdict(None):
        raise error
    if not (endpoints.were_called or endpoints.open):
        raise RuntimeError(_UNUSED)


async def _complete(episode: OpeningEpisode, name: str, role: str | None, messages: list[Json], asked: Json) -> Reply:
    """A client's sampling counts as the task's defaults: it is fitted to the model, and the sweep's own beats it."""
    defaults = {key: value for key, value in asked.items() if key not in _QUESTION}
    question = {key: value for key, value in asked.items() if key in _QUESTION}
    return await episode.agent(name, role=role, defaults=defaults).complete(messages, **question)


async def _server(episode: OpeningEpisode) -> EndpointServer:
    """The worker's server, which its first endpoint starts."""
    server: EndpointServer = await episode.shared(EndpointServer, EndpointServer)
    if server not in _keepers:
        # Blocking clients wait in the default pool. If they could fill it, their own batch could never be sent.
        asyncio.get_running_loop().set_default_executor(DaemonExecutor(_MAX_THREADS))
        # Not `create_task`, which would count the task as this episode's.
        keeper = _keepers[server] = asyncio.Task(_wait_for_ever(), context=contextvars.Context())
        keeper.add_done_callback(lambda _: _close(server))
    return server


async def _wait_for_ever() -> None:
    """A worker's loop cancels the tasks that are left when it ends."""
    await asyncio.Event().wait()


def _close(server: EndpointServer) -> None:
    del _keepers[server]
    server.close()
