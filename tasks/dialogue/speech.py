"""Turns a model's reply into one speaker's utterance."""

import re

_SENTENCE_END = re.compile(r"""[.!?\u2026]+["'\u201d\u2019)*_]*(?=\s|$)|[\u3002\uff01\uff1f]""")
_ABBREVIATION = re.compile(r"\b(?:Mrs?|Ms|Dr|St|vs|e\.g|i\.e)$")


def without_thinking(reply: str) -> str:
    """Some servers leave a reasoning model's thoughts in the text. Unfinished thoughts leave no answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def clean(reply: str, speaker: str, other: str) -> str:
    """Cut where the other speaker's line starts, and drop an unfinished last sentence unless it is the only one."""
    text = re.sub(rf"^\s*{_marker(speaker)}", "", without_thinking(reply), flags=re.IGNORECASE)
    # Inside a line only the capitalised name is a marker: "as a seller: no" is ordinary speech.
    markers = rf"(?im:^[ \t]*{_marker(other)})|(?<!\w)(?<!\bthe )(?<!\ba )(?:{_marker(other)}|{_marker(other.upper())})"
    text = " ".join(re.split(markers, text, maxsplit=1)[0].split())
    ends = [
        end.end()
        for end in _SENTENCE_END.finditer(text)
        if not _ABBREVIATION.search(text[max(0, end.start() - 5) : end.start()])
    ]
    return text[: ends[-1]] if ends else text


def _marker(name: str) -> str:
    return rf"[*_]{{0,2}}{re.escape(name)}[*_]{{0,2}} ?:[*_]{{0,2}}"
