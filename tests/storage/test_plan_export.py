"""The Parquet files of `cells`, `launches` and `prices` hold what the views of those names do."""

from contextlib import closing

import pytest

import episweep
from episweep.storage import views
from episweep.storage.plan import SUPERSEDED
from support.server import Server

COIN = """
@dataclass(frozen=True)
class Params:
    sides: int = 2

@task(version=1)
async def coin(params: Params, episode: Episode):
    await episode.agent("caller").reply(episode.id)
    return {"won": 1 / (episode.seed % params.sides)}
"""


def assert_files_equal_views(lab):
    with closing(episweep.connect(lab.out)) as db:
        for table in ("cells", "launches", "prices"):
            stored = db.sql(f"FROM '{lab.out / table}/*.parquet'").to_arrow_table()
            assert stored.equals(db.sql(f"FROM {table}").to_arrow_table()), table


@pytest.fixture
def without_views(monkeypatch):
    monkeypatch.delattr(views, "export_plan")


def test_scored_failed_pending_and_superseded_episodes_are_counted_alike(lab, without_views):
    with Server(credit=7) as server:
        sweep = ("model=openai/m", "task.sides=2,3", "seed=range(6)", "concurrency=1", *server.overrides())
        summary = lab.run(lab.task(COIN), *sweep)
        assert summary.scored and summary.failed and summary.pending
        assert_files_equal_views(lab)
        server.configure(credit=None)
        lab.task(COIN.replace("version=1", "version=2"))
        lab.resume()
    assert lab.sql("SELECT DISTINCT stopped FROM cells WHERE task_version = 1") == [(SUPERSEDED,)]
    assert_files_equal_views(lab)


def test_a_run_without_an_ended_episode_has_the_files(lab, without_views):
    with Server(credit=0) as server:
        assert lab.run(lab.talk, "model=openai/m", *server.overrides()).pending == 1
    assert_files_equal_views(lab)


def test_an_episode_counts_for_every_cell_that_shares_it(lab):
    for name, ids in [("few", "a\nb"), ("more", "a\nb\nc")]:
        (cases := lab.folder / f"{name}.csv").write_text(f"id\n{ids}\n")
        lab.run(lab.talk, "model=scripted/echo", f"task.cases={cases}")
    assert lab.sql("SELECT scored FROM cells") == [(2,), (3,)]
    assert_files_equal_views(lab)
