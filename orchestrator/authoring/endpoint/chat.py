"""Reads a client's Chat Completions requests, and writes their replies."""

from collections.abc import Iterator
from typing import Any

from episweep.authoring.endpoint import wire
from episweep.authoring.endpoint.wire import ClientReply, ClientRequest, Json, given, listed, refused

_PARAMETERS = frozenset(
    "messages tools tool_choice parallel_tool_calls response_format max_tokens max_completion_tokens temperature "  # noqa: SIM905
    "top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias seed stop logprobs "
    "top_logprobs reasoning_effort verbosity service_tier".split()
)
_NEUTRAL = {"n": 1, "modalities": ["text"]}
_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "cache_control")
# Clients add these to a reply for their own use, and send them back with the history.
_CLIENT_FIELDS = ("parsed", "provider_specific_fields")


def read(body: Json) -> ClientRequest:
    sampling = wire.parameters(body, _PARAMETERS, _NEUTRAL)
    messages = [_message(message) for message in listed(sampling.pop("messages", []), "the messages")]
    if "max_completion_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_completion_tokens")
    for tool in listed(sampling.get("tools", []), "the tools"):
        match tool:
            case {"type": "function", "function": {"name": str()}}:
                pass
            case _:
                raise refused("the tool", tool, "It takes function tools, which the client runs itself.")
    return ClientRequest(messages, sampling)


def _message(value: Any) -> Json:
    fields = given(value, "the message")
    wire.only(fields, _FIELDS + _CLIENT_FIELDS, "a message")
    match fields:
        case {"role": "system" | "developer" | "user" | "assistant"} | {"role": "tool", "tool_call_id": str()}:
            message = {"role": wire.role_of(fields["role"]), "content": _content(fields.get("content", ""))}
        case _:
            raise refused("the message", fields, "Its role must be system, developer, user, assistant or tool.")
    if "tool_calls" in fields:
        message["tool_calls"] = [_tool_call(call) for call in listed(fields["tool_calls"], "the tool calls")]
    return message | {name: fields[name] for name in _FIELDS if name in fields and name not in message}


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    for part in listed(content, "the content"):
        match part:
            case (
                {"type": "text", "text": str()}
                | {"type": "image_url", "image_url": str() | {"url": str()}}
                | {"type": "file", "file": {"file_data": str()}}
            ):
                pass
            case _:
                raise refused("the content", part, "It takes text, images, and files that are given as file_data.")
    return wire.content_of(content)


def _tool_call(call: Any) -> Json:
    match call:
        case {"id": str(id), "function": {"name": str(name), "arguments": str(arguments)}}:
            return wire.tool_call(id, name, arguments)
    raise refused("the tool call", call, "It needs an id, and a function with a name and its arguments as text.")


def whole(body: Json, completion: ClientReply) -> Json:
    reply, calls = completion.reply, completion.tool_calls
    message = {"role": "assistant", "content": reply.text}
    choice = {
        "index": 0,
        "message": {**message, "content": reply.text or None, "tool_calls": calls} if calls else message,
        "finish_reason": "length" if completion.is_cut_off else "tool_calls" if calls else "stop",
        "logprobs": {"content": reply.logprobs} if reply.logprobs else None,
    }
    head = {"id": f"chatcmpl-{completion.id}", "object": "chat.completion", "created": wire.CREATED}
    return head | {"model": body.get("model") or "", "choices": [choice], "usage": _usage(completion)}


def _usage(completion: ClientReply) -> Json | None:
    usage = completion.reply.usage
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def stream(body: Json, completion: ClientReply) -> Iterator[str]:
    head: Json = whole(body, completion) | {"object": "chat.completion.chunk"}
    [choice], usage = head.pop("choices"), head.pop("usage")

    def chunk(delta: Json, **more: Any) -> str:
        return wire.event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None, **more}]})

    yield chunk({"role": "assistant"})
    if (text := choice["message"]["content"]) is not None:
        yield chunk({"content": text}, logprobs=choice["logprobs"])
    for index, call in enumerate(completion.tool_calls):
        yield chunk({"tool_calls": [{"index": index, **call}]})
    yield chunk({}, finish_reason=choice["finish_reason"])
    if given(body.get("stream_options") or {}, "stream_options").get("include_usage"):
        yield wire.event(head | {"choices": [], "usage": usage})
    yield "data: [DONE]\n\n"
