"""This module speaks OpenAI's Responses API.

OpenAI stores nothing: the reasoning comes back encrypted, and goes with the history.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from episweep.authoring.reply import Message
from episweep.providers.answers import reconcile, set_ending
from episweep.providers.codecs.base import BEGUN, Codec, Json, merged
from episweep.providers.codecs.chat import openai_credentials
from episweep.providers.codecs.parts import Slot, arrange, image_of, own_id, parts_of, sign, slots_of, tool_call
from episweep.providers.untrusted import at, count, mend, objects, text
from episweep.providers.wire import Answer, translated

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesCodec(Codec):
    """This writes requests and reads replies in the Responses format."""

    name = route = "responses"

    def _credentials(self) -> dict[str, str]:
        return openai_credentials(self._endpoint)

    def _request(self, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Json:
        body: Json = {"model": self._model, "input": self._input(messages), "store": False}
        included = list(sampling.get("include") or ())
        if self._traits.can_think or not self._traits.is_known:
            included.append("reasoning.encrypted_content")
        if sampling.get("logprobs"):
            included.append("message.output_text.logprobs")
        for name, value in sampling.items():
            if name in ("max_tokens", "max_completion_tokens"):
                body["max_output_tokens"] = value
            else:
                body = merged(body, _parameter(name, value))
        return body | {"include": list(dict.fromkeys(included))} if included else body

    def _input(self, messages: Sequence[Message]) -> list[Message]:
        items: list[Message] = []
        for message in messages:
            role, content = message["role"], message.get("content")
            if role == "tool":
                items.append(translated(message, _result))
            elif type(content) is str and len(message) == 2:
                items.append(message)
            elif role == "assistant":
                items += translated(message, self._own_items)
            else:
                items.append({"role": role, "content": list(map(_part, parts_of(content)))})
        return items

    def _own_items(self, message: Message) -> list[Json]:
        items = arrange(message, slots_of(message, self.name), _text, _call)
        # The API refuses reasoning that nothing follows.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def _answer(self, body: Json) -> Answer:
        answer = Answer(served_model=text(body.get("model")), service_tier=text(body.get("service_tier")))
        if isinstance(body.get("output"), list):
            self._read_output(answer, body)
        else:
            answer.cause, answer.error = "temporary", "The reply has no output."
        usage = body.get("usage")
        inputs = at(usage, "input_tokens_details")
        if tokens := count(at(usage, "input_tokens")):
            answer.input_tokens, answer.output_tokens = tokens, count(usage.get("output_tokens"))  # type: ignore[union-attr]
            answer.cache_read_tokens = count(at(inputs, "cached_tokens")) or 0
            answer.cache_write_tokens = count(at(inputs, "cache_write_tokens")) or 0
            answer.cache_write_1h_tokens = count(at(inputs, "cache_write_tokens_details", "ttl_12h_tokens")) or 0
            answer.reasoning_tokens = count(at(usage, "output_tokens_details", "reasoning_tokens")) or 0
            reconcile(answer, count(at(usage, "total_tokens")))
        return answer

    def _read_output(self, answer: Answer, body: Json) -> None:
        words, thoughts, calls, logprobs, slots = [], [], [], [], []
        refusal, is_signed = None, False
        for item in objects(body["output"]):
            kind, parts = item.get("type"), objects(item.get("content"))
            if kind == "message":
                words.append("".join([text(part.get("text")) or "" for part in parts]))
                for part in parts:
                    logprobs += objects(part.get("logprobs"))
                    refusal = refusal or text(part.get("refusal"))
                slots.append(Slot("text", {k: item[k] for k in ("id", "phase") if item.get(k)}, len(words[-1])))
            elif kind == "function_call":
                calls.append(tool_call(item.get("call_id"), item.get("name"), item.get("arguments")))
                slots.append(Slot("call", {"id": item["id"]} if item.get("id") else {}))
            elif kind == "reasoning":
                thoughts += [text(part.get("text")) for part in parts or objects(item.get("summary"))]
                if item.get("encrypted_content"):
                    is_signed = True
                    kept = ("type", "id", "summary", "encrypted_content")
                    slots.append(Slot("thought", {name: item[name] for name in kept if name in item}))
        answer.text, answer.reasoning = "".join(words), "\n\n".join(filter(None, thoughts)) or None
        answer.tool_calls, answer.logprobs = calls or None, mend(logprobs) if logprobs else None
        answer.signed = sign(self.name, slots) if is_signed else None
        status = text(body.get("status"))
        reason = text(at(body, "incomplete_details", "reason")) or status
        set_ending(answer, "tool_calls" if calls and reason == "completed" else reason)
        if status not in (None, "completed") and not answer.cause and answer.finish_reason != "length":
            answer.cause, answer.error, answer.warning = "temporary", f"The reply was broken off ({reason}).", None
        if refusal:
            answer.cause, answer.error = "refusal", refusal

    def _assemble(self, events: list[Json]) -> Json | None:
        begun = {BEGUN: any(event.get("type") == "response.output_item.added" for event in events)}
        for event in reversed(events):
            if event.get("type") in _LAST_EVENTS:
                return {**event["response"], **(begun if event["response"].get("error") else {})}
            if event.get("type") == "error" or event.get("error"):
                return {"error": event.get("error") or event, **begun}
        return None


def _parameter(name: str, value: Any) -> Json:
    """A parameter of Chat Completions as this API spells it. One that it spells alike passes through."""
    match name:
        case "tools":
            # This API makes a schema strict unless it is told not to, and Chat Completions does the opposite.
            usual = {"type": "function", "parameters": None, "strict": False}
            return {name: [usual | tool["function"] if "function" in tool else tool for tool in value]}
        case "tool_choice" if isinstance(value, Mapping) and "function" in value:
            return {name: {"type": "function", **value["function"]}}
        case "response_format" if "json_schema" in value:
            return {"text": {"format": {"type": "json_schema", "strict": False, **value["json_schema"]}}}
        case "response_format":
            return {"text": {"format": value}}
        case "verbosity":
            return {"text": {name: value}}
        case "reasoning_effort":
            return {"reasoning": value if isinstance(value, Mapping) else {"effort": value}}
        case "logprobs":
            return {}
    return {name: value}


def _part(part: Json) -> Json:
    match part.get("type"):
        case "text":
            return {"type": "input_text", "text": part["text"]}
        case "image_url":
            image = image_of(part)
            return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
        case "file":
            return {"type": "input_file", **part["file"]}
    return part


def _text(words: str, fields: Json) -> Json:
    if "id" not in fields:
        return {"role": "assistant", "content": words, **fields}
    content = [{"type": "output_text", "text": words, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}


def _call(call: Json, fields: Json) -> Json:
    function = call["function"]
    named = {"call_id": own_id(call["id"]), "name": function["name"], "arguments": function["arguments"]}
    return {"type": "function_call", **named, **fields}


def _result(message: Message) -> Json:
    content = message.get("content")
    output = content if isinstance(content, str) else list(map(_part, parts_of(content)))
    return {"type": "function_call_output", "call_id": own_id(message["tool_call_id"]), "output": output}
