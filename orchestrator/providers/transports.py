"""This module opens the transport that an endpoint names."""

from episweep.providers.wire import Endpoint, Transport


async def open_transport(endpoint: Endpoint) -> Transport:
    """A client for this event loop. The first LiteLLM one takes seconds, which count against no call."""
    from episweep.providers.native import NativeTransport
    from episweep.providers.via_litellm import open_litellm

    return NativeTransport(endpoint) if endpoint.transport == "native" else await open_litellm(endpoint)
