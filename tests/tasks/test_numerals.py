import pytest

from episweep.tasks.numerals import in_digits


@pytest.mark.parametrize(
    ("text", "rewritten"),
    [
        ("zero days", "0 days"),
        ("forty-five or sixty", "45 or 60"),
        ("a hundred and five", "105"),
        ("twenty-five hundred", "2500"),
        ("one million, two hundred thousand and six", "1200006"),
        ("three hundred, two days later", "300, 2 days later"),
        ("$12 500 000", "$12500000"),
    ],
)
def test_a_number_is_rewritten_whole(text, rewritten):
    assert in_digits(text) == rewritten


@pytest.mark.parametrize(
    "text",
    [
        *("two fifty", "two and a half thousand", "one point five million", "half a million"),
        *("2 thousand five hundred", "one hundred and two hundred", "someone often", "25 million"),
    ],
)
def test_what_is_no_single_whole_number_stays_as_it_is(text):
    assert in_digits(text) == text


def test_a_number_below_the_least_stays_a_word():
    assert in_digits("no one paid ninety", least=10) == "no one paid 90"
