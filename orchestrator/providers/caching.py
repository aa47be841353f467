"""This module asks for prompt caching where it saves money.

No text changes, and the engine's record of the prompt stays as it is.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import takewhile
from operator import eq
from time import monotonic
from typing import Any

import msgspec

from episweep.authoring.reply import SIGNED, Message
from episweep.providers.traits import is_openai_model
from episweep.providers.untrusted import mend
from episweep.providers.wire import EncodedMessage, Endpoint

# An entry lives five minutes; the margin covers a request's way there.
_LIFETIME = 280.0
# Bytes of JSON below which no prompt reaches the smallest cacheable prefix: 512 tokens, or OpenAI's 1,024.
_SHORTEST_MARKED = 1500
SHORTEST_KEYED = 3000
# A write costs a quarter extra and a read saves nine tenths, so writing pays if 28% of writes are read.
_WORTHWHILE = 0.3
# Without evidence from other threads, a thread is taken for a long one from this request on.
_LONG_THREAD = 4
_EVIDENCE = 5
_CALLS_PER_KEY = 15
_MOST_THREADS = 100_000


def takes_breakpoints(endpoint: Endpoint) -> bool:
    hosts_claude = endpoint.provider in ("openrouter", "bedrock", "vertex_ai", "azure_ai")
    return endpoint.cache and (endpoint.provider == "anthropic" or (hosts_claude and "claude" in endpoint.name))


def takes_cache_keys(endpoint: Endpoint) -> bool:
    """Only OpenAI's own models: some compatible servers refuse a field that they do not know."""
    return endpoint.cache and endpoint.provider == "openai" and is_openai_model(endpoint.name)


class CacheKeys:
    """This chooses the cache key for each request to OpenAI.

    OpenAI caches by itself, on the machine that a key selects, and a machine takes about 15 calls a minute.
    """

    def __init__(self) -> None:
        self._keys: OrderedDict[str, str] = OrderedDict()
        self._minute = 0
        self._opened: Counter[str] = Counter()

    def key(self, messages: Sequence[Message], thread: str) -> str:
        """A thread keeps one key. If its very first prompt is long, it shares the key with others that open alike."""
        if key := self._keys.get(thread):
            self._keys.move_to_end(thread)
            return key
        name = thread
        if not any(message.get("role") == "assistant" for message in messages):
            if (minute := int(monotonic() // 60)) != self._minute:
                self._minute, self._opened = minute, Counter()
            opening = str(messages[0].get("content"))[:1000] if messages else ""
            name = f"{self._opened[opening] // _CALLS_PER_KEY} {opening}"
            self._opened[opening] += 1
        key = self._keys[thread] = blake2b(name.encode(errors="replace"), digest_size=12).hexdigest()
        if len(self._keys) > _MOST_THREADS:
            self._keys.popitem(last=False)
        return key


@dataclass(slots=True)
class _SystemPrompt:
    """This tracks whether the provider has cached a system prompt, which many threads may share."""

    at: float
    threads: int = 0  # that began with it and were answered
    writing: bool = False
    cached_at: float = float("-inf")


@dataclass(slots=True)
class CacheReceipt:
    """This remembers one request of a thread, so that the next can tell how much of it is cached."""

    digests: list[int]
    at: float
    depth: int = 1  # its place in a chain of requests, each of which repeated the start of the one before
    cached: int = 0  # how many of its messages the provider holds once it is answered
    prompt: _SystemPrompt | None = None
    marks_prompt: bool = False
    answered: bool = False
    went_on: bool | None = None


class Breakpoints:
    """This marks the prefixes that Anthropic is to cache.

    Anthropic charges extra to write a prefix, so one is marked only when it is likely to be read again.
    """

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._last: OrderedDict[str, CacheReceipt] = OrderedDict()
        self._prompts: OrderedDict[int, _SystemPrompt] = OrderedDict()
        self._undecided: deque[CacheReceipt] = deque()
        self._outcomes: Counter[tuple[int, bool]] = Counter()  # by depth, and whether the thread went on
        self._usual_gap = 0.0

    def mark(self, messages: Sequence[Message], thread: str) -> tuple[Sequence[Message], CacheReceipt | None]:
        """The messages to send, and a receipt for `confirm`."""
        # Python keeps a text's hash, so a message that is plain text costs nothing however often it is sent.
        parts = [
            text if type(text := message.get("content")) is str and len(message) - (SIGNED in message) == 2
            else message.json if type(message) is EncodedMessage
            else msgspec.json.encode(mend(message))
            for message in messages
        ]  # fmt: skip
        if not parts or any(b'"cache_control":' in part for part in parts if type(part) is bytes):
            return messages, None  # the task places its own
        now = self._clock()
        self._forget(now)
        receipt, last = CacheReceipt(list(map(hash, parts)), now), self._last.get(thread)
        ends = set()
        # An entry exists only once its request is answered, so parallel samples would each pay to write it.
        if last is None or last.answered:
            if last:
                ends = self._follow(last, receipt, parts)
            self._last[thread] = receipt
            self._last.move_to_end(thread)
            self._undecided.append(receipt)
        if messages[0].get("role") == "system" and len(parts[0]) >= _SHORTEST_MARKED:
            self._note_system_prompt(receipt, first=last is None)
            ends |= {1} if receipt.marks_prompt else set()
        marked = list(messages)
        for end in ends - {0}:
            marked[end - 1] = _marked(marked[end - 1])
        return marked, receipt

    def confirm(self, receipt: CacheReceipt | None, billed: bool) -> None:
        if receipt is None:
            return
        receipt.answered = True
        if not billed:  # its retry is not a further turn
            receipt.depth, receipt.cached, receipt.went_on = receipt.depth - 1, 0, True
        if prompt := receipt.prompt:
            prompt.threads += billed
            if receipt.marks_prompt:
                prompt.writing = False
                prompt.cached_at = receipt.at if billed else prompt.cached_at

    def _follow(self, last: CacheReceipt, receipt: CacheReceipt, parts: list[str | bytes]) -> set[int]:
        """The lengths of the prefixes to mark: one to read, and one to write."""
        shared = sum(takewhile(bool, map(eq, last.digests, receipt.digests)))
        if not shared:
            return set()
        if last.went_on is False:  # judged too soon
            self._outcomes[last.depth, False] -= 1
        if not last.went_on:
            self._outcomes[last.depth, True] += 1
        last.went_on, receipt.depth = True, last.depth + 1
        self._usual_gap = max(receipt.at - last.at, 0.95 * self._usual_gap)

        receipt.cached = last.cached if last.cached <= shared else 0
        ends = {receipt.cached}
        # If the last prompt came back whole, so will this one. Otherwise only what they share is stable.
        stable = len(parts) if shared == len(last.digests) else shared
        if self._likely_to_go_on(receipt.depth) and sum(map(len, parts[:stable])) >= _SHORTEST_MARKED:
            receipt.cached = stable
        return ends | {receipt.cached}

    def _likely_to_go_on(self, depth: int) -> bool:
        went_on, ended = self._outcomes[depth, True], self._outcomes[depth, False]
        if went_on + ended < _EVIDENCE:
            return depth >= _LONG_THREAD
        return went_on > _WORTHWHILE * (went_on + ended)

    def _note_system_prompt(self, receipt: CacheReceipt, first: bool) -> None:
        prompt = self._prompts.setdefault(receipt.digests[0], _SystemPrompt(receipt.at))
        self._prompts.move_to_end(receipt.digests[0])
        prompt.at = receipt.at
        if receipt.at - prompt.cached_at < _LIFETIME:
            receipt.marks_prompt = True
        elif prompt.threads >= _EVIDENCE and not prompt.writing:
            receipt.marks_prompt = prompt.writing = True
        receipt.prompt = prompt if first or receipt.marks_prompt else None

    def _forget(self, now: float) -> None:
        # Nothing says that a thread has ended, so one that stays silent for several usual gaps is taken to have.
        patience = min(_LIFETIME, 3 * self._usual_gap or _LIFETIME)
        while self._undecided and now - self._undecided[0].at > patience:
            receipt = self._undecided.popleft()
            if receipt.went_on is None:
                receipt.went_on = False
                self._outcomes[receipt.depth, False] += 1
        _expire(self._last, now)
        _expire(self._prompts, now)


def _expire(recent: OrderedDict[Any, Any], now: float) -> None:
    while recent and (now - next(iter(recent.values())).at > _LIFETIME or len(recent) > _MOST_THREADS):
        recent.popitem(last=False)


def _marked(message: Message) -> Message:
    content = message.get("content")
    if not content or not isinstance(content, str | list):  # an empty block cannot carry a mark
        return message
    *blocks, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(last, dict):
        return message
    return {**message, "content": [*blocks, {**last, "cache_control": {"type": "ephemeral"}}]}
