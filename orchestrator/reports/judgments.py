"""This module writes what a run's judges found, and how far they can be trusted."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations
from typing import Any

import msgspec

from episweep import stats
from episweep.authoring.report import Note, Results, Row, Section, Table
from episweep.errors import ConfigError
from episweep.intervals import Moments, mean_interval, moments, rate_interval
from episweep.reports import agreement
from episweep.reports.agreement import Pairs
from episweep.reports.schema import JudgedMetric, is_fork_run, judged_metrics, literal
from episweep.reports.values import plural
from episweep.storage.folder import JUDGE_RUN
from episweep.storage.judgments import has_judges
from episweep.storage.plan import NUMBER
from episweep.sweep.blobs import Blobs

# Numbers get a confusion table only if they are on a short scale.
_MOST_NUMBERS = 12
_FEW_LABELS = 30
_RANDOM = (
    "A corrected figure holds only if the labelled episodes are a random sample of those that the judge answered. "
    "Labels for episodes that were picked by hand, or used to word the question, bias it."
)


def cautions(results: Results) -> Iterator[Note]:
    """What a reader must know wherever judgments stand as metrics."""
    if not has_judges(results.db):
        return
    query = """
        SELECT question, model, pending, count(status) AS ended, count(*) FILTER (status = 'failed') AS failed,
            (SELECT count(*) FROM episodes WHERE status = 'ok') AS scored
        FROM judge.questions LEFT JOIN judge.judgments USING (question, model)
        GROUP BY place, question, model, pending ORDER BY place
    """
    rows = results.rows(query)
    if failed := [f"{row['failed']:,} of {row['ended']:,} for {_asked(row)}" for row in rows if row["failed"]]:
        yield Note(f"Some judgments failed, and no mean includes them: {_some(failed)}.")
    if partial := [f"{row['ended']:,} for {_asked(row)}" for row in rows if row["ended"] < row["scored"]]:
        yield Note(f"Only some of the {rows[0]['scored']:,} scored episodes were judged: {_some(partial)}.")
    if any(row["pending"] for row in rows):
        yield Note("The judges are unfinished. `episweep resume` finishes them.")


def _asked(row: Row) -> str:
    return f"'{row['question']}' by {row['model']}"


def _some(items: Sequence[str]) -> str:
    return "; ".join(items[:5]) + (f"; and {len(items) - 5} more" if items[5:] else "")


def with_failures(results: Results, rows: Sequence[Row]) -> Sequence[Row]:
    """Rows of metrics by cell. If any judgment failed, those of judgments also say how many did in their cell."""
    if not (metrics := {metric.short: metric for metric in judged_metrics(results)}):
        return rows
    query = """
        SELECT cell_id, question, judgments.model, count(*) FROM judge.judgments JOIN cell_episodes USING (episode_id)
        WHERE judgments.status = 'failed' GROUP BY ALL
    """
    failed = {tuple(key): count for *key, count in results.db.execute(query).fetchall()}

    def count(row: Row) -> int | None:
        metric = metrics.get(row["metric"])
        return failed.get((row["cell_id"], metric.question, metric.model), 0) if metric else None

    return [{**row, "failed_judgments": count(row)} for row in rows] if failed else rows


class JudgeFindings:
    """This covers some `questions`, and the episodes in the query `among`. By default it covers all."""

    def __init__(self, results: Results, questions: Collection[str] | None = None, among: str | None = None) -> None:
        self._results = results
        self._among = f"episode_id IN ({among})" if among else "true"
        self._judgments = f"(FROM judge.judgments WHERE {self._among})"
        self._metrics = [each for each in judged_metrics(results) if questions is None or each.question in questions]
        counts = f"""
            SELECT question, model, count(*) FILTER (status = 'ok') AS answered, count(*) - answered AS failed
            FROM {self._judgments} GROUP BY ALL
        """
        asked = f"""
            SELECT question, model, kind, labels, coalesce(answered, 0) AS answered, coalesce(failed, 0) AS failed,
                (SELECT count(*) FROM episodes WHERE status = 'ok' AND {self._among}) AS episodes
            FROM judge.questions LEFT JOIN ({counts}) USING (question, model) ORDER BY place
        """
        rows = results.rows(asked) if self._metrics else []
        self._asked = {(r["question"], r["model"]): r for r in rows if questions is None or r["question"] in questions}

    def counts(self, models: Collection[str]) -> dict[str, int]:
        """The judgments of these models, under the names that a `Summary` has."""
        rows = [row for row in self._asked.values() if row["model"] in models]
        planned, scored, failed = (sum(row[name] for row in rows) for name in ("episodes", "answered", "failed"))
        return {"planned": planned, "scored": scored, "failed": failed, "pending": planned - scored - failed}

    def sections(self) -> list[Section]:
        if not self._metrics:
            return []
        samples = self._samples()
        found: list[Table | Note] = [*self._mixed_versions(), self._means(samples), self._failures()]
        found += [*self._against_labels(samples), self._between_judges()]
        return [section for section in found if isinstance(section, Note) or section.rows]

    def _mixed_versions(self) -> Iterator[Note]:
        query = f"""
            SELECT task, list(DISTINCT task_version ORDER BY task_version) AS versions
            FROM cells WHERE cell_id IN (
                SELECT cell_id FROM episodes SEMI JOIN (FROM {self._judgments} WHERE status = 'ok') USING (episode_id)
            )
            GROUP BY task HAVING len(versions) > 1 ORDER BY task
        """
        for row in self._results.rows(query):
            where = f"cell_id IN (SELECT cell_id FROM cells WHERE task_version = {row['versions'][-1]})"
            yield Note(
                f"The judges' overall and corrected means pool versions {', '.join(map(str, row['versions']))} of "
                f'{row["task"]}. For one version, give `judge` --where "{where}".'
            )

    def _samples(self) -> dict[JudgedMetric, Moments]:
        """One seed draws the same instance in every cell, so the unit is the case or the seed, or a fork's parent."""
        (spread,) = self._results.rows(
            f"""SELECT min(case_id) < max(case_id) AS cases, min(seed) < max(seed) AS seeds,
                min(cell_id) < max(cell_id) AS cells
            FROM episodes WHERE status = 'ok' AND {self._among}"""
        )
        episodes, cluster, seed = "episodes", "NULL::VARCHAR", "NULL::BIGINT"
        if is_fork_run(self._results):
            if self._results.rows("SELECT DISTINCT parent_run, parent_id FROM forks LIMIT 2")[1:]:
                episodes, cluster = "forks", "parent_run || parent_id"
        elif spread["cases"]:
            cluster, seed = "case_id", "seed"
        elif spread["seeds"] and spread["cells"]:
            cluster = "seed"
        samples = {}
        for metric in self._metrics:
            observations = f"""
                SELECT 0 AS key, 0 AS metric, {cluster} AS cluster, {seed} AS seed, {metric.score} AS value
                FROM (FROM {self._judgments} WHERE status = 'ok' AND {metric.condition})
                JOIN {episodes} USING (episode_id)
            """
            if found := moments(self._results, observations):
                samples[metric] = found[0, 0]
        return samples

    def _means(self, samples: dict[JudgedMetric, Moments]) -> Table:
        rows = []
        for metric in self._metrics:
            asked, sample = self._asked[metric.question, metric.model], samples.get(metric)
            interval = mean_interval if asked["kind"] == NUMBER else rate_interval
            low, high = interval(sample) if sample else (None, None)
            rows.append(
                {"question": metric.asks, "judge": metric.model, "mean": sample and sample.mean}
                | {"mean_low": low, "mean_high": high, "answered": asked["answered"], "failed": asked["failed"]}
                | {"not_judged": asked["episodes"] - asked["answered"] - asked["failed"]}
            )
        caption = "Means over the answered judgments of all cells, with 95% intervals. A yes counts as 1."
        if is_fork_run(self._results):
            rows = [{name: value for name, value in row.items() if not name.startswith("mean")} for row in rows]
            caption = "`episweep report` gives these as metrics of the forks, with the arms apart."
        return Table("judgments", "Judgments", rows, caption)

    def _failures(self) -> Table:
        rows = self._results.rows(f"""
            SELECT question, model AS judge, cause, count(*) AS judgments, min(episode_id) AS episode_id,
                arg_min(reason, episode_id) AS error
            FROM {self._judgments} WHERE status = 'failed' GROUP BY ALL ORDER BY judgments DESC, question, judge, cause
        """)
        caption = (
            "Each row names one example. Failures that follow a pattern, such as long transcripts, bias the means."
        )
        own = [row for row in rows if (row["question"], row["judge"]) in self._asked]
        return Table("judgment_failures", "Failed judgments by cause", own, caption)

    def _against_labels(self, samples: dict[JudgedMetric, Moments]) -> Iterator[Table | Note]:
        agreed: list[Row] = []
        confused: list[Row] = []
        corrected: list[Row] = []
        for (question, model), asked in self._asked.items():
            if not (asked["labels"] and (labels := self._labels(asked["labels"]))):
                if asked["labels"]:
                    yield Note(f"The labels for '{question}' are gone from the run. Give --labels again.")
                continue
            metrics = [metric for metric in self._metrics if (metric.question, metric.model) == (question, model)]
            answers = self._results.rows(
                f"""SELECT episode_id, answer FROM {self._judgments}
                WHERE status = 'ok' AND {metrics[0].condition} AND episode_id IN (SELECT unnest(?::VARCHAR[]))""",
                list(labels),
            )
            both = sorted((labels[row["episode_id"]], row["answer"]) for row in answers)
            if unused := len(labels) - len(both):
                whose = f"for {_asked(asked)}, whose episodes have no answer here"
                yield Note(f"Left out: {unused:,} of the {plural(len(labels), 'label')} {whose}.")
            if not both:
                continue
            if len(both) < _FEW_LABELS:
                yield Note(f"{plural(len(both), 'label')} for {_asked(asked)} say little. Aim for 100.")
            pairs, is_number = Counter(both), asked["kind"] == NUMBER
            agreed.append({"question": question, "judge": model, "labels": len(both), **_agreed(pairs, is_number)})
            if not is_number or len({answer for pair in pairs for answer in pair}) <= _MOST_NUMBERS:
                confused += _confusion(question, model, pairs, is_number)
            corrected += [_corrected(metric, samples[metric], both, is_number) for metric in metrics]
        yield Table("agreement", "The judge against the labels", agreed, _caption(agreed))
        yield Table("confusion", "Confusion table", confused, "How often each label met each answer of the judge.")
        if corrected:
            caption = "By prediction-powered inference, with 95% intervals. `labels_alone` ignores the judge."
            if is_fork_run(self._results):
                caption += " These figures pool all forks, so they show the judge's bias and no effect of a change."
            yield Table("corrected", "Corrected for the judge's bias", corrected, caption)
            yield Note(_RANDOM)

    def _labels(self, digest: str) -> dict[str, str]:
        assert self._results.folder
        try:
            return msgspec.json.decode(Blobs(self._results.folder / JUDGE_RUN).read(digest), type=dict[str, str])
        except (ConfigError, msgspec.DecodeError):
            return {}

    def _between_judges(self) -> Table:
        rows = []
        for (question, first), (other, second) in combinations(self._asked, 2):
            if question != other:
                continue
            a, b = (f"any_value(answer) FILTER (model = {literal(model)})" for model in (first, second))
            query = f"""
                SELECT a, b, count(*) FROM (
                    SELECT {a} AS a, {b} AS b FROM {self._judgments} WHERE question = ? GROUP BY episode_id
                ) WHERE a IS NOT NULL AND b IS NOT NULL GROUP BY ALL
            """
            if pairs := {(a, b): count for a, b, count in self._results.db.execute(query, [question]).fetchall()}:
                who = {"question": question, "judge": first, "other_judge": second, "episodes": sum(pairs.values())}
                rows.append(who | _agreed(pairs, self._asked[question, first]["kind"] == NUMBER))
        caption = f"{_caption(rows)} Judges can agree and both be wrong."
        return Table("judge_agreement", "The judges against each other", rows, caption)


def _agreed(pairs: Pairs, is_number: bool) -> dict[str, Any]:
    row: dict[str, Any] = agreement.agreement(pairs).columns("agreement")
    if not is_number:
        return row | {"kappa": agreement.kappa(pairs)}
    gap = sum(abs(float(a) - float(b)) * count for (a, b), count in pairs.items()) / sum(pairs.values())
    return row | {"kappa": agreement.weighted_kappa(pairs), "mean_gap": gap}


def _caption(rows: Sequence[Row]) -> str:
    numbers = " For numbers it has quadratic weights, and `mean_gap` is the mean distance."
    caption = "Agreement is the share of equal answers. Cohen's kappa is 0 for chance and 1 for full agreement."
    return caption + numbers * any("mean_gap" in row for row in rows)


def _confusion(question: str, model: str, pairs: Pairs, is_number: bool) -> list[Row]:
    """Among two or three answers, the pairs that never occur are listed too."""
    answers = sorted({answer for pair in pairs for answer in pair}, key=float if is_number else str)
    return [
        {
            "question": question,
            "judge": model,
            "label": label,
            "answer": answer,
            "episodes": pairs.get((label, answer), 0),
        }
        for label in answers
        for answer in answers
        if len(answers) <= 3 or (label, answer) in pairs
    ]


def _corrected(metric: JudgedMetric, sample: Moments, both: Sequence[tuple[str, str]], is_number: bool) -> Row:
    labels, judged = ([metric.value_of(answer) for answer in side] for side in zip(*both, strict=True))
    return (
        {"question": metric.asks, "judge": metric.model, "judged": sample.mean}
        | agreement.corrected(sample, judged, labels, not is_number).columns("corrected")
        | (stats.mean if is_number else stats.rate)(labels).columns("labels_alone")
        | {"episodes": sample.n, "labels": len(labels)}
    )
