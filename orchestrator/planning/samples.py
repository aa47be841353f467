"""This module reads what a run's earlier episodes used, role by role."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

from episweep.episode_usage import EpisodeUsage, RoleUsage
from episweep.results.tables import connect_record
from episweep.runtime.history import IS_FINAL
from episweep.storage import ids

_MOST_IN_ALL = 30_000
_LEAST_FOR_EACH = 20
# Episodes that failed for a passing cause were cut short, and those that end first are the cheap ones. So take only
# those that ran their course, from below the first seed that is unfinished if there are any, and lowest seeds first.
_USES = f"""
    WITH unfinished AS (
        SELECT {ids.setup_sql()} AS setup, min({ids.seed_sql()}) AS from_seed
        FROM (SELECT DISTINCT episode_id FROM calls) ANTI JOIN episodes USING (episode_id) GROUP BY ALL
    ), ended AS (
        SELECT *, coalesce(seed < from_seed, true) AS is_early FROM (
            SELECT episode_id, {ids.setup_sql()} AS setup, seed, case_id,
                epoch(ended_at) - epoch(started_at) AS seconds
            FROM episodes WHERE status = 'ok' OR {IS_FINAL}
        ) LEFT JOIN unfinished USING (setup)
        WHERE setup IN (SELECT unnest($setups))
    ), chosen AS (
        SELECT * FROM ended
        QUALIFY (is_early OR count(*) FILTER (is_early) OVER (PARTITION BY setup) < 5)
            AND row_number() OVER (PARTITION BY setup ORDER BY seed, hash(case_id)) <= $most
    )
    SELECT episode_id, setup, seed, case_id, seconds, episode_id IN (SELECT episode_id FROM steps), role,
        count(role), sum(input_tokens)::DOUBLE, sum(output_tokens)::DOUBLE, coalesce(sum(latency_s), 0),
        coalesce(sum(cache_read_tokens), 0)::DOUBLE, coalesce(sum(cache_write_tokens), 0)::DOUBLE,
        coalesce(sum(reasoning_tokens), 0)::DOUBLE, sum(cost_usd)
    FROM chosen LEFT JOIN (
        SELECT episode_id, role, input_tokens, output_tokens, latency_s, cache_read_tokens, cache_write_tokens,
            reasoning_tokens, if(status = 'reused', reuse_saved_usd, cost_usd) AS cost_usd
        FROM calls WHERE (status IN ('ok', 'reused') AND cause IS NULL) OR cause = 'refusal'
    ) USING (episode_id)
    GROUP BY ALL ORDER BY episode_id
"""


def earlier(folder: Path, setups: list[str]) -> dict[str, list[EpisodeUsage]]:
    """Ended episodes of a run, by set-up. Very many are no better than many, so the number is capped."""
    with closing(connect_record(folder)) as db:
        most = max(_LEAST_FOR_EACH, _MOST_IN_ALL // len(setups))
        rows = db.execute(_USES, {"setups": setups, "most": most}).fetchall()
    found: dict[str, dict[str, EpisodeUsage]] = defaultdict(dict)
    for id, setup, seed, case, seconds, has_steps, *sums in rows:
        sample, use = found[setup].setdefault(id, EpisodeUsage(seed, case, [])), RoleUsage(*sums)
        sample.uses += [use] if use.calls else []
        sample.depth += use.calls
        # Its time on the clock includes waits for quota, and its latencies count parallel calls in full.
        sample.seconds = seconds if has_steps else min(seconds, sample.seconds + use.latency)
    return {setup: list(samples.values()) for setup, samples in found.items()}
