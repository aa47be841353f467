"""A model provider on loopback that costs far less CPU than any client, so that the client is what gets measured.

    python benchmarks/server.py [--latency SECONDS]

It prints its address, and ends when its standard input closes. It answers Chat Completions, Responses, Anthropic's
Messages and Gemini with 60 fresh words, and `GET /ledger` with its totals. A token is four bytes. A Chat Completions
request that asks it to "Read N pages" gets a call of the tool `read`, until it holds N results.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import sys
import time
from dataclasses import asdict, dataclass
from pydoc_data.topics import topics

import uvloop

# English at its natural frequencies, from Python's reference manual. Drawn one by one, it compresses worse than prose.
WORDS = re.findall(r"\b[A-Za-z]+\b[,.]?", " ".join(topics.values()))
OUTPUT_TOKENS = 80
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
_OPENAI = (
    b'{"id":"chatcmpl-%(serial)d","object":"chat.completion","created":1,"model":"m-0001","choices":[{"index":0,'
    b'"message":{"role":"assistant","content":"%(text)b"},"finish_reason":"stop"}],'
    b'"usage":{"prompt_tokens":%(input)d,"completion_tokens":%(output)d,"total_tokens":%(total)d}}'
)
_TOOL_CALL = _OPENAI.replace(
    b'"%(text)b"},"finish_reason":"stop"',
    b'null,"tool_calls":[{"id":"call_%(serial)d","type":"function",'
    b'"function":{"name":"read","arguments":"{\\"number\\":%(serial)d}"}}]},"finish_reason":"tool_calls"',
)
_PAGES_WANTED = re.compile(rb"Read (\d+) pages")
_ANTHROPIC = (
    b'{"id":"msg_%(serial)d","type":"message","role":"assistant","model":"m-0001",'
    b'"content":[{"type":"text","text":"%(text)b"}],"stop_reason":"end_turn","stop_sequence":null,'
    b'"usage":{"input_tokens":%(input)d,"output_tokens":%(output)d}}'
)
_RESPONSES = (
    b'{"id":"resp_%(serial)d","object":"response","created_at":1,"model":"m-0001","status":"completed","output":['
    b'{"id":"msg_%(serial)d","type":"message","role":"assistant","status":"completed",'
    b'"content":[{"type":"output_text","text":"%(text)b","annotations":[]}]}],'
    b'"parallel_tool_calls":true,"tool_choice":"auto","tools":[],'
    b'"usage":{"input_tokens":%(input)d,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},'
    b'"output_tokens":%(output)d,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":%(total)d}}'
)
_GEMINI = (
    b'{"candidates":[{"content":{"role":"model","parts":[{"text":"%(text)b"}]},"finishReason":"STOP","index":0}],'
    b'"usageMetadata":{"promptTokenCount":%(input)d,"candidatesTokenCount":%(output)d,"totalTokenCount":%(total)d},'
    b'"modelVersion":"m-0001","responseId":"%(serial)d"}'
)
# By how the path starts. Any other gets Chat Completions.
_SHAPES = {b"messages": _ANTHROPIC, b"responses": _RESPONSES, b"models": _GEMINI}
_ROUTE = re.compile(rb"POST /v1(?:beta)?/([a-z]+)|")


def fresh_reply() -> str:
    return " ".join(random.choices(WORDS, k=60))


@dataclass
class Ledger:
    calls: int = 0
    request_bytes: int = 0
    in_flight: int = 0
    peak_in_flight: int = 0
    first_at: float | None = None


class Connection(asyncio.Protocol):
    """Just enough HTTP/1.1 for the clients here: requests with a stated length, one after another."""

    def __init__(self, ledger: Ledger, latency: float) -> None:
        self._ledger, self._latency, self._unread = ledger, latency, bytearray()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if (end := self._unread.find(b"\r\n\r\n")) < 0:
            return
        length = _LENGTH.search(head := bytes(self._unread[:end]))
        if length and len(self._unread) < end + 4 + int(length[1]):
            return
        body, self._unread = self._unread[end + 4 :], bytearray()
        if head.startswith(b"GET /ledger"):
            self._write(json.dumps(asdict(self._ledger)).encode())
        elif (wanted := _PAGES_WANTED.search(body, 0, 300)) and body.count(b'"tool_call_id"') < int(wanted[1]):
            self._serve(_TOOL_CALL, len(body))
        else:
            self._serve(_SHAPES.get(_ROUTE.match(head)[1], _OPENAI), len(body))

    def _serve(self, shape: bytes, size: int) -> None:
        ledger = self._ledger
        ledger.calls += 1
        ledger.request_bytes += size
        ledger.in_flight += 1
        ledger.peak_in_flight = max(ledger.peak_in_flight, ledger.in_flight)
        ledger.first_at = ledger.first_at or time.time()
        usage = {b"input": size // 4, b"output": OUTPUT_TOKENS, b"total": size // 4 + OUTPUT_TOKENS}
        reply = shape % {b"serial": ledger.calls, b"text": fresh_reply().encode(), **usage}
        if self._latency:
            asyncio.get_running_loop().call_later(self._latency, self._answer, reply)
        else:
            self._answer(reply)

    def _answer(self, reply: bytes) -> None:
        self._ledger.in_flight -= 1
        self._write(reply)

    def _write(self, body: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(_HEAD % len(body) + body)


async def serve(latency: float) -> None:
    ledger, loop = Ledger(), asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(ledger, latency), "127.0.0.1", 0, backlog=16384)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--latency", type=float, default=0, help="seconds that a reply takes")
    latency = parser.parse_args().latency
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 10_240, hard))
    random.seed(0)
    uvloop.run(serve(latency))


if __name__ == "__main__":
    main()
