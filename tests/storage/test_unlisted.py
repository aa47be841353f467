from pathlib import Path

from episweep.storage.manifest import Manifest
from episweep.storage.unlisted import tidy


def test_a_journal_that_the_writer_starts_during_tidying_survives_it(tmp_path, monkeypatch):
    (tmp_path / "journal").mkdir()
    (tmp_path / "journal" / "00000000.log").touch()
    glob, started = Path.glob, []

    def glob_then_start_a_journal(folder, pattern):
        found = list(glob(folder, pattern))
        started.append(tmp_path / "journal" / f"{len(started) + 1:08}.log")
        started[-1].touch()
        return found

    monkeypatch.setattr(Path, "glob", glob_then_start_a_journal)
    tidy(tmp_path, Manifest(first_journal=1))
    assert sorted((tmp_path / "journal").iterdir()) == started


def test_the_files_of_users_and_other_tools_stay(lab):
    lab.run(lab.talk, "model=scripted/echo", "seed=1")
    (lab.out / "export").mkdir(parents=True)
    theirs = [lab.out / "export" / name for name in ("part-0.parquet", "part-00000-1f2e.snappy.parquet")]
    theirs.append(lab.out / "journal" / "00000000 copy.log")
    for path in theirs:
        path.touch()
    lab.run(lab.talk, "model=scripted/echo")
    assert all(path.exists() for path in theirs)
