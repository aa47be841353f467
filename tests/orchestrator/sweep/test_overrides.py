import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episweep import ConfigError
from episweep.sweep.overrides import _parsed, choices
from episweep.sweep.typed import convert, plain

NAMES = st.from_regex(r"[a-z]{2,6}/[A-Za-z0-9][\w.:@/-]{0,15}", fullmatch=True)


def values(text):
    return [plain(each) for each in choices("key", text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5,10", [5, 10]),
        ("range(3)", [0, 1, 2]),
        ("range(10,4,-3)", [10, 7]),
        ("range(0,0.4,0.1)", [0, 0.1, 0.2, 0.3]),
        ("choice(a,b)", ["a", "b"]),
        ("[1,2]", [[1, 2]]),
        ("[1,2],[3]", [[1, 2], [3]]),
        ("{a:1,b:[x]}", [{"a": 1, "b": ["x"]}]),
        ("'a,b'", ["a,b"]),
        (r"a\,b", ["a,b"]),
        ("null,true,1e-1", [None, True, 0.1]),
        ("", [""]),
        ("José,Zoë", ["José", "Zoë"]),
        ("[東京,Zx65xZ]", [["東京", "Zx65xZ"]]),
        ("~/my cases (2).csv", ["~/my cases (2).csv"]),
        ("http://localhost:8000/v1", ["http://localhost:8000/v1"]),
    ],
)
def test_values_follow_hydras_grammar(text, expected):
    assert values(text) == expected


@pytest.mark.parametrize(
    "text",
    ["a,", "[1,2", "rnage(3)", "range(0,1,0)", "range(0,inf)", "range(0,1,1e-9)", "interval(0,1)", "[" * 500, "it's"],
)
def test_an_unreadable_value_is_refused_by_its_key(text):
    with pytest.raises(ConfigError, match="key"):
        choices("key", text)


def test_values_that_are_read_without_hydra_are_read_as_hydra_does():
    def outcome(read, text):
        try:
            return repr(read("key", text))
        except ConfigError as error:
            return str(error)

    numbers = ["0", "-0", "07", "12", "-3", "+3", "1_000", "1.", ".5", "1.10", "-0.0", "1e6", "1e-07", "1e999", "1e"]
    words = [
        "true",
        "False",
        "null",
        "inf",
        "NaN",
        "e5",
        "a-1",
        "a:b@c+d",
        "é",
        "aé",
        "/",
        "/a/1.py",
        "./1",
        "../a",
        "",
    ]
    ranges = [f"range({inner})" for inner in ("3", "0", "-2", "2,5", "5,2", "-2,0", "03", "1,9,2", "")]
    for text in [*numbers, *words, *ranges, *(f"1.0,{each}" for each in [*numbers, *words, "9" * 30])]:
        assert outcome(choices, text) == outcome(_parsed, text), text


@settings(max_examples=40)
@given(st.lists(NAMES, min_size=1, max_size=4))
def test_model_names_survive(names):
    assert values(",".join(names)) == names


@settings(max_examples=40)
@given(st.lists(st.integers() | st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4))
def test_numbers_survive_and_text_keeps_their_spelling(numbers):
    words = [json.dumps(number) for number in numbers]
    assert values(",".join(words)) == numbers
    assert [convert(each, str, "key") for each in choices("key", ",".join(words))] == words


@settings(max_examples=60)
@given(st.text(st.characters(exclude_characters="\\\0", exclude_categories=["Cs"]), max_size=20))
def test_quoted_text_survives(text):
    assert values("'" + text.replace("'", "\\'") + "'") == [text]


@settings(max_examples=40)
@given(st.integers(-30, 30), st.integers(-30, 30), st.integers(1, 9))
def test_a_range_of_tenths_is_the_range_of_whole_numbers(start, stop, step):
    assert values(f"range({start / 10},{stop / 10},{step / 10})") == [n / 10 for n in range(start, stop, step)]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"a1.,:[]{}()'\" \\$=-é", "range(", "int(", "sort(", "inf", "null"]), max_size=8))
def test_any_text_gives_values_or_a_clear_error(pieces):
    try:
        assert len(choices("key", "".join(pieces))) >= 0
    except ConfigError as error:
        assert "key" in str(error)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("sampling.stop", r'["\n\n"]', ["\n\n"]),
        ("sampling.stop", r'"\nUser:\t"', "\nUser:\t"),
        ("sampling.stop", r"\r\n", "\r\n"),
        ("sampling.stop", r'["\\newline","\boxed{"]', [r"\newline", r"\boxed{"]),
        ("models.a.b.sampling.stop", r"['\n']", ["\n"]),
        ("sampling.extra_body", r'{stop:["\n"],regex:"\n"}', {"stop": ["\n"], "regex": r"\n"}),
        ("sampling.guided_regex", r'"\d+\n"', r"\d+\n"),
        ("task.stop", r'"\n"', r"\n"),
        ("task.file", r'"C:\new\table.csv"', r"C:\new\table.csv"),
        ("task.formula", r'"\nabla \times \\ x"', r"\nabla \times \\ x"),
    ],
)
def test_escapes_are_read_in_stop_sequences_only(key, text, expected):
    assert choices(key, text) == [expected]
