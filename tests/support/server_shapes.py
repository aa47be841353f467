"""The test server's bodies, in OpenAI's shape and Anthropic's, and its prompt cache."""

import json
import time
from dataclasses import dataclass


@dataclass
class Usage:
    input: int = 10  # includes the two cache counts
    output: int = 5
    read: int = 0
    written: int = 0


def error_body(code, message):
    return {"type": "error", "error": {"type": code, "code": code, "message": message}}


def openai_reply(model, text, usage, truncated=False):
    message = {"role": "assistant", "content": text, "refusal": None}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "finish_reason": "length" if truncated else "stop", "message": message}],
        "usage": {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.read},
        },
    }


def anthropic_reply(model, text, usage, truncated=False):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [{"type": "text", "text": text}],
        "stop_reason": "max_tokens" if truncated else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input - usage.read - usage.written,
            "output_tokens": usage.output,
            "cache_read_input_tokens": usage.read,
            "cache_creation_input_tokens": usage.written,
        },
    }


def prompt_blocks(body):
    """The prompt as (role, text, whether it is a cache breakpoint), however it is written."""
    blocks = []
    for message in [{"role": "system", "content": body.get("system")}, *body["messages"]]:
        content = message.get("content") or []
        for block in [{"text": content}] if isinstance(content, str) else content:
            blocks.append((message["role"], block.get("text") or json.dumps(block), "cache_control" in block))
    return blocks


class PromptCache:
    """Anthropic caches marked prefixes, and looks 20 blocks back from a mark. OpenAI caches every prefix.

    An entry exists once its request is answered and lives five minutes. Each `prompt_cache_key` has its own entries.
    """

    def __init__(self):
        self._entries = {}

    def use(self, body, anthropic, minimum, latency):
        """The tokens read and the tokens written at a premium."""
        now, blocks, prefixes = time.monotonic(), prompt_blocks(body), []
        digest, characters = hash((body["model"], body.get("prompt_cache_key"))), 0
        for role, text, _ in blocks:
            digest, characters = hash((digest, role, text)), characters + len(text)
            prefixes.append((digest, characters // 4))
        marks = [place for place, block in enumerate(blocks) if block[2] or not anthropic]
        assert not anthropic or len(marks) <= 4, "Anthropic allows four breakpoints"
        marks = [place for place in marks if prefixes[place][1] >= minimum]

        read = 0
        for place in {max(0, mark - back) for mark in marks for back in range(20)}:
            digest, tokens = prefixes[place]
            ready, expires = self._entries.get(digest, (0, 0))
            if ready <= now < expires:
                read, self._entries[digest] = max(read, tokens), (ready, now + 300)
        for place in marks:
            if self._entries.get(prefixes[place][0], (0, 0))[1] <= now:
                self._entries[prefixes[place][0]] = now + latency / 2, now + 300
        return read, prefixes[marks[-1]][1] - read if anthropic and marks else 0
