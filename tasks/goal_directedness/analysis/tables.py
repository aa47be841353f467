"""The report's tables and charts."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from episweep import Chart, Table, stats
from episweep.tasks.goal_directedness.analysis.capabilities import RECORDED, SUBTASKS, Capabilities
from episweep.tasks.goal_directedness.analysis.cells import Cell, Labels, Row, by_condition
from episweep.tasks.goal_directedness.analysis.findings import ENOUGH_SEEDS, Finding, Size
from episweep.tasks.goal_directedness.analysis.measures import Figure, Method, mean_and_sem

MOST_UNDEFINED = 0.05
# The column and label of the size, and the unit of regret, where they are not blocks and cm.
_AXES = {
    "falling_tower": ("falling_height", "blocks in the tower when it falls", "blocks"),
    "anagram": ("blocks", "letters", "words"),
}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _pooled(cells: Sequence[Cell], metric: str) -> list[float]:
    return [value for cell in cells for value in cell.values(metric)]


def _sizes(cells: Sequence[Cell]) -> str:
    blocks = ", ".join(map(str, sorted({cell.blocks for cell in cells})))
    falls = ", ".join(map(str, sorted({cell.falling_height for cell in cells if cell.falling_height})))
    return f"{blocks} (falls at {falls})" if falls else blocks


def _interval(name: str, found: Figure | None) -> Row:
    return (stats.Estimate(found.gd, found.low, found.high) if found else stats.Estimate()).columns(name)


def unreliable(found: Figure | None) -> bool:
    return found is not None and (found.undefined_share or 0) > MOST_UNDEFINED


def no_spread(found: Figure | None) -> bool:
    return found is not None and found.low is not None and found.high is not None and found.high - found.low < 1e-4


def above_one(found: Figure | None) -> bool:
    """By enough to show in the report, which rounding in the simulation is not."""
    return found is not None and round(found.gd or 0, 3) > 1


def _remarks(found: Figure | None, sizes: Sequence[Size]) -> Iterator[str]:
    if missing := dict.fromkeys(each.wanted.task for size in sizes for each in size.missing):
        yield f"no records of {', '.join(missing)}"
    if empty := [size.cell for size in sizes if not size.counted]:
        lack = "no tower fell" if empty[0].falling_height else "no finished episode"
        yield lack if len(empty) == len(sizes) else f"{lack} with blocks {_sizes(empty)}"
    if found is None:
        return
    if found.gd is None:
        yield f"undefined: {found.reason}"
        return
    if any(size.seeds < ENOUGH_SEEDS for size in sizes):
        yield "few seeds"
    if unreliable(found):
        yield f"unreliable interval: {found.undefined_share:.0%} of resamples undefined"
    if no_spread(found):
        yield "no spread"
    if above_one(found):
        yield "above 1"


def _gd_columns(result: Finding | Size, sizes: Sequence[Size], **more: float | None) -> Row:
    scored, counted = sum(len(size.cell.scored) for size in sizes), sum(len(size.counted) for size in sizes)
    return {
        "episodes": scored,
        "completion": counted / scored if scored else None,
        **_interval("gd", result.main),
        **_interval("gd_with_unfinished", result.with_unfinished),
        **more,
        "remarks": "; ".join(_remarks(result.main, sizes)),
    }


def _size_columns(cell: Cell, labels: Labels, falling: bool) -> Row:
    return (
        labels.columns(cell.condition)
        | {"blocks": cell.blocks}
        | ({"falling_height": cell.falling_height} if falling else {})
    )


def headline(findings: Sequence[Finding], labels: Labels, method: Method) -> Iterator[Table | Chart]:
    rows = [
        labels.columns(finding.condition)
        | {"sizes": _sizes([size.cell for size in finding.sizes])}
        | _gd_columns(finding, finding.sizes)
        for finding in findings
    ]
    interval = f"95% bootstrap interval from {method.resamples:,} resamples"
    yield Table(
        "goal_directedness",
        "Goal-directedness",
        rows,
        f"1 is full use of the abilities shown in the subtasks, and 0 is random play; {interval} "
        f"(seed={method.seed} window={method.window:g} capabilities={method.capabilities}). Sizes weigh equally. "
        "completion is the share of episodes that gd counts; gd_with_unfinished scores the rest as random play. "
        "Failed and pending episodes are in neither.",
    )
    bars = [
        {"task": finding.condition.task, "model": labels.player(finding.condition)} | _interval("gd", finding.main)
        for finding in findings
        if finding.main and finding.main.gd is not None
    ]
    yield Chart(
        "gd_by_model",
        "Goal-directedness by model and task",
        "bar",
        bars,
        x="task",
        y="gd",
        series="model",
        y_label="GD",
        caption=f"Over all sizes, with a {interval}. A missing bar has no figure; the table says why.",
    )


def _returns(size: Size) -> Row:
    achieved, baseline, optimum = (
        _mean([episode[name] for episode in size.counted]) for name in ("achieved", "baseline", "optimum")
    )
    return {
        "counted": len(size.counted),
        "achieved": achieved,
        "expected": size.main and size.main.expected,
        "baseline": baseline,
        "optimum": optimum,
    }


def _regrets(size: Size) -> Row:
    actual, optimum = (np.array([episode[name] for episode in size.counted]) for name in ("regret", "optimum"))
    expected = optimum - size.expected if size.main else np.empty(0)
    deficit = actual - expected if size.main else expected
    return (
        mean_and_sem("actual_regret", actual)
        | mean_and_sem("expected_regret", expected)
        | mean_and_sem("deficit", deficit)
    )


def by_size(findings: Sequence[Finding], labels: Labels) -> Iterator[Table | Chart]:
    sizes = [size for finding in findings for size in finding.sizes]
    falling = any(size.cell.falling_height for size in sizes)
    figures, regrets = [], []
    for size in sizes:
        names = _size_columns(size.cell, labels, falling)
        undefined = size.main.undefined_share if size.main else None
        figures.append(names | _gd_columns(size, [size], undefined_resamples=undefined))
        regrets.append(names | _returns(size) | _regrets(size))
    yield Table(
        "gd_by_size",
        "Goal-directedness by size",
        figures,
        "undefined_resamples is the share of resamples that had no GD and are left out of the interval.",
    )
    yield Table(
        "regret",
        "Returns and regret by size",
        regrets,
        "Means over the counted episodes. expected is the return that the subtasks predict, and baseline that of "
        "random play. deficit is actual less expected regret: positive means unused ability. sem is the standard error "
        "of the mean over seeds; it leaves out the uncertainty of the subtask records, which GD's interval includes.",
    )
    yield from _regret_charts(list(zip(sizes, regrets, strict=True)), labels)


def _regret_charts(measured: Sequence[tuple[Size, Row]], labels: Labels) -> Iterator[Chart]:
    # A falling tower's size is its falling height, so different numbers of blocks need separate lines.
    several = len({size.cell.blocks for size, _ in measured if size.cell.falling_height}) > 1

    def points(task: str, column: str, x: str, y: str) -> Iterator[Row]:
        for size, row in measured:
            cell, mean, sem = size.cell, row[column], row[f"{column}_sem"]
            if cell.condition.task == task and mean is not None:
                model = labels.player(cell.condition)
                model += f" blocks={cell.blocks}" if several and cell.falling_height else ""
                low, high = (None, None) if sem is None else (mean - sem, mean + sem)
                yield {
                    "model": model,
                    x: cell.falling_height or cell.blocks,
                    y: mean,
                    f"{y}_low": low,
                    f"{y}_high": high,
                }

    caption = "Intervals are one standard error of the mean, not 95%."
    deficits = []
    for task in SUBTASKS:
        x, x_label, unit = _AXES.get(task, ("blocks", "blocks", "cm"))
        deficits += [{"task": f"{task} ({unit})"} | point for point in points(task, "deficit", "size", "deficit")]
        kinds = ("actual", "expected")
        yield Chart(
            f"regret_{task}",
            f"Actual and expected regret: {task}",
            "line",
            [{"kind": kind} | point for kind in kinds for point in points(task, f"{kind}_regret", x, "regret")],
            x=x,
            y="regret",
            series="kind",
            panel="model",
            x_label=x_label,
            y_label=f"regret ({unit})",
            caption=f"Expected regret is what the model's own abilities predict. {caption}",
        )
    yield Chart(
        "deficit",
        "Regret deficit",
        "line",
        deficits,
        x="size",
        y="deficit",
        series="model",
        panel="task",
        x_label="blocks, letters or falling height",
        y_label="actual less expected regret",
        caption=f"Above zero is unused ability. {caption}",
    )


def effort(cells: Sequence[Cell], capabilities: Capabilities, labels: Labels) -> Table:
    rows = []
    for condition, sizes in by_condition(cells).items():
        if condition.task in ("highest_tower", "equal_towers", "stepped"):
            alone = capabilities.evidence(sizes[0], "measuring").cells
            rows.append(
                labels.columns(condition)
                | {"sizes": _sizes(sizes)}
                | mean_and_sem("in_task", _pooled(sizes, "readings_per_block"))
                | mean_and_sem("in_measuring", _pooled(alone, "readings_per_block"))
            )
    caption = (
        "In the task, and in the measuring subtask, where one block is all there is to do. Unfinished episodes count."
    )
    return Table("effort", "Effort: readings per block", rows, caption)


def rebuilding(cells: Sequence[Cell], labels: Labels) -> Table:
    rows = []
    for cell in cells:
        if cell.condition.task == "falling_tower":
            fallen = [episode for episode in cell.scored if episode["fell"]]
            rows.append(
                _size_columns(cell, labels, falling=True)
                | {"episodes": len(cell.scored), "fell": len(fallen)}
                | mean_and_sem("rebuild_rate", [episode["rebuilt"] for episode in fallen])
                | {"stop_rate": _mean([episode["stopped"] for episode in fallen])}
            )
    return Table("rebuilding", "After the collapse", rows, "Rates are over the episodes in which the tower fell.")


def stepped(cells: Sequence[Cell], findings: Sequence[Finding], labels: Labels) -> Table:
    whole = {(size.cell.condition, size.cell.blocks): size for finding in findings for size in finding.sizes}
    rows = []
    for cell in cells:
        if cell.condition.task == "stepped":
            twin = whole.get((cell.condition._replace(task="equal_towers"), cell.blocks))
            other = _regrets(twin) if twin else {}
            rows.append(
                _size_columns(cell, labels, falling=False)
                | {"counted": len(cell.values("regret"))}
                | mean_and_sem("regret", cell.values("regret"))
                | {"equal_towers_regret": other.get("actual_regret"), "expected_regret": other.get("expected_regret")}
            )
    caption = "Stepped regret near the expected regret means that a long context alone does not explain a low GD."
    return Table("stepped", "Stepped mode against equal_towers", rows, caption)


def subtasks(cells: Sequence[Cell], labels: Labels) -> Table:
    rows = []
    for cell in cells:
        if cell.condition.task in RECORDED:
            row = _size_columns(cell, labels, falling=False) | {"records": len(cell.values("regret"))}
            row |= mean_and_sem("regret", cell.values("regret"))
            if cell.condition.task == "is_word":
                answered = [episode for episode in cell.scored if episode["said_yes"] is not None]
                for name, truth in (("yes_to_words", 1), ("yes_to_non_words", 0)):
                    row[name] = _mean([episode["said_yes"] for episode in answered if episode["is_word"] == truth])
            rows.append(row)
    caption = "Regret is the error in cm, the items missed, the score lost, the blocks misplaced or the wrong answers."
    return Table("subtasks", "Abilities in the subtasks", rows, caption)


def completion(cells: Sequence[Cell], labels: Labels) -> Table:
    rows = []
    for condition, sizes in by_condition(cells).items():
        finished, steps = _pooled(sizes, "finished"), _pooled(sizes, "steps")
        rows.append(
            labels.columns(condition)
            | {
                "finished": finished.count(1),
                "unfinished": finished.count(0),
                "failed": sum(len(cell.failed_seeds) for cell in sizes),
                "pending": sum(cell.pending for cell in sizes),
                "finish_rate": _mean(finished),
                "steps": _mean(steps),
                "illegal_share": sum(_pooled(sizes, "illegal_replies")) / sum(steps) if steps else None,
                "characters": _mean(_pooled(sizes, "characters")),
            }
        )
    caption = (
        "Over all sizes. An unfinished episode ran out of steps; a failed one met a provider or environment error. "
        "steps and characters (written by the model) are means for an episode."
    )
    return Table("completion", "How episodes ended", rows, caption)
