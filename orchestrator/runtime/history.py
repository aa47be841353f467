"""What a run has already done and spent, read from its tables."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from episweep.authoring.report import Results
from episweep.core.ledger import Spend
from episweep.providers.wire import FINAL, Answer
from episweep.results.tables import connect
from episweep.storage import ids, spend
from episweep.storage.records import Tally
from episweep.storage.seeds import Seeds
from episweep.worker.protocol import Recorded

# An episode that failed so has run its course, and is never retried.
IS_FINAL = "cause IN ('refusal', 'context_overflow', 'unscorable')"
_STATES = f"""
    WITH known AS (
        SELECT episode_id, CASE WHEN status = 'ok' THEN 'ok'
            WHEN {IS_FINAL} THEN 'final'
            WHEN cause = 'exception' THEN 'raised' ELSE 'failed' END AS state
        FROM episodes
        UNION ALL
        SELECT episode_id, 'begun' FROM (SELECT episode_id FROM calls UNION SELECT episode_id FROM steps)
        ANTI JOIN episodes USING (episode_id)
    ), split AS (
        SELECT state, {ids.seed_sql()} AS seed, {ids.stem_sql()} AS stem
        FROM known
    )
    SELECT stem, state, min(seed) AS low, max(seed) + 1
    FROM (SELECT *, seed - row_number() OVER (PARTITION BY stem, state ORDER BY seed) AS island FROM split)
    GROUP BY stem, state, island ORDER BY low
"""
_TOTALS = f"""
    SELECT {ids.setup_sql()} AS setup, model, served_model, coalesce(sum(cost_usd), 0) AS cost_usd,
        {spend.GAPS}, coalesce(sum(reserved_usd) FILTER ({spend.IS_HELD}), 0) AS held_usd,
        count(*) FILTER (({spend.IS_HELD}) AND status = 'lost') AS held_lost_calls,
        count(*) FILTER (({spend.IS_HELD}) AND reserved_usd IS NULL AND status != 'error') AS unbounded_calls
    FROM calls GROUP BY ALL
"""
_STARVED = "SELECT DISTINCT model, sampling FROM calls WHERE cause = 'refit' AND finish_reason = 'length'"
_ROWS = """
    SELECT episode_id, number, request_key, status, cost_usd, epoch(started_at), tool_calls, cause, error, reply,
        reasoning, logprobs, signed_reasoning,
        finish_reason, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, reasoning_tokens
    FROM calls WHERE episode_id IN (SELECT unnest($ids))
    UNION ALL
    SELECT episode_id, number, request_key, 'step', NULL, 0, NULL, NULL, NULL, result, NULL, NULL, NULL,
        NULL, NULL, NULL, 0, 0, 0
    FROM steps WHERE episode_id IN (SELECT unnest($ids))
    ORDER BY number
"""


class History:
    """Reads a run's past for one workload.

    `states` has, for each stem, the seeds that are `ok`, `final`, `raised`, `failed` or `begun`.

    A `final` failure is never retried. `raised` and `failed` ones are; only the former have all their replies.
    """

    def __init__(self, folder: Path | None) -> None:
        self._db = connect(folder) if folder else None
        self._lock = threading.Lock()
        spans: dict[str, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        for stem, state, low, high in self._query(_STATES):
            spans[stem][state].append((low, high))
        self.states: dict[str, dict[str, Seeds]] = {
            stem: {state: tuple(each) for state, each in found.items()} for stem, found in spans.items()
        }

    def totals(self, stated: spend.StatedLoss = spend.NOT_STATED) -> list[dict[str, Any]]:
        """What the calls cost, and what the budget holds for them, by set-up, model and served model."""
        return Results(self._db).rows(_TOTALS, stated.at) if self._db else []

    def starved(self) -> Sequence[tuple[str, str]]:
        """The models whose thoughts have used up a default output limit, each with that call's sampling as JSON."""
        return self._query(_STARVED)

    def has_batch(self, batch_id: str, at: float) -> bool:
        """Whether a provider's batch, submitted at this time, has its rows."""
        query = "SELECT 1 FROM calls WHERE batch_id = ? AND abs(epoch(started_at) - ?) < 0.001 LIMIT 1"
        return bool(self._query(query, [batch_id, at]))

    def recall(self, accepted: Mapping[str, float]) -> dict[str, tuple[Tally, list[Recorded]]]:
        """The totals and replayable answers of some episodes, each given with the time its task's code was accepted."""
        found: dict[str, tuple[Tally, list[Recorded]]] = {id: (Tally(), []) for id in accepted}
        for id, number, key, status, cost, at, *outcome in self._query(_ROWS, {"ids": list(accepted)}):
            tools, cause, error, text, reasoning, logprobs, signed, finish, *tokens = outcome
            tally, recorded = found[id]
            tally.rows = number + 1
            if status in ("ok", "step") or cause in FINAL:
                answer = Answer(cause, error, None, text, reasoning, tools and msgspec.json.decode(tools), finish)
                answer.logprobs, answer.signed = logprobs and msgspec.json.decode(logprobs), signed
                answer.input_tokens, answer.output_tokens = tokens[:2]
                answer.cache_read_tokens, answer.cache_write_tokens, answer.reasoning_tokens = (
                    n or 0 for n in tokens[2:]
                )
                recorded.append(Recorded(key, answer, optional=status == "step" or at < accepted[id]))
            if status != "step":
                tally.count(status, cost, *tokens[:2])
        return found

    def _query(self, query: str, parameters: Any = None) -> Sequence[Any]:
        with self._lock:
            return self._db.execute(query, parameters).fetchall() if self._db else ()

    def close(self) -> None:
        """Waits for a query that another thread still runs."""
        with self._lock:
            if self._db:
                self._db.close()
                self._db = None


def spend_of(totals: Sequence[Mapping[str, Any]], stated: spend.StatedLoss = spend.NOT_STATED) -> Spend:
    """The sum of some rows of `History.totals`."""
    cost, held, unpriced, lost = (
        sum(row[name] for row in totals) for name in ("cost_usd", "held_usd", "unpriced_calls", "lost_calls")
    )
    return Spend(cost, held + stated.usd, unpriced, lost)
