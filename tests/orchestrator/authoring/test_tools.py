import asyncio
import enum
import functools
import json
import sqlite3
from asyncio import run
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep import Reply, ToolError, TooManyTurns, Unscorable, Usage, once
from episweep.authoring.tools import Tool
from episweep.providers.codecs.parts import tool_call

SUBMIT = {"type": "function", "function": {"name": "submit", "parameters": {"type": "object", "properties": {}}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 200}}


class Shop:
    def __init__(self):
        self.refunded = []

    def refund(self, order: int, reason: Literal["late", "broken"] = "late") -> str:
        """Refund an order.

        Args:
            order: The number on the receipt.

        Returns:
            A confirmation.
        """
        if order in self.refunded:
            raise ToolError("That was refunded already.")
        self.refunded.append(order)
        return f"Refunded {order}."

    @once
    def rate(self, currency: str) -> float:
        return 1.5


def roles(messages):
    return [message["role"] for message in messages]


def test_a_schema_comes_from_the_signature_and_the_docstring():
    properties = {
        "order": {"type": "integer", "description": "The number on the receipt."},
        "reason": {"enum": ["late", "broken"], "type": "string", "default": "late"},
    }
    assert Tool(Shop().refund).schema["function"] == {
        "name": "refund",
        "description": "Refund an order.\n\nReturns: A confirmation.",
        "parameters": {"type": "object", "properties": properties, "required": ["order"]},
    }


@pytest.mark.parametrize(
    "section", [":param title: What it is called.", "Parameters\n---\ntitle\n  What it is called."]
)
def test_other_docstring_styles_are_read_and_a_parameter_may_be_named_title(section):
    def find(title: "str"): ...

    find.__doc__ = "Find a book.\n\n" + section.replace("---", "-" * 10)
    function = Tool(find).schema["function"]
    assert function["description"] == "Find a book."
    assert function["parameters"]["properties"] == {"title": {"type": "string", "description": "What it is called."}}


def test_each_episodes_closure_gets_its_own_choices_in_its_own_order():
    def choices(*names):
        def pick(name: Literal[names]): ...

        return Tool(pick).schema["function"]["parameters"]["properties"]["name"]["enum"]

    assert [choices("a", "b"), choices("b", "a"), choices("c", "d")] == [["a", "b"], ["b", "a"], ["c", "d"]]


class Size(enum.Enum):
    SMALL = "small"


@dataclass
class Item:
    size: Size


class Model(pydantic.BaseModel):
    size: Size


class Struct(msgspec.Struct):
    size: Size


@pytest.mark.parametrize("kind", [Item, Model, Struct])
def test_arguments_arrive_as_their_types(kind):
    def order(first: int, /, items: list[kind], *more, note: str | None = None, **others):
        return first, items, note

    assert Tool(order).bind('{"items": [{"size": "small"}], "first": 1}')() == (1, [kind(size=Size.SMALL)], None)


def test_pydantics_fields_give_bounds_and_defaults(stage):
    def page(number: Annotated[int, pydantic.Field(ge=1)], size: int = pydantic.Field(10, le=50)):
        return [number, size]

    results = stage.results(("page", {"number": 1}), ("page", {"number": 0, "size": 51}), tools=[page])
    assert results[0] == "[1, 10]"
    assert "number: Input should be greater" in results[1] and "size: Input should be less" in results[1]


def test_what_a_partial_fixes_is_hidden_from_the_model(stage):
    def query(db: sqlite3.Connection, sql: str, is_admin: bool):
        """Ask the database."""
        return [db, sql, is_admin]

    tool = functools.partial(query, "db", is_admin=False)
    results = stage.results(("query", {"sql": "x"}), ("query", {"sql": "x", "is_admin": True}), tools=[tool])
    assert results[0] == '["db", "x", false]' and "no field 'is_admin'" in results[1]
    assert Tool(tool).schema["function"]["description"] == "Ask the database."


def test_once_marks_functions_methods_and_whatever_wraps_them(stage):
    async def search(words: str):
        return words

    @functools.wraps(once(search))
    def logged(words):
        return search(words)

    class Lookup:
        def __call__(self, words: str):
            return words

    shop = Shop()
    marked = [once(search), logged, functools.partial(once(search)), shop.rate, once(shop.refund), once(Lookup())]
    assert all(Tool(tool).runs_once for tool in marked)
    assert not any(Tool(tool).runs_once for tool in [search, shop.refund, Lookup()])
    calls = ("search", {"words": "a"}), ("rate", {"currency": "EUR"})
    assert stage.results(*calls, tools=[once(search), shop.rate]) == ["a", "1.5"] and shop.rate("EUR") == 1.5
    assert stage.ran == [("search", True), ("rate", True)]


def needs_database(db: sqlite3.Connection): ...


def has_unknown_type(value: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"tools": [lambda: 1]}, "Define it with `def`"),
        ({"tools": [needs_database]}, "'needs_database' cannot be a tool.*functools.partial"),
        ({"tools": [has_unknown_type]}, "'Missing' is not defined"),
        ({"tools": [Shop().refund, Shop().refund]}, "Two tools are named 'refund'"),
        ({"tools": Shop().refund}, "as a list"),
        ({"tools": ["refund"]}, "A tool is a function"),
        ({"max_tool_turns": 0}, "above 0"),
    ],
)
def test_a_bad_tool_is_refused_before_any_call(stage, keywords, words):
    with pytest.raises((TypeError, ValueError), match=words):
        stage.agent(**keywords)


def test_calls_of_one_reply_run_one_after_another_in_the_models_order(stage):
    log = []

    async def wait(seconds: float):
        await asyncio.sleep(seconds)
        log.append(seconds)

    agent = stage.agent([("wait", {"seconds": 0.01}), ("wait", {"seconds": 0})], "Done.", "Bye.", tools=[wait])
    assert run(agent.reply("Go.")) == "Done." and log == [0.01, 0]
    assert [message.get("tool_call_id") for message in agent.history] == [None, None, "c10", "c11", None]
    run(agent.reply("Thanks."))
    assert stage.sent[-1][0] == agent.history[:-1]


def test_the_models_mistakes_and_tool_errors_go_back_to_it(stage):
    shop = Shop()
    wrong = [{"order": "seven"}, {}, {"order": 7, "raeson": "broken"}, '{"order": 7', "[7]", '{"order": NaN}']
    calls = [("refnud", {}), *[("refund", each) for each in [*wrong, {"order": 7}, {"order": 7}]]]
    unknown, *misfits, done, again = stage.results(*calls, tools=[shop.refund])
    assert unknown == "Error: There is no tool 'refnud'. The tools are: refund."
    assert all(each.startswith("Error: The arguments of refund are wrong.") for each in misfits)
    assert (done, again, shop.refunded) == ("Refunded 7.", "Error: That was refunded already.", [7])
    assert len(stage.ran) == len(calls)
    assert all(type(json.loads(call["function"]["arguments"])) is dict for call in stage.sent[1][0][1]["tool_calls"])


TEXTS = st.text('{}[]":,\\ 1u')
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["order", "reason", ""]), inner),
    max_leaves=4,
)


@given(JSON.map(json.dumps) | TEXTS | st.just("[" * 100_000))
def test_no_arguments_can_fail_the_episode_or_reach_a_tool_untyped(make_stage, arguments):
    shop = Shop()
    [result] = make_stage().results(("refund", arguments), tools=[shop.refund])
    assert result.startswith("Error: ") != bool(shop.refunded) and all(type(each) is int for each in shop.refunded)


def test_a_call_without_id_or_with_arguments_as_an_object_is_mended(stage):
    calls = [{"function": {"name": "refund", "arguments": {"order": 7}}}, {"id": "x", "function": None}]
    agent = stage.agent(Reply("", "stop", Usage(), calls), "Done.", tools=[Shop().refund])
    run(agent.reply("Go."))
    _, asked, first, second, _ = agent.history
    assert [call["id"] for call in asked["tool_calls"]] == [first["tool_call_id"], "x"] and first["tool_call_id"]
    assert first["content"] == "Refunded 7." and "no tool" in second["content"]


def test_any_other_exception_reaches_the_task_and_leaves_a_history_that_can_go_on(stage):
    def crash():
        raise KeyError("bug")

    agent = stage.agent([("refund", {"order": 7}), ("crash", {})], "Sorry.", tools=[Shop().refund, crash])
    with pytest.raises(KeyError):
        run(agent.reply("Go."))
    run(agent.reply("Well?"))
    assert [each["content"] for each in stage.sent[1][0][2:]] == [
        "Refunded 7.",
        "Error: This call has no result.",
        "Well?",
    ]


@pytest.mark.parametrize("calls", [[tool_call("c", "refund", {"order": 7})], []])
def test_a_cut_off_reply_runs_no_tool_and_is_no_answer(stage, calls):
    shop = Shop()
    agent = stage.agent([("refund", {"order": 1})], Reply("", "length", Usage(), calls), tools=[shop.refund])
    with pytest.raises(Unscorable, match=r"Raise sampling\.max_tokens"):
        run(agent.reply("Go."))
    assert shop.refunded == [1]


def test_the_loop_ends_at_its_limit_and_each_reply_has_its_own(stage):
    shop = Shop()
    turns = [[("refund", {"order": order})] for order in range(5)]
    agent = stage.agent(*turns, "Done.", tools=[shop.refund], max_tool_turns=2)
    with pytest.raises(TooManyTurns, match="after 2 turns"):
        run(agent.reply("Go."))
    assert run(agent.reply("Go on.")) == "Done." and shop.refunded == [0, 1, 3, 4]
    assert stage.sent[3][0][-2] == {"role": "assistant", "content": ""}


def test_a_long_result_keeps_both_ends_around_a_mark(stage):
    def say(text: str, fails: bool = False):
        if fails:
            raise ToolError(text)
        return text

    calls = [
        ("say", {"text": text, "fails": text[0] == "e"}) for text in ("1234567890", "start" + "x" * 2000 + "ended")
    ]
    whole, cut, error = stage.results(
        *calls, ("say", {"text": "e" * 99, "fails": True}), tools=[say], max_tool_result=10
    )
    assert (whole, cut) == ("1234567890", "start\n[... 2,000 characters were cut ...]\nended") and "were cut" in error


def test_results_are_sent_as_json(stage):
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        row = db.execute("SELECT 'é' AS size").fetchone()
    small = {"size": Size.SMALL}
    values = [None, {1: (2,)}, Item(**small), Model(**small), Struct(**small), numpy.arange(2), [row], Path("a")]
    left = iter(values)

    def get():
        return next(left, object())

    results = stage.results(*[("get", "")] * len(values), tools=[get])
    assert results == ["null", '{"1": [2]}', *['{"size": "small"}'] * 3, "[0, 1]", '[{"size": "é"}]', '"a"']
    with pytest.raises(TypeError, match="Return text or plain data"):
        stage.results(("get", {}), tools=[get])


def test_images_follow_the_results_in_a_users_message_and_are_never_cut(stage):
    def look():
        return ["The page.", IMAGE]

    results = stage.results(("look", {}), ("look", {}), tools=[look], max_tool_result=20)
    assert results == [*["The page.\n(The image follows.)"] * 2, [IMAGE, IMAGE]]
    assert roles(stage.sent[-1][0]) == ["user", "assistant", "tool", "tool", "user"]


@pytest.mark.parametrize("functions", [[], [Shop().refund]])
def test_a_call_to_a_tool_given_as_a_schema_stays_in_the_history_for_the_task(stage, functions):
    agent = stage.agent([("submit", {})], "Bye.", tools=[*functions, SUBMIT])
    assert run(agent.reply("Go.")) == "" and stage.sent[0][1]["tools"][-1] == SUBMIT and not stage.ran
    [call] = agent.history[-1]["tool_calls"]
    agent.history.append({"role": "tool", "tool_call_id": call["id"], "content": "Accepted."})
    run(agent.reply("Thanks."))
    assert stage.sent[1][0] == agent.history[:-1]


def test_complete_sends_a_functions_schema_and_runs_nothing(stage):
    shop = Shop()
    reply = run(stage.agent([("refund", {"order": 7})]).complete([{"role": "user"}], tools=[shop.refund]))
    assert reply.tool_calls and not shop.refunded and stage.sent[0][1] == {"tools": [Tool(shop.refund).schema]}
