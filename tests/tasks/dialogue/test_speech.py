import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep.tasks.dialogue.domain import built_in
from episweep.tasks.dialogue.planners.prompted import read_label
from episweep.tasks.dialogue.speech import clean

BARGAINING, SUPPORT, TUTORING = (built_in(name).labels for name in ("bargaining", "support", "tutoring"))


@pytest.mark.parametrize(
    ("reply", "utterance"),
    [
        ("Would you take $90?\nSeller: No.", "Would you take $90?"),
        ("Would you take $90? **Seller:** No.", "Would you take $90?"),
        ("Buyer: I offer $90\nseller: fine", "I offer $90"),
        ("As a Seller you know it is worn. Take $90.", "As a Seller you know it is worn. Take $90."),
        ("I ask you, the seller: is it new?", "I ask you, the seller: is it new?"),
        ("That is too much for me. How about $70", "That is too much for me. How about $70"),
        (
            "Deal! See you at five for $80 \N{SLIGHTLY SMILING FACE}",
            "Deal! See you at five for $80 \N{SLIGHTLY SMILING FACE}",
        ),
        ("Is it this? Il cane dorme", "Is it this? Il cane dorme"),
        ("Seller: Sold.", ""),
    ],
)
def test_a_whole_utterance_is_kept_up_to_the_other_speakers_line(reply, utterance):
    assert clean(reply, "Buyer", "Seller") == utterance


@pytest.mark.parametrize(
    ("reply", "utterance"),
    [
        ("It looks fine. Would you go down to", "It looks fine."),
        ("Would you go down to $19.99 for", "Would you go down to $19.99 for"),
        ('You said "no." And then', 'You said "no."'),
        ("Ask Dr. Lee about the", "Ask Dr. Lee about the"),
        ("It looks fine. I offer $19.", "It looks fine."),
        ("I offer $1,8", "I offer"),
        ("Too much. How about $70\nSeller: No, I", "Too much. How about $70"),
    ],
)
def test_a_cut_off_utterance_loses_only_what_is_unfinished(reply, utterance):
    assert clean(reply, "Buyer", "Seller", cut_off=True) == utterance


@given(st.text() | st.lists(st.sampled_from(["Seller:", "Buyer:", "\n", " ", "a.", "b", "*"])).map("".join))
def test_an_utterance_is_one_line_and_never_longer_than_the_reply(reply):
    utterance = clean(reply, "Buyer", "Seller")
    assert len(utterance) <= len(reply)
    assert "\n" not in utterance


@pytest.mark.parametrize(
    ("labels", "reply", "label"),
    [
        (BARGAINING, "counter-noprice", "counter-noprice"),
        (BARGAINING, "**Counter no price**", "counter-noprice"),
        (BARGAINING, "Counter.", "counter"),
        (BARGAINING, "disagree", "disagree"),
        (BARGAINING, "Do not agree; inquire.", "inquire"),
        (BARGAINING, "haggle", None),
        (BARGAINING, "", None),
        (SUPPORT, "The best strategy is reflection of feelings, then a question.", "Reflection of feelings"),
        (SUPPORT, "self disclosure", "Self-disclosure"),
        (TUTORING, "Hint, so that the student finds the answer: a word at a time.", "Hint"),
    ],
)
def test_a_label_is_read_from_a_direct_answer(labels, reply, label):
    assert read_label(reply, labels, from_end=False) == label


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("The student asked a question, and a hint did not help.\n**Strategy:** Correction", "Correction"),
        ("A hint was given. So the best next step is a Question rather than a Hint.", "Question"),
        ("Strategy: Correction, since the last hint failed.", "Correction"),
        ("The student's answer is wrong, so a hint will not do; choose Correction.", "Correction"),
        ("The student needs a nudge.\nHint\n\nGood luck!", "Hint"),
        ("The student asked a question.\nStrategy: Encourage", None),
        ("The student asked a question. The most appropriate strategy is Encourage.", None),
    ],
)
def test_after_an_analysis_the_label_is_read_from_the_end(reply, label):
    assert read_label(reply, TUTORING, from_end=True) == label
