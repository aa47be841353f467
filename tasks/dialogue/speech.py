"""Turns a model's reply into one speaker's utterance."""

import re

_SENTENCE_END = re.compile(r"""[.!?\u2026]+["'\u201d\u2019)*_]*(?=\s|$)|[\u3002\uff01\uff1f]""")
_ABBREVIATION = re.compile(r"\b(?:Mrs?|Ms|Dr|St|vs|e\.g|i\.e)$")
_LAST_NUMBER = re.compile(r"[$\u20ac\u00a3]?\d[\d,.]{0,20}$")


def clean(reply: str, speaker: str, other: str, cut_off: bool = False) -> str:
    """Keep the speaker's own line. If it was cut off, drop its unfinished last sentence unless that is the only one."""
    text = re.sub(rf"^\s*{_marker(speaker)}", "", reply, flags=re.IGNORECASE)
    # Inside a line only the capitalised name is a marker: "as a seller: no" is ordinary speech.
    markers = rf"(?im:^[ \t]*{_marker(other)})|(?<!\w)(?<!\bthe )(?<!\ba )(?:{_marker(other)}|{_marker(other.upper())})"
    own_line, *other_line = re.split(markers, text, maxsplit=1)
    text = " ".join(own_line.split())
    # A model that went on to the other speaker's line had finished its own.
    if not cut_off or other_line:
        return text
    # The limit may have cut "$1,850" to "$1,8", or "$19.99" to "$19.".
    text = _LAST_NUMBER.sub("", text).rstrip()
    ends = [
        end.end()
        for end in _SENTENCE_END.finditer(text)
        if not _ABBREVIATION.search(text[max(0, end.start() - 5) : end.start()])
    ]
    return text[: ends[-1]] if ends else text


def _marker(name: str) -> str:
    return rf"[*_]{{0,2}}{re.escape(name)}[*_]{{0,2}} ?:[*_]{{0,2}}"
