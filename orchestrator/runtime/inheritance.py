"""Reads what episodes inherit from others: a twin's replies, or a parent's record up to the call of a fork."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile

from msgspec.structs import replace

from episweep.core.state import PendingEpisode
from episweep.errors import ConfigError
from episweep.providers.wire import Answer
from episweep.results.tables import locate
from episweep.runtime.history import History
from episweep.storage import ids
from episweep.storage.folder import is_run
from episweep.storage.plan import Cell, Plan, read_plan
from episweep.storage.records import Tally
from episweep.worker.protocol import Origin, Recorded
from episweep.worker.replay import sort_record

# An episode's id, with its run, or None for the run that is being played.
_Source = tuple[str | None, str]


def of(
    episodes: Sequence[PendingEpisode], own: Mapping[str, tuple[Tally, list[Recorded]]], history: History
) -> dict[str, list[Recorded]]:
    """What each episode inherits, by its id. `own` has their own records."""
    sources = {pending.id: _sources(pending, own[pending.id][1]) for pending in episodes}
    records, found = read((source for each in sources.values() for source in each), history), {}
    parents = {source for pending in episodes if pending.parent for source in sources[pending.id]}
    failed = {run: history.of_run(run).failed_attempts(id for _, id in parents) for run in {run for run, _ in parents}}
    for pending in episodes:
        theirs = [records[source] for source in sources[pending.id]]
        if theirs and pending.parent:
            [(run, parent)] = sources[pending.id]
            found[pending.id] = _for_fork(pending, theirs[0], failed[run].get(parent, {}))
        elif theirs:
            offers = {row.key: row for record in reversed(theirs) for row in _offers(record.values())}
            found[pending.id] = list(offers.values())
    return found


def _offers(rows: Collection[Recorded]) -> list[Recorded]:
    """The calls that a twin gave up on after a known wait, and then its replies, which count for more."""
    silent = [row for row in rows if row.is_cancelled and row.origin and row.origin.latency]
    return silent + [row for row in rows if not row.step]


def _sources(pending: PendingEpisode, own: Sequence[Recorded]) -> list[_Source]:
    progress = pending.progress
    if (forked := progress.cell.forked) and pending.parent:
        has_left_parent = any(not (row.step or row.is_reused) for row in own)
        return [] if has_left_parent else [(forked.parent_run, pending.parent)]
    return [(twin.run, ids.episode_id(ids.stem(twin.setup, pending.case), pending.seed)) for twin in progress.twins]


def read(sources: Iterable[_Source], history: History) -> dict[_Source, dict[int, Recorded]]:
    """The records of episodes of any runs, with each row under its number."""
    by_run: dict[str | None, set[str]] = defaultdict(set)
    for run, id in sources:
        by_run[run].add(id)
    found = {run: history.of_run(run).to_inherit(chosen) for run, chosen in by_run.items()}
    return {(run, id): record for run, records in found.items() for id, record in records.items()}


def _for_fork(pending: PendingEpisode, record: Mapping[int, Recorded], failed: Mapping[int, str]) -> list[Recorded]:
    """What the parent was told before the reply to the fork's call, and the reply that replaces that, if any."""
    forked = pending.progress.cell.forked
    assert forked
    at_call, told = ids.parent_of(pending.case, forked.parent_setup)[1], sort_record(list(record.values()))[0]
    first = told[failed.get(at_call) or record[at_call].key]
    course = list(takewhile(lambda row: row is not first, told.values()))
    course = [replace(row, step=replace(row.step, episode=pending.id)) if row.step else row for row in course]
    if (text := forked.reply) is None:
        return course
    # A task may read a reply's tokens, so this one has some. Four characters stand in for one.
    tokens = {"input_tokens": first.answer.input_tokens, "output_tokens": len(text) // 4 + 1}
    answer = replace(Answer(text=text, finish_reason="stop"), **tokens)
    return [*course, replace(first, answer=answer, origin=Origin())]


def started_at(plan: Plan) -> float:
    """This tells a run from a later one in the same folder, whose episodes would have the same ids."""
    return plan.launches[0].started_at if plan.launches else 0.0


def check_parents(cells: Iterable[Cell], history: History) -> None:
    """Refuse to play forks whose parent run is gone, or is no longer the one that they were made from."""
    for run, began in {(cell.forked.parent_run, cell.forked.parent_started_at) for cell in cells if cell.forked}:
        if is_run(folder := locate(run)) and history.of_run(run) and started_at(read_plan(folder)) == began:
            continue
        raise ConfigError(
            f"These forks are not all played yet, and their parent run is no longer at {run}. "
            "Put it back, or give the same `episweep fork` command with its new place."
        )
