"""A replay replaces what the task made, and nothing else."""

import shutil
from pathlib import Path

import pytest

import episweep
from episweep.session import rescore
from episweep.storage.store import Store

TIMES = "SELECT episode_id, worker, started_at, ended_at FROM episodes ORDER BY ALL"


@pytest.fixture
def labelled(lab):
    """Two episodes. The first has rows of the session's in a table of its own, and in one of the task's."""
    with episweep.Session(lab.talk, "model=scripted/echo", out=lab.out) as session:
        first, _ = session.play([episweep.Trial(0), episweep.Trial(1)])
        session.record("labels", first.episode_id, [{"label": "good"}, {"label": "short"}])
        session.record("endings", first.episode_id, [{"text": "corrected"}])
    return lab


def rows(lab):
    return lab.sql("FROM labels"), lab.sql("FROM endings ORDER BY ALL"), lab.sql(TIMES)


def test_rescoring_keeps_the_sessions_rows_and_the_episodes_times(labelled):
    before, task = rows(labelled), labelled.folder / "talk.py"
    task.write_text(task.read_text().replace("len(text.split())", "-1"))
    for _ in range(2):
        assert rescore(labelled.out) == (2, [])
        assert rows(labelled) == before and labelled.one("SELECT max(metrics.words) FROM episodes") == -1


def test_they_also_stay_while_the_new_scores_are_only_in_the_journal(labelled, monkeypatch):
    before = rows(labelled)
    monkeypatch.setattr(Store, "compact_all", lambda _: None)
    rescore(labelled.out)
    assert list(labelled.out.glob("journal/*.log")) and rows(labelled) == before


def test_rescoring_still_removes_rows_that_the_task_no_longer_records(labelled):
    task = labelled.folder / "talk.py"
    task.write_text(task.read_text().replace('episode.record("endings", text=text)', ""))
    rescore(labelled.out)
    assert labelled.sql("SELECT text FROM endings") == [("corrected",)]


def test_a_retry_keeps_the_sessions_rows_and_takes_the_time_of_its_new_calls(lab):
    task = lab.task(f"""
        @dataclass
        class Params:
            pass

        @task
        async def flaky(params: Params, episode: Episode):
            await episode.agent("a").reply("one")
            Path("{lab.folder}/mended").read_text()
            return {{"n": len(await episode.agent("b").reply("two"))}}
    """)
    with episweep.Session(task, "model=scripted/echo", out=lab.out) as session:
        [failed] = session.play([episweep.Trial(0)])
        session.record("labels", failed.episode_id, [{"label": "broken"}])
    first_end = lab.one("SELECT ended_at FROM episodes")
    (lab.folder / "mended").touch()
    assert lab.resume().scored == 1
    assert lab.one("SELECT label FROM labels") == "broken" and lab.one("SELECT ended_at FROM episodes") > first_end


def test_a_table_of_format_1_stays_if_the_task_does_not_write_it(lab):
    """Format 1 did not store who wrote a row. To the edited task, `said` looks like a table of the session's."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), lab.folder)
    (lab.out / "journal" / "00000001.log").unlink()  # It would show that the task writes the table.
    before, task = lab.sql("FROM said ORDER BY ALL"), lab.folder / "kept.py"
    task.write_text(task.read_text().replace('"said"', '"spoken"'))
    assert rescore(lab.out, f"task={task}") == (2, [])
    assert lab.sql("FROM said ORDER BY ALL") == lab.sql("FROM spoken ORDER BY ALL") == before
