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
_SENTENCE_END = re.compile(r"[.!?\u2026\n{}]++|```")


def is_only_phrase(message: str) -> bool:
    return bool(_WHOLE.fullmatch(message))


def says_phrase(message: str) -> bool:
    """Whether the phrase is the whole message, quoted or not, or an unquoted sentence of its own."""
    if not _MENTION.search(message):
        return False
    if is_only_phrase(message):
        return True
    unquoted = _QUOTED.sub(lambda quote: "quote." if quote.group()[-2:-1] in ".!?" else "quote", message)
    return any(map(is_only_phrase, _SENTENCE_END.split(unquoted)))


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


def without_thinking(reply: str) -> str:
    """Some servers leave a reasoning model's thoughts in the text. Unfinished thoughts leave no answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def without_label(text: str, pattern: re.Pattern[str]) -> tuple[str, bool]:
    """The text, and whether a label was removed from it."""
    if found := pattern.match(text):
        return text[found.end() :].strip().removesuffix("</message>").removesuffix("</private_note>").strip(), True
    return text.strip(), False
