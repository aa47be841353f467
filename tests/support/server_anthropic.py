"""The test server's Anthropic Messages."""

import json
import math
import re

from support.server_wire import (
    Refused,
    as_text,
    call_text,
    event,
    followed_a_thought,
    pieces,
    signature,
    subschemas,
    unknown_key,
)

FAMILIES = ("anthropic",)
TOO_LONG = "prompt is too long: {tokens} tokens > {most} maximum"

_FIELDS = """model messages max_tokens cache_control container diagnostics inference_geo metadata output_config speed
    service_tier stop_sequences stream system temperature thinking tool_choice tools top_k top_p"""
_BETA_FIELDS = "billing_policy compaction context_management fallbacks mcp_servers output_format"
# By type: the keys that a block needs, and its others.
_BLOCKS = {
    "text": ("text", "cache_control citations"),
    "image": ("source", "cache_control"),
    "document": ("source", "cache_control citations context title"),
    "thinking": ("thinking signature", ""),
    "redacted_thinking": ("data", ""),
    "tool_use": ("id name input", "cache_control caller toolset_name"),
    "tool_result": ("tool_use_id", "cache_control content is_error status toolset_name"),
}
_TOOL_KEYS = "type cache_control description strict allowed_callers defer_loading eager_input_streaming input_examples"
_ERRORS = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 529: "overloaded"}


def error(status, code, message, param=None):
    kind = _ERRORS.get(status) or ("timeout" if status == 504 else "api" if status >= 500 else "invalid_request")
    return {"type": "error", "error": {"type": f"{kind}_error", "message": message}, "request_id": "req_1"}


def tier(body):
    return "default"


def _listed(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def blocks(body):
    found = [("system", block["text"], "cache_control" in block) for block in _listed(body.get("system") or None)]
    for message in body["messages"]:
        for block in _listed(message.get("content") or None):
            role, kind, marked = message["role"], block.get("type"), "cache_control" in block
            if kind == "tool_use":
                found.append((role, call_text(block["name"], block["input"]), marked))
            elif kind == "tool_result":
                parts = _listed(block.get("content") or None)
                found.append(("tool", "".join(part.get("text") or as_text(part) for part in parts), marked))
            elif kind not in ("thinking", "redacted_thinking"):
                found.append((role, block.get("text") or as_text(block), marked))
    if body.get("cache_control") and found:
        found[-1] = (*found[-1][:2], True)
    return found


def breakpoints(body):
    places = [body, *(body.get("tools") or ()), *_listed(body.get("system"))]
    places += [block for message in body["messages"] for block in _listed(message.get("content"))]
    return [place["cache_control"] for place in places if place.get("cache_control")]


def limit(body):
    return body.get("max_tokens")


def thinking(request):
    asked = request.body.get("thinking") or {}
    return {"disabled": 0, "adaptive": math.inf, "enabled": asked.get("budget_tokens")}.get(asked.get("type"))


def _keys(given, needed, others, where=""):
    if key := unknown_key(given, f"{needed} {others}"):
        raise Refused(f"{where}{key}: Extra inputs are not permitted")
    for key in needed.split():
        if given.get(key) is None:
            raise Refused(f"{where}{key}: Field required")


def _one_of(value, allowed, where):
    if value not in allowed:
        raise Refused(f"{where}: Input should be {' or '.join(map(repr, allowed))}")


def check(request, style):
    body, model = request.body, request.model
    if "anthropic-version" not in request.headers:
        raise Refused("anthropic-version: header is required")
    _keys(body, "model messages max_tokens", f"{_FIELDS} {_BETA_FIELDS if 'anthropic-beta' in request.headers else ''}")
    _check_sampling(body, model)
    _check_thinking(body, model)
    _check_tools(body, model)
    if not body["messages"]:
        raise Refused("messages: at least one message is required")
    for place, block in enumerate(_listed(body.get("system") or None)):
        _check_block(block, f"system.{place}", "system")
    for place, message in enumerate(body["messages"]):
        _check_message(message, place, place == len(body["messages"]) - 1, model)
    roles = [None, *(message["role"] for message in body["messages"]), "assistant"]
    for place, (before, role, after) in enumerate(zip(roles, roles[1:], roles[2:], strict=False)):
        if role == "system" and (before, after) != ("user", "assistant"):
            raise Refused(f"messages.{place}: a system message must follow a user turn, and precede any assistant turn")
    if len(marks := breakpoints(body)) > 4:
        raise Refused(f"A maximum of 4 blocks with cache_control may be provided. Found {len(marks)}.")
    turns = _merged(body["messages"])
    _check_tool_results(turns)
    if request.thinking:
        _check_tool_loop(turns, (body.get("thinking") or {}).get("type") == "enabled")


def _check_sampling(body, model):
    most = model.facts.get("max_output_tokens", math.inf)
    if body["max_tokens"] > most:
        rule = f"which is the maximum allowed number of output tokens for {model.name}"
        raise Refused(f"max_tokens: {body['max_tokens']} > {most}, {rule}")
    if not 0 <= (body.get("temperature") or 0) <= 1:
        raise Refused("temperature: range: 0..1")
    given = [name for name in ("temperature", "top_p", "top_k") if body.get(name) is not None]
    for name in given:
        if model.lacks("sampling_params") and (name, body[name]) != ("temperature", 1):
            raise Refused(f"`{name}` is deprecated for this model.")
    if model.facts and given[:2] == ["temperature", "top_p"]:
        raise Refused("`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
    if not isinstance(stops := body.get("stop_sequences") or [], list):
        raise Refused("stop_sequences: Input should be a valid list")
    if model.facts and not all(stop.strip() for stop in stops):
        raise Refused("stop_sequences: each stop sequence must contain non-whitespace")
    _one_of(body.get("service_tier", "auto"), ("auto", "standard_only"), "service_tier")
    _keys(body.get("metadata") or {}, "", "user_id", "metadata.")
    if body.get("speed") == "fast" and model.facts and not model.has("speed"):
        raise Refused(f"'{model.name}' does not support the `speed` parameter.")


def _check_thinking(body, model):
    config = body.get("output_config") or {}
    _keys(config, "", "effort format task_budget", "output_config.")
    if config.get("effort"):
        _one_of(config["effort"], ("low", "medium", "high", "xhigh", "max"), "output_config.effort")
        if model.facts and not model.has("output_config"):
            raise Refused("This model does not support the effort parameter.")
    if not (asked := body.get("thinking")):
        return
    kind = asked.get("type")
    _one_of(kind, ("enabled", "disabled", "adaptive", "between_tools"), "thinking.type")
    _keys(asked, "type budget_tokens" if kind == "enabled" else "type", "display", f"thinking.{kind}.")
    takes = {
        "enabled": model.has("legacy_thinking") or not model.has("adaptive_thinking"),
        "disabled": not model.facts.get("thinking_always_on"),
        "adaptive": model.has("adaptive_thinking"),
        "between_tools": model.has("between_tools_thinking"),
    }
    if model.facts and not takes[kind]:
        raise Refused(f'"thinking.type.{kind}" is not supported for this model.')
    if kind == "enabled" and asked["budget_tokens"] < 1024:
        raise Refused("thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
    if kind == "enabled" and asked["budget_tokens"] >= body["max_tokens"]:
        raise Refused("`max_tokens` must be greater than `thinking.budget_tokens`.")
    if model.facts and kind != "disabled" and body.get("temperature") not in (None, 1):
        raise Refused("`temperature` may only be set to 1 when thinking is enabled.")


def _check_tools(body, model):
    for place, tool in enumerate(body.get("tools") or ()):
        if tool.get("type") in (None, "custom", "function"):
            _keys(tool, "name input_schema", _TOOL_KEYS, f"tools.{place}.custom.")
            _one_of(tool["input_schema"].get("type"), ("object",), f"tools.{place}.custom.input_schema.type")
    if choice := body.get("tool_choice"):
        if not isinstance(choice, dict):
            raise Refused("tool_choice: Input should be a valid dictionary or object to extract fields from")
        _one_of(choice.get("type"), ("auto", "any", "tool", "none"), "tool_choice.type")
        if choice["type"] in ("any", "tool") and model.lacks("forced_tool_use"):
            raise Refused('tool_choice: type "tool" and "any" are not supported for this model.')
    if wanted := (body.get("output_config") or {}).get("format"):
        _keys(wanted, "type schema", "", "output_config.format.")
        _one_of(wanted["type"], ("json_schema",), "output_config.format.type")
        for schema in subschemas(wanted["schema"]):
            if schema.get("type") == "object" and schema.get("additionalProperties") is not False:
                rule = "For 'object' type, 'additionalProperties' must be explicitly set to false"
                raise Refused(f"output_config.format.schema: {rule}")


def _check_message(message, place, last, model):
    _keys(message, "role content", "", f"messages.{place}.")
    role, content = message["role"], message["content"]
    roles = ("user", "assistant", "system") if place and model.has("mid_conversation_system") else ("user", "assistant")
    _one_of(role, roles, f"messages.{place}.role")
    prefill = last and role == "assistant"
    if prefill and model.lacks("assistant_prefill"):
        advice = "The conversation must end with a user message."
        raise Refused(f"This model does not support assistant message prefill. {advice}")
    if not (content or prefill):
        rule = "all messages must have non-empty content except for the optional final assistant message"
        raise Refused(f"messages.{place}: {rule}")
    listed = _listed(content or None)
    for index, block in enumerate(listed):
        _check_block(block, f"messages.{place}.content.{index}", "messages")
    if prefill and listed and listed[-1].get("text", "")[-1:].isspace():
        raise Refused("messages: final assistant content cannot end with trailing whitespace")
    if listed and listed[-1]["type"] == "thinking":
        raise Refused(f"messages.{place}: The final block in an assistant message cannot be `thinking`.")


def _check_block(block, where, section):
    kind = block.get("type")
    if kind not in _BLOCKS:
        raise Refused(f"{where}: Input tag '{kind}' found using 'type' does not match any of the expected tags")
    needed, others = _BLOCKS[kind]
    _keys(block, needed, f"type {others}", f"{where}.{kind}.")
    if kind == "text" and not block["text"].strip():
        rule = "contain non-whitespace text" if block["text"] else "be non-empty"
        raise Refused(f"{section}: text content blocks must {rule}")
    if kind == "thinking" and block["signature"] != signature("anthropic", block["thinking"]):
        raise Refused(f"{where}: Invalid `signature` in `thinking` block")
    if kind == "tool_use" and not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
        raise Refused(f"{where}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")
    if kind == "tool_use" and not isinstance(block["input"], dict):
        raise Refused(f"{where}.tool_use.input: Input should be a valid dictionary")
    if kind == "tool_result" and isinstance(block.get("content"), list):
        for place, inner in enumerate(block["content"]):
            _check_block(inner, f"{where}.tool_result.content.{place}", section)


def _merged(messages):
    """As (place, role, blocks). Neighbours of one role count as one message."""
    turns = []
    for place, message in enumerate(messages):
        if not turns or turns[-1][1] != message["role"]:
            turns.append((place, message["role"], []))
        turns[-1][2].extend(_listed(message["content"]))
    return turns


def _check_tool_results(turns):
    waiting, asked_at = [], 0
    for place, _, content in [*turns, (None, "user", [])]:
        results = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        if stray := [name for name in results if name not in waiting]:
            rule = "Each `tool_result` block must have a corresponding `tool_use` block in the previous message."
            found = f"unexpected `tool_use_id` found in `tool_result` blocks: {stray[0]}"
            raise Refused(f"messages.{place}: {found}. {rule}")
        leading = [block.get("tool_use_id") for block in content[: len(results)]]
        if missing := ", ".join(name for name in waiting if name not in leading):
            rule = "Each `tool_use` block must have a corresponding `tool_result` block in the next message."
            found = f"`tool_use` ids were found without `tool_result` blocks immediately after: {missing}"
            raise Refused(f"messages.{asked_at}: {found}. {rule}")
        waiting, asked_at = [block["id"] for block in content if block["type"] == "tool_use"], place


def _check_tool_loop(turns, budgeted):
    """Anthropic once refused so, and now silently answers without thinking, which a test would not notice.

    A model that chooses when to think may have called a tool without a thought, so only those that it had are missed.
    """
    for place, role, content in reversed(turns):
        if role == "user" and content[0]["type"] != "tool_result":
            return
        calls = [block["id"] for block in content if block["type"] == "tool_use"]
        if calls and (budgeted or followed_a_thought(calls[0])) and "thinking" not in content[0]["type"]:
            found = f"Expected `thinking` or `redacted_thinking`, but found `{content[0]['type']}`."
            rule = "When `thinking` is enabled, a final `assistant` message must start with a thinking block."
            raise Refused(f"messages.{place}.content.0.type: {found} {rule}")


def reply(turn):
    content, calls = [], turn.calls("toolu")
    if turn.thought:
        usual = "omitted" if turn.known.lacks("sampling_params") else "summarized"  # both changed with Opus 4.7
        shown = turn.thought if ((turn.asked.get("thinking") or {}).get("display") or usual) == "summarized" else ""
        content.append({"type": "thinking", "thinking": shown, "signature": signature("anthropic", shown)})
    if turn.text or not (calls or turn.mute):
        content.append({"type": "text", "text": turn.text})
    for call_id, name, arguments in calls:
        content.append({"type": "tool_use", "id": call_id, "name": name, "input": {} if turn.truncated else arguments})
    return {
        "id": f"msg_{turn.serial}",
        "type": "message",
        "role": "assistant",
        "model": turn.model,
        "content": content,
        "stop_reason": "max_tokens" if turn.truncated else "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": _usage(turn),
    }


def _usage(turn):
    usage = turn.usage
    shown = {
        "input_tokens": usage.input - usage.read - usage.written,
        "output_tokens": usage.output,
        "cache_read_input_tokens": usage.read,
        "cache_creation_input_tokens": usage.written,
    }
    if usage.written:
        long = usage.written * usage.for_an_hour
        shown["cache_creation"] = {"ephemeral_5m_input_tokens": usage.written - long, "ephemeral_1h_input_tokens": long}
    if usage.thinking:
        shown["output_tokens_details"] = {"thinking_tokens": usage.thinking}
    if turn.known.facts:
        shown["service_tier"] = "batch" if turn.tier == "batch" else "standard"
    return shown | {key: turn.asked[key] for key in ("speed", "inference_geo") if turn.asked.get(key)}


def events(body, request):
    usage = body["usage"]
    late = {key: usage[key] for key in ("output_tokens", "output_tokens_details") if key in usage}
    early = {key: value for key, value in usage.items() if key not in late} | {"output_tokens": 1}
    sent = [("message_start", {"message": body | {"content": [], "stop_reason": None, "usage": early}}), ("ping", {})]
    for place, block in enumerate(body["content"]):
        if block["type"] == "tool_use":
            empty, text = {"input": {}}, json.dumps(block["input"]) if block["input"] else ""
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in ["", *pieces(text)]]
        else:
            kind = block["type"]
            empty, deltas = {kind: ""}, [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
        if "signature" in block:
            empty["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        sent.append(("content_block_start", {"index": place, "content_block": block | empty}))
        sent += [("content_block_delta", {"index": place, "delta": delta}) for delta in deltas]
        sent.append(("content_block_stop", {"index": place}))
    sent.append(
        ("message_delta", {"delta": {"stop_reason": body["stop_reason"], "stop_sequence": None}, "usage": late})
    )
    return [event({"type": kind, **data}, named=True) for kind, data in [*sent, ("message_stop", {})]]


def error_event():
    return event(error(529, None, "Overloaded"), named=True)
