"""Opens the transport that an endpoint names."""

import asyncio

from episweep.providers.wire import Endpoint, Transport


async def open_transport(endpoint: Endpoint) -> Transport:
    """A client for this event loop. The first LiteLLM one takes seconds, which count against no call."""
    if endpoint.transport == "native":
        from episweep.providers.native import NativeTransport

        return NativeTransport(endpoint)

    from episweep.providers.via_litellm import LiteLLMTransport, load

    transport = LiteLLMTransport(endpoint, await asyncio.to_thread(load))
    await transport.warm_up()
    return transport
