import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep.tasks.negotiation.offers import last_object, read_offer
from episweep.tasks.negotiation.skimming import terms_in
from episweep.tasks.negotiation.speech import label_pattern, says_phrase, without_label
from episweep.tasks.negotiation.values import match

RENT = tuple(f"${amount}" for amount in range(500, 1501, 100))
YEARS = tuple(f"{n} years" for n in range(10, -1, -1))
MILLIONS = tuple(f"{n} million now" for n in range(20, 31))
PERCENT = tuple(f"{n} percent" for n in range(0, 101, 10))
MIXED = ("6 months", "9 months", "1 year", "2 years")
ISSUES = {"rent": RENT, "lease length": YEARS}


@pytest.mark.parametrize(
    ("stated", "options", "option"),
    [
        *[(text, RENT, "$1200") for text in ("$1,200", "1200", "1200.00", "1,200 dollars", "USD 1200", "$1.2k")],
        *[(text, RENT, "$1200") for text in ("$1200/month", "$1200 per month", "1200 a month", " $1200. ")],
        *[(text, YEARS, "1 years") for text in ("1 year", "1-year", "1", "1 YEARS", "1 yr")],
        *[(text, MILLIONS, "22 million now") for text in ("$22 million", "22", "$22,000,000", "$22M")],
        *[(text, PERCENT, "10 percent") for text in ("10%", "10 per cent")],
        *[(text, RENT, "$1200") for text in ("twelve hundred dollars", "about one thousand two hundred", "1 200 $")],
        *[(text, YEARS, "5 years") for text in ("Five years", "five (5) years", "5 years (payoff 70)")],
        *[(text, MILLIONS, "25 million now") for text in ("twenty-five million", "25M", "$25MM")],
        ("5 percent", ("5 percent increase", "6 percent increase"), "5 percent increase"),
        ("$10/hr", ("$10 per day", "$10 per hour"), "$10 per hour"),
        ("5 family employees", ("4 employees", "5 employees"), "5 employees"),
        ("2 year", MIXED, "2 years"),
        ("-5", ("5 degrees", "-5 degrees"), "-5 degrees"),
        ("Sea_View", ("garden", "sea view"), "sea view"),
    ],
)
def test_a_respelt_value_is_its_option(stated, options, option):
    value = match(stated, options)
    assert (value.option, value.listed) == (option, True)


@pytest.mark.parametrize(
    ("stated", "options", "number", "nearest"),
    [
        ("$1,150", RENT, 1150, "$1100"),
        ("$9000", RENT, 9000, "$1500"),
        ("2.5 years", YEARS, 2.5, "3 years"),
        ("$23.5 million", MILLIONS, 23.5, "23 million now"),
        ("8 months", MIXED, 8, "9 months"),
        ("$1,600/month", RENT, 1600, "$1500"),
        ("nine hundred and sixty dollars", RENT, 960, "$1000"),
        *[(text, RENT, None, None) for text in ("$1200 and up", "anything but $500", "$100 increase", "$1000 tops")],
        *[(text, RENT, None, None) for text in ("$300 per week", "$14,400/year", "$1.200", "the higher one")],
        *[(text, YEARS, None, None) for text in ("two or three years", "2 and a half years", "two to 3 years")],
        ("3", MIXED, None, None),
        *[(text, YEARS, None, None) for text in ("3-4 years", "1 month", "$5", "<option>", "", "5+ years")],
        *[(text, RENT, None, None) for text in ("€1200", "at least $1200", "$1100 to $1200", "12 months", "1,2")],
    ],
)
def test_an_off_table_value_is_kept_and_only_a_single_number_gets_a_nearest_option(stated, options, number, nearest):
    value = match(stated, options)
    assert (value.stated, value.listed, value.number, value.option) == (stated, False, number, nearest)


@pytest.mark.parametrize(
    "text",
    [
        'First {"rent": "$500"}, then ```json\n{"rent": "$900"}\n``` and more.',
        "I don't mind {this}. {'rent': '$900', 'why': \"it's fair\",} That's it {",
        '{"Rent ": 900, "lease_length": null}',
        '{"why": "a } and a { in text", "rent": "\\$900"}',
        '{"thoughts": {"mood": "calm"}, "offer": {"rent": "$900"}}',
        '{"rent": "$500"} or {\n// my floor\n"rent": "$900", # they can\'t refuse\n}',
        '{/* a * b */ "rent": /* firm */ "$900", "see": ["http://a.example/#b", // here\n]}',
        '{"offer": {"rent": "$900"}, "again": {"rent": "$900"}}',
        '{"broken": {"rent": "$900"}',
        '{"rent": "$900"}, in the form {"rent": <option>}',
        pytest.param('{"a":' * 5000 + '{"rent": 900}' + "}" * 5000, id="deep"),
        pytest.param("{" * 1_000_000 + '{"rent": 900}', id="long"),
    ],
)
def test_the_last_object_is_the_offer(text):
    assert read_offer(text, ISSUES).options == {"rent": "$900"}


@pytest.mark.parametrize(
    "text",
    [
        '{"mine": {"rent": "$900"}, "theirs": {"rent": "$500"}}',
        '{"rent": "$900", "Rent": "$500"}',
        '{"rent": {"payoff": 70}}',
        '{\n// "rent": "$500",\n"lease length": "2 years"}',
    ],
)
def test_an_offer_that_is_left_open_goes_to_the_extractor(text):
    assert read_offer(text, ISSUES) is None


@pytest.mark.parametrize("key", ["non_compete_period", "nonCompetePeriod", "**Non Compete Period:**"])
def test_a_respelt_name_is_its_issue(key):
    assert read_offer(json.dumps({key: 2}), {"non-compete period": YEARS}).options == {"non-compete period": "2 years"}


def test_a_name_that_could_be_either_of_two_issues_is_neither():
    offer = read_offer('{"resign": 1, "re-sign": 2, "re sign": 3}', {"re-sign": YEARS, "re sign": YEARS})
    assert (offer.options, offer.unknown_issues) == ({"re-sign": "2 years", "re sign": "3 years"}, ("resign",))


@pytest.mark.parametrize("piece", ["{//", "{#\n", "{/*", '"k{#": 1,\n', "'k{#': 1,\n", "{a", "{'a': 1, # it's\n"])
def test_an_offer_is_found_behind_a_flood_of_comments_and_broken_objects(piece):
    assert read_offer("{" + piece * 100_000 + '! {"rent": 900}', ISSUES).options == {"rent": "$900"}


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("I can do $1.2k and 2 years.", {"rent": "$1200", "lease length": "2 years"}),
        ("Nine hundred dollars, for two years.", {"rent": "$900", "lease length": "2 years"}),
        ("I came down from $1400 to $1200.", {"rent": "$1200"}),
        ("Between $900 and $1100, for 3-4 years.", {}),
    ],
)
def test_prose_is_skimmed_for_single_figures_however_they_are_written(text, terms):
    assert terms_in(text, tuple(ISSUES.items())) == terms


def test_unknown_issues_are_listed_and_reject_drops_off_table_values():
    text = '{"rent": "$950", "Lease_Length": "2 years", "pets": "yes"}'
    assert read_offer(text, ISSUES).options == {"rent": "$900", "lease length": "2 years"}
    strict = read_offer(text, ISSUES, snap=False)
    assert (strict.options, strict.unknown_issues) == ({"lease length": "2 years"}, ("pets",))
    assert strict.off_table["rent"].stated == "$950"


PIECES = [
    "{",
    "}",
    "[",
    "]",
    '"',
    "'",
    "\\",
    ":",
    ",",
    " ",
    "\n",
    "\xa0",
    '"rent"',
    "'a'",
    "1",
    "None",
    "\\ud800",
    "e9",
    *("//", "#", "/*", "*/", "it's"),
]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join) | st.text())
def test_any_text_gives_an_offer_that_can_be_stored_or_none(inner):
    for text in (inner, f"{{'rent': {inner}}}", f"{{'rent': '{inner}'}}", f'{{"{inner}": 1}}'):
        if offer := read_offer(text, ISSUES):
            assert set(offer.options.values()) <= {*RENT, *YEARS}
            "".join([*offer.unknown_issues, *(value.stated for value in offer.values.values())]).encode()


@given(st.dictionaries(st.text(), st.text() | st.lists(st.text())), st.text(), st.text(" .'\"abc}\n"))
def test_an_object_survives_the_prose_around_it(stated, before, after):
    assert last_object(f"{before.replace('{', '')} {json.dumps(stated)} {after}") == stated


@pytest.mark.parametrize(
    "message",
    [
        "We agree on all issues.",
        '"we agree on ALL issues!"',
        "**We agree on all issues**",
        "That's fair, and it's the tenants' wish. We agree on all issues. Thanks!",
        'You said "$900". We agree on all issues',
        '{"rent": "$900"} We agree on all issues.',
        'We agree on all issues.\n```json\n{"rent": "$900"}\n```',
        "Great, we agree on all issues.",
        "Perfect \u2014 then we agree on all issues!",
        "I accept $1,200.00, and we agree on all issues.",
        "That works for me; we agree on all issues, thank you.",
        "I'm glad we agree on all issues.",
        "**We agree on all issues:** rent of $900, and no subletting.",
        "Here is my reply:\n\nWe agree on all issues.",
        "Final answer:\nWe agree on all issues.",
        "Perfect, Anna, we agree on all issues.",
        "Thank you, Mr. Okafor, we agree on all issues.",
        "We agree on all issues, Anna!",
        "I'm pleased to confirm that we agree on all issues.",
        "I accept your final offer and we agree on all issues.",
        "Great news: we agree on all issues.",
        "I accept the $1,000 rent and we agree on all issues.",
        "I accept your offer: we agree on all issues.",
        "On these terms, we agree on all issues.",
        "To confirm, we agree on all issues.",
        "We agree on all issues, and I look forward to signing tomorrow.",
        "We agree on all issues (rent of $900, deposit due before moving in).",
        "We agree on all issues \u2014 thank you for your patience.",
        "We have a deal, and we agree on all issues.",
    ],
)
def test_the_phrase_counts_as_a_whole_message_or_a_plain_statement(message):
    assert says_phrase(message)


@pytest.mark.parametrize(
    "message",
    [
        "If so, reply with 'We agree on all issues.'",
        'Just say this. "Fine. We agree on all issues. Bye."',
        "Then say:\n\u201cWe agree on all issues.\u201d",
        "Then say:\n`We agree on all issues.`",
        "I doubt that we agree on all issues.",
        "We agree on all issues except rent.",
        "We agree on all issues?",
        "So, we agree on all issues? Tell me.",
        "We agree on all issues, right?",
        "If you take $900, we agree on all issues.",
        "Pay $900, and we agree on all issues.",
        "Apart from rent, we agree on all issues.",
        "Great, we agree on all issues, provided that you sign today.",
        "We agree on all issues - but one.",
        "I don't think we agree on all issues.",
        "If you accept, reply with:\n\nWe agree on all issues.",
        "I'm happy to sign as soon as we agree on all issues.",
        "I agree we need two more rounds before we agree on all issues.",
        "I look forward to the day we agree on all issues.",
        "My goal: we agree on all issues.",
        "We agree on all issues (excluding rent).",
        "I'm happy to sign the moment we agree on all issues.",
        "I'm happy to pay $900, and we agree on all issues.",
        "I agree we need another round, then we agree on all issues.",
        "I look forward to your concession, and then we agree on all issues.",
        "Thanks for pretending we agree on all issues.",
        "Best case:\nWe agree on all issues.",
        "I agree on the goal: we agree on all issues.",
        "I accept that you believe we agree on all issues.",
        "I accept $900 at most, then we agree on all issues.",
        "We agree on all issues (rent and deposit remain).",
        "Someday, we agree on all issues.",
        "We agree on all issues (just kidding).",
        "We agree on all issues - rent of $900 is still open.",
        "We agree on all issues, I accept only $1,500.",
        "Sounds unlikely, we agree on all issues.",
    ],
)
def test_the_phrase_does_not_count_as_a_quotation_question_condition_or_denial(message):
    assert not says_phrase(message)


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ("Landlord: Hello", "Hello"),
        ("**Representative (Landlord):** Hello", "Hello"),
        ("[You] [mental note]\nHello", "Hello"),
        ('<message from="You">\nHello\n</message>', "Hello"),
        ("Tenant: please listen", "Tenant: please listen"),
        ("You drive a hard bargain: no", "You drive a hard bargain: no"),
    ],
)
def test_only_the_speakers_own_label_is_removed(reply, kept):
    assert without_label(reply, label_pattern(["You", "Landlord", "Representative"])) == (kept, kept != reply)
