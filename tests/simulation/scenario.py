"""What a simulated run plays, and what goes wrong in it."""

from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple


class Outage(NamedTuple):
    """`kind` is `503`, `reset`, `timeout`, `unreachable`, `loading`, `429`, `403`, `no credit` or `all but probes`."""

    kind: str
    start: float
    seconds: float
    replica: int | None = None  # the only one that it strikes

    @property
    def end(self):
        return self.start + self.seconds


class Neighbour(NamedTuple):
    """A scripted run that holds half of a share for a while, and then dies."""

    share: str
    start: float
    seconds: float


@dataclass
class Model:
    """One model at the provider. `api` has the user's settings for it."""

    name: str = "m"
    api: dict = field(default_factory=dict)
    latency: float = 0.3
    quota: tuple = ()  # pairs of a time, and the requests a second from then on
    has_headers: bool = False
    retry_after: float | None = None
    outages: tuple = ()
    flaky: float = 0.0  # the share of requests that fail by chance, most of them billed
    thinks: bool = False  # so that the task's default output limit is too low
    batch_seconds: float = 20.0
    batch_mishaps: float = 0.0  # the share of batches that expire, or find the queue full
    slots: tuple = ()  # of each replica, if the user runs the model; further requests wait in line there
    knee: float | None = None  # the batch at which a request takes twice as long as alone
    unevenness: float = 0.0  # the spread of the logarithm of a reply's length, which its time follows
    prefill: float = 0.0  # seconds for a thousand tokens of the prompt
    cold_start: float = 0.0  # seconds in which a replica loads the model, once it is first asked

    @property
    def urls(self):
        return [f"http://{self.name}{at}.test/v1" for at in range(len(self.slots))]


@dataclass
class Scenario:
    """Each model plays `episodes` seeds. `quirks` maps a seed to what is wrong with it; `task` lists the choices."""

    models: tuple = field(default_factory=lambda: (Model(),))
    episodes: int = 10
    turns: tuple = ("ask",) * 3
    quirks: dict = field(default_factory=dict)
    max_tokens: int = 100
    reply_tokens: int = 100
    prompt_growth: int = 0  # bytes for each earlier reply

    concurrency: int = 1000
    budget: float | None = None
    max_calls: int = 1000
    episode_timeout: float | None = None
    grace: float = 20.0
    tick: float = 0.05

    remote_workers: int = 0  # without any, one worker lives in the driver
    lag: float = 0.002  # of a message to or from a remote worker
    startup_lag: float = 0.0  # before a worker's first request can leave

    crashes: int = 0
    write_failures: int = 0
    stops: int = 0
    worker_deaths: int = 0
    lost_messages: int = 0
    drains: int = 0  # of a worker whose node is to go
    slow_compactions: int = 0
    changes: int = 0  # of the budget, concurrency, quota or pause, while the driver runs
    neighbours: tuple = ()
    is_calm: bool = False  # nothing goes wrong, and the quota is all that holds the run back


def draw(seed):
    rng = Random(seed)
    if seed % 40 == 10:
        return _crowded(rng)
    if seed % 20 == 0:
        return _calm(rng)
    scenario = _with_share(_with_servers(_rough(rng), rng), rng)
    scenario.changes = rng.choice([0, 0, 0, 2, 12])
    return scenario


def _with_share(scenario, rng):
    # A share is read five times a second, which would make hours of waiting dear.
    if rng.random() < 0.3 and scenario.tick <= 1:
        for model in scenario.models:
            model.api["share"] = model.api.get("pool", model.name)
            scenario.neighbours += (Neighbour(model.api["share"], rng.uniform(0, 3), rng.choice([1, 20])),)
    return scenario


def _with_servers(scenario, rng):
    """Move some models to servers of the user's own, where an outage may strike a single replica."""
    for model in scenario.models:
        if rng.random() < 0.35 and not model.api.get("batch"):
            count = rng.choice([1, 2, 2, 3])
            # Even the first few calls must not time out, since nothing could be known of the server before them.
            choices = [1, 2, 32] if 8 * model.latency < model.api["timeout"] else [512]
            model.slots, model.has_headers = tuple(rng.choice(choices) for _ in range(count)), False
            model.outages = tuple(each._replace(replica=rng.choice([None, 0, count - 1])) for each in model.outages)
            if count > 1 and rng.random() < 0.5:
                kind = rng.choice(["unreachable", "503", "reset", "timeout", "loading"])
                model.outages += (Outage(kind, rng.uniform(0, 3), rng.choice([1, 30]), rng.randrange(count)),)
    return scenario


def _crowded(rng):
    """Far more episodes than the user's servers can serve within the timeout."""
    slots = tuple(rng.choices([1, 2], k=rng.randint(1, 2)))
    model = Model(api={"timeout": 20.0}, latency=rng.choice([0.5, 2.0]), slots=slots, flaky=rng.choice([0, 0.05]))
    where = {"remote_workers": rng.choice([0, 2]), "crashes": rng.randint(0, 5)}
    return Scenario((model,), episodes=80, turns=("ask",) * 2, tick=0.5, **where)


def _calm(rng):
    per_second, knowledge = rng.choice([2, 5, 10, 20, 40]), rng.choice(["stated", "headers", "none"])
    model = Model(
        api={"rpm": 60 * per_second} if knowledge == "stated" else {},
        latency=rng.choice([0.05, 0.3, 1.0]),
        quota=((0, per_second),),
        has_headers=knowledge == "headers",
        retry_after=rng.choice([None, 1]),
    )
    workers = rng.choice([0, 0, 4])
    where = {"remote_workers": workers, "startup_lag": rng.choice([0, 1]) * bool(workers)}
    return Scenario((model,), episodes=200, turns=("ask",) * 2, tick=0.25, is_calm=True, **where)


def _rough(rng):
    def sometimes(chance, value, otherwise=0):
        return value if rng.random() < chance else otherwise

    outage_seconds = rng.choice([0, 0, 0, 0, 3, 30, 30, 600, 3000, 10_000])
    models = tuple(_rough_model(rng, name, outage_seconds) for name in rng.choice(["a", "a", "ab"]))
    if rng.random() < 0.3:
        for model in models:
            model.api["pool"] = "shared"
    episodes, workers = sometimes(0.03, 50, rng.randint(2, 14)) // len(models), rng.choice([0, 0, 1, 2, 4])
    turns = tuple(rng.choices(["ask", "gather", "step", "cancel", "judge"], [5, 1, 2, 1, 1], k=rng.randint(1, 4)))
    turns += ("ask",)
    quirks = ["poison", "forbidden", "rejected", "refused", "raises", "hangs", *["kills"] * bool(workers)]
    # One seed stays sound, or nothing could tell a forbidden prompt from a bad key.
    odd_seeds = rng.sample(range(episodes), min(rng.choice([0, 0, 1, 2]), episodes - 1))
    quirks = {seed: rng.choice(quirks) for seed in odd_seeds}
    calls = sum({"gather": 3, "cancel": 3, "step": 0}.get(turn, 1) for turn in turns)
    # A coarse tick keeps hours of waiting cheap.
    tick = max(rng.choice([0.05, 0.25, 0.5, 1.0]), 0.5 * bool(quirks), outage_seconds / 150)
    return Scenario(
        models,
        episodes,
        turns,
        quirks,
        reply_tokens=rng.choice([10, 100]),
        concurrency=rng.choice([1, 3, 8, 1000, 1000]),
        budget=sometimes(0.5, rng.uniform(0.1, 3) * 0.002 * calls * episodes, None),
        max_calls=calls,
        episode_timeout=sometimes(0.2 + ("hangs" in quirks.values()), 30.0, None),
        grace=rng.choice([0, 0.1, 20]),
        tick=tick,
        remote_workers=workers,
        lag=rng.choice([0.002, 0.05]),
        startup_lag=sometimes(0.2 * bool(workers), rng.uniform(0, 5)),
        crashes=sometimes(0.85, rng.randint(1, 36)),
        write_failures=sometimes(0.2, rng.randint(1, 2)),
        stops=sometimes(0.3, rng.randint(1, 3)),
        worker_deaths=sometimes(0.5 * bool(workers), rng.randint(1, 4)),
        lost_messages=sometimes(0.3 * bool(workers), rng.randint(1, 2)),
        drains=sometimes(0.2 * bool(workers), 1),
        slow_compactions=sometimes(0.1, 1),
    )


def _rough_model(rng, name, outage_seconds):
    model = Model(name, {"timeout": rng.choice([5.0, 20.0])}, latency=rng.choice([0.02, 0.3, 2.0]))
    if outage_seconds:
        kinds, start = ["503", "503", "reset", "timeout", "unreachable", "loading", "429", "no credit"], 0
        for _ in range(rng.randint(0, 2)):
            start += rng.uniform(0, 6)
            model.outages += (Outage(rng.choice(kinds), start, outage_seconds * rng.uniform(0.3, 1)),)
            start = model.outages[-1].end
    if rng.random() < 0.4:
        model.quota = tuple((start, rng.choice([1, 3, 10, 50])) for start in (0, rng.uniform(1, 10)))
        model.has_headers, model.retry_after = rng.random() < 0.5, rng.choice([None, 1])
    if rng.random() < 0.15:
        model.api["max_in_flight"] = rng.randint(1, 4)
    if rng.random() < 0.2:
        model.api |= {"batch": True, "batch_stragglers": rng.choice([0, 0, 2]), "batch_cancel": rng.random() < 0.5}
        model.batch_seconds, model.batch_mishaps = rng.choice([1.0, 10.0]), rng.choice([0, 0.3])
    model.flaky, model.thinks = rng.choice([0, 0, 0.05, 0.2]), rng.random() < 0.1
    return model
