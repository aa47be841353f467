"""Judges a run by the provider's own log and bill. Each check raises `Broken`, and names the promise."""

from collections import Counter, defaultdict

from episweep.core.retries import LONGEST_RATE_LIMIT
from episweep.core.waiting import oldest_episodes, run_waits_for
from episweep.providers.wire import FINAL, TEMPORARY
from episweep.sweep.schema import Api
from simulation import task
from simulation.clock import EPOCH
from simulation.disk import CallRow
from simulation.workload import episode_id

_ROUNDING, _MICROSECOND = 1e-9, 2e-6
_ALIVE = ("reply", "all thought", "429")
_LEAST_USE, _MOST_REFUSED = 0.75, 0.05


class Broken(AssertionError):
    pass


def _require(condition, promise, details):
    if not condition:
        raise Broken(f"{promise}: {details}")


def never_ends(driver):
    machine, now = driver.machine, driver.world.clock.now
    raise Broken(f"The run does not end. It waits for {run_waits_for(machine, now)}: {oldest_episodes(machine, now)}")


def check_command(world, driver):
    """What must hold whenever a driver is gone."""
    if world.budget is not None:
        _require(world.provider.bill <= world.budget + _ROUNDING, "Over budget", (world.provider.bill, world.budget))
    if not (driver.crashed or driver.is_journal_broken):
        _check_summary(world, driver)
        _check_nothing_is_held(driver)
        _check_stops(world, driver)


def check_run(world):
    """What must hold once the run is finished."""
    _check_nothing_is_bought_twice(world)
    _check_ledger(world)
    _check_episode_totals(world)
    _check_scores(world)
    _check_failures(world)
    _check_servers(world)
    if world.scenario.is_calm:
        use, refused = quota_figures(world)
        _require(use >= _LEAST_USE and refused < _MOST_REFUSED, "Quota badly used", f"{use=:.1%} {refused=:.1%}")


def _check_servers(world):
    """No request times out in the line of a server that is sound."""
    for name, servers in world.provider.servers.items():
        _require(not any(server.timeouts for server in servers), "Server overloaded", name)


def _check_summary(world, driver):
    """What the command tells the user is what the rows say."""
    workload, told, stored = driver.workload, driver.ledger.spent, world.disk.spend()
    statuses = Counter(row.status for row in world.disk.episodes.values())
    _require((workload.scored, workload.failed) == (statuses["ok"], statuses["failed"]), "Wrong count", statuses)
    is_whole = workload.ended == workload.todo or any(progress.is_dropped for progress in workload.cells)
    _require(workload.exit_code or is_whole, "Unfinished with exit 0", driver.notices)
    is_same = abs(told.cost_usd - stored.cost_usd) < _ROUNDING and told.lost_calls == stored.lost_calls
    # The ledger also holds the money of batches that stay open.
    is_held = told.held_usd > stored.held_usd - _ROUNDING
    _require(is_same and is_held, "Dishonest ledger", f"It says {told}, and the rows say {stored}.")


def _check_nothing_is_held(driver):
    """Quotas carry over to a session's next workload, so a call that is still counted would slow that for ever."""
    routes = driver.workload.routes
    counts = [driver.ledger.in_flight, *(each.in_flight for r in routes for each in (r.health, r.pool.quota))]
    counts += [replica.in_flight for route in routes for replica in route.pool.replicas.values()]
    _require(not any(counts), "Calls left in flight", counts)


def _check_stops(world, driver):
    """A model stops only if it is out of reach: from the command's start, or for all of `api.outage_wait`."""
    for route in driver.workload.routes:
        if not any(reason.startswith(f"{route.name} ") for reason in driver.workload.reasons):
            continue
        model, start, end = world.provider.models[route.name], driver.started_at, driver.ended_at
        outages = [outage for outage in model.outages if outage.start < end and outage.end > start]
        struck = {outage.replica for outage in outages}
        if None not in struck and len(struck) < len(model.slots):  # a replica was sound throughout
            outages = [outage for outage in outages if outage.kind in ("no credit", "429")]
        is_lasting = sum(outage.seconds for outage in outages) >= 0.95 * route.api.outage_wait
        is_final = any(outage.kind in ("403", "no credit", "all but probes") for outage in outages)
        is_final |= any(outage.kind == "429" and outage.seconds > LONGEST_RATE_LIMIT for outage in outages)
        is_excused = is_lasting or is_final or (outages and not route.health.is_worth_waiting_for)
        _require(is_excused, "Needless stop", list(driver.workload.reasons))


def _check_nothing_is_bought_twice(world):
    recorded = set()
    for episode, rows in world.disk.rows_of.items():
        for row in rows:
            _require((episode, row.request_key) not in recorded, "Bought twice", row)
            if type(row) is not CallRow or row.status == "ok" or row.cause in FINAL:
                recorded.add((episode, row.request_key))


def _check_ledger(world):
    """Every request has a row. A row has the cost that was billed, or no cost and a reservation that covers it."""
    log = {request.id: request for request in world.provider.log}
    rows, requests = defaultdict(list), defaultdict(list)
    for row in world.disk.calls:
        if row.fingerprint:
            request = log.pop(row.fingerprint, None)
            is_right = request and row.cost_usd is not None and abs(row.cost_usd - request.usd) < _ROUNDING
            _require(is_right and request.prompt[1:3] == (row.episode_id, row.request_key), "Dishonest ledger", row)
        else:
            rows[row.episode_id, row.request_key].append(row)
    for request in log.values():
        requests[request.prompt[1:3]].append(request)
    for call, sent in requests.items():
        _require(len(rows[call]) >= len(sent), "Dishonest ledger", f"A request has no row: {sent}")
        held = sorted((row.reserved_usd for row in rows[call] if row.cost_usd is None), reverse=True)
        billed = sorted((request.usd for request in sent if request.usd), reverse=True)
        is_covered = len(held) >= len(billed) and all(held[at] > usd - _ROUNDING for at, usd in enumerate(billed))
        _require(is_covered, "Dishonest ledger", f"A billed request counts as free: {sent}")


def _check_episode_totals(world):
    for id, episode in world.disk.episodes.items():
        rows = world.disk.rows_of[id]
        _require([row.number for row in rows] == [*range(len(rows))], "Rows misnumbered", rows)
        calls = [row for row in rows if type(row) is CallRow]
        is_same = abs((episode.cost_usd or 0) - sum(row.cost_usd or 0 for row in calls)) < _ROUNDING
        _require(is_same and episode.calls == len(calls), "Dishonest ledger", (episode, calls))


def _check_scores(world):
    """Each score is that of an undisturbed run, and rests only on whole replies that are recorded."""
    scenario = world.scenario
    recorded = {row.fingerprint for row in world.disk.calls if row.status == "ok"}
    scored = [row for row in world.disk.endings if row.status == "ok"]
    for row in scored:
        model = row.episode_id.partition("-")[0]
        is_right = row.seed not in scenario.quirks
        is_right = is_right and row.metrics["score"] == task.undisturbed_score(scenario, model, row.seed)
        _require(is_right and recorded.issuperset(row.metrics["sources"]), "Wrong score", row)
    sound = [seed for seed in range(scenario.episodes) if seed not in scenario.quirks]
    expected = sorted(episode_id(model.name, seed) for model in scenario.models for seed in sound)
    _require(sorted(row.episode_id for row in scored) == expected, "Wrong score", "Not each episode is scored once.")


def unexpected_failures(world):
    quirks = world.scenario.quirks
    return [row for row in world.disk.episodes.values() if row.cause != task.QUIRKS.get(quirks.get(row.seed))]


def _check_failures(world):
    """A resume mends a failure, but a run that is left overnight gets none. So each needs a good reason."""
    scenario, struck = world.scenario, world.faults.struck
    for row in world.disk.endings:
        _require(not (row.cause and row.metrics), "Wrong score", row)
        if row.cause == task.QUIRKS.get(scenario.quirks.get(row.seed)):
            continue
        if row.cause == "killed_worker":
            is_excused = struck["worker_deaths"] + struck["lost_messages"] + struck["drains"] >= 3
        else:
            is_excused = row.cause in TEMPORARY and _had_its_retries(world, row)
        _require(is_excused, "Needless failure", row)


def _had_its_retries(world, row):
    """Whether a call failed at every attempt, while its model did not seem to be down.

    A probe shows that. A model that has not answered in this command gets none for the sake of one episode.
    """
    ended_at = row.ended_at / 1e6 - EPOCH + _MICROSECOND
    began_at = max(driver.started_at for driver in world.drivers if driver.started_at <= ended_at)
    log = [request for request in world.provider.log if began_at <= request.at <= ended_at]
    attempts = defaultdict(list)
    for request in log:
        if request.prompt.episode == row.episode_id and request.prompt.key != "probe" and request.outcome != "reply":
            attempts[request.prompt.key].append(request)
    for failed in attempts.values():
        model, last = world.provider.models[failed[0].prompt.model], failed[-1]
        others = [request for request in log if request.prompt.model == model.name]
        is_exhausted = len(failed) > Api(**model.api).retries or sum(each.outcome == "timeout" for each in failed) > 2
        is_up = any(each.prompt.key == "probe" and each.outcome in _ALIVE and each.at >= last.at for each in others)
        is_new = not any(each.outcome == "reply" and each.at + each.seconds < last.at for each in others)
        if is_exhausted and (is_up or is_new):
            return True
    return False


def quota_figures(world):
    """The share of its quota that the first model used between its first and last request, and the share refused."""
    provider, model = world.provider, world.scenario.models[0]
    log = [request for request in provider.log if request.prompt.model == model.name]
    first, seconds = log[0].at, log[-1].at - log[0].at
    allowed = sum(provider.quota(model, first + seconds * (part + 0.5) / 100) for part in range(100)) * seconds / 100
    refused = sum(request.outcome == "429" for request in log)
    return (len(log) - refused) / allowed, refused / len(log)
