"""Every prompt of the study, less what a domain's file says."""

from collections.abc import Mapping, Sequence
from typing import Any

from episweep.tasks.dialogue.domain import Domain, Side, Turn

Messages = list[dict[str, str]]
CaseData = Mapping[str, Any]

ROLE_PLAY = "This is a role-play. You play the {name}, who talks with the {other}."
GUIDANCE = "For your next reply: "
CRITIC_FORM = "Answer with exactly one of these sentences and nothing else"
CONVERSATION = "The conversation:"
_BEGIN = "(The conversation begins. You speak first.)"
# Several providers reject a message without text.
_SILENCE = "..."


def speaker(domain: Domain, case: CaseData, side: Side, turns: Sequence[Turn], extra: Sequence[str]) -> Messages:
    own, other = (domain.agent, domain.user) if side == "agent" else (domain.user, domain.agent)
    brief = [
        ROLE_PLAY.format(name=own.name, other=other.name),
        own.brief.format_map(case),
        f"Reply as the {own.name} only, in one short sentence.",
        *filter(None, extra),
    ]
    messages = [{"role": "system", "content": "\n".join(brief)}]
    # Many chat templates insist that the user speaks first.
    if turns[0].speaker == side:
        messages.append({"role": "user", "content": _BEGIN})
    for turn in turns:
        messages.append({"role": "assistant" if turn.speaker == side else "user", "content": turn.text or _SILENCE})
    return messages


def strategy(guidance: str) -> str:
    return GUIDANCE + guidance


def advice(suggestions: Sequence[str]) -> str:
    return "\n".join(["Your coach watched you rehearse this conversation, and advises:", *suggestions])


def critic(domain: Domain, case: CaseData, turns: list[Turn], show_reference: bool) -> Messages:
    sentences = "\n".join(verdict.sentence for verdict in domain.critic.verdicts.values())
    filling = ", with the agreed amount in place of [price]" if domain.prices else ""
    return _ask(
        f"You judge a conversation between the {domain.agent.name} and the {domain.user.name}.",
        domain.critic.context.format_map(case),
        domain.critic.reference.format_map(case) if show_reference else "",
        _transcript(domain, turns),
        domain.critic.question.format_map(case),
        f"{CRITIC_FORM}{filling}:\n{sentences}",
    )


def choose_strategy(domain: Domain, case: CaseData, turns: list[Turn], analyse: bool) -> Messages:
    menu = "\n".join(f"- {label}: {domain.strategies[label]}" for label in domain.labels)
    question = f"Which strategy should the {domain.agent.name} use next? "
    if analyse:
        question += (
            "First analyse in two or three sentences how far the conversation has come towards the goal. "
            'Then end with the line "Strategy: NAME".'
        )
    else:
        question += "Answer with its name alone."
    return _ask(_adviser(domain, case, "planner"), f"The strategies:\n{menu}", _transcript(domain, turns), question)


def expert(domain: Domain, case: CaseData, turns: list[Turn], answers: Sequence[str]) -> Messages:
    """The next of three chained questions, after the answers so far."""
    agent, user = domain.agent.name, domain.user.name
    first, *later = (
        f"What state is the {user} in now? Answer in one sentence.",
        f"Why is the {user} in that state? Answer in one sentence.",
        f"What should the {agent} do next to reach the goal? Answer in one sentence.",
    )
    messages = _ask(_adviser(domain, case, "expert adviser"), _transcript(domain, turns), first)
    for answer, question in zip(answers, later, strict=False):
        messages += [{"role": "assistant", "content": answer or _SILENCE}, {"role": "user", "content": question}]
    return messages


def coach(domain: Domain, case: CaseData, turns: list[Turn]) -> Messages:
    question = (
        f"The {domain.agent.name} will now have this conversation again. "
        "Give three short suggestions for doing better, one on each line."
    )
    return _ask(_adviser(domain, case, "coach"), _transcript(domain, turns), question)


def _adviser(domain: Domain, case: CaseData, job: str) -> str:
    return f"You are the {domain.agent.name}'s {job}. The {domain.agent.name}'s goal: {domain.goal.format_map(case)}"


def _transcript(domain: Domain, turns: list[Turn]) -> str:
    # One line a turn, so that no text can pass for another speaker's turn.
    return "\n".join([CONVERSATION, *(" ".join(line.split()) for line in domain.lines(turns))])


def _ask(system: str, *parts: str) -> Messages:
    return [{"role": "system", "content": system}, {"role": "user", "content": "\n\n".join(filter(None, parts))}]
