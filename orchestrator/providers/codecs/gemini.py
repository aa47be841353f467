"""This module speaks Google's generateContent API for Gemini."""

import mimetypes
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from yarl import URL

from episweep.authoring.reply import Message
from episweep.providers.answers import reconcile, set_ending
from episweep.providers.codecs import parts
from episweep.providers.codecs.base import BEGUN, Codec, Json, merged
from episweep.providers.codecs.parts import Slot
from episweep.providers.endpoints import api_url
from episweep.providers.traits import THINKING_BUDGETS
from episweep.providers.untrusted import at, count, mend, objects, text
from episweep.providers.wire import Answer, translated

# Google's documented stand-in for the signature of a tool call that another model made.
_NO_SIGNATURE = "skip_thought_signature_validator"
_TOP_LEVEL = {"generationConfig", "safetySettings", "cachedContent", "serviceTier", "toolConfig", "store"}
_RENAMED = {
    "max_tokens": "maxOutputTokens",
    "max_completion_tokens": "maxOutputTokens",
    "logprobs": "responseLogprobs",
    "top_logprobs": "logprobs",
}
# These only label a request, or mean nothing to Google.
_IGNORED = ("parallel_tool_calls", "user", "metadata", "labels", "cache_control")
_NO_SYSTEM_ROLE = re.compile(r"(models/)?gemma-[1-3]")
_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}


def resource_of(model: str) -> str:
    """The model's path below the API's root."""
    return model if model.startswith(("models/", "tunedModels/")) else f"models/{model}"


class GeminiCodec(Codec):
    """This writes requests and reads replies in the generateContent format."""

    name, route = "gemini", ":generateContent"

    def _credentials(self) -> dict[str, str]:
        return {"x-goog-api-key": self._endpoint.key} if self._endpoint.key else {}

    @cached_property
    def url(self) -> URL:
        return URL(api_url(self._endpoint, resource_of(self._model) + self.route))

    def streamed(self, url: URL, body: Json) -> tuple[URL, Json]:
        path = url.path.replace(self.route, ":streamGenerateContent")
        return url.with_path(path, keep_query=True).update_query(alt="sse"), body

    def _request(self, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Json:
        system, contents = self._contents(messages)
        body: Json = {"systemInstruction": {"parts": system}} if system else {}
        for name, value in sampling.items():
            body = merged(body, self._parameter(name, value))
        if sampling.get("tool_choice") == "none" and "response_format" in sampling:
            # Gemini 2 refuses functions beside a JSON answer, and this choice means the same as having none.
            body = {name: value for name, value in body.items() if name not in ("tools", "toolConfig")}
        return body | {"contents": contents}

    def _parameter(self, name: str, value: Any) -> Json:
        """A parameter of Chat Completions as this API spells it. One of Google's own passes through."""
        match name:
            case "tools":
                functions = [_declaration(tool["function"]) for tool in value if "function" in tool]
                others = [tool for tool in value if "function" not in tool]
                return {name: [{"functionDeclarations": functions}, *others] if functions else others}
            case "tool_choice" if isinstance(value, str) or "function" not in value:
                mode = value if isinstance(value, str) else value["type"]
                return {"toolConfig": {"functionCallingConfig": {"mode": _MODES.get(mode, mode.upper())}}}
            case "tool_choice":
                chosen = {"mode": "ANY", "allowedFunctionNames": [value["function"]["name"]]}
                return {"toolConfig": {"functionCallingConfig": chosen}}
            case _ if name in _IGNORED:
                return {}
            case "service_tier" if value in ("auto", "default"):
                return {}
            case "stop":
                config: Json = {"stopSequences": parts.as_list(value)}
            case "response_format":
                config = {} if value["type"] == "text" else {"responseMimeType": "application/json"}
                if schema := parts.schema_of(value):
                    config["responseJsonSchema"] = schema
            case "reasoning_effort":
                config = {"thinkingConfig": self._thinking(value if isinstance(value, str) else value["effort"])}
            case "thinking" if value["type"] == "disabled" or value.get("budget_tokens") == 0:
                config = {"thinkingConfig": self._thinking("none")}
            case "thinking":
                config = {"thinkingConfig": {"thinkingBudget": value.get("budget_tokens", -1), "includeThoughts": True}}
            case _:
                spelled = _RENAMED.get(name) or re.sub(r"_(\w)", lambda found: found[1].upper(), name)
                if spelled in _TOP_LEVEL:
                    return {spelled: value}
                config = {spelled: value}
        return {"generationConfig": config}

    def _thinking(self, effort: str) -> Json:
        is_off = effort in ("none", "disable")
        if not self._traits.takes_effort:
            return {"thinkingBudget": 0 if is_off else THINKING_BUDGETS[effort], "includeThoughts": not is_off}
        level = self._traits.lowest_effort if is_off or effort == "minimal" else effort
        return {"thinkingLevel": level.upper(), "includeThoughts": not is_off}

    def _contents(self, messages: Sequence[Message]) -> tuple[list[Json], list[Json]]:
        leading, messages = parts.split_system(messages, takes_later=False)
        system = [part for message in leading for part in _parts(message.get("content"))]
        contents: list[Json] = []
        last = None  # the role whose parts the last content holds
        if system and (not messages or _NO_SYSTEM_ROLE.match(self._model)):  # the API needs a turn of the user's
            system, contents, last = [], [{"role": "user", "parts": system}], "user"
        functions: dict[str, str] = {}  # by the id of their call
        for message in messages:
            role, content = message["role"], message.get("content")
            if type(content) is str and len(message) == 2:
                written = [{"text": content}] if content else []
            elif role == "assistant":
                written = list(translated(message, self._own_parts))
                functions |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls") or ()}
            elif role == "tool":
                written = [_result(message, functions)]
            else:
                written = _parts(content)
            if role == last:
                contents[-1]["parts"] += written
            elif written:
                side, last = "model" if role == "assistant" else "user", role
                contents.append({"role": side, "parts": written})
        return system, contents

    def _own_parts(self, message: Message) -> list[Json]:
        slots = parts.slots_of(message, self.name)
        written = parts.arrange(message, slots, lambda words, fields: {"text": words, **fields}, _call)
        first = next((part for part in written if "functionCall" in part), None)
        if first and self._traits.takes_effort:
            first.setdefault("thoughtSignature", _NO_SIGNATURE)
        return written

    def _answer(self, body: Json) -> Answer:
        candidate, usage = at(body, "candidates", 0), body.get("usageMetadata")
        answer = Answer(served_model=text(body.get("modelVersion")))
        if blocked := at(body, "promptFeedback", "blockReason"):
            answer.cause, answer.error = "refusal", f"The prompt was blocked ({blocked})."
        elif text(at(candidate, "finishReason")):
            self._read_candidate(answer, candidate)
        else:
            answer.cause, answer.error = "temporary", "The reply has no candidate, or no reason for its end."
        if isinstance(usage, dict) and (tokens := count(usage.get("promptTokenCount"))):
            answer.input_tokens = tokens + (count(usage.get("toolUsePromptTokenCount")) or 0)
            answer.cache_read_tokens = count(usage.get("cachedContentTokenCount")) or 0
            # Google leaves out a count of zero.
            shown, total = count(usage.get("candidatesTokenCount", 0)), count(usage.get("totalTokenCount"))
            answer.reasoning_tokens = count(usage.get("thoughtsTokenCount")) or 0
            if shown is not None:
                is_included = total == answer.input_tokens + shown
                answer.output_tokens = shown if is_included else shown + answer.reasoning_tokens
            tier = (text(usage.get("serviceTier")) or "unspecified").lower()
            answer.service_tier = None if "unspecified" in tier else tier
            reconcile(answer, total)
        return answer

    def _read_candidate(self, answer: Answer, candidate: Json) -> None:
        words, thoughts, calls, slots, is_signed = [], [], [], [], False
        for part in objects(at(candidate, "content", "parts")):
            fields = {"thoughtSignature": part["thoughtSignature"]} if part.get("thoughtSignature") else {}
            is_signed |= bool(fields)
            if isinstance(call := part.get("functionCall"), dict):
                id = call.get("id") or f"call_{os.urandom(8).hex()}"
                calls.append(parts.tool_call(id, call.get("name"), call.get("args")))
                slots.append(Slot("call", fields))
            elif part.get("thought"):
                thoughts.append(text(part.get("text")) or "")
                slots += [Slot("thought", part)] if fields else []
            else:
                words.append(text(part.get("text")) or "")
                # A stream brings the text in pieces, and its signature in an empty last one.
                if slots and slots[-1].kind == "text" and not slots[-1].fields:
                    slots[-1] = Slot("text", fields, slots[-1].length + len(words[-1]))
                else:
                    slots.append(Slot("text", fields, len(words[-1])))
        answer.text, answer.reasoning, answer.tool_calls = "".join(words), "".join(thoughts) or None, calls or None
        answer.signed = parts.sign(self.name, slots) if is_signed else None
        answer.logprobs = _logprobs(candidate["logprobsResult"]) if "logprobsResult" in candidate else None
        reason = candidate["finishReason"]
        set_ending(answer, "tool_calls" if calls and reason == "STOP" else reason)

    def _assemble(self, events: list[Json]) -> Json | None:
        body: Json = {}
        candidate: Json = {}
        written: list[Json] = []
        logprobs: Json = {"chosenCandidates": [], "topCandidates": []}
        for event in events:
            if event and not candidate.get("finishReason"):  # the usage so far would pass for the whole
                body.pop("usageMetadata", None)
            body |= event
            candidate |= (chunk := at(event, "candidates", 0) or {})
            written += at(chunk, "content", "parts") or []
            for name, entries in logprobs.items():
                entries += at(chunk, "logprobsResult", name) or []
        candidate |= {"content": {"role": "model", "parts": written}, "logprobsResult": logprobs}
        if body.get("error"):
            return {"error": body["error"], BEGUN: "candidates" in body}
        is_over = candidate.get("finishReason") or at(body, "promptFeedback", "blockReason")
        return body | {"candidates": [candidate]} if is_over else None


def _parts(content: Any) -> list[Json]:
    """A message's content, less its empty texts, which the API refuses."""
    return [_part(part) for part in parts.parts_of(content) if part.get("type") != "text" or part["text"]]


def _part(part: Json) -> Json:
    match part.get("type"):
        case "text":
            return {"text": part["text"]}
        case "input_audio":
            audio = part["input_audio"]
            return {"inlineData": {"mimeType": f"audio/{audio['format']}", "data": audio["data"]}}
        case "image_url":
            media = parts.image_of(part)
            return _media(media["url"], media.get("format"))
        case "file":
            return _media(part["file"].get("file_data") or part["file"]["file_id"], part["file"].get("format"))
    return part


def _media(url: str, media_type: str | None) -> Json:
    if inline := parts.inline_data(url):
        return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
    media_type = media_type or mimetypes.guess_type(URL(url).path)[0]
    return {"fileData": {"fileUri": url} | ({"mimeType": media_type} if media_type else {})}


def _call(call: Json, fields: Json) -> Json:
    id, _, signature = call["id"].partition(parts.ID_SEPARATOR)
    function = {"id": id, "name": call["function"]["name"], "args": parts.arguments_of(call)}
    return {"functionCall": function, **({"thoughtSignature": signature} if signature else fields)}


def _result(message: Message, functions: Mapping[str, str]) -> Json:
    if (id := message["tool_call_id"]) not in functions:
        raise ValueError(f"no earlier message has the tool call '{id}'")
    return {"functionResponse": {"id": parts.own_id(id), "name": functions[id], **translated(message, _output)}}


def _output(message: Message) -> Json:
    content = message.get("content")
    media = [part for part in _parts(content) if "text" not in part]
    return {"response": {"output": parts.text_of(content)}} | ({"parts": media} if media else {})


def _declaration(function: Json) -> Json:
    named = {name: function[name] for name in ("name", "description") if function.get(name)}
    return named | {"parametersJsonSchema": function["parameters"]} if function.get("parameters") else named


def _logprobs(result: Any) -> list[Json] | None:
    """Google's two parallel lists as OpenAI's one."""

    def entry(token: Json) -> Json:
        written = text(token.get("token")) or ""
        return {"token": written, "logprob": mend(token.get("logProbability", 0.0)), "bytes": list(written.encode())}

    return [
        entry(token) | {"top_logprobs": list(map(entry, objects(at(result, "topCandidates", place, "candidates"))))}
        for place, token in enumerate(objects(at(result, "chosenCandidates")))
    ] or None
