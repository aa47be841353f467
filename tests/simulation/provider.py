"""The simulated provider. It keeps its own bill, against which the run's ledger is judged."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from episweep.providers.wire import Answer, BatchResults
from simulation.server import ModelServer

# USD for a million tokens.
PRICE = {"input": 2.0, "output": 10.0}
_THOUGHT_TOKENS = 500
_REFUSALS = {
    "503": ("temporary", 503),
    "loading": ("temporary", 503),
    "unreachable": ("unreachable", None),
    "429": ("rate_limit", 429),
    "403": ("key", 403),
    "404": ("model", 404),
    "no credit": ("credit", 429),
    "all but probes": ("temporary", 500),
    "poison": ("temporary", 500),
    "forbidden": ("key", 403),
    "rejected": ("bad_request", 400),
    "refused": ("refusal", 400),
}


def right_reply(key):
    return f"reply to {key}"


class Prompt(NamedTuple):
    model: str
    episode: str
    key: str
    size: int
    max_tokens: int
    replica: int = 0


@dataclass(slots=True)
class Request:
    """A line of the provider's log. A reply carries its `id` as the fingerprint."""

    id: str
    prompt: Prompt
    at: float
    outcome: str
    usd: float = 0.0
    seconds: float = 0.0
    work: float = 0.0  # the seconds that it would take on an idle server of the user's


@dataclass
class Batch:
    id: str
    ends_at: float
    results: BatchResults


class Provider:
    def __init__(self, scenario, clock, rng):
        self.models = {model.name: model for model in scenario.models}
        self.log = []
        self.bill = 0.0
        self.batches = {}  # by the name that the client gave
        self._clock, self._rng, self._reply_tokens = clock, rng, scenario.reply_tokens
        self._allowances = {}
        self.servers = {
            each.name: [ModelServer(clock, each, slots) for slots in each.slots] for each in scenario.models
        }

    def quota(self, model, at):
        """Requests a second, or None."""
        return next((rate for since, rate in reversed(model.quota) if since <= at), None)

    def request(self, prompt, process, hear):
        """Calls `hear` with the answer and the seconds that it took, if the process still lives by then."""
        model, now = self.models[prompt.model], self._clock.now
        outages = (each for each in model.outages if each.replica in (None, prompt.replica))
        outage = next((each.kind for each in outages if each.start <= now < each.end), None)
        if outage == "all but probes" and prompt.key == "probe":
            outage = None
        outcome = outage or (self._outcome(model, prompt) if self._is_within_quota(model) else "429")
        answer, request = self._serve(model, prompt, outcome)
        if outcome == "timeout":
            request.seconds = model.api.get("timeout", 600.0)
        else:
            request.seconds = 0.005 if outcome in _REFUSALS else model.latency * (0.5 + self._rng.random())
        if model.slots and outcome != "timeout" and outcome not in _REFUSALS:
            self._run_on_server(model, request, answer, process, hear)
        else:
            self._clock.after(request.seconds, process, hear, answer, request.seconds)

    def _run_on_server(self, model, request, answer, process, hear):
        def ended(is_whole):
            request.seconds = self._clock.now - request.at
            request.outcome = request.outcome if is_whole else "timeout"
            heard = answer if is_whole else Answer("timeout", "timeout", went_silent=True)
            self._clock.after(0, process, hear, heard, request.seconds)

        writing = model.latency * answer.output_tokens / self._reply_tokens if model.unevenness else request.seconds
        request.work = writing + model.prefill * request.prompt.size / 1000
        server = self.servers[model.name][request.prompt.replica]
        server.take(process, request.work, model.api.get("timeout", 600.0), ended)

    def _is_within_quota(self, model):
        """Like the strictest providers, it allows a burst of one second."""
        now = self._clock.now
        if not (rate := self.quota(model, now)):
            return True
        left, since = self._allowances.get(model.name, (rate, now))
        left = min(max(rate, 1), left + (now - since) * rate)
        self._allowances[model.name] = left - (left >= 1), now
        return left >= 1

    def _outcome(self, model, prompt):
        if ":" in prompt.key:
            return prompt.key.partition(":")[0]
        if model.flaky and self._rng.random() < model.flaky:
            return self._rng.choice(["503", "reset", "garbled", "broken off"])
        return "all thought" if model.thinks and prompt.max_tokens < _THOUGHT_TOKENS else "reply"

    def _serve(self, model, prompt, outcome, discount=1.0):
        self.log.append(request := Request(str(len(self.log)), prompt, self._clock.now, outcome))
        if outcome in _REFUSALS:
            cause, status = _REFUSALS[outcome]
            hint = model.retry_after if status in (429, 503) else None
            return Answer(cause, outcome, status, retry_after=hint, is_loading=outcome == "loading"), request
        read = prompt.size
        length = self._reply_tokens
        if spread := model.unevenness:
            length = math.ceil(length * self._rng.lognormvariate(-(spread**2) / 2, spread))
        written = prompt.max_tokens if outcome == "all thought" else min(prompt.max_tokens, length)
        request.usd = discount * (read * PRICE["input"] + written * PRICE["output"]) / 1e6
        self.bill += request.usd
        if outcome in ("reset", "timeout"):
            return Answer(outcome, outcome, went_silent=outcome == "timeout"), request
        if outcome == "garbled":
            return Answer("temporary", outcome, 200, may_be_billed=True), request
        answer = Answer(None, None, 200, right_reply(prompt.key), None, None, "stop", "v1", request.id, read, written)
        if outcome == "broken off":
            answer.cause, answer.error, answer.text, answer.may_be_billed = "temporary", outcome, "repl", True
        elif outcome == "all thought":
            answer.text, answer.finish_reason, answer.reasoning_tokens = "", "length", written
        return answer, request

    def submit(self, name, prompts):
        """Take a batch of prompts by custom id. All that it will serve is billed at once."""
        model, rng = self.models[next(iter(prompts.values())).model], self._rng
        mishap = rng.choice(["expired", "rate_limit"]) if rng.random() < model.batch_mishaps else None
        share = {None: 1, "expired": 0.5, "rate_limit": 0}[mishap]
        answers = {
            custom_id: self._serve(model, prompt, self._outcome(model, prompt), discount=0.5)[0]
            for custom_id, prompt in prompts.items()
            if rng.random() < share
        }
        ends_at = self._clock.now + model.batch_seconds * (0.5 + rng.random())
        results = BatchResults(answers, Answer(mishap or "expired", "The batch did not get to it."))
        self.batches[name] = Batch(f"batch-{len(self.batches)}", ends_at, results)
        return self.batches[name]
