"""What the user should hear of at once. Each thing is said once, and warnings are also kept with the run."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from episweep.engine.routes import Route
from episweep.engine.state import Call, Track
from episweep.providers.charges import LIMITS
from episweep.providers.fitting import Fitted
from episweep.providers.wire import Answer
from episweep.storage.records import Ended
from episweep.sweep.expand import judge_warning
from episweep.terminal import say
from episweep.warning import Warnings

_MOST_FAILURES = 20
_JUDGE = re.compile("judge|critic|grader|evaluator", re.IGNORECASE)


class Notices:
    def __init__(self, warnings: Warnings) -> None:
        self.warn = warnings.add
        self._said: set[Any] = set()
        self._failures: set[str] = set()
        self._models: dict[str, set[str]] = {}
        self._taken: set[str] = set()
        self._unscored: set[str] = set()
        self._served: dict[tuple[str, str], set[str]] = {}

    def begin(self, tracks: Sequence[Track], ledger: Iterable[Mapping[str, Any]]) -> None:
        self._unscored = {track.cell.task for track in tracks if track.todo}
        self._models = {}
        for track in tracks:
            self._models.setdefault(track.cell.task, set()).add(track.cell.model)
        for row in ledger:
            if row["served_model"]:
                self._served.setdefault((row["setup"], row["model"]), set()).add(row["served_model"])

    def once(self, message: str, key: Any = None) -> None:
        if (key := key or message) not in self._said:
            self._said.add(key)
            say(message)

    def role_taken(self, track: Track, role: str) -> None:
        track.roles.add(role)
        self._taken.add(role)
        is_judge = not track.task.judges and not track.task.roles and _JUDGE.search(role)
        if is_judge and role not in track.cell.roles and len(self._models[track.cell.task]) > 1:
            self.warn(judge_warning(role))

    def scored(self, track: Track) -> None:
        self._unscored.discard(track.cell.task)
        if not track.task.roles and not self._unscored and track.roles:
            for role in track.cell.roles.keys() - self._taken:
                taken = ", ".join(sorted(self._taken))
                self.warn(f"No agent has taken the role '{role}' so far. Taken: {taken}.", ("role", role))

    def served(self, track: Track, model: str, version: str | None) -> None:
        known = self._served.setdefault((track.cell.setup, model), set())
        track.served.setdefault(model, set()).add(version)  # type: ignore[arg-type]
        if version and known - {version}:
            before = ", ".join(sorted(known - {version}))
            message = f"The served model of {model} changed within a cell, from {before} to {version}."
            self.warn(f"{message} Group by calls.served_model.", ("served", model, *sorted(known | {version})))
        known.update([version] if version else [])

    def retrying(self, route: Route, answer: Answer) -> None:
        self.once(f"Retrying calls to {route.name}: {answer.error}", ("retry", route.key, answer.cause))

    def fitted(self, route: Route, fitted: Fitted) -> None:
        """Warn of what a request's sampling makes of the task's defaults and of the ledger."""
        for name, value in fitted.left_out.items():
            self.warn(f"{route.name} does not take the task's default {name}={value}, so it plays with its own.")
        if not (route.endpoint and route.price):
            return
        terms = route.terms(fitted.sampling)
        if terms.unbounded:
            self.warn(
                f"{route.name} is asked for work that is billed apart ({terms.unbounded}), which cost_usd may omit."
            )
        if key := route.price.unpriced_key(terms):
            self.warn(f"{route.name} has no known price with this sampling.{key}. Set api.price to get its cost.")
        if route.price.source == "stated" and (service := terms.tier or terms.speed) not in (None, "standard"):
            self.warn(f"api.price is taken as the price of {route.name} with the service '{service}'.")
        if route.traits.format == "anthropic" and '"response_format":{"type":"json_object"}' in fitted.sampling:
            self.warn(f"{route.name} has no JSON mode without a schema, so that response_format has no effect.")

    def incomplete(self, call: Call, *, is_empty: bool, is_cut: bool) -> None:
        asked = call.asked
        if is_cut:
            what = "empty and cut off" if is_empty else "cut off"
            message = f"A reply of {asked.model} as '{asked.role}' was {what}{limit_remedy(call)}"
        else:
            message = f"A reply of {asked.model} as '{asked.role}' was empty. Check the prompt, and sampling.stop."
        self.warn(message, ("incomplete", asked.model, asked.role, is_empty, is_cut))

    def unsigned(self, route: Route) -> None:
        self.warn(
            f"{route.name} would not take its signed reasoning back, as happens if a task edits earlier messages or "
            "the account changes. Such calls go again without it."
        )

    def overcharged(self, route: Route, cost: float, bound: float) -> None:
        self.warn(
            f"A call to {route.name} cost ${cost:.6f}, above the ${bound:.6f} that its price and max_tokens "
            "allow. Later calls reserve more, but those in flight may pass the budget. Check api.price.",
            ("overcharged", route.key),
        )

    def failed(self, ended: Ended) -> None:
        if (kind := likeness(ended)) not in self._failures and len(self._failures) < _MOST_FAILURES:
            self._failures.add(kind)
            details = ended.traceback if ended.cause == "exception" and ended.traceback else ended.error
            say(f"Episode {ended.episode} failed ({ended.cause}). Later failures like it are only counted.\n{details}")


def limit_remedy(call: Call) -> str:
    """Where a call's output limit came from, and the key that changes it, as the end of a sentence."""
    asked, configured = call.asked, call.play.job.track.cell.sampling[call.asked.model]
    if not asked.max_tokens:
        return " at the server's own limit. Set sampling.max_tokens, or give the server a larger context."
    if asked.visible_limit:
        return f" at {asked.max_tokens:,} tokens, by the task's default. Set a higher sampling.max_tokens."
    key = next((f"sampling.{name}" for name in LIMITS if configured.get(name) == asked.max_tokens), None)
    return f" at {asked.max_tokens:,} tokens, thoughts included. Raise {key or 'max_tokens in the code of the task'}."


def likeness(ended: Ended) -> str:
    """Equal for failures of one kind: the same exception from the same line, or the same words around any numbers."""
    if ended.cause == "exception" and (places := re.findall(r'File ".*?([^/"]*)", line (\d+)', ended.traceback or "")):
        return f"{(ended.error or '').partition(':')[0]} {places[-1]}"
    return f"{ended.cause} " + re.sub(r"\w*\d\w*", "", ended.error or "")[:60]
