"""Each `format-N.zip` holds a run as that format stored it: ended episodes in Parquet, then a crash in mid-episode.

Never remake one. If a change fails here, it needs a migration.
"""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pyarrow.parquet as pq
import pytest

from episweep.storage.manifest import FORMAT, read_manifest
from episweep.storage.store import Store
from support.server import Server


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_opens_whole_resumes_and_keeps_its_ids(lab, version):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), lab.folder)
    assert lab.one("SELECT planned, scored, pending FROM cells") == (6, 3, 3)
    assert lab.one("SELECT count(*), count(messages_json), (SELECT count(*) FROM said) FROM calls") == (15, 4, 9)
    assert (
        lab.one("SELECT count(*) FROM episodes JOIN said USING (episode_id) WHERE text = 'café ' || metrics.luck") == 6
    )

    own = f"task={lab.folder}/kept.py"
    assert lab.resume(own).scored == 6
    files = [f"task.brief={lab.folder}/brief.txt", f"task.cases={lab.folder}/cases.csv"]
    assert lab.run(own, *files, "model=scripted/echo", "sampling.max_tokens=9", "seed=range(3)").scored == 6
    assert lab.one("SELECT count(*), (SELECT count(*) FROM cells) FROM calls") == (24, 1)


def test_a_run_of_format_1_that_was_killed_on_every_route_buys_no_recorded_reply(lab):
    """Three of its four models went through LiteLLM. The replies hold thoughts in their text, and tool calls."""
    shutil.unpack_archive(Path(__file__).with_name("format-1-routes.zip"), lab.folder)
    assert lab.one("SELECT count(*), count(tool_calls), count(signed_reasoning) FROM calls") == (16, 4, 0)
    with Server() as server:
        assert lab.resume(f"task={lab.folder}/routes.py", *server.overrides()).scored == 4
    assert (server.ledger()["requests"], server.refusals()) == (8, [])


def test_reading_an_older_format_writes_nothing_and_a_migration_can_be_cut_off(lab, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), lab.folder)

    def stored():
        return {path: path.read_bytes() for path in lab.out.rglob("*") if path.is_file()}

    before, rows = stored(), lab.sql("FROM calls ORDER BY episode_id, number")
    assert stored() == before
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("episweep.storage.files.write", Mock(side_effect=KeyboardInterrupt))
        Store(lab.out)
    assert read_manifest(lab.out).format == 1 and lab.sql("FROM calls ORDER BY episode_id, number") == rows
    Store(lab.out).close()
    assert read_manifest(lab.out).format == FORMAT and lab.sql("FROM calls ORDER BY episode_id, number") == rows
    assert len({tuple(pq.read_schema(path).names) for path in lab.out.glob("calls/*.parquet")}) == 1
