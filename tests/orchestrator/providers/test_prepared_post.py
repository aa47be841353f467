"""A prepared POST is judged by aiohttp's session: the same bytes go out, and the same outcome comes back."""

import asyncio
import gzip
import re
import socket
import struct
from contextlib import suppress

import pytest
import uvloop
from yarl import URL

from episweep.providers import prepared_post
from episweep.providers.deadlines import Deadlines
from episweep.providers.http_client import HttpClient, NoResponse

pytestmark = pytest.mark.skipif(not prepared_post.IS_TRIED, reason="This release of aiohttp uses only the session.")

JSON = {"Content-Type": "application/json"}
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
PACKED = gzip.compress(b"hi" * 500_000)
CLOSE, RESET, SILENCE = "close", "reset", "silence"
# What the server does for each request, and the status or cause that the client gives.
REPLIES = {
    "ordinary": ([OK], 200),
    "in parts": ([OK[:9], OK[9:-1], OK[-1:]], 200),
    "chunked": ([b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nh\r\n", b"1\r\ni\r\n0\r\n\r\n"], 200),
    "gzip": ([b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(PACKED), PACKED], 200),
    "until the close": ([b"HTTP/1.0 200 OK\r\n\r\nh", b"i", CLOSE], 200),
    "closes after it": ([OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n"), CLOSE], 200),
    "interim": ([b"HTTP/1.1 102 Processing\r\n\r\n", b"HTTP/1.1 100 Continue\r\n\r\n" + OK], 200),
    "twice": ([OK + OK.replace(b"hi", b"no")], 200),
    "empty": ([b"HTTP/1.1 204 No Content\r\n\r\n"], 204),
    "redirect": ([b"HTTP/1.1 307 Moved\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n"], 307),
    "cut off": ([OK[:-1], CLOSE], "reset"),
    "no reply": ([CLOSE], "reset"),
    "reset": ([OK[:-1], RESET], "reset"),
    "not HTTP": ([b"Hello.\r\n\r\n"], "reset"),
    "silent": ([OK[:-1], SILENCE], "timeout"),
}


async def exchange(script, requests, login=""):
    """What the server read on each of its connections, and the outcome of each request."""
    connections, outcomes = [], []

    async def serve(reader, writer):
        connections.append(seen := [])
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
                first, *lines = head.replace(b":%d" % port, b"").split(b"\r\n")
                seen.append((first, sorted(lines), body))
                for part in script:
                    if part == RESET:
                        linger = struct.pack("ii", 1, 0)
                        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    if part in (CLOSE, RESET):
                        writer.close()
                    elif part != SILENCE:
                        writer.write(part)
                        await asyncio.sleep(0.001)
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    url = URL(f"http://{login}127.0.0.1:{port}/v1/café?api-version=1")
    client = HttpClient(url, 60)
    if SILENCE in script:
        client._deadlines = Deadlines(0.02)
    for headers, body in requests:
        try:
            status, raw, received = await client.fetch("POST", url, headers, body)
            outcomes.append((status, raw, dict(received)))
        except NoResponse as failure:
            outcomes.append((failure.answer.cause,))
        except ValueError as error:
            outcomes.append((str(error),))
    await client.close()
    server.close()
    return connections, outcomes


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def both_ways(request, monkeypatch):
    def compare(*given):
        prepared = request.param(exchange(*given))
        monkeypatch.setattr(prepared_post, "IS_TRIED", False)
        assert prepared == request.param(exchange(*given))
        return prepared

    return compare


@pytest.mark.parametrize("reply", REPLIES)
def test_any_reply_has_the_same_outcome_and_leaves_the_connection_alike(both_ways, monkeypatch, reply):
    sent, send = [], prepared_post.PreparedPost.send
    monkeypatch.setattr(prepared_post.PreparedPost, "send", lambda post, body: sent.append(body) or send(post, body))
    script, expected = REPLIES[reply]
    _, outcomes = both_ways(script, [(JSON, b"1"), (JSON, b"22")])
    assert [outcome[0] for outcome in outcomes] == [expected] * 2 and sent == [b"1", b"22"]


def test_each_request_has_its_own_headers_and_its_whole_body(both_ways):
    extras = [{}, {"X-Name": "Zoë"}, {"user-agent": "mine", "Accept": "a/b"}, {"Host": "b"}, {"Cookie": "a=b"}, {}]
    bodies = [b"", b"x" * 5_000_000, b"1", b"2", b"3", b"4"]
    [seen], _ = both_ways([OK], [(JSON | extra, body) for extra, body in zip(extras, bodies, strict=True)])
    assert [body for _, _, body in seen] == bodies
    assert ["X-Name: Zoë".encode() in lines for _, lines, _ in seen] == [False, True, False, False, False, False]


def test_a_header_with_a_line_break_is_never_sent(both_ways):
    connections, [(error,)] = both_ways([OK], [(JSON | {"X-Name": "a\r\nX-Other: b"}, b"1")])
    assert not any(connections) and "header" in error


def test_a_login_in_the_address_is_sent(both_ways):
    [[(_, lines, _)]], _ = both_ways([OK], [(JSON, b"1")], "me:secret@")
    assert b"Authorization: Basic bWU6c2VjcmV0" in lines


def test_a_request_that_found_no_connection_in_time_is_not_counted_as_sent():
    async def post(port):
        client = HttpClient(url := URL(f"https://127.0.0.1:{port}/"), 0.05)
        client._deadlines = Deadlines(60)
        with pytest.raises(NoResponse) as failure:
            await client.fetch("POST", url, JSON, b"1")
        await client.close()
        return failure.value.answer.cause

    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert uvloop.run(post(mute.getsockname()[1])) == "unreachable"
