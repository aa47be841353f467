import json
import tempfile
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episweep.storage import compact, regroup, store
from episweep.storage.compact import compact_if_needed
from episweep.storage.files import StoreError
from episweep.storage.journal import Journal, JournalReader
from episweep.storage.plan import Cell
from episweep.storage.records import Answered, Asked, Began, Ended, Sent, Stepped, Tally
from episweep.storage.store import Store
from episweep.storage.views import connect

SETUP = "0123456789ab"


def opened(folder):
    run = Store(folder)
    run.plan.cells["c"] = Cell("c", SETUP, "t", "m", {}, {"n": 1}, {"m": {}}, None, {}, seeds=((0, 100),))
    run.save_plan()
    return run


def began(seed, replaces=False):
    return Began(f"{SETUP}-{seed}", "c", None, seed, "w", 1.0, Tally(), replaces)


def call(seed, turn):
    """A call whose prompt is every message of the episode so far."""
    id, fresh = f"{SETUP}-{seed}", [("user", f"{seed}.{turn}", None)]
    asked = Asked(id, turn, "a", "a", "m", f"k{turn}", fresh, list(range(turn + 1)), "{}", 10, None, False)
    return [asked, Sent(id, turn, 1.0, None, 0.5), Answered(id, turn, "ok", reply="r", cost_usd=0.25)]


def ended(seed, **fields):
    return Ended(f"{SETUP}-{seed}", 2.0, **fields)


def query(folder, text):
    with closing(connect(folder)) as db:
        return db.execute(text).fetchall()


def plain(folder, table, columns):
    files = f"read_parquet('{folder}/{table}/**/*.parquet', union_by_name = true)"
    return duckdb.connect().execute(f"SELECT {columns} FROM {files} ORDER BY ALL").fetchall()


@pytest.mark.parametrize("part_bytes", [1 << 20, 700])
def test_compaction_during_play_keeps_every_prompt_and_row_once(tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(store, "COMPACT_BYTES", 500)
    monkeypatch.setattr(regroup, "_PART_BYTES", part_bytes)
    run, expected = opened(tmp_path), []
    for clock in range(24):
        for seed in range(max(0, clock - 3), min(20, clock + 1)):
            turn = clock - seed
            run.append([began(seed)] * (turn == 0) + call(seed, turn) + [ended(seed)] * (turn == 3))
            expected.append((f"{SETUP}-{seed}", turn, [f"{seed}.{each}" for each in range(turn + 1)]))
        run.tend()
        if clock % 6 == 0:
            assert query(tmp_path, "SELECT count(*) FROM calls") == [(len(expected),)]
    run.close()
    assert not run.failure
    assert plain(tmp_path, "calls", "episode_id, number, [m.content for m in messages]") == sorted(expected)
    assert plain(tmp_path, "episodes", "seed, calls, cost_usd") == [(seed, 4, 1.0) for seed in range(20)]
    assert len(list(tmp_path.glob("calls/*"))) < 8


@pytest.mark.parametrize(("held", "most"), [(3, 15), (100, 30)])
def test_a_long_journal_is_read_once_and_gives_each_episode_whole(tmp_path, monkeypatch, held, most):
    monkeypatch.setattr(regroup, "MOST_HELD", held)
    monkeypatch.setattr(regroup, "_PART_BYTES", 1000)
    with closing(Journal(tmp_path / "log")) as journal:
        journal.append([began(99)])
        for seed in range(50):
            journal.append([began(seed), *call(seed, 0), *call(99, seed), ended(seed)])
    with closing(JournalReader(journal.path)) as reader:
        parts = regroup.by_episode([reader])
        first = next(parts)
    sizes = [[len(records) for records in part.values()] for part in [first, *parts]]
    assert max(map(len, sizes)) < most
    assert sorted(size for part in sizes for size in part) == [5] * 50 + [151]


def test_files_of_calls_are_not_merged_if_their_prompts_are_large_once_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(compact, "_MERGE_AT", 2)
    monkeypatch.setattr(compact, "_LARGE_CALLS_BYTES", 50_000)
    run = opened(tmp_path)
    for seed in range(2):
        records = [record for turn in range(20) for record in call(seed, turn)]
        records[0].fresh = [("tool", None, json.dumps({"role": "tool", "content": "word " * 4000}))]
        for asked in records[::3]:
            asked.rich = True
        run.append([began(seed), *records, ended(seed)])
        run.compact_all()
    run.close()
    assert [path.stat().st_size < 20_000 for path in tmp_path.glob("calls/*")] == [True, True]
    assert len(list(tmp_path.glob("episodes/*"))) == 1
    assert plain(tmp_path, "calls", "count(*), min(strlen(messages_json)) > 20000") == [(40, True)]


def test_a_tasks_own_column_may_have_the_name_of_the_prompts(tmp_path):
    run = opened(tmp_path)
    run.append([began(0), ended(0, tables={"notes": [{"messages_json": 7}]})])
    run.close()
    assert plain(tmp_path, "notes", "messages_json") == [(7,)]


def test_large_records_that_wait_in_their_file_keep_their_places(tmp_path, monkeypatch):
    monkeypatch.setattr(regroup, "_PART_BYTES", 500)
    monkeypatch.setattr(regroup, "_LARGE_BYTES", 100)
    records = [Stepped(f"e{at % 3}", str(at), "look", "é" * (at % 4 * 40)) for at in range(60)]
    with closing(Journal(tmp_path / "log")) as journal:
        for start, end in pairwise([0, 1, 2, 9, 40, 60]):
            journal.append(records[start:end])
    with closing(JournalReader(journal.path)) as reader:
        found = {id: own for part in regroup.by_episode([reader]) for id, own in part.items()}
    assert found == {f"e{at}": records[at::3] for at in range(3)}


def test_a_compaction_that_is_cut_off_leaves_no_copy_of_the_episodes_in_play(tmp_path, monkeypatch):
    run = opened(tmp_path)
    run.append([began(0), *call(0, 0)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", Mock(side_effect=KeyboardInterrupt))
        compact_if_needed(tmp_path, 1, run.plan.cells, everything=False)
    run.close()
    assert query(tmp_path, "SELECT count(*) FROM calls") == [(1,)]
    assert not [*tmp_path.glob("journal/*"), *tmp_path.glob("set-aside")]


def test_a_snapshot_outlives_the_files_that_it_was_made_of(tmp_path):
    run = opened(tmp_path)
    run.append([began(0), ended(0, metrics={"x": 1.0})])
    run.compact_all()
    before = connect(tmp_path)
    run.append([began(0, replaces=True), ended(0, metrics={"x": 2.0})])
    assert query(tmp_path, "SELECT metrics.x FROM episodes") == [(2.0,)]
    run.close()
    assert before.execute("SELECT metrics.x FROM episodes").fetchall() == [(1.0,)]
    assert plain(tmp_path, "episodes", "metrics.x") == [(2.0,)]


def test_early_and_late_files_of_different_shapes_read_together(tmp_path):
    run = opened(tmp_path)
    run.append([began(0), ended(0, metrics={"n": 1.0, "late": None}, tables={"t": [{"x": 1, "tags": []}]})])
    run.compact_all()
    run.append([began(1), ended(1, cause="exception", error="boom")])
    metrics, rows = {"n": "many", "N": 0.5, "late": "text"}, [{"x": 1.5, "tags": [1], "new": {"a": 1}}]
    run.append([began(2), ended(2, metrics=metrics, tables={"t": rows})])
    columns = "seed, error, metrics.n, metrics.n_text, metrics.N_2, metrics.late"
    expected = [(0, None, 1.0, None, None, None), (1, "boom", *[None] * 4), (2, None, None, "many", 0.5, "text")]
    own = [(1.0, [], None), (1.5, [1], '{"a":1}')]
    assert query(tmp_path, f"SELECT {columns} FROM episodes ORDER BY seed") == expected
    assert query(tmp_path, "SELECT x, tags, new FROM t ORDER BY x") == own
    run.close()
    assert plain(tmp_path, "episodes", columns) == expected
    assert plain(tmp_path, "t", "x, tags, new") == own


SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([0.5, "a", ""])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.just("k"), SCALARS)


@settings(max_examples=15)
@given(st.lists(st.lists(VALUES, min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_value_of_a_tasks_column_is_lost_whatever_its_type(batches):
    with tempfile.TemporaryDirectory() as folder:
        run = opened(Path(folder))
        for seed, values in enumerate(batches):
            run.compact_all()
            run.append([began(seed), ended(seed, tables={"t": [{"v": value} for value in values]})])
        live = query(Path(folder), "FROM t ORDER BY ALL")
        run.close()
        assert plain(folder, "t", "*") == live
        given = sum(value is not None for values in batches for value in values)
        assert sum(cell is not None for row in live for cell in row[1:]) == given


def test_a_request_without_an_answer_is_in_flight_while_its_writer_lives_and_lost_after(tmp_path):
    run = opened(tmp_path)
    run.append([began(0), *call(0, 0)[:2]])
    assert query(tmp_path, "FROM calls") == []
    run.close()
    assert query(tmp_path, "SELECT status, cost_usd, reserved_usd FROM calls") == [("lost", None, 0.5)]


def test_a_newer_format_and_a_foreign_folder_are_refused(tmp_path):
    (tmp_path / "other" / "calls").mkdir(parents=True)
    with pytest.raises(StoreError, match="already holds 'calls'"):
        Store(tmp_path / "other")
    opened(tmp_path / "run").close()
    (tmp_path / "run" / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(StoreError, match="Upgrade"):
        connect(tmp_path / "run")


def test_a_missing_journal_file_is_reported_and_not_skipped(tmp_path):
    opened(tmp_path).close()
    (tmp_path / "journal" / "00000001.log").touch()
    with pytest.raises(StoreError, match=r"00000000\.log is missing"):
        connect(tmp_path)
