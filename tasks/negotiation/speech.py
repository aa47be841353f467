"""What a reply says beside its offer: the agreement phrase, and a speaker label that does not belong."""

import re
from collections.abc import Iterable

PHRASE = "We agree on all issues."
_WORDS = r"we\s++agree\s++on\s++all\s++issues"
_MENTION = re.compile(_WORDS, re.IGNORECASE)
_WHOLE = re.compile(rf"[\W_]*+{_WORDS}[\W_]*+", re.IGNORECASE)
# A quotation runs to its closing mark or the end of the paragraph. An apostrophe inside a word neither
# opens nor closes one. JSON and code fences end a sentence, since models put them right beside the phrase.
_QUOTED = re.compile(
    r"""
      (?<!\w)"(?:[^"\n]|\n(?!\n))*+"?
    | \u201c(?:[^\u201d\n]|\n(?!\n))*+\u201d?
    | \u00ab[^\u00bb\n]*+\u00bb?
    | (?<!\w)['\u2018](?:[^'\u2019\n]|['\u2019](?=\w))*+['\u2019]?
    | (?<!`)`(?!`)[^`\n]*+`?
    """,
    re.VERBOSE,
)
_NOTE = re.compile(r"<private_note\b.*?(?:</private_note>|\Z)", re.DOTALL | re.IGNORECASE)
_SENTENCE_END = re.compile(r"((?:[!?\u2026\n{}]|(?<!\d)\.|\.(?!\d))++|```)")
_LINES_AFTER_COLON = re.compile(rf":[\s*_]++(?={_WORDS})", re.IGNORECASE)
_CLAUSE_END = re.compile(r"[;\u2013\u2014]|(?<!\d),|,(?!\d)| - ")
_TERMS_FOLLOW = re.compile(r"[\s*_]*+[:(\u2013\u2014-]")
# With one of these in its sentence, the phrase is a condition, a denial, or something for the partner to say.
_RESERVATION = re.compile(
    r"\b(?:if|unless|once|when|until|provided|providing|assuming|suppos\w+|(?:as|so) long as|subject to|pending"
    r"|condition\w*|contingent|except\w*|apart|aside|other than|save|but|however|(?:al)?though|not|cannot|never"
    r"|almost|maybe|perhaps|hope\w*|would|could|should|please|say|(?<!my )reply|respond|write|type)\b|n['\u2019]t\b",
    re.IGNORECASE,
)
# Only plain assent may stand beside the phrase: "Pay $900, and we agree on all issues" is an offer.
_ASSENT = re.compile(
    r"""[\W_]*+(?:
        (?:(?:great|good|excellent|perfect|wonderful|fantastic|fine|yes|ok(?:ay)?|all\ right|alright|very|well|sure
            |agreed|deal|done|confirmed|accepted|understood|absolutely|indeed|news|in\ that\ case|with\ that
            |and|so|then|now|therefore|finally|as\ (?:stated|discussed|outlined|proposed)|above)\b[\W_]*+)*+
        | (?:thanks|thank\ you|(?:that\ )?(?:sounds|works)|(?:i|we)\ (?:accept|agree|confirm|look\ forward)
            |(?:i(?:\ am|['\u2019]m)\ )?(?:glad|happy|pleased|delighted)
            |(?:that|it)(?:\ is|['\u2019]s)\ (?:a\ deal|fair|fine|acceptable|great|settled))\b.*
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def is_only_phrase(message: str) -> bool:
    return bool(_WHOLE.fullmatch(message))


def says_phrase(message: str) -> bool:
    """Whether the phrase is the whole message, quoted or not, or stands unquoted as a plain statement."""
    if not _MENTION.search(message):
        return False
    if is_only_phrase(message):
        return "?" not in message
    unquoted = _QUOTED.sub(lambda quote: "quote." if quote.group()[-2:-1] in ".!?" else "quote", message)
    # "If you accept, reply with:" governs the line below it.
    parts = _SENTENCE_END.split(_LINES_AFTER_COLON.sub(": ", unquoted) + "\n")
    return any("?" not in end and _states_phrase(text) for text, end in zip(parts[::2], parts[1::2], strict=False))


def _states_phrase(sentence: str) -> bool:
    """Whether the sentence holds the phrase, and beside it only assent, a label before or the terms after."""
    mention = _MENTION.search(sentence)
    if not mention or _RESERVATION.search(sentence):
        return False
    before, after = sentence[: mention.start()].rpartition(":")[2], sentence[mention.end() :]
    clauses = _CLAUSE_END.split(before) + ([] if _TERMS_FOLLOW.match(after) else _CLAUSE_END.split(after))
    return all(map(_ASSENT.fullmatch, clauses))


def label_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Matches a reply that opens as an entry of the history does, or with a name in brackets or before a colon."""
    name = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True))
    remark = r"[ ]*+[(\[][^()\[\]{}\n]{1,40}[)\]]"
    forms = (
        r"<(?:message|private_note)\b[^<>\n]{0,200}>",
        rf"\[(?:{name})\](?:{remark})?:?",
        rf"[*# ]{{0,5}}(?:{name})(?:{remark})?\**:\**",
    )
    return re.compile(rf"\s*+(?:{'|'.join(forms)})", re.IGNORECASE)


def without_note(message: str) -> str:
    """A model that copies its history's layout puts a note before or after its message. It must stay private."""
    return _NOTE.sub("", message)


def without_label(text: str, pattern: re.Pattern[str]) -> tuple[str, bool]:
    """The text, and whether a label was removed from it."""
    if found := pattern.match(text):
        return text[found.end() :].strip().removesuffix("</message>").removesuffix("</private_note>").strip(), True
    return text.strip(), False
