"""This module turns what is known about episodes into calls, dollars and hours, and finds the limit that binds."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, inf
from statistics import fmean
from typing import Any, NamedTuple

from episweep.core.quota import UNITS
from episweep.core.routes import QuotaPool, Route
from episweep.episode_usage import EpisodeUsage, RoleUsage
from episweep.planning.evidence import OWN, Evidence
from episweep.planning.ranges import Measured, Range, bracket, exactly, extrapolate
from episweep.providers import endpoints
from episweep.providers.charges import Terms, terms_of
from episweep.providers.wire import Answer
from episweep.rehearsal import cap_of
from episweep.storage.plan import Cell
from episweep.sweep.cells import Cases
from episweep.sweep.schema import Engine

# Seconds of one core, to within a factor of three.
_CPU_FOR_A_CALL = {"native": 0.0005, "litellm": 0.007, None: 0.0003}
_CPU_FOR_AN_EPISODE = 0.0003
_HOURS_FOR_A_ROUND = Range(0.02, 1, 24)
_IN_FLIGHT = len(UNITS)
# What one episode takes, under the names of `PlanEstimate.totals`. A missing name gives 0.
Load = defaultdict[Hashable, float]


@dataclass(frozen=True)
class Work:
    """This describes the episodes that one cell has yet to play."""

    cell: Cell
    routes: Mapping[str, Route]
    evidence: Evidence
    todo: Range
    cases: Cases


class _PricedModel(NamedTuple):
    """This is all about a cell's model that bears on an estimate, so cells that agree in it can share one."""

    route: Route
    terms: Terms
    max_tokens: int | None


@dataclass
class PlanEstimate:
    """This holds what the episodes that are left will probably use.

    `totals` has `calls`, `usd`, `seconds`, `cpu`, and each `(pool, unit)`. `cells` has the first two by cell.

    `longest` is the time of one episode of the slowest cell, and `depth` its calls in a row through a batch API.
    `held` is the most that one episode reserves for one round of that, and `left` what the budget has.
    At each of up to `checkpoints` looks at the precision, all episodes must end before more begin.
    """

    totals: dict[Hashable, Range] = field(default_factory=lambda: defaultdict(Range))
    cells: dict[str, dict[str, Range]] = field(default_factory=dict)
    unpriced: set[str] = field(default_factory=set)
    longest: Range = field(default_factory=Range)
    depth: Range = field(default_factory=Range)
    episodes: Range = field(default_factory=Range)
    held: float = 0.0
    left: float = inf
    checkpoints: int = 0

    def deduct(self, saved: Mapping[str, tuple[float, float]]) -> None:
        """Take off the calls and dollars that cells will not have to buy. Quota and time shrink with the calls."""
        whole = sum(calls for calls, _ in saved.values()), sum(usd for _, usd in saved.values())
        _shrink(self.totals, *whole)
        for cell, own in saved.items():
            _shrink(self.cells[cell], *own)


def _shrink(ranges: dict[Any, Range], calls: float, usd: float) -> None:
    fewer, cheaper = (
        max(0.0, 1 - saved / ranges[name].middle) if ranges[name].middle else 1.0
        for name, saved in (("calls", calls), ("usd", usd))
    )
    for name in ranges.keys() - {"cpu"}:
        ranges[name] *= cheaper if name == "usd" else fewer


def estimate(works: Sequence[Work]) -> PlanEstimate:
    found = PlanEstimate()
    measured: dict[tuple[Hashable, Hashable], list[Measured]] = defaultdict(list)
    known: dict[Hashable, tuple[list[list[Load]], dict[Hashable, Range]]] = {}
    for work in works:
        cell, evidence = work.cell, work.evidence
        models = {role: _model(work, name) for role, name in [("", cell.model), *cell.roles.items()]}
        if (key := (evidence, *models.items())) not in known:
            loads = [[_load(models, evidence.basis, sample) for sample in group] for group in evidence.groups]
            names = {name for group in loads for load in group for name in load}
            means = {name: [fmean(load[name] for load in group) for group in loads] for name in names}
            known[key] = loads, {name: bracket(each, evidence.below, evidence.above) for name, each in means.items()}
        loads, episode = known[key]
        own = found.cells[cell.id] = {"calls": Range(), "usd": Range()}
        for name, one in episode.items():
            if evidence.basis == OWN:
                part = _measured(work, [load[name] for load in loads[0]])
                # A cell with one seed shows no spread, and must not pass for exact among cells that have many.
                measured[name, len(set(part.seeds)).bit_length()].append(part)
            else:
                found.totals[name] += one * work.todo
            if isinstance(name, str) and name in own:
                own[name] = extrapolate([part]) if evidence.basis == OWN else one * work.todo
        found.unpriced |= {cell.id} if "unpriced" in episode else set()
        found.episodes += work.todo
        found.longest = _most([found.longest, episode["seconds"]])
        if any(route.is_batched for route in work.routes.values()):
            depth = max(sample.depth for group in evidence.groups for sample in group)
            found.depth = _most([found.depth, bracket([depth], evidence.below, evidence.above)])
            found.held = max(found.held, episode.get("held", Range()).high / max(depth, 1))
    for (name, _), parts in measured.items():
        found.totals[name] += extrapolate(parts)
    return found


def _measured(work: Work, values: list[float]) -> Measured:
    [samples] = work.evidence.groups
    seeds, cases = [each.seed for each in samples], [each.case for each in samples]
    seen = set(cases)
    has_new_seeds = work.cell.seeds != ((min(seeds), max(seeds) + 1),)
    return Measured(
        values, seeds, cases, work.todo, has_new_seeds, any(id not in seen for id, _ in work.cases.values())
    )


def _model(work: Work, name: str) -> _PricedModel:
    route, sampling = work.routes[name], work.cell.sampling[name]
    return _PricedModel(route, terms_of(sampling, route.traits.format), cap_of(sampling))


def _load(models: Mapping[str, _PricedModel], basis: str, sample: EpisodeUsage) -> Load:
    """What the sample would take if these models played it. The empty role has the model of all others."""
    load: Load = defaultdict(float, {"seconds": sample.seconds, "cpu": _CPU_FOR_AN_EPISODE})
    for use in sample.uses:
        route, terms, max_tokens = models.get(use.role, models[""])
        load["calls"] += use.calls
        load["cpu"] += use.calls * _CPU_FOR_A_CALL[route.endpoint.transport if route.endpoint else None]
        cost = _cost(route, use, terms)
        # OpenRouter reports what it charged, which depends on where it sent the call.
        is_reported = use.cost_usd is not None and route.endpoint and route.endpoint.provider == "openrouter"
        cost = use.cost_usd if basis == OWN and (cost is None or is_reported) else cost
        load["unpriced" if cost is None else "usd"] += 1 if cost is None else cost
        if route.is_batched and route.price:
            # A request reserves a token for each byte, and an episode's last is about twice its mean.
            size, cap = 64 + ceil(8 * (use.input or 0) / use.calls), max_tokens or route.output_limit()
            load["held"] += use.calls * route.price.bound(size, cap, batch=True)
        if route.endpoint and not route.is_batched:
            tokens = (use.input or 0) - (use.cache_read if endpoints.exempts_cache_reads(route.endpoint) else 0)
            reserved = use.calls * (max_tokens or 0) if endpoints.counts_max_tokens(route.endpoint) else 0
            output = max(use.output or 0, reserved)
            for unit, amount in enumerate([use.calls, tokens + output, tokens, output, use.latency]):
                load[route.pool, unit] += amount
    return load


def _cost(route: Route, use: RoleUsage, terms: Terms) -> float | None:
    """Priced afresh, because the price may have been unknown or different then. Rates go by the size of one call."""
    if not route.price or use.input is None or use.output is None:
        return None
    mean = Answer()
    mean.input_tokens, mean.output_tokens, mean.cache_read_tokens, mean.cache_write_tokens, mean.reasoning_tokens = (
        round(tokens / use.calls) for tokens in (use.input, use.output, use.cache_read, use.cache_write, use.reasoning)
    )
    return use.calls * (route.price.cost(mean, route.is_batched, terms) or 0.0)


def rounds(found: PlanEstimate, concurrency: int) -> Range | None:
    """How many batches the episodes wait for, one after another."""
    if not found.depth.high:
        return None
    low, middle = (ceil(count / concurrency) for count in (found.episodes.low, found.episodes.middle))
    waves = Range(low, middle, _most_waves(found, concurrency))
    return found.depth * (waves + Range(0, found.checkpoints / 2, found.checkpoints))


def _most_waves(found: PlanEstimate, concurrency: int) -> int:
    """Under a budget, the scheduler starts few episodes until some have ended, then as many as can be reserved for."""
    todo, left, cost = ceil(found.episodes.high), found.left, found.totals["usd"].high
    if left == inf or not (found.held and cost):
        return ceil(todo / concurrency)
    each, waves = cost / todo, 0
    room = max(10 * found.held, 10 * each, 50 * cost / found.totals["calls"].high)
    while todo > 0 and (left > 0 or not waves):
        size = max(1, min(concurrency, int(0.9 * left / room)))
        todo, left, waves, room = todo - size, left - size * each, waves + 1, found.held + 2 * each
    return waves


def hours(
    found: PlanEstimate, concurrency: int, engine: Engine, quotas: Mapping[QuotaPool, Sequence[float | None]]
) -> tuple[Range, str]:
    """The time that the slowest limit allows, and that limit's name."""
    limits = dict(_seconds(found, concurrency, engine, quotas))
    # The last episodes start only as the others end.
    time = _most(list(limits.values())) + Range(0, 0, found.longest.high * (1 + found.checkpoints) + 1)
    return time * (1 / 3600), max(limits, key=lambda name: limits[name].middle)


def _seconds(
    found: PlanEstimate, concurrency: int, engine: Engine, quotas: Mapping[QuotaPool, Sequence[float | None]]
) -> Iterator[tuple[str, Range]]:
    totals, cores = found.totals, 1 if engine.name == "local" else engine.workers or os.cpu_count() or 1
    # Latency changes with the provider's load.
    slack = Range(0.7, 1, 1.5)
    yield "the time of one episode, call after call", found.longest * slack
    yield f"concurrency={concurrency}", totals["seconds"] * slack * (1 / concurrency)
    yield f"CPU, on {cores} core{'s' * (cores > 1)}", totals["cpu"] * Range(1 / 3, 1, 3) * (1 / cores)
    for pool, limits in quotas.items():
        for unit, limit in enumerate(limits):
            if limit:
                name = f"the quota of {limit:,.0f} {UNITS[unit]} a minute for {pool.name}"
                yield name, totals[pool, unit] * Range(1, 1, 1.1) * (60 / limit)
        if most := pool.quota.max_in_flight:
            yield f"api.max_in_flight={most} for {pool.name}", totals[pool, _IN_FLIGHT] * slack * (1 / most)
    if count := rounds(found, concurrency):
        yield "the batch API, which may take a day for each round", count * _HOURS_FOR_A_ROUND * exactly(3600)


def _most(ranges: Sequence[Range]) -> Range:
    return Range(*(max(getattr(each, end) for each in ranges) for end in ("low", "middle", "high")))
