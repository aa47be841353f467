"""The test server's Chat Completions, as OpenAI, Azure, DeepSeek, OpenRouter and local servers speak it."""

import re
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
    unknown_key,
)

FAMILIES = ("openai", "deepseek", "openrouter")
TOO_LONG = "This model's maximum context length is {most} tokens. However, your messages resulted in {tokens} tokens."
error, tier = openai.error, openai.tier

_FIELDS = f"""{openai.SHARED_FIELDS} messages audio frequency_penalty function_call functions logit_bias logprobs n seed
    max_completion_tokens max_tokens modalities prediction presence_penalty reasoning_effort response_format stop
    verbosity web_search_options"""
_MESSAGE_KEYS = {
    "system": "role content name",
    "developer": "role content name",
    "user": "role content name",
    "assistant": "role content name tool_calls refusal audio function_call annotations",
    "tool": "role content name tool_call_id",
}
_PARTS = ("text", "image_url", "input_audio", "refusal", "file")
_THOUGHT_KEYS = {
    "openai": "",
    "deepseek": "reasoning_content prefix",
    "openrouter": "reasoning reasoning_content reasoning_details",
}


def blocks(body):
    found = []
    for message in body["messages"]:
        role, content = message["role"], message.get("content") or []
        for part in [{"text": content}] if isinstance(content, str) else content:
            found.append((role, part.get("text") or as_text(part), "cache_control" in part))
        for call in message.get("tool_calls") or ():
            found.append((role, call_text(call["function"]["name"], call["function"]["arguments"]), False))
    return found


def limit(body):
    return body.get("max_completion_tokens") or body.get("max_tokens")


def thinking(request):
    body = request.body
    reasoning = body.get("reasoning") or {}
    if (body.get("thinking") or {}).get("type") == "disabled" or reasoning.get("enabled") is False:
        return 0
    return reasoning.get("max_tokens") or openai.thinking_at(body.get("reasoning_effort") or reasoning.get("effort"))


def check(request, style):
    body, model = request.body, request.model
    openai.require(body, "messages")
    if not body["messages"]:
        raise Refused("Invalid 'messages': empty array. Expected an array with minimum length 1.", "messages")
    if body.get("stream_options") and not body.get("stream"):
        raise Refused("The 'stream_options' parameter is only allowed when 'stream' is enabled.", "stream_options")
    if model.family == "openai":
        _check_openai(body, model)
    most = model.facts.get("max_output_tokens")
    if model.family in ("openai", "deepseek") and most and (limit(body) or 0) > most:
        rule = f"This model supports at most {most} completion tokens, whereas you provided {limit(body)}."
        raise Refused(f"max_tokens is too large: {limit(body)}. {rule}", "max_tokens", "invalid_value")
    for place, tool in enumerate(body.get("tools") or ()):
        openai.require(tool, f"type {tool.get('type', '')}", f"tools[{place}].")
    own = _THOUGHT_KEYS.get(model.family, style if style.startswith("reasoning") else "")
    for place, message in enumerate(body["messages"]):
        _check_message(message, f"messages[{place}].", model, own)
    _check_tool_results(body["messages"])
    _check_thoughts(request)


def _check_openai(body, model):
    if key := unknown_key(body, _FIELDS):
        raise Refused(f"Unrecognized request argument supplied: {key}")
    if model.facts.get("mode") == "responses":
        message = "This model is only supported in v1/responses and not in v1/chat/completions."
        raise Refused(message, "model", status=404)
    effort = body.get("reasoning_effort")
    openai.check_settings(model, body, effort, "reasoning_effort")
    if model.has("reasoning") and body.get("max_tokens") is not None:
        raise openai.unsupported("max_tokens", " Use 'max_completion_tokens' instead.")
    if model.has("reasoning") and body.get("stop") and not model.name.startswith(("o1", "o3-mini")):
        raise openai.unsupported("stop")
    if openai.reasons(model, effort):
        if body.get("temperature") not in (None, 1):
            message = f"'temperature' does not support {body['temperature']} with this model."
            message = f"Unsupported value: {message} Only the default (1) value is supported."
            raise Refused(message, "temperature", "unsupported_value")
        for param in ("logprobs", "logit_bias"):
            if body.get(param):
                raise openai.unsupported(param)
        if body.get("tools") and model.generation >= ((5, 4) if effort else (5, 6)):
            message = f"Function tools with reasoning_effort are not supported for {model.name} in /v1/chat/completions"
            advice = "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
            raise Refused(f"{message}. {advice}", "reasoning_effort")
    if body.get("top_logprobs") and not body.get("logprobs"):
        raise Refused("The 'top_logprobs' parameter is only allowed when 'logprobs' is enabled.", "top_logprobs")
    for place, tool in enumerate(body.get("tools") or ()):
        if "function" in tool:
            openai.check_named_schema(tool["function"], "parameters", f"tools[{place}].function.")
    wanted = body.get("response_format") or {"type": "text"}
    openai.one_of(wanted.get("type"), ("json_object", "json_schema", "text"), "response_format.type")
    if wanted["type"] == "json_schema":
        openai.require(wanted, "json_schema", "response_format.")
        openai.check_named_schema(wanted["json_schema"], "schema", "response_format.json_schema.")


def _check_message(message, where, model, thought_keys):
    role = message.get("role")
    openai.one_of(role, _MESSAGE_KEYS, where + "role")
    openai.only(message, f"{_MESSAGE_KEYS[role]} {thought_keys if role == 'assistant' else ''}", where)
    content, calls = message.get("content"), message.get("tool_calls")
    if content is None and not calls:
        raise Refused("Invalid value for 'content': expected a string, got null.", where + "content")
    if calls == []:
        raise Refused(f"Invalid '{where}tool_calls': empty array.", where + "tool_calls", "empty_array")
    marks = "prompt_cache_breakpoint" if model.family == "openai" else "cache_control"
    for place, part in enumerate(content if isinstance(content, list) else ()):
        openai.one_of(part.get("type"), _PARTS, f"{where}content[{place}].type")
        openai.only(part, f"type {part['type']} {marks}", f"{where}content[{place}].")
    for place, call in enumerate(calls or ()):
        inside = f"{where}tool_calls[{place}]."
        openai.require(call, "id type function", inside)
        openai.only(call, "id type function index", inside)
        openai.only(call["function"], "name arguments", inside + "function.")
        if not isinstance(call["function"].get("arguments"), str):
            message = f"Invalid type for '{inside}function.arguments': expected a string."
            raise Refused(message, inside + "function.arguments", "invalid_type")


def _check_tool_results(messages):
    waiting = []
    for message in [*messages, {"role": "user"}]:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                rule = "messages with role 'tool' must be a response to a preceeding message with 'tool_calls'."
                raise Refused(f"Invalid parameter: {rule}", "messages")
            waiting.remove(message["tool_call_id"])
        elif waiting:
            rule = "must be followed by tool messages responding to each 'tool_call_id'"
            missing = f"The following tool_call_ids did not have response messages: {', '.join(waiting)}"
            raise Refused(f"An assistant message with 'tool_calls' {rule}. {missing}", "messages")
        else:
            waiting = [call["id"] for call in message.get("tool_calls") or ()]


def _check_thoughts(request):
    messages, model = request.body["messages"], request.model
    maker = model.name.partition("/")[0]
    asked_at = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=-1)
    for place, message in enumerate(messages):
        thinker = re.match(r"Private (\w+) thought", message.get("reasoning_content") or message.get("reasoning") or "")
        if thinker and thinker[1] != model.family:
            raise Refused(f"messages[{place}] holds another provider's reasoning.", "messages")
        details = [detail for detail in message.get("reasoning_details") or () if "data" in detail]
        if not all(is_sealed(maker, detail["data"]) for detail in details):
            raise _upstream("Corrupted thought signature.")
        if not (request.thinking and message.get("tool_calls")):
            continue
        current, own = place > asked_at, followed_a_thought(message["tool_calls"][0]["id"])
        if model.family == "deepseek" and (current or own) and not message.get("reasoning_content"):
            raise Refused("The `reasoning_content` in the thinking mode must be passed back to the API.")
        if model.name.startswith("google/gemini-") and current and not details:
            advice = "Gemini models require OpenRouter reasoning details to be preserved in each request."
            raise _upstream(f"{advice} Upstream error: Function call is missing a thought_signature.")


def _upstream(words):
    body = {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": words}}}
    return Refused(words, body=body)


def reply(turn):
    message = {"role": "assistant", "content": turn.text, "refusal": None}
    if calls := turn.calls("call"):
        message["content"] = turn.text or None
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": turn.written(arguments)}}
            for call_id, name, arguments in calls
        ]
    if turn.thought:
        message |= _shown_thought(turn)
    choice = {"index": 0, "finish_reason": "length" if turn.truncated else "tool_calls" if calls else "stop"}
    if turn.failed and turn.known.family == "openrouter":
        choice |= {"finish_reason": "error", "error": {"code": 502, "message": "The provider disconnected."}}
    elif turn.failed:
        choice["finish_reason"] = "insufficient_system_resource"
    if turn.asked.get("logprobs"):
        choice["logprobs"] = {"content": token_entries(message["content"], turn.asked.get("top_logprobs"))}
    body = {"id": f"chatcmpl-{turn.serial}", "object": "chat.completion", "created": int(time.time())}
    body |= {"model": turn.model, "choices": [choice | {"message": message}], "usage": _usage(turn)}
    return body | ({"service_tier": turn.tier} if turn.known.family == "openai" or turn.tier != "default" else {})


def _shown_thought(turn):
    family = turn.known.family
    style = {"openai": "hidden", "deepseek": "reasoning_content", "openrouter": "reasoning"}.get(family, turn.style)
    if style == "hidden":
        return {}
    if style == "think":
        return {"content": f"<think>{turn.thought}" + ("" if turn.mute else f"</think>\n\n{turn.text or ''}")}
    shown = {style: turn.thought} | ({"content": None} if turn.mute else {})
    if family == "openrouter":
        maker = turn.known.name.partition("/")[0]
        about = {"format": "google-gemini-v1" if maker == "google" else "unknown", "index": 0}
        shown["reasoning_details"] = [
            {"type": "reasoning.text", "text": turn.thought, **about},
            {"type": "reasoning.encrypted", "data": seal(maker, turn.serial), **about},
        ]
    return shown


def _usage(turn):
    usage = turn.usage
    shown = {"prompt_tokens": usage.input, "completion_tokens": usage.output}
    shown["total_tokens"] = usage.input + usage.output
    shown["prompt_tokens_details"] = {"cached_tokens": usage.read}
    if usage.written:
        shown["prompt_tokens_details"]["cache_write_tokens"] = usage.written
    if usage.thinking and (turn.known.family != "local" or turn.style != "think"):
        shown["completion_tokens_details"] = {"reasoning_tokens": usage.thinking}
    return shown | ({} if turn.usd is None else {"cost": turn.usd, "is_byok": False})


def events(body, request):
    choice, routed = body["choices"][0], request.model.family == "openrouter"
    message, entries = choice["message"], (choice.get("logprobs") or {}).get("content")
    head = {key: value for key, value in body.items() if key not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"

    def chunk(delta, **more):
        return event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None, **more}]})

    sent = [": OPENROUTER PROCESSING\n\n"] * routed
    sent.append(chunk({"role": "assistant", "content": None if message["content"] is None else ""}))
    for key in ("reasoning_content", "reasoning"):
        for piece in pieces(message.get(key)):
            details = {"reasoning_details": [message["reasoning_details"][0] | {"text": piece}]} if routed else {}
            sent.append(chunk({key: piece, **details}))
    for place, piece in enumerate(pieces(message["content"])):
        sent.append(chunk({"content": piece}, logprobs=entries and {"content": [entries[place]]}))
    for place, call in enumerate(message.get("tool_calls", ())):
        sent.append(chunk({"tool_calls": [call | {"index": place, "function": call["function"] | {"arguments": ""}}]}))
        for piece in pieces(call["function"]["arguments"]):
            sent.append(chunk({"tool_calls": [{"index": place, "function": {"arguments": piece}}]}))
    if "reasoning_details" in message:
        sent.append(chunk({"reasoning_details": message["reasoning_details"][1:]}))
    sent.append(chunk({}, **{key: choice[key] for key in ("finish_reason", "error") if key in choice}))
    if routed or (request.body.get("stream_options") or {}).get("include_usage"):
        sent.append(event(head | {"choices": [], "usage": body["usage"]}))
    return [*sent, "data: [DONE]\n\n"]


def error_event():
    return event(error(500, None, "The server had an error while processing your request."))
