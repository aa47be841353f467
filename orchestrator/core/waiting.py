"""Says in words what a run and its oldest episodes are waiting for."""

from itertools import islice

from episweep.core.health import ModelState
from episweep.core.machine import Machine
from episweep.core.routes import QuotaPool
from episweep.core.state import ActiveEpisode, CallState, RunState

_CALL_WAITS = {
    CallState.QUEUED: "quota or budget for a call to {}",
    CallState.HELD: "{} to answer again",
    CallState.BACKING_OFF: "another try of a call to {}",
    CallState.QUEUED_FOR_BATCH: "the next batch for {} to fill",
    CallState.IN_BATCH: "a batch of {}",
}


def run_waits_for(machine: Machine, now: float) -> str | None:
    admission, episodes = machine.calls.admission, machine.episodes
    if machine.workload.state is RunState.DONE:
        return None
    if not episodes.workers:
        return "workers"
    if machine.workload.state is RunState.STOPPING:
        return f"{machine.ledger.in_flight:,} calls in flight, and then it stops"
    if machine.workload.is_paused:
        return "`episweep set RUN paused=false`, since it is paused"
    causes = [
        f"{route.name} to come back, down for {now - (route.health.down_since or now):.0f} s"
        for route in machine.workload.routes
        if route.health.state is ModelState.DOWN
    ]
    if admission.is_short_of_money:
        causes.append("room in the budget")
    else:
        causes += [f"{pool.name}: {_binding(pool, now)}" for pool in admission.queues]
    causes += [
        f"{route.name}: room on its server, at {sum(each.in_flight for each in replicas.members):,} calls in flight"
        for route in machine.workload.routes
        if (replicas := route.replicas) and not admission.parked.keys().isdisjoint([replicas, *replicas.members])
    ]
    causes += [f"{route.name}: retries" for route, count in admission.backing_off.items() if count]
    if running := machine.batches.running:
        calls = sum(len(batch.calls) for batch in running)
        causes.append(f"{calls:,} calls in {len(running):,} {'batch' if len(running) == 1 else 'batches'}")
    elif any(queue.calls for queue in machine.calls.batch_queues.values()):
        causes.append("the next batch to fill")
    if causes:
        return "; ".join(causes[:3])
    if not machine.ledger.in_flight:
        return "the task's own work" if episodes.active else None
    is_full = len(episodes.active) >= machine.workload.concurrency
    return "replies, with every slot of `concurrency` in use" if is_full else "replies"


def _binding(pool: QuotaPool, now: float) -> str:
    if not (share := pool.share) or share.runs == 1:
        return pool.quota.binding(pool.typical, now)
    what = pool.quota.binding(pool.typical, now) if share.allows(now) else "its part of the quota"
    return f"{what}, which {share.runs} runs share"


def oldest_episodes(machine: Machine, now: float, count: int = 3) -> list[dict[str, object]]:
    """The episodes that have run the longest, each with what it waits for and for how many seconds."""
    return [_describe(episode, now) for episode in islice(machine.episodes.active.values(), count)]


def _describe(episode: ActiveEpisode, now: float) -> dict[str, object]:
    if call := next(iter(episode.calls.values()), None):
        what, since = _CALL_WAITS.get(call.state, "a reply of {}").format(call.route.name), call.asked_at
        if call.state is CallState.QUEUED and call.route.replicas and not call.route.replicas.room(now):
            what = f"room on the server of {call.route.name}"
    else:
        what, since = f"its step '{episode.step}'" if episode.step else "the task's own code", episode.idle_since
    return {"episode_id": episode.id, "waiting_for": what, "seconds": now - since}
