"""A simulated worker, which speaks the real protocol. An order that a real one could not follow raises an error."""

import itertools
import json
from dataclasses import dataclass
from functools import lru_cache, partial

from msgspec.structs import replace

from episweep.providers.wire import Answer, Limits
from episweep.storage.records import Asked, Ended, Stepped
from episweep.worker.protocol import Cancelled, Done, StepEnded, StepStarted
from simulation import task
from simulation.provider import Prompt

_PROMPT_BYTES, _PROBE_BYTES = 500, 10


@lru_cache
def limit_of(sampling):
    return json.loads(sampling)["max_tokens"]


@dataclass(slots=True, eq=False)
class Request:
    episode: "Episode"
    model: str
    key: str
    size: int
    sampling: str
    answer: Answer | None = None
    is_cancelled: bool = False
    is_sending: bool = False
    replica: int = 0


class Episode:
    """Plays the task. Beside its score it reports the provider's ids of the replies that the score rests on."""

    def __init__(self, worker, start):
        self.id, self.is_alive = start.episode, True
        self._worker, self._world = worker, worker.world
        self._recorded = {each.key: each.step or each.answer for each in start.recorded}
        self._playing = task.play(self._world.scenario, worker.cells[start.cell].model, start.seed)
        self._asked = {}  # the serials of the calls that it waits for, by key
        self._needed = {}  # their answers, as they come
        self._sources = []

    def go_on(self, texts=None):
        try:
            action = self._playing.send(texts)
        except StopIteration as end:
            self.end(metrics={"score": end.value, "sources": self._sources})
            return
        if type(action) is task.Ask:
            self._ask(action)
        elif type(action) is task.Step and action.key in self._recorded:
            self.go_on([self._recorded[action.key].result])
        elif type(action) is task.Step:
            self._worker.post(StepStarted(self.id, "work"))
            self._world.clock.after(action.seconds, self, self._worker.end_step, self, action.key)
        elif action == "raises":
            self.end(cause="exception", error="ValueError")
        elif action == "hangs":
            self._worker.post(StepStarted(self.id, "hang"))
        else:
            self._world.clock.after(0, self, self._worker.die)

    def _ask(self, ask):
        self._needed = {key: self._recorded.get(key) for key in ask.keys[: ask.needed]}
        size = _PROMPT_BYTES + self._world.scenario.prompt_growth * len(self._sources)
        unanswered = [key for key in ask.keys if key not in self._recorded]
        self._asked = {key: self._worker.ask(self, ask.model, key, size) for key in unanswered}
        self._end_turn()

    def receive(self, key, answer):
        del self._asked[key]
        if key in self._needed:
            self._needed[key] = answer
            self._end_turn()

    def _end_turn(self):
        answers = self._needed.values()
        if not all(answers):
            return
        self._cancel_calls()
        if cause := next(filter(None, (answer.cause for answer in answers)), None):
            self.end(cause=cause, error=cause)
        else:
            self._sources += [answer.fingerprint for answer in answers]
            self.go_on([answer.text for answer in answers])

    def _cancel_calls(self):
        for serial in self._asked.values():
            self._worker.cancel(serial)
        self._asked = {}

    def end(self, **outcome):
        self.is_alive = False
        del self._worker.episodes[self.id]
        self._worker.post(Ended(self.id, self._world.clock.wall, **outcome))
        self._cancel_calls()


class Worker:
    """It hands its reports to `send`, and calls `on_death` if it dies."""

    def __init__(self, world, send, on_death):
        self.world, self.is_alive = world, True
        self.cells, self.episodes, self.requests = {}, {}, {}
        self._send, self._on_death = send, on_death
        self._reports = []
        self._steps = {}  # the episode and result of each step that waits for its release
        self._serials = itertools.count()
        self._sampling = json.dumps({"max_tokens": world.scenario.max_tokens}, separators=(",", ":"))
        self._quotas_seen = {}
        self._warm_at = None

    def obey(self, orders):
        requests = self.requests
        for cell in orders.cells:
            self.cells[cell.id] = cell
        for serial, answer in orders.answers:
            requests[serial].answer = answer
        for serial in orders.releases:
            if serial in self._steps:
                episode, result = self._steps.pop(serial)
                if episode.is_alive:
                    episode.go_on([result])
            elif not (request := requests.pop(serial)).is_cancelled:
                request.episode.receive(request.key, request.answer)
        for serial, sampling in orders.samplings:
            requests[serial].sampling = sampling
        for serial, key, _ in orders.replicas:
            request = requests[serial]
            request.replica = self.world.provider.models[request.model].urls.index(key.rpartition(" ")[2])
        for serial in orders.grants:
            self._take_grant(serial, dict(orders.probes).get(serial))
        for start in orders.starts:
            assert start.episode not in self.episodes, f"{start.episode} is started twice on one worker."
            self.episodes[start.episode] = episode = Episode(self, start)
            episode.go_on()
        for id in orders.aborts:
            if id in self.episodes:
                self.episodes[id].end(cause="aborted")
        for serial in orders.drops:
            requests.pop(serial).is_sending = False

    def ask(self, episode, model, key, size):
        serial = next(self._serials)
        self.requests[serial] = Request(episode, model, key, size, self._sampling)
        what = [("user", key, None)], [0], self._sampling, size, None, False
        self.post(Asked(episode.id, serial, "agent", "agent", model, key, *what, defaults=("max_tokens",)))
        return serial

    def end_step(self, episode, key):
        self._steps[serial := next(self._serials)] = episode, key
        self.post(StepEnded(episode.id, serial, Stepped(episode.id, key, "work", key)))

    def cancel(self, serial):
        if request := self.requests.get(serial):
            request.is_cancelled = True
            self.post(Cancelled(serial))

    def _take_grant(self, serial, probe):
        request, clock = self.requests[serial], self.world.clock
        assert not request.is_sending, f"{request.key} is granted while it is in flight."
        if request.is_cancelled and not probe:
            self.post(Done(serial, Answer("cancelled"), 0.0))
            return
        request.is_sending = True
        key, size = ("probe", _PROBE_BYTES) if probe else (request.key, request.size)
        prompt = Prompt(
            request.model, request.episode.id, key, size, limit_of(probe or request.sampling), request.replica
        )
        if self._warm_at is None:
            self._warm_at = clock.now + self.world.scenario.startup_lag
        if clock.now < self._warm_at:
            clock.after(self._warm_at - clock.now, self, self._request, serial, request, prompt)
        else:
            self._request(serial, request, prompt)

    def _request(self, serial, request, prompt):
        provider, clock = self.world.provider, self.world.clock
        model, limits = provider.models[prompt.model], None
        if model.has_headers and (quota := provider.quota(model, clock.now)) != self._quotas_seen.get(model.name):
            self._quotas_seen[model.name], limits = quota, Limits(60 * quota)
        provider.request(prompt, self, partial(self._hear, serial, request, limits))

    def _hear(self, serial, request, limits, answer, seconds):
        answer = replace(answer, limits=limits) if limits else answer
        if request.is_sending:
            request.is_sending, request.answer = False, answer
            self.post(Done(serial, answer, seconds))

    def post(self, report):
        if not self._reports:
            self.world.clock.after(0, self, self._flush)
        self._reports.append(report)

    def _flush(self):
        reports, self._reports = self._reports, []
        self._send(reports)

    def end(self):
        self.is_alive = False
        for episode in self.episodes.values():
            episode.is_alive = False

    def die(self):
        self.end()
        self._on_death()
