"""The test server's Gemini API. Like Google's, it reads a field's name in camel case or with underscores."""

import base64
import json
import math
import re

from support.server_wire import (
    Refused,
    as_text,
    call_text,
    is_sealed,
    pieces,
    seal,
    subschemas,
    token_entries,
    unknown_key,
)

FAMILIES = ("gemini",)
TOO_LONG = "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({most})."

_FIELDS = """model contents systemInstruction generationConfig safetySettings tools toolConfig cachedContent labels
    serviceTier store cacheControl continuationToken"""
_CONFIG = """temperature topP topK candidateCount maxOutputTokens stopSequences responseLogprobs logprobs seed
    presencePenalty frequencyPenalty responseMimeType responseSchema responseJsonSchema responseFormat thinkingConfig
    responseModalities mediaResolution speechConfig imageConfig enableEnhancedCivicAnswers"""
_DATA = {
    "text": "",
    "inlineData": "mimeType data displayName",
    "fileData": "mimeType fileUri displayName",
    "functionCall": "id name args",
    "functionResponse": "id name response parts willContinue scheduling",
}
_TOOLS = "functionDeclarations googleSearch googleSearchRetrieval googleMaps codeExecution urlContext fileSearch"
_FUNCTION = "name description parameters parametersJsonSchema response responseJsonSchema behavior"
_SCHEMA = """type format title description nullable enum items minItems maxItems properties required minProperties
    maxProperties minLength maxLength pattern example anyOf propertyOrdering default minimum maximum"""
_SKIP_WORDS = ("skip_thought_signature_validator", "context_engineering_is_the_way_to_go")
_SKIPS = (*_SKIP_WORDS, *(base64.b64encode(words.encode()).decode() for words in _SKIP_WORDS))
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    402: "RESOURCE_EXHAUSTED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def error(status, code, message, param=None, **details):
    """Each of `details` is named for its type in `google.rpc`."""
    about = {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}
    listed = [{"@type": f"type.googleapis.com/google.rpc.{kind}", **detail} for kind, detail in details.items()]
    return {"error": about | ({"details": listed} if listed else {})}


def camel(given):
    return {re.sub(r"_([a-z])", lambda found: found[1].upper(), key): value for key, value in (given or {}).items()}


def _many(given):
    return [given] if isinstance(given, dict) else given or []


def _parts(content):
    return [camel(part) for part in _many(content.get("parts"))]


def _config(body):
    return camel(camel(body).get("generationConfig"))


def tier(body):
    asked = (camel(body).get("serviceTier") or "").lower()
    return asked if asked in ("flex", "priority") else "default"


def blocks(body):
    found = [("system", part["text"], False) for part in _parts(camel(body).get("systemInstruction") or {})]
    for content in _many(body.get("contents")):
        role = "assistant" if content.get("role") == "model" else "user"
        for part in _parts(content):
            if call := part.get("functionCall"):
                found.append((role, call_text(call["name"], call.get("args", {})), False))
            elif result := part.get("functionResponse"):
                found.append(("tool", json.dumps(result["response"]), False))
            elif part.get("text") != "" and not part.get("thought"):
                found.append((role, part.get("text") or as_text(part), False))
    return found


def limit(body):
    return _config(body).get("maxOutputTokens")


def thinking(request):
    asked = camel(_config(request.body).get("thinkingConfig"))
    budget = asked.get("thinkingBudget")
    return math.inf if budget == -1 or asked.get("thinkingLevel") else budget


def _only(given, allowed, where=""):
    if not isinstance(given, dict):
        raise Refused(f"Invalid value at '{where}'")
    for key in given:
        if unknown_key(camel({key: None}), allowed):
            at = f" at '{where}'" if where else ""
            raise Refused(f'Invalid JSON payload received. Unknown name "{key}"{at}: Cannot find field.')
    return camel(given)


def _check_schema(given, where):
    """The older fields take a part of OpenAPI's schemas. Those named `...JsonSchema` take JSON Schema."""
    for schema in subschemas(given):
        if isinstance(_only(schema, _SCHEMA, where).get("type"), list):
            raise Refused(
                f"Invalid JSON payload received. Unknown name \"type\" at '{where}': Proto field is not repeating"
            )


def check(request, style):
    body, model = _only(request.body, _FIELDS), request.model
    _check_config(_only(body.get("generationConfig") or {}, _CONFIG, "generation_config"), model)
    for place, tool in enumerate(_many(body.get("tools"))):
        for index, function in enumerate(_only(tool, _TOOLS, f"tools[{place}]").get("functionDeclarations", ())):
            where = f"tools[{place}].function_declarations[{index}]"
            _check_schema(_only(function, _FUNCTION, where).get("parameters"), f"{where}.parameters")
    choice = _only(body.get("toolConfig") or {}, "functionCallingConfig retrievalConfig", "tool_config")
    _only(choice.get("functionCallingConfig") or {}, "mode allowedFunctionNames", "tool_config.function_calling_config")
    declares = any("functionDeclarations" in camel(tool) for tool in _many(body.get("tools")))
    if declares and _config(body).get("responseMimeType") == "application/json" and (0, 0) < model.generation < (3, 0):
        raise Refused("Function calling with a response mime type: 'application/json' is unsupported")
    if not (contents := _many(body.get("contents"))):
        raise Refused("* GenerateContentRequest.contents: contents is not specified\n")
    if "systemInstruction" in body and model.lacks("system_messages"):
        raise Refused(f"Developer instruction is not enabled for models/{model.name}")
    if "systemInstruction" in body:
        _check_content(body["systemInstruction"], "system_instruction")
    for place, content in enumerate(contents):
        _check_content(content, f"contents[{place}]", place and contents[place - 1].get("role") == "model")
        if content.get("role", "user") not in ("user", "model"):
            raise Refused("Please use a valid role: user, model.")
    if contents[-1].get("role") == "model" and model.lacks("sampling_params"):  # both changed with 3.6 Flash
        raise Refused("Requests ending with a model turn are not supported.")
    _check_responses(contents)
    if _signs(model, request.thinking):
        _check_current_turn(contents)


def _signs(model, thinks):
    return model.generation >= (3, 0) or (thinks and not model.facts)


def _check_config(config, model):
    """Stricter than Google, which ignores sampling on models that lack it. The wording of that refusal is ours."""
    for name in ("temperature", "topP", "topK"):
        if (
            model.lacks("sampling_params")
            and config.get(name) is not None
            and (name, config[name]) != ("temperature", 1)
        ):
            raise Refused(f"{name} is not supported for this model.")
    if not 0 <= (config.get("temperature") or 0) <= 2:
        rule = "temperature must be in the range [0.0, 2.0]."
        raise Refused(f"* GenerateContentRequest.generation_config.temperature: {rule}\n")
    if (asked := config.get("maxOutputTokens") or 0) > (most := model.facts.get("max_output_tokens", math.inf)):
        rule = f"the supported range is from 1 (inclusive) to {most + 1} (exclusive)"
        raise Refused(f"Unable to submit request because it has a maxOutputTokens value of {asked} but {rule}.")
    if config.get("responseLogprobs") and model.lacks("logprobs"):
        raise Refused("Logprobs is not enabled for this model")
    _check_schema(config.get("responseSchema"), "generation_config.response_schema")
    if config.keys() & {"responseSchema", "responseJsonSchema"} and "responseMimeType" not in config:
        raise Refused("Response schema with a response mime type: 'text/plain' is unsupported")
    where = "generation_config.thinking_config"
    asked = _only(config.get("thinkingConfig") or {}, "includeThoughts thinkingBudget thinkingLevel", where)
    level = (asked.get("thinkingLevel") or "").lower()
    if level and "thinkingBudget" in asked:
        raise Refused("You can only set only one of thinking budget and thinking level.")
    unknown = level not in ("minimal", "low", "medium", "high") and not model.has(f"{level}_reasoning_effort")
    if level and (unknown or model.lacks(f"{level}_reasoning_effort") or (0, 0) < model.generation < (3, 0)):
        raise Refused(f"Thinking level {level.upper()} is not supported for this model.")
    if asked.get("thinkingBudget") == 0 and model.lacks("none_reasoning_effort"):
        raise Refused("Budget 0 is invalid. This model only works in thinking mode.")


def _check_content(content, where, goes_on=False):
    if not (parts := _many(_only(content, "role parts", where).get("parts"))):
        raise Refused(f"* GenerateContentRequest.{where}.parts: contents.parts must not be empty.\n")
    for place, given in enumerate(parts):
        inside = f"{where}.parts[{place}]"
        part = _only(given, f"{' '.join(_DATA)} thought thoughtSignature mediaResolution videoMetadata", inside)
        signed = part.get("thoughtSignature")
        if signed and signed not in _SKIPS and not is_sealed("gemini", signed):
            raise Refused("Corrupted thought signature.")
        # Google's own client sends back the empty part that closes a stream.
        closes_a_stream = content.get("role") == "model" and part.get("text") == "" and (signed or place or goes_on)
        if not (closes_a_stream or any(part.get(kind) for kind in _DATA)):
            raise Refused("Unable to submit request because it must have a text parameter.")
        for kind in part.keys() & _DATA.keys() - {"text"}:
            data = _only(part[kind], _DATA[kind], f"{inside}.{kind}")
            if not isinstance(data.get("response" if kind == "functionResponse" else "args", {}), dict):
                raise Refused(f"Invalid value at '{inside}.{kind}' (type.googleapis.com/google.protobuf.Struct)")


def _check_responses(contents):
    calls = []
    for content in [*contents, {}]:
        results = [part["functionResponse"] for part in _parts(content) if "functionResponse" in part]
        if results and not calls:
            raise Refused("Please ensure that function response turn comes immediately after a function call turn.")
        names = [sorted(each.get("name", "") for each in side) for side in (calls, results)]
        ids = [{each["id"] for each in side if each.get("id")} for side in (calls, results)]
        if names[0] != names[1] or not ids[1] <= ids[0]:
            rule = "is equal to the number of function call parts of the function call turn"
            raise Refused(f"Please ensure that the number of function response parts {rule}.")
        calls = [part["functionCall"] for part in _parts(content) if "functionCall" in part]


def _check_current_turn(contents):
    """Since the user last spoke, the first call of each step needs its signature."""
    for place, content in reversed(list(enumerate(contents))):
        parts = _parts(content)
        if content.get("role") != "model" and not any("functionResponse" in part for part in parts):
            return
        first = next((part for part in parts if "functionCall" in part), None)
        if first and not first.get("thoughtSignature"):
            which = f"function call `default_api:{first['functionCall']['name']}` , position {place + 1}"
            raise Refused(
                f"Function call is missing a thought_signature in functionCall parts. Additional data, {which}."
            )


def reply(turn):
    config, usage = _config(turn.asked), turn.usage
    calls = [] if turn.truncated else turn.calls("call")
    parts = [{"text": turn.text}] if turn.text else []
    for call_id, name, arguments in calls:
        named = {"id": call_id} if turn.known.generation >= (3, 0) else {}
        parts.append({"functionCall": {"name": name, "args": arguments, **named}})
    if parts and (_signs(turn.known, turn.thought) or (calls and turn.thought)):
        parts[-len(calls)]["thoughtSignature"] = seal("gemini", turn.serial)
    if turn.thought and camel(config.get("thinkingConfig")).get("includeThoughts"):
        parts.insert(0, {"text": turn.thought, "thought": True})
    candidate = {"content": {"role": "model"} | ({"parts": parts} if parts else {}), "index": 0}
    candidate["finishReason"] = "OTHER" if turn.failed else "MAX_TOKENS" if turn.truncated else "STOP"
    if config.get("responseLogprobs"):
        candidate["logprobsResult"] = _logprobs(token_entries(turn.text, config.get("logprobs")))
    counts = {
        "promptTokenCount": usage.input,
        "candidatesTokenCount": usage.output - usage.thinking,
        "thoughtsTokenCount": usage.thinking,
        "cachedContentTokenCount": usage.read,
        "totalTokenCount": usage.input + usage.output,
        "serviceTier": turn.tier in ("flex", "priority") and turn.tier,
    }
    counts = {name: count for name, count in counts.items() if count}  # Google leaves zeros out
    return {"candidates": [candidate], "usageMetadata": counts, "modelVersion": turn.model, "responseId": turn.serial}


def _logprobs(entries):
    def spelled(some):
        return [{"token": entry["token"], "logProbability": entry["logprob"]} for entry in some]

    likeliest = [{"candidates": spelled(entry["top_logprobs"])} for entry in entries if entry["top_logprobs"]]
    return {"chosenCandidates": spelled(entries)} | ({"topCandidates": likeliest} if likeliest else {})


def chunks(body):
    """A text's signature comes last, on an empty part."""
    candidate, parts, closing = body["candidates"][0], [], {"text": ""}
    for part in candidate["content"].get("parts", ()):
        if "text" in part:
            parts += [
                {"text": piece} | ({"thought": True} if "thought" in part else {}) for piece in pieces(part["text"])
            ]
            closing |= {key: part[key] for key in part.keys() & {"thoughtSignature"}}
        else:
            parts.append(part)
    so_far = dict.fromkeys(("promptTokenCount", "totalTokenCount"), body["usageMetadata"]["promptTokenCount"])
    sent = [
        body | {"candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0}], "usageMetadata": so_far}
        for part in parts
    ]
    return [*sent, body | {"candidates": [candidate | {"content": {"role": "model", "parts": [closing]}}]}]


def events(body, request):
    return [f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks(body)]


def error_event():
    """Google writes it bare, not as an event."""
    return json.dumps(error(503, None, "The model is overloaded. Please try again later."), indent=2) + "\n"
