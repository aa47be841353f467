import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from episweep.storage import compact, store
from episweep.storage.files import StoreError
from episweep.storage.folder import has_writer
from episweep.storage.manifest import read_manifest
from episweep.storage.records import Noted
from episweep.storage.store import Store
from episweep.storage.views import connect
from support.lab import until


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "COMPACT_BYTES", 1)
    opened = Store(tmp_path)
    opened.compact_apart()
    return opened


def compact_one(run, number):
    run.append([Noted(f"key-{number}", "t", [{"n": number}])])
    until(lambda: run.tend() or run.failure or read_manifest(run.folder).first_journal > number)


def numbers(folder):
    with closing(connect(folder)) as db:
        return [n for (n,) in db.execute("SELECT n FROM t ORDER BY n").fetchall()]


def children():
    alive = (each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE)
    return [each for each in alive if "episweep.storage.compaction_process" in each.cmdline()]


def test_the_child_does_the_work_and_ends_with_the_store(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(compact, "compact_if_needed")
        for number in range(3):
            compact_one(run, number)
    assert not run.failure and len(children()) == 1
    run.close()
    assert numbers(run.folder) == [0, 1, 2] and not children() and not has_writer(run.folder)


def test_a_killed_child_costs_nothing(run):
    compact_one(run, 0)
    children()[0].kill()
    for number in (1, 2):
        compact_one(run, number)
    run.close()
    assert not run.failure and numbers(run.folder) == [0, 1, 2]


def test_what_fails_in_the_child_is_reported_by_the_store(run):
    run.append([Noted("key", "t", [{"n": 0}])])
    (run.folder / "t").write_text("in the way")
    until(lambda: run.tend() or run.failure)
    assert isinstance(run.failure, FileExistsError)
    (run.folder / "t").unlink()
    run.close()
    assert numbers(run.folder) == [0]


def test_no_writer_starts_while_the_child_of_a_killed_one_lives(tmp_path):
    script = f"""if True:
        import pathlib, time
        from episweep.storage import records, store
        store.COMPACT_BYTES = 1
        run = store.Store(pathlib.Path({str(tmp_path)!r}))
        run.compact_apart()
        run.append([records.Noted("key", "t", [{{"n": 0}}])])
        run.tend()
        time.sleep(120)
    """
    with subprocess.Popen([sys.executable, "-c", script]) as writer:
        try:
            until(lambda: list(tmp_path.glob("t/*.parquet")))
            [child] = psutil.Process(writer.pid).children()
            child.suspend()
            until(lambda: child.status() == psutil.STATUS_STOPPED)
        finally:
            writer.kill()
    try:
        with pytest.raises(StoreError, match="Another Episweep process"):
            Store(tmp_path)
    finally:
        child.resume()
    until(lambda: not has_writer(tmp_path), seconds=30)
    Store(tmp_path).close()
    assert numbers(tmp_path) == [0]
