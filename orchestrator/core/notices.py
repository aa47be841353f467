"""Words what the user should hear of at once. The runtime says each thing only once."""

import re
from collections.abc import Hashable

from episweep.core.effects import Context, Notice
from episweep.core.ledger import Ledger
from episweep.core.replicas import Replica
from episweep.core.routes import Route
from episweep.core.state import Call, CellProgress, Workload
from episweep.providers.charges import LIMITS
from episweep.providers.fitting import Fitted
from episweep.providers.wire import Answer
from episweep.storage.records import Ended
from episweep.sweep.expand import judge_warning

_MOST_FAILURES = 20
_JUDGE = re.compile("judge|critic|grader|evaluator", re.IGNORECASE)
_REMEDIES = {
    "credit": "has no credit left. Add some",
    "key": "does not accept the key. Check it, and api.key_env",
    "model": "is unknown to its provider. Check its name and api.base_url",
    "package": "needs a package that is not installed. Install it",
    "daily_quota": "has used up a long-term quota. Wait for that to renew",
    "outage": "does not answer. Check the server and api.base_url",
}


def stop_reason(route: Route, cause: str, error: str | None) -> str:
    return f"{route.name} {_REMEDIES[cause]}, then resume. Its last error: {error}"


def retry_notice(route: Route, answer: Answer) -> Notice:
    return Notice(f"Retrying calls to {route.name}: {answer.error}", ("retry", route.key, answer.cause))


class Notices:
    def __init__(self, context: Context, workload: Workload) -> None:
        self._context, self._workload = context, workload
        self._failures: set[str] = set()
        self._taken: set[str] = set()
        self._exit_codes: dict[str, int] = {}
        self._budget_reason = ""
        self._unscored = {progress.cell.task for progress in workload.cells}
        self._models: dict[str, set[str]] = {}
        for progress in workload.cells:
            self._models.setdefault(progress.cell.task, set()).add(progress.cell.model)

    def once(self, text: str, key: Hashable = None) -> None:
        self._context.effects.notices.append(Notice(text, key or text))

    def warn(self, text: str, key: Hashable = None) -> None:
        self._context.effects.notices.append(Notice(text, key or text, is_warning=True))

    def stopped(self, reason: str, exit_code: int) -> None:
        """The run, a model or a cell ends early."""
        self._workload.reasons[reason], self._exit_codes[reason] = None, exit_code
        self._workload.exit_code = max(self._workload.exit_code, exit_code)
        self.once(reason)

    def out_of_budget(self, ledger: Ledger, max_cost_usd: float) -> None:
        reason = (
            f"The budget of ${ledger.cap_usd:g} has ${max(0, ledger.left_usd):.4f} left, and the next call could "
            f"cost ${max_cost_usd:.4f}. Resume with a higher budget.usd."
        )
        if max_cost_usd > ledger.cap_usd / 20:
            reason += " A new sweep with lower max_tokens would reserve less."
        if ledger.spent.lost_calls and ledger.spent.held_usd > ledger.cap_usd / 20:
            reason += " If your bill shows what the lost calls really cost, give that as budget.lost_usd."
        self._budget_reason = reason
        self.stopped(reason, exit_code=3)

    def back_in_budget(self) -> None:
        del self._workload.reasons[self._budget_reason], self._exit_codes[self._budget_reason]
        self._workload.exit_code = max(self._exit_codes.values(), default=0)

    def role_taken(self, progress: CellProgress, role: str) -> None:
        progress.roles.add(role)
        self._taken.add(role)
        is_judge = not (progress.declares_judges or progress.declares_roles) and _JUDGE.search(role)
        if is_judge and role not in progress.cell.roles and len(self._models[progress.cell.task]) > 1:
            self.warn(judge_warning(role))

    def scored(self, progress: CellProgress) -> None:
        self._unscored.discard(progress.cell.task)
        if not progress.declares_roles and not self._unscored and progress.roles:
            for role in progress.cell.roles.keys() - self._taken:
                taken = ", ".join(sorted(self._taken))
                self.warn(f"No agent has taken the role '{role}' so far. Taken: {taken}.", ("role", role))

    def served(self, progress: CellProgress, model: str, version: str | None) -> None:
        progress.served.setdefault(model, set()).add(version)
        if not version:
            return
        known = self._workload.served.setdefault((progress.cell.setup, model), set())
        if before := ", ".join(sorted(known - {version})):
            message = f"The served model of {model} changed within a cell, from {before} to {version}."
            self.warn(f"{message} Group by calls.served_model.", ("served", model, *sorted(known | {version})))
        known.add(version)

    def retrying(self, route: Route, answer: Answer) -> None:
        self._context.effects.notices.append(retry_notice(route, answer))

    def down(self, route: Route, answer: Answer) -> None:
        wait = f"Its episodes wait for up to {route.api.outage_wait:g} s (api.outage_wait)."
        self.once(
            f"{route.name} is down. {wait} Its last error: {answer.error}", ("down", route.key, route.health.down_since)
        )

    def back(self, route: Route) -> None:
        self.once(f"{route.name} answers again.", ("back", route.key, route.health.down_since))

    def dropped(self, route: Route, replica: Replica, answer: Answer) -> None:
        text = f"The replica {replica.url} of {route.name} is dropped until it answers again. Its last error: "
        self.warn(f"{text}{answer.error}", ("dropped", route.key, replica.url))

    def taken_back(self, route: Route, replica: Replica) -> None:
        self.once(f"The replica {replica.url} of {route.name} answers again.")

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
            message = f"A reply of {asked.model} as '{asked.role}' was {what}{_limit_remedy(call)}"
        else:
            message = f"A reply of {asked.model} as '{asked.role}' was empty. Check the prompt, and sampling.stop."
        self.warn(message, ("incomplete", asked.model, asked.role, is_empty, is_cut))

    def unsigned(self, route: Route) -> None:
        self.warn(
            f"{route.name} would not take its signed reasoning back, as happens if a task edits earlier messages or "
            "the account changes. Such calls go again without it."
        )

    def overcharged(self, route: Route, cost: float, max_cost_usd: float) -> None:
        self.warn(
            f"A call to {route.name} cost ${cost:.6f}, above the ${max_cost_usd:.6f} that its price and max_tokens "
            "allow. Later calls reserve more, but those in flight may pass the budget. Check api.price.",
            ("overcharged", route.key),
        )

    def failed(self, ended: Ended) -> None:
        if (kind := likeness(ended)) not in self._failures and len(self._failures) < _MOST_FAILURES:
            self._failures.add(kind)
            details = ended.traceback if ended.cause == "exception" and ended.traceback else ended.error
            self.once(
                f"Episode {ended.episode} failed ({ended.cause}). Later failures like it are only counted.\n{details}",
                ("failed", kind),
            )


def _limit_remedy(call: Call) -> str:
    """Where a call's output limit came from, and the key that changes it, as the end of a sentence."""
    asked, configured = call.asked, call.episode.pending.progress.cell.sampling[call.asked.model]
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
