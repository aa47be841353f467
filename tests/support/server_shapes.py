"""For tests that read a request in any wire format, or write a reply's body themselves.

Each `..._reply` takes a text or `ToolCalls`, and further fields of `Turn` by name, such as `thought="Hmm."`.
"""

from itertools import groupby

from support import server_anthropic, server_chat, server_gemini, server_responses
from support.server_wire import ToolCalls, Turn, Usage

__all__ = [
    "ToolCalls",
    "Usage",
    "anthropic_reply",
    "assistant_turns",
    "error_body",
    "gemini_reply",
    "openai_reply",
    "prompt_blocks",
    "responses_reply",
]


def error_body(code, message):
    """An error that clients of both OpenAI and Anthropic can read."""
    return {"type": "error", "error": {"type": code, "code": code, "message": message}}


def openai_reply(model, text, usage, truncated=False, **more):
    return server_chat.reply(Turn(model, text, usage, truncated, **more))


def responses_reply(model, text, usage, truncated=False, **more):
    return server_responses.reply(Turn(model, text, usage, truncated, **more))


def anthropic_reply(model, text, usage, truncated=False, **more):
    return server_anthropic.reply(Turn(model, text, usage, truncated, **more))


def gemini_reply(model, text, usage, truncated=False, **more):
    return server_gemini.reply(Turn(model, text, usage, truncated, **more))


def prompt_blocks(body):
    """The prompt as (role, text, whether it is a cache breakpoint), in whatever format it is written.

    The model's role is "assistant", and a tool's result has the role "tool". A call reads `name({"a": 1})`.
    Thoughts are left out.
    """
    if "messages" not in body:
        return (server_responses if "input" in body else server_gemini).blocks(body)
    calls_tools = any("tool_calls" in message for message in body["messages"])
    return (server_chat if calls_tools else server_anthropic).blocks(body)


def assistant_turns(body):
    """How often the model has answered in this conversation."""
    if "messages" in body:
        return sum(message["role"] == "assistant" for message in body["messages"])
    return sum(role == "assistant" for role, _ in groupby(block[0] for block in prompt_blocks(body)))
