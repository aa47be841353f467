"""Each `format-N.zip` holds a run as that format stored it: ended episodes in Parquet, then a crash in mid-episode.

Never remake one. If a change fails here, it needs a migration.
"""

import shutil
from pathlib import Path

import pytest

from episweep.storage.folder import FORMAT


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
