"""Replies for the test server that use a request's tools and fit its schema: `Server(replies=obliging)`."""

import json
import random

from support.server_shapes import ToolCalls, prompt_blocks

_WORDS = ["amber", "bridge", "cedar", "delta", "ember", "field"]


def obliging(body):
    """Answers the user by calling every tool, and their results in text. The reply is fixed by the prompt.

    Like a server that constrains its decoding, it calls no tool while it is held to a schema.
    """
    blocks = [block[:2] for block in prompt_blocks(body)]
    rng = random.Random(repr(blocks))
    if schema := enforced_schema(body):
        return json.dumps(instance(schema, rng))
    if (tools := offered_tools(body)) and blocks[-1][0] == "user":
        return ToolCalls(*[(name, instance(schema, rng)) for name, schema in tools.items()])
    return " ".join(rng.choices(_WORDS, k=6))


def offered_tools(body):
    """The schema of each function's arguments, by its name, in any wire format."""
    listed = body.get("tools") or ()
    declared = [each.get("functionDeclarations") or each.get("function_declarations") or [each] for each in listed]
    keys = ("parameters", "input_schema", "parametersJsonSchema")
    functions = [each.get("function", each) for group in declared for each in group]
    return {each["name"]: next((each[key] for key in keys if each.get(key)), {}) for each in functions}


def enforced_schema(body):
    """The schema that the request holds the answer to, in any wire format, or None."""
    config = body.get("generationConfig") or {}
    named = [
        (body.get("response_format") or {}).get("json_schema"),
        (body.get("text") or {}).get("format"),
        (body.get("output_config") or {}).get("format"),
        body.get("output_format"),
        {"schema": config.get("responseJsonSchema") or config.get("response_json_schema")},
    ]
    return next((each["schema"] for each in named if each and each.get("schema")), None)


def instance(schema, rng, root=None):
    """A value that fits a JSON schema."""
    root = root or schema
    if "$ref" in schema:
        return instance(root["$defs"][schema["$ref"].rpartition("/")[2]], rng, root)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    if "anyOf" in schema:
        return instance(rng.choice(schema["anyOf"]), rng, root)
    match schema.get("type", "object").lower():
        case "object":
            return {name: instance(inner, rng, root) for name, inner in schema.get("properties", {}).items()}
        case "array":
            return [instance(schema["items"], rng, root) for _ in range(schema.get("minItems", 1))]
        case "integer" | "number":
            return rng.randint(int(schema.get("minimum", 1)), int(schema.get("maximum", 5)))
        case "boolean":
            return rng.random() < 0.5
        case "string":
            return rng.choice(_WORDS)
    return None
