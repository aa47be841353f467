"""Calls through a real transport, for tests that need no engine."""

from contextlib import asynccontextmanager

import uvloop

from episweep.providers.endpoints import endpoint
from episweep.providers.transports import open_transport

HELLO = [{"role": "user", "content": "Hello"}]


@asynccontextmanager
async def opened(url, model="openai/m", **settings):
    transport = await open_transport(endpoint(model, base_url=url, **settings))
    try:
        yield transport
    finally:
        await transport.close()


def ask(url, model="openai/m", messages=HELLO, sampling=None, **settings):
    """The answer to one request."""

    async def once():
        async with opened(url, model, **settings) as transport:
            return await transport.send(messages, sampling or {}, "thread")

    return uvloop.run(once())
