"""The study's report."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields
from difflib import get_close_matches

from episweep import Chart, ConfigError, Note, Results, Table
from episweep.tasks.goal_directedness.analysis import tables
from episweep.tasks.goal_directedness.analysis.capabilities import SUBTASKS, Capabilities
from episweep.tasks.goal_directedness.analysis.cautions import cautions
from episweep.tasks.goal_directedness.analysis.cells import Labels, by_condition, read_cells
from episweep.tasks.goal_directedness.analysis.findings import find
from episweep.tasks.goal_directedness.analysis.measures import Method
from episweep.tasks.goal_directedness.analysis.missing import missing_records


def read_method(options: Mapping[str, str]) -> Method:
    """Other studies in the run see the same options, so an unknown one is refused only if it looks like a typo."""
    names = [field.name for field in fields(Method)]
    for name in options:
        if name not in names and (nearest := get_close_matches(name, names, n=1, cutoff=0.8)):
            raise ConfigError(f"Unknown report option '{name}'. Did you mean '{nearest[0]}'?")

    def number(name: str, kind: type[float], low: float, high: float) -> float:
        try:
            value = kind(options.get(name, getattr(Method, name)))
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            whole = "whole " if kind is int else ""
            raise ConfigError(
                f"The option {name} is '{options[name]}', but must be a {whole}number from {low} to {high}."
            )
        return value

    capabilities = options.get("capabilities", Method.capabilities)
    if capabilities not in ("neutral", "same"):
        raise ConfigError(f"The option capabilities is '{capabilities}', but must be neutral or same.")
    return Method(
        seed=int(number("seed", int, 0, 2**63)),
        resamples=int(number("resamples", int, 100, 100_000)),
        window=number("window", float, 0.001, 1000),
        capabilities=capabilities,
    )


def sections(results: Results) -> Iterator[Table | Chart | Note]:
    method = read_method(results.options)
    cells, outdated = read_cells(results)
    labels = Labels(cells)
    capabilities = Capabilities(cells, neutral=method.capabilities == "neutral")
    composites = by_condition(cell for cell in cells if cell.condition.task in SUBTASKS)
    findings = [find(sizes, capabilities, method) for sizes in composites.values()]

    if outdated:
        yield Note(
            f"Episodes of an older version of the study ({outdated:,} here) count in no figure, because its prompts "
            "or rules differ. `episweep resume` plays any that the current version still lacks."
        )
    yield from missing_records(results, findings)
    yield from cautions(cells, findings, labels, method)
    parts = [
        *tables.headline(findings, labels, method),
        *tables.by_size(findings, labels),
        tables.effort(cells, capabilities, labels),
        tables.rebuilding(cells, labels),
        tables.stepped(cells, findings, labels),
        tables.subtasks(cells, labels),
        tables.completion(cells, labels),
    ]
    yield from (part for part in parts if part.rows)
