"""The test server's Responses API. It stores nothing, but trusts its own ids unless a request says `store: false`."""

import math
import time

from support import server_openai as openai
from support.server_wire import (
    Refused,
    as_text,
    call_text,
    event,
    followed_a_thought,
    is_sealed,
    pieces,
    seal,
    token_entries,
)

FAMILIES = ("openai",)
TOO_LONG = "Your input exceeds the context window of this model. Please adjust your input and try again."
error, tier = openai.error, openai.tier

_FIELDS = f"""{openai.SHARED_FIELDS} access_programs background background_options context_management conversation image
    include input instructions max_output_tokens max_tool_calls previous_response_id prompt reasoning storage_routing
    text truncation"""
# By type: the keys that an item needs, and its others.
_ITEMS = {
    "message": ("role content", "phase"),
    "reasoning": ("summary", "content encrypted_content"),
    "function_call": ("call_id name arguments", "caller namespace"),
    "function_call_output": ("call_id output", "caller name namespace"),
}
_SAID = {"output_text": "text annotations logprobs", "refusal": "refusal"}
_HEARD = {
    "input_text": "text prompt_cache_breakpoint",
    "input_image": "image_url file_id detail prompt_cache_breakpoint",
    "input_file": "file_data file_id file_url filename detail prompt_cache_breakpoint",
}
_LOGPROBS = "message.output_text.logprobs"


def _items(body):
    given = body["input"]
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [{"type": "message"} | item for item in given]


def blocks(body):
    found = [("system", body["instructions"], False)] if body.get("instructions") else []
    for item in _items(body):
        if item["type"] == "function_call":
            found.append(("assistant", call_text(item["name"], item["arguments"]), False))
        elif item["type"] != "reasoning":
            role, content = item.get("role", "tool"), item.get("content") or item.get("output") or []
            parts = [{"text": content}] if isinstance(content, str) else content
            found += [(role, part.get("text") or as_text(part), False) for part in parts]
    return found


def limit(body):
    return body.get("max_output_tokens")


def thinking(request):
    return openai.thinking_at((request.body.get("reasoning") or {}).get("effort"))


def check(request, style):
    body, model = request.body, request.model
    openai.only(body, _FIELDS)
    openai.require(body, "input")
    reasoning, text = body.get("reasoning") or {}, body.get("text") or {}
    openai.only(reasoning, "context effort experimental generate_summary mode summary", "reasoning.")
    openai.only(text, "format verbosity", "text.")
    openai.only(body.get("stream_options") or {}, "include_obfuscation", "stream_options.")
    openai.within(body, "max_output_tokens", 16, model.facts.get("max_output_tokens", math.inf))
    if earlier := body.get("previous_response_id"):
        message = f"Previous response with id '{earlier}' not found."
        raise Refused(message, "previous_response_id", "previous_response_not_found")
    if model.family == "openai":
        openai.check_settings(model, body, reasoning.get("effort"), "reasoning.effort")
    if openai.reasons(model, reasoning.get("effort")):
        if body.get("temperature") not in (None, 1):
            raise openai.unsupported("temperature")
        if _LOGPROBS in (body.get("include") or ()):
            raise Refused("logprobs are not supported with reasoning models.", "include", "unsupported_parameter")
    _check_schemas(body, text.get("format") or {"type": "text"})
    items = _items(body)
    for place, item in enumerate(items):
        _check_item(item, f"input[{place}].")
    _check_reasoning(items, body.get("store") is not False)
    _check_outputs(items)


def _check_schemas(body, wanted):
    openai.one_of(wanted.get("type"), ("json_object", "json_schema", "text"), "text.format.type")
    if wanted["type"] == "json_schema":
        openai.require(wanted, "name schema", "text.format.")
        openai.only(wanted, "type name schema description strict", "text.format.")
        openai.check_named_schema(wanted, "schema", "text.format.")
    for place, tool in enumerate(body.get("tools") or ()):
        if tool.get("type") == "function":
            openai.check_named_schema(tool, "parameters", f"tools[{place}].")
            keys = "type name description parameters strict allowed_callers defer_loading output_schema"
            openai.only(tool, keys, f"tools[{place}].")
    if isinstance(choice := body.get("tool_choice"), dict) and choice.get("type") == "function":
        openai.require(choice, "name", "tool_choice.")


def _check_item(item, where):
    openai.one_of(item["type"], _ITEMS, where + "type")
    needed, others = _ITEMS[item["type"]]
    openai.only(item, f"type id status {needed} {others}", where)
    openai.require(item, needed, where)
    if item["type"] == "function_call" and not isinstance(item["arguments"], str):
        raise Refused(f"Invalid type for '{where}arguments': expected a string.", where + "arguments", "invalid_type")
    prefix = {"message": "msg", "reasoning": "rs"}.get(item["type"], "fc")
    if not (item.get("id") or prefix).startswith(prefix):
        message = f"Invalid '{where}id': '{item['id']}'. Expected an ID that begins with '{prefix}'."
        raise Refused(message, where + "id", "invalid_value")
    if item["type"] == "message":
        openai.one_of(item["role"], ("assistant", "system", "developer", "user"), where + "role")
    key = {"message": "content", "function_call_output": "output"}.get(item["type"])
    kinds = _SAID if item.get("role") == "assistant" else _HEARD
    for place, part in enumerate(item[key] if key and not isinstance(item[key], str) else ()):
        inside = f"{where}{key}[{place}]."
        openai.one_of(part.get("type"), kinds, inside + "type")
        openai.only(part, f"type {kinds[part['type']]}", inside)
        if not isinstance(part.get("image_url") or "", str):
            raise Refused(f"Invalid type for '{inside}image_url': expected an image URL.", inside + "image_url")


def _check_reasoning(items, stored):
    seen = set()
    for item, following in zip(items, [*items[1:], {}], strict=False):
        name = item.get("id")
        if item["type"] != "reasoning":
            if followed_a_thought(name) and (needed := f"rs_{name.partition('_')[2].partition('n')[0]}") not in seen:
                message = f"was provided without its required 'reasoning' item: '{needed}'."
                raise Refused(f"Item '{name}' of type '{item['type']}' {message}", "input")
            continue
        seen.add(name)
        content = item.get("encrypted_content")
        if content and not is_sealed("openai", content):
            message = f"The encrypted content for item {name} could not be verified."
            raise Refused(message, code="invalid_encrypted_content")
        if not content and not (stored and followed_a_thought(name)):
            why = " Items are not persisted when `store` is set to false." * (not stored)
            raise Refused(f"Item with id '{name}' not found.{why}", "input", status=404)
        if following.get("type") not in ("reasoning", "function_call") and following.get("role") != "assistant":
            message = f"Item '{name}' of type 'reasoning' was provided without its required following item."
            raise Refused(message, "input")


def _check_outputs(items):
    waiting = []
    for item in items:
        if item["type"] == "function_call":
            waiting.append(item["call_id"])
        elif item["type"] == "function_call_output":
            if item["call_id"] not in waiting:
                raise Refused(f"No tool call found for function call output with call_id {item['call_id']}.", "input")
            waiting.remove(item["call_id"])
    if waiting:
        raise Refused(f"No tool output found for function call {waiting[0]}.", "input")


def reply(turn):
    asked, usage = turn.asked, turn.usage
    status = "failed" if turn.failed else "incomplete" if turn.truncated else "completed"
    return {
        "id": f"resp_{turn.serial}",
        "object": "response",
        "created_at": int(time.time()),
        "model": turn.model,
        "status": status,
        "error": {"code": "server_error", "message": "The model failed to finish."} if turn.failed else None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": _output(turn, "completed" if status == "completed" else "incomplete"),
        "parallel_tool_calls": True,
        "tool_choice": asked.get("tool_choice") or "auto",
        "tools": asked.get("tools") or [],
        "service_tier": turn.tier,
        "usage": {
            "input_tokens": usage.input,
            "input_tokens_details": {"cached_tokens": usage.read, "cache_write_tokens": usage.written},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.thinking},
            "total_tokens": usage.input + usage.output,
        }
        | ({} if turn.usd is None else {"cost": turn.usd}),
    }


def _output(turn, status):
    items, calls = [], turn.calls("call")
    if turn.thought:
        shown = (turn.asked.get("reasoning") or {}).get("summary")
        summary = [{"type": "summary_text", "text": turn.thought}] if shown else []
        sealed = seal("openai", turn.serial)
        items.append({"id": turn.id("rs"), "type": "reasoning", "summary": summary, "encrypted_content": sealed})
    if turn.text or not (calls or turn.mute):
        wanted = _LOGPROBS in (turn.asked.get("include") or ())
        logprobs = token_entries(turn.text, turn.asked.get("top_logprobs")) if wanted else []
        part = {"type": "output_text", "text": turn.text or "", "annotations": [], "logprobs": logprobs}
        items.append(
            {"id": turn.id("msg"), "type": "message", "role": "assistant", "status": status, "content": [part]}
        )
    for call_id, name, arguments in calls:
        call = {"call_id": call_id, "name": name, "arguments": turn.written(arguments)}
        items.append({"id": call_id.replace("call", "fc"), "type": "function_call", "status": status, **call})
    return items


def events(body, request):
    begun = body | {"status": "in_progress", "output": [], "usage": None, "error": None, "incomplete_details": None}
    sent = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for place, item in enumerate(body["output"]):
        empty = {
            "reasoning": {"summary": [], "encrypted_content": "incomplete"},
            "message": {"content": [], "status": "in_progress"},
            "function_call": {"arguments": "", "status": "in_progress"},
        }[item["type"]]
        sent.append(("output_item.added", {"output_index": place, "item": item | empty}))
        sent += [(kind, {"item_id": item["id"], "output_index": place, **data}) for kind, data in _growth(item)]
        sent.append(("output_item.done", {"output_index": place, "item": item}))
    sent.append((body["status"], {"response": body}))
    return [
        event({"type": f"response.{kind}", "sequence_number": number, **data}, named=True)
        for number, (kind, data) in enumerate(sent)
    ]


def _growth(item):
    if item["type"] == "function_call":
        yield from (("function_call_arguments.delta", {"delta": piece}) for piece in pieces(item["arguments"]))
        yield "function_call_arguments.done", {"arguments": item["arguments"]}
    for part in item.get("summary", ()):
        at = {"summary_index": 0}
        yield "reasoning_summary_part.added", at | {"part": part | {"text": ""}}
        yield from (("reasoning_summary_text.delta", at | {"delta": piece}) for piece in pieces(part["text"]))
        yield "reasoning_summary_text.done", at | {"text": part["text"]}
        yield "reasoning_summary_part.done", at | {"part": part}
    for part in item.get("content", ()):
        at = {"content_index": 0}
        yield "content_part.added", at | {"part": part | {"text": "", "logprobs": []}}
        for place, piece in enumerate(pieces(part["text"])):
            yield "output_text.delta", at | {"delta": piece, "logprobs": part["logprobs"][place : place + 1]}
        yield "output_text.done", at | {"text": part["text"], "logprobs": part["logprobs"]}
        yield "content_part.done", at | {"part": part}


def error_event():
    about = {"code": "server_error", "message": "An error occurred while processing your request.", "param": None}
    return event({"type": "error", "sequence_number": 1000, **about}, named=True)
