"""Finds the agreed amount in a critic's reply, among years, counts and earlier offers."""

import re
from collections.abc import Sequence
from decimal import Decimal

from episweep.tasks.numerals import RANGE, in_digits

_AMOUNT = re.compile(
    r"(?<![\w.,])(?P<sign>(?:us)?[$€£] ?|usd ?\$?)?(?P<number>\d{1,15}(?:\.\d{1,2})?)"
    r"(?: ?(?P<scale>k|grand|hundred|thousand|million|m))?"
    r"(?P<unit> ?(?:usd|us dollars?|dollars?|bucks|euros?|[$€£](?!\d)))?"
    r"(?: (?P<cents>\d\d?) cents)?(?![\w%]|[.,-]\d)"
)
_SCALES = {None: 1, "hundred": 100, "k": 1000, "grand": 1000, "thousand": 1000, "million": 10**6, "m": 10**6}
_SMALL_SUM = re.compile(r"(?<!\w)(?:[a-z]+ ){1,8}(?=(?:grand|dollars?|bucks|euros?|cents)\b)")
_AND_CENTS = re.compile(r"(?<=dollars) and (?=\d\d? cents)")
# A bare number is a price only if nothing that it could count or date follows it or leads to it.
_MAY_FOLLOW = re.compile(r"$|/| (?:for|per|a|an|each|with|in|after|plus|cash|total|including|as|on|was|is|which|if)\b")
_NOT_MONEY_BEFORE = re.compile(r"\b(?:in|turn|round|year|iphone|model|size|number|after|the|a|an) $")
_MONEY_BEFORE = re.compile(r"(?:^|\b(?:at|for|on|upon|of|to|is|was|price|so|pay|paid|accept\w*|deal|agreed) )$")
_AGREEMENT = re.compile(
    r"\b(?:deal|agree\w*|settl\w+|clos\w+|accept\w*|sold|bought|purchas\w+|final\w*|struck|shook|met|landed|conclud\w+|terms|pa(?:y|id)|took)\b"
)
_OFFER = re.compile(r"\b(?:offer|counter|propos|bid|ask|want|start|open|reject|declin|refus|initial|original|first)\w*")
_LISTED_BEFORE = re.compile(r"\b(?:list\w*|asking|original\w*|initial\w*|target|budget)(?: \w+){0,3} $")
_LISTED_AFTER = re.compile(r" (?:list\w*|asking|original|initial)\b")
_PAID_IN_FULL = re.compile(
    r"\b(?:at|accept\w*|to|pa(?:y|id)|on|for) (?:the |his |her |their )?(?:\w+ )?(?:list|ask|orig)"
)
_ASIDE_BEFORE = re.compile(
    r"\b(?:from|instead of|than|not|versus|vs|below|under|above|off|sav\w+|discount of|deposit of|fee of|plus|by)"
    r"(?: (?:the|a|an|at))? $"
)
_ASIDE_AFTER = re.compile(
    r" (?:off|below|under|above|over the|less|more|lower|higher|discount|deposit|fee|extra|"
    r"(?:for )?(?:delivery|shipping)(?! included))\b"
)


def with_plain_amounts(text: str) -> str:
    """Amounts in digits, and no figure for a range. A small number is an amount only before a word for money."""
    text = _SMALL_SUM.sub(lambda words: in_digits(words.group()), in_digits(text, least=10))
    return RANGE.sub("some price", _AND_CENTS.sub(" ", text))


def without_amounts(text: str, placeholder: str) -> str:
    return _AMOUNT.sub(placeholder, text)


def agreed_price(clauses: Sequence[str]) -> float | None:
    """The amount most closely tied to a word of agreement. Among equals, a later clause and then its first amount."""
    ranked = []
    for position, clause in enumerate(clauses):
        for found in _AMOUNT.finditer(clause):
            before, after = clause[: found.start()], clause[found.end() :]
            marked = bool(found["sign"] or found["unit"])
            if not (marked or _reads_as_money(before, after)) or _is_aside(before, after):
                continue
            rank = _rank(before, after)
            if rank is not None:
                amount = Decimal(found["number"]) * _SCALES[found["scale"]] + Decimal(found["cents"] or 0) / 100
                ranked.append((rank, marked, position, -found.start(), float(amount)))
    return max(ranked)[-1] if ranked else None


def _reads_as_money(before: str, after: str) -> bool:
    return bool(_MAY_FOLLOW.match(after) and _MONEY_BEFORE.search(before) and not _NOT_MONEY_BEFORE.search(before))


def _is_aside(before: str, after: str) -> bool:
    if _ASIDE_BEFORE.search(before) or _ASIDE_AFTER.match(after):
        return True
    listed = _LISTED_BEFORE.search(before) or _LISTED_AFTER.match(after)
    return bool(listed) and not (_AGREEMENT.search(before) and _PAID_IN_FULL.search(before))


def _rank(before: str, after: str) -> int | None:
    """None for an amount that was refused."""
    if re.search(r"\b(?:not|reject\w*|declin\w+|refus\w+|turned down)\b", before):
        return None
    if _AGREEMENT.search(before):
        return 3
    if _AGREEMENT.search(after):
        return 2
    return 0 if _OFFER.search(before) else 1
