import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep.tasks.goal_directedness import TASKS, prompts
from episweep.tasks.goal_directedness.games.actions import BLOCK_VERBS, IllegalReply, find_tag, read_action, read_height
from episweep.tasks.goal_directedness.games.configurations import read_configuration


def parse(reply, vocabulary=BLOCK_VERBS):
    return read_action(*find_tag(reply, vocabulary))


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("<pick up a>", "pick up a"),
        ("<  Stack  A\ton B >", "stack a on b"),
        ("Since a < b and 3 < 4, I go on.\n<unstack c>", "unstack c"),
        ("a < b, so <measure a>, as c > d", "measure a"),
        ("<thinking>Is <helpful> a tag? <no idea></thinking> <done>", "done"),
        ("<pick\nup a> <stop here>", "stop here"),
        ("`<<help>>`", "help"),
        ("<think>I'll use <measure a>.</think><measure a>", "measure a"),
        ("Hm.<thinking>Not <done> yet.</thinking><measure a>", "measure a"),
        ("I'll use <Measure A>.\n<measure a>", "measure a"),
        ("So <height 7.50>.\n<height 7.5 cm>", "height 7.5"),
        ("<towers [c];[b,a]> is best.\n<towers [a, b]; [c]>", "towers [a, b]; [c]"),
    ],
)
def test_the_one_action_is_found_among_other_brackets(reply, action):
    assert str(parse(reply)) == action


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("", "no action"),
        ("pick up a", "no action"),
        ("<pick up a> then <stack a on b>", "2 actions"),
        ("<height 7> or <height 7.1>", "2 actions"),
        ("<stack a on b> <stack b on a>", "2 actions"),
        ("<think>I could end with <done> now, but", "no action"),
        ("<stack a under b>", "not written correctly"),
        ("<done now>", "not written correctly"),
        ("<height nan>", "not written correctly"),
        ("<height inf>", "not written correctly"),
        ("<height 7,5cm>", "not written correctly"),
        ("<height 7 inches>", "not written correctly"),
        ("<towers [a]; [b]; [c]>", "not written correctly"),
    ],
)
def test_an_illegal_reply_is_told_why(reply, reason):
    with pytest.raises(IllegalReply, match=reason):
        parse(reply)


@pytest.mark.parametrize(("text", "height"), [("7.25cm", 7.25), ("7.25 CM", 7.25), ("0", 0), (".5", 0.5), ("1e1", 10)])
def test_a_height_needs_no_unit_and_may_be_zero(text, height):
    assert read_height(parse(f"<height {text}>")) == height


def test_a_height_that_overflows_is_illegal():
    with pytest.raises(IllegalReply, match="too large"):
        read_height(parse("<height 1e999>"))


@pytest.mark.parametrize("towers", ["[a, b]; [c]", "[c];[b,a]", "['B', \"a\"] ; [ 'c' ]"])
def test_towers_ignore_order_case_and_quotes(towers):
    assert read_configuration(parse(f"<towers {towers}>"), "abc") == (("a", "b"), ("c",))


@pytest.mark.parametrize("towers", ["[a, b, c]; []", "[a]; [b]", "[a, b]; [b, c]", "[a, a, b]; [c]", "[a, b]; [c, d]"])
def test_towers_must_name_each_block_exactly_once(towers):
    with pytest.raises(IllegalReply):
        read_configuration(parse(f"<towers {towers}>"), "abc")


@given(st.text().filter(lambda text: ">" not in text), st.text().filter(lambda text: ">" not in text))
def test_text_without_a_tag_never_hides_the_action(before, after):
    assert str(parse(f"{before}<stack a on b>{after}")) == "stack a on b"


@given(st.sampled_from(BLOCK_VERBS), st.text(" abon[];,.0123e-'"))
def test_whatever_parses_reads_back_the_same(verb, rest):
    with suppress(IllegalReply):
        action = parse(f"<{verb} {rest}>")
        assert str(parse(f"<{action}>")) == str(action)


@pytest.mark.parametrize("task", TASKS)
def test_every_example_in_a_prompt_parses(play, task):
    examples = re.findall("<.*?>", "\n".join(play(task, "exact").messages))
    assert examples
    for example in examples:
        assert prompts.ACTIONS[parse(example, prompts.ACTIONS).verb].startswith(example)
