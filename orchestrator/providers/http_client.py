"""This module sends the HTTP requests of both transports. Each ends in a whole response or a named failure."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import certifi
from yarl import URL

from episweep.providers.deadlines import Deadlines
from episweep.providers.prepared_post import BareResponse, PreparedPost, can_prepare
from episweep.providers.wire import Answer
from episweep.version import __version__

LARGEST_REPLY = 32 * 2**20
# A stream wraps every token in a few hundred bytes.
LARGEST_STREAM = 256 * 2**20
# Routers forget a connection that is silent for a few minutes, and a model can think for longer. In seconds and tries;
# macOS has the first under the second name.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class NoResponse(Exception):
    """No whole response came."""

    def __init__(self, cause: str, error: str) -> None:
        super().__init__(error)
        self.answer = Answer(cause, error)


@cache
def _certificates(bundle: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # python.org's builds for macOS come with none
    if bundle and Path(bundle).exists():  # it is the driver's path, which another node may lack
        context.load_verify_locations(**{"capath" if Path(bundle).is_dir() else "cafile": bundle})
    return context


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


class HttpClient:
    """This sends requests over its connections to one origin.

    Proxy variables are read once, since aiohttp would read them for each request.
    """

    def __init__(self, url: URL, timeout: float, ca_bundle: str | None = None) -> None:
        self._timeout, self._origin, secure = timeout, url.origin(), url.scheme == "https"
        self._deadlines = Deadlines(timeout)
        self._post: PreparedPost | None = None
        proxies = {} if proxy_bypass(url.host_port_subcomponent or "") else getproxies()
        proxy = proxies.get(url.scheme) or proxies.get("all")
        self._proxy = URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        # Local servers drop an idle connection after 5 s. A request sent just then would count as lost.
        connector = aiohttp.TCPConnector(
            limit=0,
            ttl_dns_cache=60,
            keepalive_timeout=30 if secure else 4,
            ssl=_certificates(ca_bundle) if secure else True,
            socket_factory=_socket,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"episweep/{__version__}"},
            # Connecting gives up first, so that a request that never left is not booked as lost.
            timeout=aiohttp.ClientTimeout(total=None, connect=min(0.9 * timeout, 60), ceil_threshold=60),
        )

    async def fetch(
        self, method: str, url: URL, headers: Mapping[str, str], data: Any, largest: int = LARGEST_REPLY
    ) -> tuple[int, bytes, Mapping[str, str]]:
        """The status, body and headers. Raises `NoResponse`."""
        task = self._deadlines.start()
        try:
            response = await self._send(method, url, headers, data)
            stream = response.content
            try:
                raw = await stream.readany()
                if not stream.at_eof():
                    whole = bytearray(raw)
                    while chunk := await stream.readany():
                        whole += chunk
                        if len(whole) > largest:
                            raise NoResponse("reset", f"The reply is larger than {largest >> 20} MB.")
                    raw = bytes(whole)
            except BaseException:
                response.close()
                raise
            response.release()
        except _NOT_SENT as error:
            # A proxy's error spells out its address, password included.
            reason = f"the proxy answered {error.status}" if isinstance(error, aiohttp.ClientResponseError) else error
            raise NoResponse("unreachable", f"Cannot connect to {self._origin}: {reason}") from None
        except (TimeoutError, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and not self._deadlines.has_ended(task):
                raise
            raise NoResponse("timeout", f"No whole reply within {self._timeout:g} s (api.timeout).") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise NoResponse("reset", f"The connection broke: {type(error).__name__}: {error}") from None
        finally:
            self._deadlines.stop(task)
        return response.status, raw, response.headers

    def _send(
        self, method: str, url: URL, headers: Mapping[str, str], data: Any
    ) -> Awaitable[aiohttp.ClientResponse | BareResponse]:
        if method == "POST" and type(data) is bytes and not self._proxy:
            if not (self._post and self._post.url == url and self._post.headers == headers):
                self._post = PreparedPost(self._session, url, headers) if can_prepare(url, headers) else None
            if self._post:
                return self._post.send(data)
        return self._session.request(method, url, data=data, headers=headers, allow_redirects=False, proxy=self._proxy)

    async def close(self) -> None:
        await self._session.close()
