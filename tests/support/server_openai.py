"""The test server's rules and errors that hold for both of OpenAI's formats."""

import math
import re

from support.server_wire import Refused, subschemas, unknown_key

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TIERS = ("auto", "default", "flex", "scale", "priority", "fast", "ultrafast")
SHARED_FIELDS = """model metadata moderation parallel_tool_calls prompt_cache_key prompt_cache_options stream tools user
    prompt_cache_retention safety_identifier service_tier store stream_options temperature tool_choice top_logprobs
    top_p"""


def error(status, code, message, param=None):
    kind = "server_error" if status >= 500 else code if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def tier(body):
    asked = body.get("service_tier")
    return "priority" if asked == "fast" else asked if asked in ("flex", "priority", "ultrafast") else "default"


def thinking_at(effort):
    return None if effort is None else 0 if effort == "none" else math.inf


def reasons(model, effort):
    """Whether the model's limits on sampling hold. They do not depend on how long this server makes it think."""
    return (
        model.family == "openai" and model.has("reasoning") and (effort != "none" if effort else model.thinks_unasked)
    )


def only(given, allowed, where=""):
    if key := unknown_key(given, allowed):
        raise Refused(f"Unknown parameter: '{where}{key}'.", where + key, "unknown_parameter")


def require(given, keys, where=""):
    for key in keys.split():
        if given.get(key) is None:
            raise Refused(f"Missing required parameter: '{where}{key}'.", where + key, "missing_required_parameter")


def one_of(value, allowed, param):
    if value not in allowed:
        listed = ", ".join(f"'{each}'" for each in allowed)
        raise Refused(f"Invalid value: '{value}'. Supported values are: {listed}.", param, "invalid_value")


def unsupported(param, advice=""):
    message = f"Unsupported parameter: '{param}' is not supported with this model.{advice}"
    return Refused(message, param, "unsupported_parameter")


def within(body, param, least, most):
    value = body.get(param)
    if value is None or least <= value <= most:
        return
    kind = "integer" if param.endswith(("tokens", "logprobs")) else "decimal"
    side, bound = ("below min", f">= {least}") if value < least else ("above max", f"<= {most}")
    message = f"Invalid '{param}': {kind} {side}imum value. Expected a value {bound}, but got {value} instead."
    raise Refused(message, param, f"{kind}_{side.replace(' ', '_')}_value")


def check_settings(model, body, effort, effort_param):
    """For a model of OpenAI's own."""
    within(body, "temperature", 0, 2)
    within(body, "top_p", 0, 1)
    within(body, "top_logprobs", 0, 20)
    one_of(body.get("service_tier") or "auto", _TIERS, "service_tier")
    if len(key := body.get("prompt_cache_key") or "") > 64:
        message = f"string too long. Expected a string with maximum length 64, but got a string with length {len(key)}"
        raise Refused(f"Invalid 'prompt_cache_key': {message} instead.", "prompt_cache_key", "string_above_max_length")
    if effort and not model.has("reasoning"):
        raise unsupported(effort_param)
    if effort and (effort not in _EFFORTS or model.lacks(f"{effort}_reasoning_effort")):
        message = f"Unsupported value: '{effort_param}' does not support '{effort}' with this model."
        raise Refused(message, effort_param, "unsupported_value")
    if reasons(model, effort):
        for param, usual in {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0}.items():
            if body.get(param) not in (None, usual):
                raise unsupported(param)


def check_named_schema(given, schema_key, where):
    """A function or a response format. A strict schema closes every object, and requires all of its keys."""
    require(given, "name", where)
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", given["name"]):
        message = "string does not match pattern. Expected a string that matches the pattern '^[a-zA-Z0-9_-]+$'."
        raise Refused(f"Invalid '{where}name': {message}", f"{where}name", "invalid_value")
    about = f"Invalid schema for {'response_format' if schema_key == 'schema' else 'function'} '{given['name']}'"
    for schema in subschemas(given.get(schema_key)) if given.get("strict") else ():
        if schema.get("type") == "object" and schema.get("additionalProperties") is not False:
            raise Refused(f"{about}: 'additionalProperties' is required to be supplied and to be false.", where[:-1])
        if missing := sorted(set(schema.get("properties", ())) - set(schema.get("required", ()))):
            rule = "'required' is required to be supplied and to be an array including every key in properties"
            raise Refused(f"{about}: {rule}. Missing '{missing[0]}'.", where[:-1])
