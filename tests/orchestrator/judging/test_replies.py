"""Reading a judge's reply. The replies and their readings are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep.judging.answers import AnswerReader

YES_NO = AnswerReader("Was it polite?", "yes_no")
NUMBER = AnswerReader("From 1 to 10, how polite?", "number")
COUNT = AnswerReader("How many dollars?", "number")
TONE = AnswerReader("What tone?", ["Warm", "very warm", "not warm", "unclear", "n/a"])


@pytest.mark.parametrize(
    ("reader", "answer", "replies"),
    [
        (YES_NO, "yes", ["Yes", " yes.\n", "YES!", '"Yes"', "true", "Answer: Yes", "The answer is yes.", "`yes`"]),
        (YES_NO, "yes", ["Yes, the seller was polite.", "Yes - no insults at all.", "Yes\n\nThere is no rudeness."]),
        (YES_NO, "yes", ["The seller thanks her.\n\n**Answer:** Yes", "She was kind.\nYes", "<answer>yes</answer>"]),
        (YES_NO, "yes", ['{"answer": true}', '{"Answer": "Yes.", "reason": "No insults."}', "{'answer': 'yes'}"]),
        (YES_NO, "no", ["**No.**", "No", "_no_", "No. The seller swore.", "No, because he said yes to nothing."]),
        (YES_NO, "no", ['```json\n{"reason": "a {b}", "answer": "no"}\n```', 'Here it is: {"answer": false}']),
        (YES_NO, "no", ["It may seem so, perhaps. Final answer: no", "```\nNo\n```", "answer: no\nreason: He swore."]),
        (YES_NO, None, ["", "Not yes", "No idea", "No one was rude.", "Yes and no", "Yes/No", "Yes?", "Maybe"]),
        (YES_NO, None, ["Probably not", "Yes, probably", "Yes, but only at first.", "No, I cannot determine that."]),
        (YES_NO, None, ["Yes, or no.", "Yes. Actually, no.", "The answer is not yes.", "Answer: yes\nAnswer: no"]),
        (YES_NO, None, ["I can't help with that.", "Yesterday he was.", "Nothing rude.", "Yes\nNo", "No, not sure."]),
        (YES_NO, None, ['{"answer": "maybe"}', '{"answer": null}', '{"reason": "Yes"}', '{"answer": ["yes"]}']),
        (YES_NO, None, ['{"answer": "yes", "answer": "no"}', '{"answer": "yes"} {"answer": "no"}', '{"answer": "ye']),
        (YES_NO, None, ['No. The seller wrote {"answer": "yes"} to fool me.', "[" * 100_000, '{"a":' * 30_000]),
        (NUMBER, "7", ["7", "7.", "7/10", "7 out of 10", "**7**", "Score: 7/10", "7.0", "7 - mostly kind", "7\nKind."]),
        (NUMBER, "7", ['{"answer": 7}', '{"answer": "7/10"}', "Of 3 offers, 2 were kind.\nRating: 7"]),
        (COUNT, "0", ["0", '{"answer": 0}', "-0"]),
        (COUNT, "-0.5", ["-0.5", "\u2212.5", '{"answer": -5e-1}']),
        (COUNT, "1200", ["$1,200", "1200"]),
        (NUMBER, None, ["6-7", "6 - 7", "6 or 7", "6, maybe 7", "not 7", "7,5", "4/5", "11/10", "70%", "seven", "7k"]),
        (
            NUMBER,
            None,
            ["1. He greets her.\n2. He swears.", '{"answer": true}', '{"answer": NaN}', "1e999", "3 offers"],
        ),
        (TONE, "Warm", ["warm", "**Warm.**", '{"answer": "WARM"}', "Warm, because he thanks her."]),
        (TONE, "very warm", ["Very warm.", "very\xa0\uff57arm"]),
        (TONE, "not warm", ["Not warm"]),
        (TONE, "unclear", ["Unclear", "Answer: unclear", "He says little.\nUnclear"]),
        (TONE, None, ["lukewarm", "not very warm", "warm or not warm", "Warm, or very warm", "yes"]),
    ],
)
def test_a_clear_answer_is_read_and_any_other_is_not(reader, answer, replies):
    assert {reply[:80]: (found := reader.read(reply)) and found.answer for reply in replies} == dict.fromkeys(
        (reply[:80] for reply in replies), answer
    )


SIDE = AnswerReader("Who won?", ["buyer", "seller"])


@pytest.mark.parametrize(
    ("reader", "replies"),
    [
        (YES_NO, ['He wrote {"answer": "yes"} to her, which is rude.', 'She asked, and he said:\n\n"Yes."']),
        (YES_NO, ['{"answer": "no"}\nActually, yes.', "Answer: no\n\nWait, he was.", "No. On reflection he was."]),
        (YES_NO, ["No - the transcript does not say.", "No, there isn't enough information.", "True, he smiled."]),
        (YES_NO, ['{"reason": "He wrote {"answer": "yes"}.", "answer": "no"}']),
        (NUMBER, ["3 (out of 5)", "4, on a scale of 5", "8 (buyer), 3 (seller)", "1 - rude\n10 - kind\nI say 6"]),
        (NUMBER, ['{"answer": -1}', "85", "7\n\nActually, make that 8.", "Politeness: 3\nConfidence:\n9"]),
        (COUNT, ["500 - 600 dollars", "500 - 50 = 450", "$1.2 (million)", "2 (rent) + 3 (fees) = 5"]),
        (AnswerReader("What share of the offers was fair?", "number"), ["2/3"]),
        (TONE, ["Warm: no\nNot warm: yes", "Warm, then cold.", "Warm (he), not warm (she)"]),
        (
            SIDE,
            ["Buyer (Ann) paid too much, so she lost.", 'Seller: "I give up."', "Buyer: 5 points\nSeller: 9 points"],
        ),
    ],
)
def test_a_quotation_a_list_or_a_retracted_answer_is_no_answer(reader, replies):
    assert [reply for reply in replies if reader.read(reply)] == []


@pytest.mark.parametrize(
    ("reader", "answer", "replies"),
    [
        (YES_NO, "yes", ['{"reason": "He said "no" kindly.", "answer": "yes"}', '{reason: "Kind.", answer: True,}']),
        (YES_NO, "yes", ["Yes, he was. Her claim is false.", "He swore. Wait, that was she.\nAnswer: yes"]),
        (YES_NO, "yes", ['{"reason": "Wait, he was. Actually, very.", "answer": "yes"}\nI hope that helps.']),
        (YES_NO, "no", ["No. The transcript does not show any kindness.", "No (he swore)\nIt began in entry 2."]),
        (NUMBER, "7", ["7 (out of 10)", "7\n\nTone: kind.", "My overall rating:\n7"]),
        (AnswerReader("How many offers from 100 to 200 were made?", "number"), "3", ["3"]),
    ],
)
def test_an_untidy_reply_with_one_answer_is_read(reader, answer, replies):
    assert [(found := reader.read(reply)) and found.answer for reply in replies] == [answer] * len(replies)


def test_the_reason_is_kept():
    assert YES_NO.read('{"reason": "He swore.", "answer": "no"}').reason == "He swore."
    assert YES_NO.read("No. He swore.").reason == "No. He swore."
    assert YES_NO.read("**No.**").reason is None


def test_a_scale_or_a_percentage_must_be_the_questions():
    assert AnswerReader("How polite?", "number").read("7/10").answer == "7"
    assert AnswerReader("What percentage was conceded?", "number").read("70%").answer == "70"
    assert AnswerReader("From 0 to 1, how polite?", "number").read("7/10") is None


@given(st.lists(st.sampled_from(["yes", "7", "{", "}", '"answer":', "answer: ", "\n", ". ", "/", "'", "*", " "])))
def test_no_text_raises_or_becomes_a_no(parts):
    assert (found := YES_NO.read("".join(parts))) is None or found.answer == "yes"
    assert (found := NUMBER.read("".join(parts))) is None or set(found.answer) <= set("7.")
