"""All that outlives a driver: the journal, the rows that the real `Rows` makes of it, and the receipts of batches."""

from collections import defaultdict, namedtuple

from episweep.core.ledger import Spend
from episweep.providers.wire import FINAL, Answer
from episweep.storage import journal
from episweep.storage.records import Stepped, Tally
from episweep.storage.rows import _CALLS, _EPISODES, _STEPS, Rows
from episweep.worker.protocol import Recorded

# Arrow tables would cost more than all the rest of a run, so rows are taken as `Rows` collects them.
CallRow = namedtuple("CallRow", _CALLS)
StepRow = namedtuple("StepRow", _STEPS)
EpisodeRow = namedtuple("EpisodeRow", [*_EPISODES, "metrics"])


class Disk:
    """`episodes` has each episode's latest row, and `endings` every row that one has ever had."""

    def __init__(self):
        self.calls, self.endings = [], []
        self.episodes = {}
        self.rows_of = defaultdict(list)  # an episode's calls and steps
        self.receipts = {}
        self._frames = []

    def append(self, records):
        self._frames.append(journal.encode(records))

    def compact(self):
        """Turn the journal of a driver that is gone into rows."""
        by_episode, rows = defaultdict(list), Rows()
        for frame in self._frames:
            for record in journal.decode(frame):
                by_episode[record.episode].append(record)
        self._frames = []
        for episode, records in by_episode.items():
            rows.add(episode, records, abandoned=True)
        calls = [*map(CallRow._make, rows._calls)]
        self.calls += calls
        for row in sorted([*calls, *map(StepRow._make, rows._steps)], key=lambda row: row.number):
            self.rows_of[row.episode_id].append(row)
        for values, metrics in zip(rows._episodes, rows._metrics, strict=True):
            self.endings.append(row := EpisodeRow(*values, metrics))
            self.episodes[row.episode_id] = row

    def state(self, episode):
        if not (row := self.episodes.get(episode)):
            return "begun" if self.rows_of.get(episode) else "new"
        return {None: "ok", "refusal": "final", "exception": "raised"}.get(row.cause, "failed")

    def spend(self):
        spent = Spend()
        for row in self.calls:
            spent.add(row.status, row.cost_usd, row.reserved_usd)
        return spent

    def _recent_rows(self, episode):
        """Those that are still in the live driver's journal."""
        records = [record for frame in self._frames for record in journal.decode(frame) if record.episode == episode]
        (rows := Rows()).add(episode, records, abandoned=False)
        return sorted([*map(CallRow._make, rows._calls), *map(StepRow._make, rows._steps)], key=lambda row: row.number)

    def recall(self, episode, with_recent=False):
        tally, recorded = Tally(), []
        for row in [*self.rows_of.get(episode, ()), *(self._recent_rows(episode) if with_recent else ())]:
            tally.rows = row.number + 1
            if type(row) is StepRow:
                recorded.append(Recorded.of_step(Stepped(episode, row.request_key, row.name, row.result)))
                continue
            tally.count(row.status, row.cost_usd, row.input_tokens, row.output_tokens)
            if row.status == "ok" or row.cause in FINAL:
                answer = Answer(row.cause, row.error, text=row.reply, fingerprint=row.fingerprint)
                recorded.append(Recorded(row.request_key, answer))
        return tally, recorded
