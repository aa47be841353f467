"""Anthropic's Messages API."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from multidict import CIMultiDict

from episweep.authoring.reply import Message
from episweep.providers.answers import reconcile, set_ending
from episweep.providers.codecs import parts
from episweep.providers.codecs.base import BEGUN, Codec, Json, merged
from episweep.providers.codecs.parts import Slot
from episweep.providers.traits import THINKING_BUDGETS, UNKNOWN_CLAUDE_LIMIT
from episweep.providers.untrusted import at, count, decode, objects, text
from episweep.providers.wire import Answer, translated

# Not the latest version, which has no temperature, `top_p` or `top_k` for any model.
_VERSION = "2023-06-01"
_FAST_MODE = "fast-mode-2026-02-01"
_OAUTH, _OAUTH_PREFIX = "oauth-2025-04-20", "sk-ant-oat"
_TEXT_KEYS = ("type", "text", "cache_control", "citations")
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
# Structured output refuses most other keywords and formats, so those are told to the model in the description.
_KEYWORDS = {"type", "enum", "const", "$ref", "title", "description", "required", "additionalProperties", "pattern"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "anyOf", "allOf", "oneOf")


class AnthropicCodec(Codec):
    name, route = "anthropic", "messages"

    @cached_property
    def _token(self) -> str:
        """The credential, if it is a bearer token."""
        if key := self._endpoint.key:
            return key if key.startswith(_OAUTH_PREFIX) else ""
        return self._endpoint.environment.get("ANTHROPIC_AUTH_TOKEN", "").strip()

    def _credentials(self) -> dict[str, str]:
        headers = {"anthropic-version": _VERSION}
        if self._token:
            return headers | {"Authorization": f"Bearer {self._token}"}
        return headers | {"x-api-key": self._endpoint.key} if self._endpoint.key else headers

    def headers(self, sampling: Mapping[str, Any]) -> CIMultiDict[str]:
        headers = super().headers(sampling)
        betas = [_OAUTH] if self._token.startswith(_OAUTH_PREFIX) else []
        if "fast" in (sampling.get("speed"), at(sampling.get("extra_body"), "speed")):
            betas.append(_FAST_MODE)
        if betas:
            headers = headers.copy()
            headers["anthropic-beta"] = ",".join([*headers.getall("anthropic-beta", []), *betas])
        return headers

    def _request(self, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Json:
        system, turns = self._turns(messages)
        body: Json = {"model": self._model, "max_tokens": self._traits.max_output or UNKNOWN_CLAUDE_LIMIT}
        for name, value in sampling.items():
            if name in ("max_tokens", "max_completion_tokens"):
                body["max_tokens"] = value
            else:
                body = merged(body, self._parameter(name, value))
        if "output_config" in sampling:  # the user's own effort, and not one that a budget implies
            body = merged(body, {"output_config": sampling["output_config"]})
        if sampling.get("parallel_tool_calls") is False and "tools" in body and sampling.get("tool_choice") != "none":
            body["tool_choice"] = {"type": "auto", **body.get("tool_choice", {}), "disable_parallel_tool_use": True}
        return body | ({"system": system, "messages": turns} if system else {"messages": turns})

    def _parameter(self, name: str, value: Any) -> Json:
        """A parameter of Chat Completions as this API spells it. One of Anthropic's own passes through."""
        match name:
            case "stop":
                return {"stop_sequences": parts.as_list(value)}
            case "tools":
                return {name: [_tool(tool) if "function" in tool else tool for tool in value]}
            case "tool_choice" if isinstance(value, str):
                return {name: {"type": _TOOL_CHOICES.get(value, value)}}
            case "tool_choice" if "function" in value:
                return {name: {"type": "tool", "name": value["function"]["name"]}}
            case "response_format" if schema := parts.schema_of(value):
                return {"output_config": {"format": {"type": "json_schema", "schema": _closed(schema)}}}
            case "output_format":
                return {"output_config": {"format": value}}
            case "reasoning_effort":
                return self._thinking(value if isinstance(value, str) else value["effort"])
            case "thinking" if self._traits.is_known and (effort := self._effort_instead(value)):
                return self._thinking(effort)
            case "service_tier" if value == "default":
                return {name: "standard_only"}
            case "user" if "@" not in str(value):  # the API refuses an email address
                return {"metadata": {"user_id": value}}
            case "metadata" if "user_id" in value:
                return {name: {"user_id": value["user_id"]}}
            case "response_format" | "parallel_tool_calls" | "user" | "metadata":
                return {}
        return {name: value}

    def _thinking(self, effort: str) -> Json:
        traits = self._traits
        if effort == "none" and traits.always_thinks and not traits.can_think_between_tools:
            return {"output_config": {"effort": "low"}}  # it can only think less
        if effort == "none":
            off = "between_tools" if traits.always_thinks else "disabled"
            return {"thinking": {"type": off}} if traits.thinks else {}
        if not traits.takes_effort:
            return {"thinking": {"type": "enabled", "budget_tokens": THINKING_BUDGETS[effort]}}
        level = "low" if effort == "minimal" else effort
        return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": level}}

    def _effort_instead(self, thinking: Json) -> str | None:
        """The nearest effort, if `thinking` is written for another generation of models."""
        traits = self._traits
        match thinking.get("type"):
            case "disabled" if traits.always_thinks:
                return "none"
            case "adaptive" if not traits.takes_effort:
                return "medium"
            case "enabled" if traits.takes_effort and not traits.takes_budget_too:
                budget = thinking.get("budget_tokens", 0)
                return next((effort for effort in ("high", "medium") if budget >= THINKING_BUDGETS[effort]), "low")
        return None

    def _turns(self, messages: Sequence[Message]) -> tuple[list[Json], list[Message]]:
        leading, messages = parts.split_system(messages, self._traits.takes_later_system)
        turns: list[Message] = []
        results: list[Json] | None = None  # the results of parallel tool calls share one turn
        for message in messages:
            role, content = message["role"], message.get("content")
            if role == "tool":
                if results is None:
                    turns.append({"role": "user", "content": (results := [])})
                results.append(translated(message, _result))
                continue
            results = None
            if type(content) is str and len(message) == 2 and content and not content.isspace():
                turns.append(message)
            elif blocks := translated(message, self._own_blocks) if role == "assistant" else _blocks(message):
                turns.append({"role": role, "content": blocks})
        if turns and turns[-1]["role"] == "assistant":
            turns[-1] = _prefill(turns[-1])
        return [block for message in leading for block in _blocks(message)], turns

    def _own_blocks(self, message: Message) -> list[Json]:
        if not (slots := parts.slots_of(message, self.name)):
            calls = [_call(call, {}) for call in message.get("tool_calls") or ()]
            return _blocks(message) + calls
        blocks = parts.arrange(message, slots, lambda words, _: {"type": "text", "text": words}, _call)
        while blocks and "thinking" in blocks[-1]["type"]:  # a turn cannot end in a thought
            blocks.pop()
        if blocks and (mark := message.get("cache_control") or at(_blocks(message)[-1:], 0, "cache_control")):
            blocks[-1] = blocks[-1] | {"cache_control": mark}
        return blocks

    def _answer(self, body: Json) -> Answer:
        usage = _with_compactions(body.get("usage"))
        answer = Answer(served_model=text(body.get("model")))
        if isinstance(body.get("content"), list) and text(body.get("stop_reason")):
            self._read_content(answer, body)
        else:
            answer.cause, answer.error = "temporary", "The reply has no content, or no reason for its end."
        if isinstance(usage, dict) and (fresh := count(usage.get("input_tokens"))) is not None:
            answer.cache_read_tokens = count(usage.get("cache_read_input_tokens")) or 0
            answer.cache_write_tokens = count(usage.get("cache_creation_input_tokens")) or 0
            answer.cache_write_1h_tokens = count(at(usage, "cache_creation", "ephemeral_1h_input_tokens")) or 0
            if tokens := fresh + answer.cache_read_tokens + answer.cache_write_tokens:
                answer.input_tokens, answer.output_tokens = tokens, count(usage.get("output_tokens"))
            answer.reasoning_tokens = count(at(usage, "output_tokens_details", "thinking_tokens")) or 0
            answer.service_tier = text(usage.get("service_tier"))
            answer.speed, answer.region = text(usage.get("speed")), text(usage.get("inference_geo"))
            reconcile(answer, None)
        return answer

    def _read_content(self, answer: Answer, body: Json) -> None:
        words, thoughts, calls, slots, is_signed = [], [], [], [], False
        for block in objects(body["content"]):
            if (kind := block.get("type")) == "text":
                words.append(text(block.get("text")) or "")
                slots.append(Slot("text", length=len(words[-1])))
            elif kind == "tool_use":
                calls.append(parts.tool_call(block.get("id"), block.get("name"), block.get("input")))
                slots.append(Slot("call"))
            elif kind in ("thinking", "redacted_thinking"):
                thoughts.append(text(block.get("thinking")))
                if block.get("signature") or block.get("data"):
                    is_signed = True
                    slots.append(Slot("thought", block))
        answer.text, answer.reasoning = "".join(words), "\n\n".join(filter(None, thoughts)) or None
        answer.tool_calls, answer.signed = calls or None, parts.sign(self.name, slots) if is_signed else None
        set_ending(answer, body["stop_reason"])
        if answer.cause == "refusal":
            answer.error = text(at(body, "stop_details", "explanation")) or "The model refused to answer."

    def _assemble(self, events: list[Json]) -> Json | None:
        body: Json = {}
        for event in events:
            match event.get("type"):
                case "error":
                    # Not the usage so far, which would pass for the whole.
                    return {"error": event["error"], BEGUN: bool(body.get("content"))}
                case "message_start":
                    body = merged(event["message"], {"content": [], "usage": {"output_tokens": None}})
                case "content_block_start":
                    body["content"].append(event["content_block"])
                case "content_block_delta":
                    block = body["content"][event["index"]]
                    for name in event["delta"].keys() & {"text", "thinking", "signature", "partial_json"}:
                        block[name] = (block.get(name) or "") + event["delta"][name]
                case "message_delta":
                    counts = {name: value for name, value in event["usage"].items() if value is not None}
                    body = merged(body | event["delta"], {"usage": counts})
        if not body.get("stop_reason"):
            return None
        for block in body["content"]:
            if written := block.pop("partial_json", None):
                block["input"] = decode(written.encode())
        return body


def _with_compactions(usage: Any) -> Any:
    """The tokens that went into compacting the context are billed, but listed apart."""
    for step in objects(at(usage, "iterations")):
        if step.get("type") == "compaction":
            counts = {name: tokens for name in step if name.endswith("_tokens") and (tokens := count(step[name]))}
            usage = usage | {name: tokens + (count(usage.get(name)) or 0) for name, tokens in counts.items()}
    return usage


def _blocks(message: Message) -> list[Json]:
    """A message's content, less its empty texts, which the API refuses."""
    return [_block(part) for part in parts.marked_parts(message) if part["type"] != "text" or part["text"].strip()]


def _prefill(turn: Message) -> Message:
    """The API refuses to go on from white space."""
    *blocks, last = parts.parts_of(turn["content"])
    return {**turn, "content": [*blocks, last | {"text": last["text"].rstrip()}]} if "text" in last else turn


def _block(part: Json) -> Json:
    if part["type"] == "text":
        return {name: value for name, value in part.items() if name in _TEXT_KEYS}
    if part["type"] == "image_url":
        block = {"type": "image", "source": _source(parts.image_of(part)["url"])}
    elif part["type"] == "file":
        block = {"type": "document", "source": _source(part["file"].get("file_data") or part["file"]["file_id"])}
    else:
        return part
    return block | {"cache_control": part["cache_control"]} if "cache_control" in part else block


def _source(url: str) -> Json:
    if inline := parts.inline_data(url):
        return {"type": "base64", "media_type": inline[0], "data": inline[1]}
    return {"type": "url", "url": url} if "://" in url else {"type": "file", "file_id": url}


def _id(call_id: str) -> str:
    """Another provider's id can hold signs that this one refuses."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", parts.own_id(call_id))


def _call(call: Json, fields: Json) -> Json:
    name = call["function"]["name"]
    return {"type": "tool_use", "id": _id(call["id"]), "name": name, "input": parts.arguments_of(call)}


def _result(message: Message) -> Json:
    result: Json = {"type": "tool_result", "tool_use_id": _id(message["tool_call_id"])}
    blocks = [dict(block) for block in _blocks(message)]
    if blocks and (mark := blocks[-1].pop("cache_control", None)):
        result["cache_control"] = mark
    return result | {"content": blocks} if blocks else result


def _tool(tool: Json) -> Json:
    function = tool["function"]
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    written = {"name": function["name"], "input_schema": _closed(schema) if function.get("strict") else schema}
    written |= {name: function[name] for name in ("description", "strict") if function.get(name)}
    return written | {"cache_control": tool["cache_control"]} if "cache_control" in tool else written


def _closed(schema: Any) -> Any:
    """A JSON schema as structured output takes it. Its properties keep their order."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, Mapping):
        return schema
    closed: Json = {}
    told = []
    for name, value in schema.items():
        if name in _SCHEMAS_BY_NAME:
            closed[name] = {key: _closed(inner) for key, inner in value.items()}
        elif name in _INNER_SCHEMAS:
            closed["anyOf" if name == "oneOf" else name] = _closed(value)
        elif name in _KEYWORDS or (name == "format" and value in _FORMATS) or (name == "minItems" and value <= 1):
            closed[name] = value
        else:
            told.append(f"{name}: {value}")
    if told and "$ref" not in closed:
        closed["description"] = f"{schema.get('description', '')}\n\n{{{', '.join(told)}}}".lstrip()
    if "properties" in closed or closed.get("type") == "object":
        closed.setdefault("additionalProperties", False)
    return closed
