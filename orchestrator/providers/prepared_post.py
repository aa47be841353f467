"""Sends one POST again and again with a new body, over aiohttp's connections and through its parser.

A session builds each request anew from many objects, which takes a quarter of a call's CPU. This writes the request's
head once. It uses parts of aiohttp that are not documented, so a release that was not tried goes through the session.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

import aiohttp
from multidict import CIMultiDict
from yarl import URL

IS_TRIED = aiohttp.__version__.startswith(("3.12.", "3.13.", "3.14."))
# These change how a request is framed or sent, which is the session's business.
_FRAMING_HEADERS = ("Content-Length", "Transfer-Encoding", "Content-Encoding", "Expect", "Connection", "Cookie")


class BareResponse(NamedTuple):
    """The part of a `ClientResponse` that reading it needs."""

    status: int
    headers: Mapping[str, str]
    content: aiohttp.StreamReader
    release: Callable[[], None]
    close: Callable[[], None]


def can_prepare(url: URL, headers: Mapping[str, str]) -> bool:
    """Whether the request is an ordinary one. The session refuses a header with a line break, for one."""
    given = CIMultiDict(headers)
    is_plain = all(f"{name}{value}".isprintable() for name, value in given.items())
    has_login = url.raw_user is not None or url.raw_password is not None
    is_framed_by_caller = any(name in given for name in _FRAMING_HEADERS) or "Content-Type" not in given
    return IS_TRIED and url.scheme in ("http", "https") and is_plain and not (has_login or is_framed_by_caller)


class PreparedPost:
    """A request without its body. It sends what the `session` would, and raises the same errors."""

    def __init__(self, session: aiohttp.ClientSession, url: URL, headers: Mapping[str, str]) -> None:
        assert session.connector
        self.url, self.headers = url, CIMultiDict(headers)
        self._connector, self._timeout = session.connector, session.timeout
        merged = CIMultiDict(session.headers)
        merged.update(headers)
        self._request = aiohttp.ClientRequest("POST", url, headers=merged, loop=asyncio.get_running_loop())
        self._request.headers.popall("Content-Length", None)
        lines = "".join(f"{name}: {value}\r\n" for name, value in self._request.headers.items())
        self._head = f"POST {url.raw_path_qs} HTTP/1.1\r\n{lines}Content-Length: ".encode()

    async def send(self, body: bytes) -> BareResponse:
        try:
            connection = await self._connector.connect(self._request, [], self._timeout)
        except TimeoutError as error:
            raise aiohttp.ConnectionTimeoutError(f"Connection timeout to host {self.url.origin()}") from error
        try:
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None or transport.is_closing():
                raise aiohttp.ClientConnectionResetError("Cannot write to closing transport")
            protocol.set_response_params(read_until_eof=True)
            transport.writelines((b"%b%d\r\n\r\n" % (self._head, len(body)), body))
            message, content = await protocol.read()
            while 100 <= message.code < 200 and message.code != 101:  # such as "102 Processing"
                message, content = await protocol.read()
        except BaseException:
            connection.close()
            raise
        if not transport.is_closing() and transport.get_write_buffer_size():
            protocol.force_close()  # The server has answered without reading the whole body.
        return BareResponse(message.code, message.headers, content, connection.release, connection.close)
