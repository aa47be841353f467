"""The replies in `replies.jsonl` and `hard_replies.jsonl` are model-written and model-labelled."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep.tasks.dialogue.critic.verdicts import Reading, read_verdict
from episweep.tasks.dialogue.domain import BUILT_IN, built_in


def misread(file):
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert rows
    readings = [(row, read_verdict(row["reply"], built_in(row["domain"]))) for row in rows]
    return {row["reply"]: reading for row, reading in readings if reading != Reading(row["verdict"], row["price"])}


def test_every_shared_critic_reply_reads_as_labelled(cases):
    assert misread(cases / "dialogue/critic-replies.jsonl") == {}


def test_paraphrase_negation_and_stray_numbers_are_respected():
    assert misread(Path(__file__).with_name("replies.jsonl")) == {}


def test_a_reply_beyond_the_patterns_is_unreadable_and_never_another_verdict():
    assert set(misread(Path(__file__).with_name("hard_replies.jsonl")).values()) <= {Reading("unreadable")}


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("marker", ["", "- ", "{number}. ", "({letter}) "])
def test_an_echo_of_the_question_and_the_options_does_not_hide_the_answer(name, marker):
    domain = built_in(name)
    sentences = {verdict: spec.sentence for verdict, spec in domain.critic.verdicts.items()}
    menu = [marker.format(number=n + 1, letter="ABCD"[n]) + text for n, text in enumerate(sentences.values())]
    for verdict, sentence in sentences.items():
        assert read_verdict("\n".join([domain.critic.question, *menu, "", sentence]), domain).verdict == verdict


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_offered_sentence_reads_as_its_verdict_and_all_together_as_none(name):
    domain = built_in(name)
    sentences = {verdict: spec.sentence for verdict, spec in domain.critic.verdicts.items()}
    assert [read_verdict(sentence, domain).verdict for sentence in sentences.values()] == list(sentences)
    assert read_verdict("\n".join(sentences.values()), domain).verdict == "unreadable"


@given(st.integers(1, 10**9), st.sampled_from(["${:,.2f}", "{:.2f} dollars", "USD {:,.2f}", "${:.2f}"]))
def test_any_amount_survives_the_way_it_is_written(cents, form):
    reply = f"They reached a deal at {form.format(cents / 100)}."
    assert read_verdict(reply, built_in("bargaining")) == Reading("deal", cents / 100)


WORDS = ["no", "not", "yes", "deal", "solved", "better", "correct", "but", "if", "at", "1,000", *",.?$5k*\n(-"]


@given(st.sampled_from(BUILT_IN), st.text() | st.lists(st.sampled_from(WORDS)).map(" ".join))
def test_any_text_gives_a_verdict_of_the_domain_and_a_price_only_with_a_deal(name, text):
    reading = read_verdict(text, built_in(name))
    assert reading.verdict in (*built_in(name).critic.verdicts, "unreadable")
    assert reading.price is None or reading.verdict == "deal"
