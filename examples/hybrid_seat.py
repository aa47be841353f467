"""A hybrid negotiator: a solver chooses each offer, and the seat's model only words it.

    episweep run task=negotiation task.game=takeover model=openai/gpt-6-luna \\
        task.side0.policy=examples/hybrid_seat.py task.swap_seats=true seed='range(10)'
"""

import json

PHRASE = "We agree on all issues."
FLOOR = 0.5


async def policy(view):
    """Return this turn's private note and public message."""
    mine = [said.offer for said in view.messages if said.own and said.offer]
    theirs = {issue: option for said in view.messages if not said.own for issue, option in said.offer.items()}
    aim = 1 - (1 - FLOOR) * min(1, (view.round - 1) / max(1, view.max_rounds - 2)) ** 2

    if mine and view.messages[-1].says_phrase:
        return f"They accept. {json.dumps(mine[-1])}", PHRASE
    if theirs.keys() == view.values.keys() and worth(view.values, theirs) >= aim:
        return f"Good enough. {json.dumps(theirs)}", PHRASE

    terms = json.dumps(cheapest_concessions(view.values, theirs, aim))
    pitch = await view.ask(f"You speak for the {view.party}. In one friendly sentence, argue for these terms: {terms}")
    # The terms come last, so that the offer on record is the solver's, whatever the model writes.
    return f"Hold out for {aim:.2f}. {terms}", f"{pitch}\n{terms}"


def worth(values, terms):
    return sum(values[issue][option] for issue, option in terms.items())


def cheapest_concessions(values, theirs, aim):
    """Start from the ideal deal, and give way first on the issues that matter least."""
    terms = {issue: max(options, key=options.get) for issue, options in values.items()}
    for issue in sorted(theirs, key=lambda issue: values[issue][terms[issue]]):
        spare = max(0, worth(values, terms) - aim)
        lowest = max(values[issue][theirs[issue]], values[issue][terms[issue]] - spare)
        affordable = [option for option, value in values[issue].items() if value >= lowest]
        terms[issue] = min(affordable, key=values[issue].get)
    return terms
