import enum
import json
import random
from asyncio import run
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episweep import Reply, Unscorable, Usage
from episweep.authoring.schemas import Misfit, answer_schema
from support.server_agent import instance
from support.server_openai import check_named_schema

TEXTS = st.text('{}[]":,`\n 1json')
GOOD = '{"why": "Kind words.", "score": 4}'


@dataclass
class Plain:
    why: str
    score: Annotated[int, pydantic.Field(ge=1, le=5)] = 3


@dataclass
class WithMeta:
    why: str
    score: Annotated[int, msgspec.Meta(ge=1, le=5)] = 3


class Struct(msgspec.Struct):
    why: str
    score: Annotated[int, msgspec.Meta(ge=1, le=5)] = 3


class Model(pydantic.BaseModel):
    why: str
    score: int = pydantic.Field(3, ge=1, le=5)


every_kind = pytest.mark.parametrize("kind", [Plain, WithMeta, Struct, Model])


@every_kind
def test_an_answer_is_an_instance_and_the_provider_enforces_its_fields_in_order(stage, kind):
    agent = stage.agent(GOOD, "Bye.")
    assert run(agent.reply("Rate it.", schema=kind)) == kind(why="Kind words.", score=4)
    [(messages, sampling)] = stage.sent
    named = sampling["response_format"]["json_schema"]
    assert messages == [{"role": "user", "content": "Rate it."}] and named["strict"]
    assert named["schema"] == {
        "type": "object",
        "properties": {"why": {"type": "string"}, "score": {"type": "integer", "minimum": 1, "maximum": 5}},
        "required": ["why", "score"],
        "additionalProperties": False,
    }
    run(agent.reply("Thanks."))
    assert stage.sent[1][1] == {} and agent.history[1]["content"] == GOOD


@every_kind
@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ("I would say 4.", "not valid JSON"),
        ('{"why": "", "score": 9}', "5"),
        ('{"why": "", "Score": 1}', "no field 'Score'"),
        (f"```json\n{GOOD}\n```\nor\n```json\n{GOOD}\n```", "not valid JSON"),
        (Reply(GOOD, "length", Usage(), []), "cut off"),
    ],
)
def test_an_answer_that_does_not_fit_is_asked_for_again(stage, kind, answer, problem):
    assert run(stage.agent(answer, GOOD).reply("Rate it.", schema=kind)).score == 4
    assert problem in stage.sent[1][0][-1]["content"].partition("Answer with only")[0]


@pytest.mark.parametrize("answer", [f"Here:\n```json\n{GOOD}\n```\n", f"```{GOOD}```", GOOD[:-1] + ', "more": "```"}'])
def test_a_fence_or_a_further_field_costs_no_call(stage, answer):
    assert run(stage.agent(answer).reply("Rate it.", schema=Plain)).score == 4


def test_an_answer_that_never_fits_is_a_failure(stage):
    with pytest.raises(Unscorable, match="no answer that fits Plain in 3 attempts"):
        run(stage.agent(*["Four."] * 9).reply("Rate it.", schema=Plain))
    assert len(stage.sent) == 3


@every_kind
@settings(max_examples=40)
@given(TEXTS | st.dictionaries(st.sampled_from(["why", "score", "x"]), st.floats() | TEXTS).map(json.dumps))
def test_any_text_is_an_instance_or_a_misfit(kind, text):
    with suppress(Misfit):
        assert answer_schema(kind).read_answer(text).score in range(1, 6)


def test_an_agent_with_tools_is_only_told_the_schema_until_it_has_answered(stage):
    def look():
        return "A letter."

    agent = stage.agent([("look", {})], "It is kind.", GOOD, tools=[look])
    assert run(agent.reply("Rate it.", schema=Plain)).score == 4
    first, second, last = (sampling for _, sampling in stage.sent)
    assert first.keys() == second.keys() == {"tools"} and '"score"' in agent.history[0]["content"]
    assert last["tool_choice"] == "none" and last["response_format"]


class Mood(enum.Enum):
    CALM = "calm"


class Nested(pydantic.BaseModel):
    parts: list[Plain]
    best: Plain | None = pydantic.Field(description="The best.")
    mood: Mood = Mood.CALM
    kind: Literal["a", "b"] = "a"
    title: str = pydantic.Field(min_length=2)


class NestedStruct(msgspec.Struct):
    parts: list[Struct]
    mood: Mood


@pytest.mark.parametrize("kind", [Nested, NestedStruct])
def test_a_nested_schema_passes_openais_strict_rules_and_what_fits_it_is_read(kind):
    named = answer_schema(kind).response_format["json_schema"]
    check_named_schema(named, "schema", "")
    assert named["strict"] and "$ref" not in json.dumps(named)
    for seed in range(10):
        assert answer_schema(kind).read_answer(json.dumps(instance(named["schema"], random.Random(seed)))).parts


@dataclass
class Tree:
    children: list["Tree"] = field(default_factory=list)


@dataclass
class Scores:
    children: dict[str, int]


@dataclass
class Anything:
    children: Any


@pytest.mark.parametrize(
    ("kind", "keywords", "children"),
    [
        (Tree, {}, [{}]),
        (Scores, {}, {"a": 1}),
        (Anything, {}, 1),
        (Tree, {"response_format": {"type": "json_object"}}, [{}]),
        (Nested, {"response_format": None}, None),
    ],
)
def test_a_schema_that_is_not_enforced_is_told_in_the_prompt(stage, kind, keywords, children):
    answer = {"children": children} if children else {"parts": [], "best": None, "title": "ab"}
    assert isinstance(run(stage.agent(json.dumps(answer), **keywords).reply("Go.", schema=kind)), kind)
    [([question], sampling)] = stage.sent
    assert sampling == keywords and next(iter(answer)) in question["content"]


@pytest.mark.parametrize("kind", [int, {"type": "object"}, Plain("x"), random.Random])
def test_what_is_no_schema_is_refused_before_any_call(stage, kind):
    with pytest.raises(TypeError, match=r"cannot be a schema.*Give a dataclass"):
        run(stage.agent().reply("Go.", schema=kind))


def test_a_class_works_as_response_format(stage):
    assert run(stage.agent(GOOD, response_format=Model).reply("Go.")) == GOOD
    assert run(stage.agent(GOOD).complete([{"role": "user"}], response_format=Model)).text == GOOD
    assert [sampling for _, sampling in stage.sent] == [{"response_format": answer_schema(Model).response_format}] * 2
