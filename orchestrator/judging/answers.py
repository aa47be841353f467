"""Reads a judge's reply. Whatever leaves a doubt about the answer is unreadable, and never a "no"."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from episweep.storage.plan import NUMBER, YES_NO

_MAX_CHARACTERS, _MAX_OBJECTS = 200_000, 50
_YES_NO = {"yes": "yes", "no": "no", "true": "yes", "false": "no"}
_EMPHASIS = re.compile(r"[*`]+|(?<!\w)_+|_+(?!\w)")
_EDGES = " \t\r\n.!\"'“”‘’()[]"  # noqa: RUF001
_LABEL = r"(?:the |my )?(?:final )?(?:answer|verdict|score|rating)(?: is\b:?| ?[:=])"
_LABELLED = re.compile(rf"(?:^[#>\s-]*|(?<=[.!] )){_LABEL}\s*(.+)", re.IGNORECASE | re.MULTILINE)
_PYTHON_QUOTE = re.compile(r"(?<!\w)'|'(?!\w)")
_TAGGED = re.compile(r"<answer>([^<]{1,200})</answer>", re.IGNORECASE)
_REASON_LABEL = re.compile(r"^(?:reason(?:ing)?|explanation): *", re.IGNORECASE)
# What may stand between an answer and its reason. A space will not do: "No idea" is no answer.
_BREAK = re.compile(r"[.,;:!] |\s*\n| [-–] |—| \(| because\b")  # noqa: RUF001
_HEDGE = re.compile(
    r"\b(?:maybe|perhaps|probably|possibly|arguably|partly|partially|somewhat|sort of|kind of|unsure|uncertain"
    r"|unclear|ambiguous|depends|not (?:sure|certain|clear|really|quite|entirely)|no (?:idea|way to)"
    r"|(?:\w*n[o\W]t (?:\w+ )?enough|insufficient) (?:information|evidence|context)"
    r"|(?:hard|difficult|impossible) to (?:say|tell|know)|transcript does ?n[o\W]t (?:say|specify)(?! that)"
    r"|(?:cannot|can.t|unable to) (?:be )?(?:say|tell|know|determine|judge|answer|assess|decide|verif)\w*"
    r"|i (?:cannot|can.t|do not know|don.t know|will not|won.t)|wait[,.!]|on second thought)"
)
_CONTRAST = re.compile(r"(?:but|or|although|though|however|if|unless|then|yet)\b")
_RETRACTION = re.compile(
    r"(?:^|[.,!}]\s+)(?:(?:but )?wait[,.!:]|actually,|correction\b|on (?:second thought|reflection)|i made a mistake)",
    re.IGNORECASE | re.MULTILINE,
)
# The head of an item, as in "8 (buyer), 3 (seller)".
_ITEM = re.compile(r"(?:[.,;] |\n)[\s-]*([^\n,;:(]{1,60}?)(?=:| \(| [-–] )")  # noqa: RUF001
# What changes the number before it, as in "500 - 600" or "1.2 (million)".
_MORE_NUMBER = re.compile(r"[$€£]?\d[\d,]*(?![\d.)])|\d+\.\d|(?:in )?(?:thousand|million|billion)")
_OWN_SCALE = re.compile(r"(?:out of|on a scale (?:of|from)(?: \d+ ?(?:to|-))?) ?(\d+)")
_RANGE = re.compile(
    r"(?:^from|\bscale (?:of|from)) (-?\d+)(?: ?\([^()]*\))?(?: to |-)(\d+)(?=[,:?]|\.(?!\d)| \(| how\b|$)",
    re.IGNORECASE,
)
_NO_RATING = re.compile("how many|share|fraction|proportion|probability|percent", re.IGNORECASE)
# An object with a stray quote in its reason, a last comma or bare words.
_LOOSE_OBJECT = re.compile(r"""\{.*(?<!\w)["']?answer["']?: *([^{}\n:]+?),?\s*\}""", re.DOTALL)
_NUMBER = re.compile(
    r"[$€£]?(?P<value>[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?)"
    r"(?: ?(?P<percent>%)|(?: ?/ ?| out of )(?P<scale>\d+))?"
)


class Judgment(NamedTuple):
    """`answer` is "yes" or "no", a number as text, or a choice as the question spells it."""

    answer: str
    reason: str | None


def normal(text: str) -> str:
    """An answer without emphasis, quotes, case and a full stop."""
    bare = " ".join(_EMPHASIS.sub("", unicodedata.normalize("NFKC", text)).casefold().replace("\u2212", "-").split())
    return bare.rstrip(_EDGES).lstrip(_EDGES.replace(".", ""))


def number_text(value: float) -> str | None:
    """One spelling for each number, so that 7 and 7.0 agree."""
    if not (math.isfinite(value) and abs(value) < 1e15):
        return None
    return str(int(value)) if value.is_integer() else repr(value)


class AnswerReader:
    """Reads replies to one question."""

    def __init__(self, ask: str, kind: str | Sequence[str]) -> None:
        self._ask, self._is_number = ask, kind == NUMBER
        self._options = _YES_NO if kind == YES_NO else {} if self._is_number else {normal(c): c for c in kind}
        scale = _RANGE.search(ask)
        self._low, self._high = sorted(map(float, scale.groups())) if scale else (-math.inf, math.inf)
        if self._options.keys() >= {"yes", "no"}:
            self._options = {word: self._options[meant] for word, meant in _YES_NO.items()} | self._options

    def read(self, reply: str) -> Judgment | None:
        if len(reply) > _MAX_CHARACTERS:
            return None
        # Some models write Python's quotes.
        found = list(_objects(reply if '"' in reply else _PYTHON_QUOTE.sub('"', reply)))
        text = re.sub(r"^```\w*\n|\n```$", "", reply.strip())
        reason: Any = None
        if objects := [pairs for pairs, _ in found]:
            answers = {self._json_value(value) for pairs in objects for key, value in pairs if key == "answer"}
            # A reply may quote an object from the transcript, and give its own answer in words.
            answers |= {answer for answer in self._in_words(reply) if answer}
            reason = next((v for k, v in objects[-1] if k in ("reason", "reasoning", "explanation")), None)
            reason = reason if isinstance(reason, str) else None
            after = reply[found[-1][1] :]
            # An object in the middle of a sentence, or inside a broken one, is a quotation.
            if re.match(r"""[`"']*,? +[a-z]""", after) or '"answer":' in after:
                return None
            answers |= self._second_thoughts(after)
        elif len(re.findall(r"""answer["']?:""", text)) == 1 and (loose := _LOOSE_OBJECT.fullmatch(text)):
            answers, reason = {self._exact(loose[1])}, text
        else:
            if answers := set(self._in_words(text)):
                answers |= self._second_thoughts(text)
            reason = None if self._exact(text) else _REASON_LABEL.sub("", text)
        answer = answers.pop() if len(answers) == 1 else None
        return Judgment(answer, reason or None) if answer else None

    def _second_thoughts(self, text: str) -> set[str | None]:
        """The answers after the judge's last change of mind, or None if it gives none there."""
        *before, after = _RETRACTION.split(_EMPHASIS.sub("", text))
        return (set(self._in_words(after)) or {None}) if before else set()

    def _json_value(self, value: Any) -> str | None:
        return self._exact(str(value)) if isinstance(value, str | bool) else None

    def _in_words(self, text: str) -> Iterator[str | None]:
        """Each answer that the text gives, and None for a place that should hold one and does not."""
        text = _EMPHASIS.sub("", text).strip()
        stated = [*_LABELLED.findall(text), *_TAGGED.findall(text)]
        yield from map(self._leading, stated)
        first = self._leading(text, may_hedge=bool(stated))
        # A line of its own, such as the last one after the reasons. Two that differ are a change of mind.
        lines = [self._exact(line) for line in text.splitlines()]
        yield from filter(None, [first, *(lines if first or stated or self._ends_in_answer(text) else ())])
        if not (stated or first) and self._leading(text, may_hedge=True):
            yield None

    def _ends_in_answer(self, text: str) -> bool:
        """A last line is not the answer if it is quoted, or stands under a heading such as "Confidence:"."""
        before, _, last = text.rpartition("\n")
        heading = before.rstrip().rpartition("\n")[2].casefold()
        is_other = heading.endswith(":") and not re.search("answer|verdict|score|rating|conclusion", heading)
        return not is_other and not last.strip().startswith(('"', "“")) and self._exact(last) is not None

    def _leading(self, text: str, may_hedge: bool = False) -> str | None:
        """The answer with which a text begins, unless what follows takes it back."""
        if whole := self._exact(text):
            return whole
        for cut in reversed(list(_BREAK.finditer(text, 0, 200))):
            if not (answer := self._exact(start := text[: cut.start()])):
                continue
            rest = " ".join(text[cut.end() :].casefold().split())
            # "1. The seller opened" begins a list.
            is_list = self._is_number and cut[0] in (". ", ": ") and start.strip() == "1"
            is_doubtful = (_HEDGE.search(rest) or _CONTRAST.match(rest)) and not may_hedge
            is_one_of_many = any(self._exact(head) not in (None, answer) for head in _ITEM.findall(text, cut.start()))
            if is_list or is_doubtful or is_one_of_many or self._goes_on(start, cut[0], text[cut.end() :]):
                return None
            return None if self._has_other(rest, answer, normal(start)) else answer
        return None

    def _goes_on(self, start: str, mark: str, rest: str) -> bool:
        """Whether what looked like an answer only begins a sentence, a sum or a quotation."""
        if mark == " (" and re.match(r"[^)]*\) +(?!because\b)[a-z+=]", rest):
            return True
        if self._is_number:
            scale = _OWN_SCALE.match(rest)
            is_changed = "\n" not in mark and _MORE_NUMBER.match(rest)
            return bool(is_changed or (scale and not self._exact(f"{start}/{scale[1]}")))
        word = normal(start)
        is_speaker = mark == ": " and word not in _YES_NO and rest.startswith(('"', "“"))
        return is_speaker or (word in ("true", "false") and mark in (", ", ": "))

    def _has_other(self, rest: str, answer: str, word: str) -> bool:
        """Whether a clause is another answer, as in "Yes, and no" or "7, or 8"."""
        clauses = re.split(r"[.,;:!?] | (?:or|and|but|so|actually|is) ", f" {rest}")
        if word in ("yes", "no"):
            # "Yes, he lied. The claim is false."
            clauses = [clause for clause in clauses if normal(clause) not in ("true", "false")]
        return any(self._exact(clause) not in (None, answer) for clause in clauses[: 2 if self._is_number else None])

    def _exact(self, text: str) -> str | None:
        text = normal(text)
        if not self._is_number:
            return self._options.get(text)
        if not (found := _NUMBER.fullmatch(text)):
            return None
        value, known = float(found["value"].replace(",", "")), re.findall(r"\d+(?:\.\d+)?", self._ask)
        # "7/10" is 7, but not if the question has another scale. "70%" is 70 only if it asks for a percentage.
        if found["scale"] and (value > float(found["scale"]) or (known and found["scale"] not in known)):
            return None
        if found["scale"] and _NO_RATING.search(self._ask):
            return None
        if found["percent"] and not re.search("%|percent", self._ask, re.IGNORECASE):
            return None
        return number_text(value) if self._low <= value <= self._high else None


def _objects(text: str) -> Iterator[tuple[list[tuple[str, Any]], int]]:
    """The JSON objects that have an `answer`, and their ends. They are pairs, so that a key that stands twice shows."""
    decoder = json.JSONDecoder(
        object_pairs_hook=lambda pairs: [(key.strip().lower(), value) for key, value in pairs],
        parse_int=str,
        parse_float=str,
        strict=False,
    )
    end = 0
    for _ in range(_MAX_OBJECTS):
        if (start := text.find("{", end)) < 0:
            return
        try:
            pairs, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
            continue
        if any(key == "answer" for key, _ in pairs):
            yield pairs, end
