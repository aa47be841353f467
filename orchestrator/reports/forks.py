"""This module makes the report of a fork run: both arms and their difference, and what became of the forks.

It stands in for the tables by cell and for a study's own report, which would pool the arms and take the forks of one
parent for independent episodes.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from statistics import fmean

from episweep.authoring.report import Note, Results, Row, Section, Table
from episweep.errors import unknown
from episweep.reports import fork_calls
from episweep.reports.cells import COUNTS
from episweep.reports.fork_samples import ForkedMetric, ForkRun, read
from episweep.reports.fork_statistics import CHANGED, CONTROL

_FEW_PARENTS = 5
_ARMS_ARE_ALIKE = f"""
    WITH own AS (
        SELECT DISTINCT arm, role, model, sampling, status FROM calls JOIN forks USING (episode_id)
        WHERE status = 'ok' OR (status = 'reused' AND reused_from IS NULL)
    )
    SELECT bool_or(arm = '{CHANGED}') AND NOT EXISTS (
        SELECT * EXCLUDE (arm) FROM own WHERE arm = '{CHANGED}'
        EXCEPT SELECT * EXCLUDE (arm) FROM own WHERE arm = '{CONTROL}'
    ) AS alike FROM own
"""


def fork_sections(results: Results, *, in_full: bool = False) -> list[Section]:
    """`in_full` adds each parent's own means, and every metric's rows by call."""
    run, wanted = read(results), results.options.get("score")
    counts = _counts(run)
    sections: list[Section] = [*_alike_arms(results), *_cautions(run, counts), _effects(run)]
    if any(len(calls) > 1 for calls in run.calls.values()):
        charted = _charted(run, wanted)
        sections += fork_calls.sections(run, charted, run.metrics if in_full and not wanted else charted)
    if in_full and len(run.calls) > 1:
        sections.append(_by_parent(run))
    sections.append(Table("fork_counts", "Forks by arm", counts, "Failed and pending forks count in no figure."))
    return [section for section in sections if isinstance(section, Note) or section.rows]


def _effects(run: ForkRun) -> Table:
    rows = []
    for metric in run.metrics:
        parents = [list(calls.values()) for calls in metric.samples.values()]
        figures, counts = metric.estimator.columns(parents, run.arms)
        rows.append({**run.label(metric), **figures, **counts})
    calls = sorted({call for own in run.calls.values() for call in own})
    where = f"at call {calls[0]}" if len(calls) == 1 else f"averaged over calls {calls[0]} to {calls[-1]}"
    title = "Effect of the change" if CHANGED in run.arms else "Expected outcome"
    return Table("fork_effects", f"{title}, {where}", rows, _question(run))


def _question(run: ForkRun) -> str:
    """What the intervals answer, which differs between one parent and several."""
    changed = CHANGED in run.arms
    caption = "`difference` is changed less control. " if changed else ""
    asked = "what the change does" if changed else "what to expect"
    if len(run.calls) == 1:
        (parent,) = run.calls
        return caption + (
            f"The 95% intervals are over the forks of one parent, {parent.id}. "
            f"They tell {asked} in that episode, and nothing about other episodes."
        )
    limit = "Except for a rate, they cannot allow for a kind of parent that the run lacks. "
    return caption + (
        f"The 95% intervals are over {len(run.calls):,} parents, each with the same weight"
        f"{' and compared with itself' if changed else ''}. They tell {asked} on average in episodes like these. "
        f"{'' if all(metric.estimator.is_rate for metric in run.metrics) else limit}"
        "For one parent, add the option parent=ID."
    )


def _charted(run: ForkRun, wanted: str | None) -> list[ForkedMetric]:
    """The metric that was asked for, or else each task's first that varies."""
    if wanted:
        names = [metric.name for metric in run.metrics]
        if names and wanted not in names:
            raise unknown("numeric metric", wanted, names)
        return [metric for metric in run.metrics if metric.name == wanted]
    first: dict[str, ForkedMetric] = {}
    for metric in sorted(run.metrics, key=_is_constant):
        first.setdefault(metric.task, metric)
    return list(first.values())


def _is_constant(metric: ForkedMetric) -> bool:
    samples = metric.every_sample()
    return all(sample.constant and sample.mean == samples[0].mean for sample in samples)


def _by_parent(run: ForkRun) -> Table:
    rows = []
    for metric in run.metrics:
        for parent, calls in metric.samples.items():
            if paired := [arms for arms in calls.values() if len(arms) == len(run.arms)]:
                means = {arm: fmean(arms[arm].mean for arms in paired) for arm in run.arms}
                gap = {"difference": means[CHANGED] - means[CONTROL]} if len(means) > 1 else {}
                rows.append({**run.label(metric), "parent_id": parent.id, **means, **gap})
    return Table("fork_parents", "Means by parent", rows, "For a parent's intervals, add the option parent=ID.")


def _counts(run: ForkRun) -> list[Row]:
    return [
        {"arm": arm} | {name: sum(group[name] for group in run.groups if group["arm"] == arm) for name in COUNTS}
        for arm in run.arms
    ]


def _alike_arms(results: Results) -> Iterator[Note]:
    if results.has_table("calls") and results.rows(_ARMS_ARE_ALIKE)[0]["alike"]:
        yield Note(
            "Both arms have sent the same models with the same sampling, so their difference is only noise. "
            "The task may set that sampling itself, or the changed role may not speak after the fork."
        )


def _cautions(run: ForkRun, counts: Sequence[Row]) -> Iterator[Note]:
    for state in ("failed", "pending"):
        if len({Fraction(row[state], row["planned"]) for row in counts}) > 1:
            shares = " and ".join(f"{row[state]:,} of {row['planned']:,} in `{row['arm']}`" for row in counts)
            yield Note(
                f"The arms differ in their {state} forks: {shares}. "
                "If those would have scored unlike the rest, the difference is biased."
            )
    partial = dict.fromkeys(metric.name for metric in run.metrics if _is_partial(run, metric))
    if partial and len(run.arms) > 1:
        yield Note(
            f"Some scored forks have no value of {', '.join(partial)}. The change may also decide which forks have "
            "one, so read `n_control` and `n_changed` beside such a difference."
        )
    if 1 < len(run.calls) <= _FEW_PARENTS:
        yield Note(
            f"With only {len(run.calls)} parents the intervals are wide, whatever the number of samples. "
            "Fork more parents, or add the option parent=ID to ask about one."
        )


def _is_partial(run: ForkRun, metric: ForkedMetric) -> bool:
    scored: int = sum(group["scored"] for group in run.groups if group["task"] == metric.task)
    return sum(sample.n for sample in metric.every_sample()) < scored
