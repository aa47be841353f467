"""Reads one reply of the critic as a verdict."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from episweep.tasks.dialogue.critic import language
from episweep.tasks.dialogue.critic.prices import agreed_price, with_plain_amounts, without_amounts
from episweep.tasks.dialogue.domain import UNREADABLE, Domain

# The critic is asked for one sentence. A reply beyond this has not answered.
MAX_REPLY = 5000

Kind = Literal["cue", "hint", "denial", "neutral"]


@dataclass(frozen=True)
class Reading:
    verdict: str
    price: float | None = None


@dataclass
class _Evidence:
    named: set[str] = field(default_factory=set)
    negated: set[str] = field(default_factory=set)
    hints: list[str] = field(default_factory=list)
    denied: bool = False
    yes: bool = False
    no: bool = False
    refused: bool = False
    unread_reservation: bool = False


@lru_cache(maxsize=4096)
def read_verdict(reply: str, domain: Domain) -> Reading:
    text = language.normalise(reply)
    if len(text) > MAX_REPLY:
        return Reading(UNREADABLE)
    if domain.prices:
        text = with_plain_amounts(text)
    whole = _without_menu(language.statements(text), domain)
    conclusion = _without_menu(language.statements(language.conclusion(text)), domain)
    # Reasoning weighs every verdict in turn, so a labelled conclusion that names one is read alone.
    if not (evidence := _gather(conclusion, domain)).named:
        evidence = _gather(whole, domain)
    verdict = _decide(evidence, domain)
    if not domain.prices or verdict != domain.success:
        return Reading(verdict)
    offered = [sentence for sentence in whole if _offered(sentence, domain)]
    prices = (agreed_price(_clauses(part, domain)) for part in (conclusion, offered, whole))
    return Reading(verdict, next((price for price in prices if price is not None), None))


def _without_menu(sentences: list[str], domain: Domain) -> list[str]:
    """All the offered sentences in a row are an echo of the prompt."""
    offered, size = [_offered(sentence, domain) for sentence in sentences], len(domain.critic.verdicts)
    for start in range(len(sentences)):
        if set(offered[start : start + size]) == set(domain.critic.verdicts):
            return sentences[:start] + sentences[start + size :]
    return sentences


def _gather(sentences: Sequence[str], domain: Domain) -> _Evidence:
    evidence, offered = _Evidence(), set()
    for sentence in sentences:
        if exact := _offered(sentence, domain):
            # What led up to an offered sentence was reasoning, unless it gave a yes or a no of its own.
            evidence = evidence if evidence.yes or evidence.no else _Evidence()
            offered.add(exact)
            continue
        for clause in _clauses([sentence], domain):
            _weigh(clause, domain, evidence)
        if reservation := _clauses([language.reservation(sentence)], domain):
            evidence.unread_reservation |= not any(_matches(clause, domain) for clause in reservation)
    evidence.named |= offered
    return evidence


def _clauses(sentences: Sequence[str], domain: Domain) -> list[str]:
    speakers = domain.agent.name, domain.user.name
    return [clause for sentence in sentences for clause in language.clauses(sentence, speakers)]


def _offered(sentence: str, domain: Domain) -> str | None:
    return _fixed_sentences(domain).get(_key(sentence))


def _weigh(clause: str, domain: Domain, evidence: _Evidence) -> None:
    evidence.refused |= language.refuses(clause)
    evidence.yes |= language.says_yes(clause)
    clause = language.asserted(clause)
    if exact := _names(domain).get(clause):
        evidence.named.add(exact)
        return
    evidence.no |= language.says_no(clause)
    for start, end, kind, verdict in _matches(clause, domain):
        if kind == "neutral":
            continue
        if not language.negated(clause, start, end):
            evidence.denied |= kind == "denial"
            if kind == "cue":
                evidence.named.add(verdict)
            elif kind == "hint":
                evidence.hints.append(verdict)
        # Denying progress is a bare no. Denying a setback ("not worse") says nothing.
        elif kind != "denial" and (verdict == domain.success or domain.value(verdict) > max(0, _floor(domain))):
            if kind == "cue":
                evidence.negated.add(verdict)
                evidence.denied = True
            else:
                evidence.hints.append(domain.denial)


def _decide(evidence: _Evidence, domain: Domain) -> str:
    denied = evidence.denied or evidence.no
    named = evidence.named - {weaker for name in evidence.named for weaker in domain.critic.verdicts[name].outranks}
    if named:
        conflict = len(named) > 1 or named & evidence.negated or (denied and domain.success in named)
        # With only two verdicts, a yes cannot be about anything but success.
        conflict = conflict or (evidence.yes and len(domain.critic.verdicts) == 2 and domain.success not in named)
        return UNREADABLE if conflict else named.pop()
    if (evidence.yes and denied) or (evidence.refused and not (evidence.denied or (evidence.yes and domain.prices))):
        return UNREADABLE
    # "No, but ..." and "agreed, but ..." turn on what follows. Of only two verdicts, a plain yes or no leaves one.
    if evidence.unread_reservation and not (len(domain.critic.verdicts) == 2 and (evidence.yes or denied)):
        return UNREADABLE
    setbacks = [hint for hint in evidence.hints if hint != domain.success]
    both = (evidence.yes or domain.success in evidence.hints) and (setbacks or denied)
    if (mixed := domain.critic.mixed) and (both or mixed in evidence.hints):
        return mixed
    if evidence.yes:
        return domain.success
    # Hints often tell a story ("refused 100, but accepted 120"), so the last one stands.
    if denied:
        return next((hint for hint in reversed(setbacks) if hint != domain.denial), domain.denial)
    return evidence.hints[-1] if evidence.hints else UNREADABLE


def _matches(clause: str, domain: Domain) -> list[tuple[int, int, Kind, str]]:
    """Of overlapping matches one stands, so that "partly solved" is not also "solved".

    Cues come before hints, any other verdict before success, and then the longer match before the shorter.
    """
    found = [
        (match.start(), match.end(), kind, verdict)
        for pattern, kind, verdict in _patterns(domain)
        for match in pattern.finditer(clause)
    ]
    kept: list[tuple[int, int, Kind, str]] = []
    for match in sorted(found, key=lambda m: (m[2] in ("hint", "denial"), m[3] == domain.success, m[0] - m[1])):
        if all(match[1] <= other[0] or other[1] <= match[0] for other in kept):
            kept.append(match)
    return sorted(kept)


@lru_cache
def _patterns(domain: Domain) -> list[tuple[re.Pattern[str], Kind, str]]:
    sources: list[tuple[str, Kind, str]] = [(pattern, "neutral", "") for pattern in domain.critic.neutral]
    for name, verdict in domain.critic.verdicts.items():
        own_words = language.clauses(language.normalise(verdict.sentence).rstrip(".!"))[-1:]
        cues = verdict.cues or [re.escape(words) for words in (language.normalise(name), *own_words)]
        sources += [(pattern, "cue", name) for pattern in cues if pattern not in ("yes", "no")]
        sources += [(pattern, "hint", name) for pattern in verdict.hints]
    sources += [(pattern, "denial", "") for pattern in domain.critic.denials]
    return [(re.compile(rf"\b(?:{pattern})(?!\w)", re.IGNORECASE), kind, name) for pattern, kind, name in sources]


@lru_cache
def _fixed_sentences(domain: Domain) -> dict[str, str]:
    return {_key(language.normalise(verdict.sentence)): name for name, verdict in domain.critic.verdicts.items()}


@lru_cache
def _names(domain: Domain) -> dict[str, str]:
    spoken = {language.normalise(name): name for name in domain.critic.verdicts}
    return {words: name for words, name in spoken.items() if words not in ("yes", "no")}


def _floor(domain: Domain) -> float:
    return domain.value(domain.denial)


def _key(sentence: str) -> str:
    return re.sub(r"\W+", "", without_amounts(sentence, "price"))
