"""The English that reading a critic needs in every domain: clauses, negation, doubt, and a bare yes or no."""

import re
from collections.abc import Sequence

from episweep.tasks.replies import without_thinking

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[\u2018\u2019]", "'"),
        (r"[*`#>{}\[\]\"\u201c\u201d]|(?<!\w)'|'(?!\w)", ""),
        (r"(?<=\w)_(?=\w)|(?<=[a-z])-(?=[a-z])", " "),
        (r"_", ""),
        # The number or letter of an item in a list.
        (r"(?m)^[ \t]*(?:[-\u2022]|\(?[a-d1-9][.)])[ \t]+", ""),
        (r"\bcan(?:'t|not)\b", "can not"),
        (r"\bwon't\b", "will not"),
        (r"\b(do|does|did|is|are|was|were|has|have|had|could|would|should)n'?t\b", r"\1 not"),
        (r"\b(it|that|there|he|she)'s\b", r"\1 is"),
        (r"'re\b", " are"),
        (r"'ve\b", " have"),
        (r"'m\b", " am"),
        (r"'ll\b", " will"),
        (r"'s\b", "s"),
        (r"(?<![\d.])(?<!\d,)\d{1,3}(?:,\d{3})+(?!,?\d)", lambda found: found.group().replace(",", "")),
        (r"[^\S\n]+", " "),
        # Phrases that look like negation or doubt, and are neither.
        (
            r"\b(?:if anything|not only|not hesitate to|no doubt|without (?:a )?doubt|(?:i would|i'd) say"
            r"|it would (?:seem|appear))\b",
            "",
        ),
        # An aside must not part a negation from what it negates.
        (r"\b(not(?: been)?), [^,.;]{1,30},", r"\1"),
        (r"\bi would not (?:say|call)\b", "i do not think"),
        # A comparison with the start is about the present.
        (
            r"\b(than|compared (?:to|with)|as)((?: \w+){0,4}?) (?:at first|initially|originally|earlier|previously)\b",
            r"\1\2 before",
        ),
        # A hedge on how things stand now is still a finding.
        (r"\b(?:may|might) (?=feel\b|be feeling\b)(?![^.]{0,80} or )", ""),
        (r"\bnot (?:make|made|contain|have|find|see|spot) (?:any|a single) (?=mistake|error)", "no "),
        (r", (except|apart from|aside from)\b", r" \1"),
        # A form that is filled in, as in "Deal reached: no".
        (r"(^|[.,;\n])[a-z ]{1,40}[:=] ?(?:no|false|none)(?= ?(?:[.,;\n]|$))", r"\1 no"),
    )
]
_SENTENCE = re.compile(r"(?:[^.!?\n]|(?<=\d)\.(?=\d))+[.!?]*")
_CLAUSE_BREAK = re.compile(
    r"[;:()|\u2013\u2014]|(?<!\d),|,(?!\d)|(?:^| )[-/] "
    r"|\b(?:but|and|although|though|however|while|whereas|because|since|so that|then|as (?=the|they|he|she|it|no))\b"
    r"|\b(?:after|despite|eventually|yet(?= (?:the|they|he|she|it)\b))\b"
    r"|(?<=^yes) |(?<=^no) (?=(?:the|they|it|he|she|there|not)\b)"
)
_NEGATION = re.compile(
    r"\b(?:not|never|neither|nor|none|nothing|nobody|hardly|barely|scarcely|(?<!a )little|far from|short of|yet to"
    r"|fail\w*|unable|unwilling|unlikely|refus\w+ to|declin\w+ to|almost|nearly|close(?:r)? to|nowhere|nearing"
    r"|toward\w*|too (?:early|soon) to|(?:wrong|a stretch) to (?:say|call)"
    r"|(?:try|trie[sd]|trying|need\w*|want\w*|hop\w+|struggl\w+) to|doubt|false|untrue|end(?:ed|s) before"
    r"|no (?:\w+ )?(?:signs?|indication|evidence|one|party|side)|rather than|instead of)\b"
    r"|\b(?:no|without|lack\w*|absence)(?: \w+){0,3} $"
)
_NEGATION_AFTER = re.compile(
    r"(?: (?:on|between|of|about|in|for|at|with)(?: (?!(?:that|which|they|he|she|it)\b)\S+){1,6}?)?(?: still)?"
    r"(?: (?:is|was|has|have|had|are|were|could|can|did|does|seems|appears|remains)(?: been)?)?(?: still| \w+ly)?"
    r" (?:not|never|almost|nearly|yet to|unlikely|elusive|pending|open|(?<=is )off|called off|lacking|absent|far off"
    r"|out of reach|fell (?:through|apart)|broke down|collapsed|rejected|declined|refused)\b"
    r"(?! (?:[$€£]?\d|at [$€£]?\d))"
)
# What follows such a word is a condition, a wish or a guess, not a finding.
_UNREAL = re.compile(
    r"\b(?:if|whether|unless|until|once(?! again)|maybe|perhaps|possibl[ey] (?=that|the|they)|possibly|may|might"
    r"|wish\w*|assuming|suppos(?:e|ing)|before (?:\w+ ){1,2}(?:feels?|can|is|are)"
    r"|(?:will|would|could|should)(?! not))\b"
)
# An infinitive names an aim ("eager to make a deal"), unless the words before it say that it came about.
_INFINITIVE = re.compile(
    r"\bto (?:make|reach|accept|agree|close|strike|settle|get|feel|help|solve|resolve|fix|improve|translate|produce)\b"
)
_CAME_ABOUT = re.compile(
    r"\b(?:seem\w*|appear\w*|manag\w+|able|agree\w*|decided|beg[aiu]n\w*|start\w*|c[ao]me|went on"
    r"|(?:helped|led)(?: \w+){0,2})(?: \w+ly)? $"
)
_EARLIER = re.compile(r"\b(?:at first|initially|originally|earlier|previously|first \w+ was (?:wrong|incorrect))\b")
_REFUSAL = re.compile(
    r"\b(?:as an ai|language model|i (?:can|could|will) not(?! (?:find|see|spot) an)"
    r"|i am (?:not able|unable|not sure|unsure)|i do not know"
    r"|(?:not|unable to|impossible to|hard to|difficult to|no way to|too early to) (?:be |possible to )?"
    r"(?:determine|tell|assess|judge|say|know|evaluate)\w*"
    r"|unclear|uncertain|not (?:clear|sure)|(?:not (?:have )?enough|insufficient) (?:information|context))\b"
)
_CONCLUSION = re.compile(
    r"(?:^|(?<=[.!?\n])) ?(?:(?:so|therefore|thus),? )?(?:(?:my|the) )?(?:final )?"
    r"(?:answer|verdict|conclusion|overall|judge?ment|decision)(?: is\b:?| ?[:\n])"
)
_CONTRAST = re.compile(r"\b(?:but|however|though|except)\b|, (?:just|only|yet)\b|(?=\bfeel\w* (?:more|less) )")
_LEAD = r"(?:so |(?:the |my )?(?:final )?(?:answer|verdict) is |i think |i believe )?"
_YES = re.compile(
    _LEAD + r"(?:yes|yep|yeah|true|indeed|absolutely|definitely|certainly|affirmative"
    r"|(?:i (?:think|believe)|it (?:seems|appears)) so|(?:they|it|he|she) (?:have|has|did|do|is|was))(?: indeed)?"
)
_NO = re.compile(
    _LEAD + r"(?:no|nope|false|negative|(?:sadly|unfortunately|wait|actually) no|i do not (?:think|believe) so"
    r"|(?:\w+ ){0,3}not(?: (?:yet|really|quite|at all|so far|entirely|fully|completely|exactly|been))*)"
)


def normalise(reply: str) -> str:
    text = without_thinking(reply).casefold()
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def statements(text: str) -> list[str]:
    """The sentences, less any question, which a model may echo before it answers."""
    found = (sentence.strip() for sentence in _SENTENCE.findall(text))
    return [sentence.rstrip(".! ") for sentence in found if sentence and not sentence.endswith("?")]


def conclusion(text: str) -> str:
    """What follows a label such as "Final answer:", if there is one."""
    label = _CONCLUSION.search(text)
    return text[label.end() :] if label else ""


def reservation(sentence: str) -> str:
    """What follows the last "but" or its like, or the last comparison of feelings, if there is one."""
    _, *later = _CONTRAST.split(sentence)
    return later[-1] if later else ""


def clauses(sentence: str, speakers: Sequence[str] = ()) -> list[str]:
    if speakers:
        # "The buyer and the seller" is one subject, so a negation before it reaches past the "and".
        names = "|".join(re.escape(name.casefold()) for name in speakers)
        sentence = re.sub(rf"\b(?:{names}) and (?:the )?(?:{names})\b", "parties", sentence)
    return [clause for part in _CLAUSE_BREAK.split(sentence) if (clause := " ".join(part.split()))]


def asserted(clause: str) -> str:
    """The part of a clause that says how things stand now."""
    if refuses(clause) or _EARLIER.search(clause):
        return ""
    unreal = _UNREAL.search(clause)
    clause = clause[: unreal.start()].strip() if unreal else clause
    aim = _INFINITIVE.search(clause)
    if aim and not _CAME_ABOUT.search(clause, 0, aim.start()) and not _NEGATION.search(clause, 0, aim.end()):
        return clause[: aim.start()] + "to"
    return clause


def refuses(clause: str) -> bool:
    return bool(_REFUSAL.search(clause))


def says_yes(clause: str) -> bool:
    return bool(_YES.fullmatch(clause))


def says_no(clause: str) -> bool:
    return bool(_NO.fullmatch(clause))


def negated(clause: str, start: int, end: int) -> bool:
    """Whether the words from `start` to `end` are denied. Words that open with their own negation are not."""
    if re.match(r"(?:no|not|never|nothing|without)\b", clause[start:end]):
        return False
    inside = re.search(r"\b(?:not|never|hardly|far from|nowhere)\b", clause[start:end])
    return bool(inside or _NEGATION.search(clause[:start]) or _NEGATION_AFTER.match(clause, end))
