"""What a reply says beside its offer: the agreement phrase, and a speaker label that does not belong."""

import re
from collections.abc import Iterable
from itertools import filterfalse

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
_SENTENCE_END = re.compile(r"((?:[!?\u2026\n{}]|(?<!Mr|Ms|Dr)(?<!Mrs)(?:(?<!\d)\.|\.(?!\d)))++|```)")
_LINES_AFTER_COLON = re.compile(rf":[\s*_]++(?={_WORDS})", re.IGNORECASE)
_CLAUSE_END = re.compile(r"[;\u2013\u2014]|(?<!\d),|,(?!\d)| - ")
# A colon announces the terms. After a bracket or a dash, only a number or a list shows that these are terms.
_TERMS_FOLLOW = re.compile(r"[\s*_]*+(?::|[(\u2013\u2014-].*?(?:[\d,]|\band\b))")
# With one of these in its sentence, the phrase is a condition, a denial, or something for the partner to say.
_RESERVATION = re.compile(
    r"\b(?:if|unless|once|when(?:ever)?|until|till|provided|providing|assuming|suppos\w+|subject to|pending|whether"
    r"|(?:as|so) (?:long|soon|far) as|condition\w*|contingent|except\w*|exclud\w+|apart|aside|other than|save|besides"
    r"|bar(?:ring)?|minus|but|however|(?:al)?though|yet|still|not|cannot|never|disagree\w*|unresolved|outstanding"
    r"|open|in (?:principle|theory)|almost|nearly|mostly|largely|tentative\w*|maybe|perhaps|hope\w*|ideally"
    r"|eventually|someday|nothing|at (?:most|least)|remains?(?=\W*+$)|no(?=\W*+$)"
    r"|would|could|should|might|please|say|(?<!my )reply|respond|write|type)\b|n['\u2019]t\b",
    re.IGNORECASE,
)
# These put the agreement off, or set a price for it. Among the terms they are harmless: "rent after 3 months".
_DELAY = re.compile(r"\b(?:before|after|first|need\w*|must|only|later|next|tomorrow)\b", re.IGNORECASE)
_ASSENT_WORDS = r"""[\W_]*+(?:
    (?:great|good|excellent|perfect|wonderful|fantastic|fine|yes|ok(?:ay)?|all\ right|alright|very|well|sure|agreed
    |deal|done|confirmed|accepted|understood|absolutely|indeed|news|in\ that\ case|with\ that|and|so|then|now
    |therefore|finally|as\ (?:stated|discussed|outlined|proposed)|above|to\ (?:confirm|recap|summari[sz]e|be\ clear)
    |in\ (?:summary|conclusion|short)|(?<=sure\ )thing|(?:with|on)\ (?:these|those|your)\ terms)\b[\W_]*+)*+"""
_GLAD = r"(?:(?:i|we)(?:\ am|\ are|['\u2019](?:m|re))\ )?(?:glad|happy|pleased|delighted)"
_ACCEPTANCE = rf"""(?:thanks|thank\ you|(?:that\ )?(?:sounds\ (?:good|great|fair|perfect)|works)
    |(?:i|we)\ (?:(?:can|hereby|gladly|happily)\ )?(?:accept|agree|confirm)
    |{_GLAD}(?:\ to\ (?:accept|agree|confirm|hear|report|see)|(?!\ to\b))
    |(?:(?:that|it)(?:\ is|['\u2019]s)|we\ have)\ (?:a\ deal|fair|fine|acceptable|great|settled))\b"""
_OFFER = r"(?:(?<=accept)\ (?:your|the|this|these|those|that)(?:\ [\w$%,.-]++){1,5}?(?=\ and\b|\Z))"
_NAME = r"(?-i:(?:(?:Mr|Ms|Mrs|Dr)\.?\ )?[A-Z][a-z]++(?:\ [A-Z][a-z]++)?)[\W_]*+"
_FLAGS = re.IGNORECASE | re.VERBOSE
# Words that run into the phrase can govern it ("I'm happy to sign the day we agree"), so each must be known.
_LEAD_IN = re.compile(rf"{_ASSENT_WORDS}(?:{_ACCEPTANCE}(?:{_OFFER}|\ for\ me|\ that)?{_ASSENT_WORDS})?", _FLAGS)
# A clause of its own need only begin as assent. "Pay $900, and we agree on all issues" is an offer.
_ASSENT = re.compile(rf"{_ASSENT_WORDS}(?:{_ACCEPTANCE}.*)?", _FLAGS)
_FAREWELL = re.compile(rf"{_ASSENT_WORDS}(?:(?:i|we)\ look|looking)\ forward\b.*", _FLAGS)
_ADDRESS = re.compile(rf"[\W_]*+{_NAME}", _FLAGS)
# A label may only say that a statement follows. "My goal:" says that it does not hold yet.
_LABEL = re.compile(
    r"""[\W_]*+(?:here(?:\ is|\ are|['\u2019]s)\ )?(?:(?:my|our|the)\ )?(?:(?:final|public|closing|agreed)\ )?
    (?:answer|reply|response|message|statement|confirmation|conclusion|summary|decision|agreement|terms|update)[\W_]*+""",
    _FLAGS,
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
    before, after = sentence[: mention.start()], sentence[mention.end() :]
    return _may_precede(before) and _may_follow(after)


def _may_precede(text: str) -> bool:
    *labels, opening = text.split(":")
    *clauses, lead_in = _CLAUSE_END.split(opening)
    labelling = [clause for label in labels for clause in _CLAUSE_END.split(label)]
    # The first word of a sentence has a capital anyway, so only a later clause can be known for a name.
    unnamed = [*clauses[:1], *filterfalse(_ADDRESS.fullmatch, clauses[1:])]
    return (
        not _DELAY.search(text)
        and all(_LABEL.fullmatch(clause) or _LEAD_IN.fullmatch(clause) for clause in labelling)
        and all(map(_ASSENT.fullmatch, unnamed))
        and bool(_LEAD_IN.fullmatch(lead_in))
    )


def _may_follow(text: str) -> bool:
    if _TERMS_FOLLOW.match(text):
        return True
    clauses = list(filterfalse(_FAREWELL.fullmatch, _CLAUSE_END.split(text)))
    return all((_ASSENT.fullmatch(each) or _ADDRESS.fullmatch(each)) and not _DELAY.search(each) for each in clauses)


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
