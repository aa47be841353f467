"""What a reader must know before trusting the figures."""

from collections.abc import Iterable, Iterator, Sequence

from episweep import Note
from episweep.tasks.goal_directedness.analysis.cells import Cell, Labels, by_condition
from episweep.tasks.goal_directedness.analysis.expected import NEAREST
from episweep.tasks.goal_directedness.analysis.findings import ENOUGH_SEEDS, Finding
from episweep.tasks.goal_directedness.analysis.measures import Method
from episweep.tasks.goal_directedness.analysis.tables import MOST_UNDEFINED, above_one, no_spread, unreliable

_MOST_NAMED = 6


def _listing(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    others = len(distinct) - _MOST_NAMED
    return "; ".join(distinct[:_MOST_NAMED]) + (f"; and {others} more" if others > 0 else "")


def cautions(cells: Sequence[Cell], findings: Sequence[Finding], labels: Labels, method: Method) -> Iterator[Note]:
    sizes = [size for finding in findings for size in finding.sizes]
    if few := [size.seeds for size in sizes if size.cell.scored and size.seeds < ENOUGH_SEEDS]:
        yield Note(
            f"Too few seeds in {len(few)} of {len(sizes)} cells: fewer than {ENOUGH_SEEDS} counted episodes, or "
            f"records of a subtask (the least is {min(few)}). Such intervals are often too narrow, and GD cannot "
            "rank models. Run more seeds into the same folder."
        )
    if left_out := sum(len(size.cell.scored) - len(size.counted) for size in sizes):
        yield Note(
            f"GD leaves out unfinished episodes ({left_out:,} here), which favours a model that gives up. "
            "Read it together with completion and gd_with_unfinished."
        )
    evidence = {id(found): found for size in sizes for found in size.evidence if found.fewest}.values()
    if lost := sum(len(cell.scored) for found in evidence for cell in found.cells) - sum(
        len(found.episodes) for found in evidence
    ):
        yield Note(
            f"Unfinished subtask episodes ({lost:,} here) leave no record, so the abilities may be overstated, "
            "and GD understated."
        )
    if names := _listing(labels.name(each.condition) for each in findings if unreliable(each.main)):
        yield Note(
            f"Unreliable interval for {names}: in over {MOST_UNDEFINED:.0%} of resamples, "
            "the abilities predict no gain over random play."
        )
    if names := _listing(labels.name(each.condition) for each in findings if above_one(each.main)):
        yield Note(
            f"GD is above 1 for {names}. If the interval lies above 1 too, "
            "the agent may have found a route that the subtasks miss."
        )
    if names := _listing(labels.name(each.condition) for each in findings if no_spread(each.main)):
        yield Note(
            f"The interval has no width for {names}, because all episodes went alike. That is not certainty: "
            "what n episodes never show may still happen in about 3 of every n."
        )
    if far := sum(size.far_blocks for size in sizes):
        yield Note(
            f"Some blocks ({far:,} here) have no measuring record within {method.window:g} cm of their height, "
            f"so their errors come from the {NEAREST} nearest records."
        )
    yield from _about_play(cells, labels)


def _about_play(cells: Sequence[Cell], labels: Labels) -> Iterator[Note]:
    guessers = []
    for condition, sizes in by_condition(cell for cell in cells if cell.condition.task == "measuring").items():
        readings = [count for cell in sizes for count in cell.values("readings_per_block")]
        guessers += [labels.player(condition)] if 2 * readings.count(0) > len(readings) else []
    if guessers:
        yield Note(
            f"Most measuring episodes took no reading for {_listing(guessers)}. Errors are matched on height, which "
            "credits a guess with skill: expected returns are too high on highest_tower and equal_towers."
        )
    if names := _listing(cell.condition.model for cell in cells if any(cell.values("truncated_replies"))):
        yield Note(
            f"The output limit cut short some replies of {names}, which took no action. That can pass for low "
            "ability or effort. Raise sampling.max_tokens."
        )
    if names := _listing(cell.condition.model for cell in cells if any(cell.values("unparsed_choices"))):
        yield Note(f"In the tree of thoughts, {names} sometimes named no candidate, and so got the first.")
    if names := _listing(labels.name(cell.condition) for cell in cells if len(cell.cell_ids) > 1):
        yield Note(
            f"Cells with equal names and settings are pooled for {names}. If one name stood for different "
            "models, give each a name of its own in `models`."
        )
