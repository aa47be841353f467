"""Reads a client's Responses requests in the terms of Chat Completions, and writes their replies."""

from collections.abc import Iterator
from typing import Any

from episweep.authoring.endpoint import wire
from episweep.authoring.endpoint.wire import ClientReply, ClientRequest, Json, given, listed, refused

_PARAMETERS = frozenset(
    "input instructions previous_response_id tools tool_choice parallel_tool_calls text reasoning include "  # noqa: SIM905
    "max_output_tokens temperature top_p top_logprobs service_tier".split()
)
_NEUTRAL = {"background": False, "truncation": "disabled"}
_PREFIX = "resp_"
_TOOL_FIELDS = ("name", "description", "parameters", "strict")


def read(body: Json) -> ClientRequest:
    asked = wire.parameters(body, _PARAMETERS, _NEUTRAL)
    query = ClientRequest(_messages(asked.pop("input", [])), {}, is_stored=body.get("store") is not False)
    if instructions := asked.pop("instructions", None):
        query.instructions = [{"role": "system", "content": _content(instructions)}]
    if previous := asked.pop("previous_response_id", None):
        query.previous = str(previous).removeprefix(_PREFIX)
    for name, value in asked.items():
        query.sampling |= _parameter(name, value)
    return query


def _parameter(name: str, value: Any) -> Json:
    """A parameter as Chat Completions spells it."""
    match name, value:
        case "max_output_tokens", _:
            return {"max_tokens": value}
        case "top_logprobs", _:
            return {"logprobs": True, name: value}
        case "tools", _:
            return {name: [_tool(tool) for tool in listed(value, "the tools")]}
        case "tool_choice", {"type": "function", "name": str(function)}:
            return {name: {"type": "function", "function": {"name": function}}}
        case "tool_choice", _ if value not in ("auto", "none", "required"):
            raise refused("the tool_choice", value, "It takes auto, none, required or one function.")
        case "text", _:
            return _text(given(value, "the parameter text"))
        case "reasoning", _:
            return _reasoning(given(value, "the parameter reasoning"))
        case "include", _:
            # The endpoint keeps the encrypted reasoning, and puts it back into the history itself.
            wanted = [each for each in listed(value, "the parameter include") if each != "reasoning.encrypted_content"]
            if wanted not in ([], ["message.output_text.logprobs"]):
                raise refused("include =", wanted, "It can add log-probabilities, and nothing else.")
            return {"logprobs": True} if wanted else {}
    return {name: value}


def _tool(value: Any) -> Json:
    tool = given(value, "the tool")
    if tool.get("type") != "function" or not isinstance(tool.get("name"), str):
        raise refused("a tool of the type", tool.get("type"), "It takes named function tools, which the client runs.")
    wire.only({name: each for name, each in tool.items() if each}, ("type", *_TOOL_FIELDS), "a tool")
    return {"type": "function", "function": {name: tool[name] for name in _TOOL_FIELDS if name in tool}}


def _text(text: Json) -> Json:
    wire.only(text, ("format", "verbosity"), "the parameter text")
    format = given(text.pop("format", {}), "the format")
    match format.pop("type", "text"):
        case "text":
            return text
        case "json_object":
            return text | {"response_format": {"type": "json_object"}}
        case "json_schema":
            return text | {"response_format": {"type": "json_schema", "json_schema": format}}
        case kind:
            raise refused("the format", kind, "It takes text, json_object and json_schema.")


def _reasoning(reasoning: Json) -> Json:
    if "summary" in reasoning:
        remedy = "A client could pass thoughts on to another agent, so it gets none. They are in calls.reasoning."
        raise refused("reasoning.summary =", reasoning["summary"], remedy)
    wire.only(reasoning, ("effort",), "the parameter reasoning")
    return {"reasoning_effort": reasoning["effort"]} if reasoning else {}


def _messages(items: Any) -> list[Json]:
    """The items as messages. One turn of the assistant is one message, however many items it has."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []
    for item in listed(items, "the input"):
        message, last = _message(given(item, "the item")), messages[-1] if messages else {}
        calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        if calls and last.get("role") == message["role"] == "assistant":
            last["content"] += message["content"]
            last["tool_calls"] = calls
        else:
            messages.append(message)
    return messages


def _message(item: Json) -> Json:
    match {"type": "message", **item}:
        case {"type": "message", "role": "system" | "developer" | "user" as role}:
            return {"role": wire.role_of(role), "content": _content(item.get("content", ""))}
        case {"type": "message", "role": "assistant"}:
            return {"role": "assistant", "content": _words(_content(item.get("content", "")))}
        case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(arguments)}:
            return {"role": "assistant", "content": "", "tool_calls": [wire.tool_call(id, name, arguments)]}
        case {"type": "function_call_output", "call_id": str(id)}:
            return {"role": "tool", "content": _content(item.get("output", "")), "tool_call_id": id}
        case {"type": "item_reference"}:
            raise refused("a reference to the item", item.get("id"), "Set store=false, to make the client send it.")
    raise refused("the item", item, "It takes messages, function calls and their outputs.")


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return wire.content_of([_part(given(part, "the content")) for part in listed(content, "the content")])


def _words(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    if any("text" not in part for part in content):
        raise refused("the assistant's content", content, "It must be text.")
    return "".join(part["text"] for part in content)


def _part(part: Json) -> Json:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail", "auto")}}
        case {"type": "input_file", "file_data": str()}:
            return {"type": "file", "file": {name: part[name] for name in ("filename", "file_data") if name in part}}
    raise refused("the content", part, "It takes text, images by image_url, and files that are given as file_data.")


def whole(body: Json, completion: ClientReply) -> Json:
    return {
        "id": _PREFIX + completion.id,
        "object": "response",
        "created_at": wire.CREATED,
        "model": body.get("model") or "",
        "status": "incomplete" if completion.is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if completion.is_cut_off else None,
        "error": None,
        "output": _output(completion),
        "usage": _usage(completion),
        "tools": body.get("tools") or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "previous_response_id": body.get("previous_response_id"),
    }


def _output(completion: ClientReply) -> list[Json]:
    reply, status = completion.reply, "incomplete" if completion.is_cut_off else "completed"
    items: list[Json] = []
    if reply.text or not reply.tool_calls:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": reply.logprobs or []}
        items.append({"type": "message", "id": f"msg_{completion.id}", "role": "assistant", "content": [part]})
    for index, call in enumerate(completion.tool_calls):
        ids = {"id": f"fc_{completion.id}{index}", "call_id": call["id"]}
        items.append({"type": "function_call", **ids, **call["function"]})
    return [item | {"status": status} for item in items]


def _usage(completion: ClientReply) -> Json | None:
    usage = completion.reply.usage
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    cached = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "input_tokens_details": cached,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def stream(body: Json, completion: ClientReply) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_events(whole(body, completion))):
        yield wire.event({"type": f"response.{kind}", "sequence_number": number, **fields}, f"response.{kind}")


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        empty: Json = {"content": []} if item["type"] == "message" else {"arguments": ""}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            [part], place = item["content"], place | {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": "", "logprobs": []}}
            yield "output_text.delta", place | {"delta": part["text"], "logprobs": part["logprobs"]}
            yield "output_text.done", place | {"text": part["text"], "logprobs": part["logprobs"]}
            yield "content_part.done", place | {"part": part}
        else:
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
