"""Damages copies of one paid run, and checks scores and money against what the provider billed."""

import os
import random
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import episweep
from episweep.storage import compact, store, unlisted
from episweep.storage.journal import Journal, JournalReader
from episweep.storage.manifest import read_manifest
from episweep.storage.records import Answered, Asked, Began, Ended, Sent
from support.commands import command
from support.lab import Lab
from support.server import Server

EPISODES, CALLS = 12, 48
RESULTS = "SELECT seed, metrics.last, text FROM episodes FULL JOIN endings USING (episode_id) ORDER BY seed"
PROMPTS = "SELECT episode_id, reply, messages FROM calls WHERE status = 'ok' ORDER BY ALL"


@pytest.fixture(scope="module")
def paid(tmp_path_factory):
    """A run of three sweeps, with copies of it from before and after each compaction."""
    lab, moments, compact_once = Lab(tmp_path_factory.mktemp("paid")), [], compact.compact

    def copy():
        moments.append(shutil.copytree(lab.out, lab.folder / f"moment-{len(moments)}"))

    def compact_between_copies(*arguments):
        copy()
        compact_once(*arguments)
        copy()

    with Server(replies="deterministic") as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(compact, "compact", compact_between_copies)
        settings = [lab.talk, "model=openai/m", "sampling.max_tokens=50", "api.rpm=1e6", *server.overrides()]
        for seeds in (4, 8, EPISODES):
            lab.run(*settings, f"seed=range({seeds})", "concurrency=2")
        patch.undo()
        facts = {"usd": server.ledger()["usd"], "results": lab.sql(RESULTS), "prompts": lab.sql(PROMPTS)}
        yield SimpleNamespace(out=lab.out, moments=moments, server=server, settings=settings, **facts)


@pytest.fixture
def run(lab, paid):
    shutil.copytree(paid.out, lab.out)
    return lab


@pytest.fixture
def crashed(lab, paid):
    """The last four episodes are only in the journal."""
    shutil.copytree(paid.moments[-2], lab.out)
    [lab.log] = lab.out.glob("journal/*.log")
    return lab


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 4
    path.write_bytes(content)


def flip_in_column(path, column):
    group = pq.read_metadata(path).row_group(0)
    [chunk] = [each for at in range(group.num_columns) if (each := group.column(at)).path_in_schema == column]
    flip(path, (chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size - 1)


def last_file(lab, table):
    return max(lab.out.glob(f"{table}/*.parquet"))


def repair(lab):
    """Repair the run, and check that it is then sound and that no table or journal file was lost."""
    before = {content for path, content in contents(lab.out).items() if path.stem[-8:].isdigit()}
    output = command("verify", lab.out, "--repair")
    assert before <= set(contents(lab.out).values())
    assert "all sound" in command("verify", lab.out)
    return output


def bought_by_resume(lab, paid):
    """Resume the run. It must end with the first results, and with all money on its books."""
    before = paid.server.ledger()
    assert lab.resume().scored == EPISODES and lab.sql(RESULTS) == paid.results
    after = paid.server.ledger()
    assert lab.one("SELECT sum(cost_usd) FROM calls") == pytest.approx(paid.usd + after["usd"] - before["usd"])
    return after["billed"] - before["billed"]


def test_a_sound_run_passes_and_a_repair_leaves_it_alone(run):
    before = contents(run.out)
    assert "all sound" in command("verify", run.out) and "all sound" in command("verify", run.folder, "--repair")
    assert contents(run.out) == before


@pytest.mark.slow
def test_a_flipped_bit_in_any_file_is_named(run):
    unchecked = ("writer.lock", "live.json", "warnings.jsonl")
    chosen = {path.parent.name if path.parent != run.out else path.name: path for path in contents(run.out)}
    for path in (path for path in chosen.values() if path.name not in unchecked):
        flip(path)
        assert f"{path} is damaged" in command("verify", run.out, code=1)
        flip(path)


@pytest.mark.parametrize("harm", [flip, lambda path: os.truncate(path, 500), os.remove], ids=["bit", "cut", "gone"])
def test_every_reader_names_a_harmed_file_and_changes_nothing(run, harm):
    harm(path := last_file(run, "episodes"))
    before = contents(run.out)
    for words in (["sql", run.out, "SELECT 1"], ["status", run.out], ["report", run.out], ["resume", run.out]):
        output = command(*words, code=2)
        assert str(path) in output and f"episweep verify {run.out} --repair" in output
    assert contents(run.out) == before


@pytest.mark.parametrize("table", ["episodes", "endings"])
def test_episodes_that_lost_a_score_or_their_rows_are_replayed_for_free(run, paid, table):
    flip(last_file(run, table))
    assert "4 episodes are pending. 4 of them have replies" in repair(run)
    assert run.sql(RESULTS) == paid.results[:8]
    assert bought_by_resume(run, paid) == 0


@pytest.mark.slow
@pytest.mark.parametrize("names", [["manifest.json"], ["manifest.json", "manifest.copy"], ["plan.json"]], ids=str)
@pytest.mark.parametrize("state", ["older", "gone"])
def test_a_manifest_or_plan_that_is_older_or_gone_costs_nothing(run, paid, names, state):
    for name in names:
        shutil.copy(paid.moments[1] / name, run.out) if state == "older" else (run.out / name).unlink()
    assert "--repair" in command("resume", run.out, code=2)
    assert "Missing" not in repair(run)
    assert run.sql(RESULTS) == paid.results and run.sql(PROMPTS) == paid.prompts
    assert bought_by_resume(run, paid) == 0


def test_a_backup_that_is_unpacked_over_the_run_counts_nothing_twice(run, paid):
    shutil.copytree(paid.moments[2], run.out, dirs_exist_ok=True)
    assert "out of date" in command("status", run.out, code=2)
    repair(run)
    assert run.sql(PROMPTS) == paid.prompts and run.one("SELECT count(*) FROM episodes") == EPISODES


def test_a_run_without_any_plan_goes_on_from_its_first_command(run, paid):
    for path in run.out.glob("plan.*"):
        path.unlink()
    assert "first `run` command" in repair(run)
    billed = paid.server.ledger()["billed"]
    assert run.run(*paid.settings, f"seed=range({EPISODES})").scored == EPISODES
    assert paid.server.ledger()["billed"] == billed


def test_replies_survive_damage_to_the_prompts_in_their_file(run, paid):
    flip_in_column(last_file(run, "calls"), "messages.list.element.content")
    last_file(run, "episodes").unlink()
    repair(run)
    assert bought_by_resume(run, paid) == 0
    command("show", run.out, run.one("SELECT episode_id FROM episodes WHERE seed = 11"))


@pytest.mark.slow
@pytest.mark.parametrize("column", ["reply", "cost_usd", "episode_id", None])
def test_scores_and_money_outlive_their_calls(run, paid, column):
    flip_in_column(last_file(run, "calls"), column) if column else last_file(run, "calls").unlink()
    repair(run)
    assert run.sql(RESULTS) == paid.results
    assert column not in ("reply", "cost_usd") or run.one("SELECT min(len(messages)) FROM calls WHERE agent = 'host'")
    by_episode = "SELECT episode_id, round(sum(cost_usd), 12) FROM {} GROUP BY ALL ORDER BY ALL"
    assert run.sql(by_episode.format("calls")) == run.sql(by_episode.format("episodes"))
    assert run.one("SELECT sum(coalesce(cost_usd, reserved_usd)) FROM calls") == pytest.approx(paid.usd)
    if not column:
        assert "16 calls of 4 ended episodes are gone" in command("status", run.out) + command("report", run.out)
        command("show", run.out, run.one("SELECT episode_id FROM episodes WHERE seed = 11"))


@pytest.mark.slow
@pytest.mark.parametrize("witness", ["manifest.json", "live.json"])
def test_money_in_lost_files_still_counts_against_the_budget(run, paid, witness):
    lost = [last_file(run, "calls"), last_file(run, "episodes"), *run.out.glob("manifest.*"), run.out / "live.json"]
    for path in lost:
        if path.name != witness:
            path.unlink()
    assert f"${paid.usd / 3:.4f} still counts as spent" in repair(run)
    summary = run.resume(f"budget.usd={paid.usd}")
    assert (summary.exit_code, summary.scored, summary.cost_usd) == (3, 8, pytest.approx(paid.usd))


def test_a_file_that_is_restored_after_a_repair_takes_the_place_of_its_stand_ins(run, paid):
    (path := last_file(run, "calls")).unlink()
    repair(run)
    shutil.copy(paid.out / "calls" / path.name, path)
    repair(run)
    assert run.one("SELECT count(*), sum(cost_usd) FROM calls") == (CALLS, pytest.approx(paid.usd))
    assert "no longer holds. None is missing now." in command("status", run.out)


def test_a_damaged_input_is_set_aside_and_stored_again(run, paid):
    flip(blob := min(run.out.glob("blobs/*")))
    assert str(blob) in command("resume", run.out, code=2)
    repair(run)
    run.run(*paid.settings)
    assert blob.read_bytes() == (paid.out / "blobs" / blob.name).read_bytes()


def test_unknown_files_are_set_aside_and_never_counted(run, paid):
    episweep.run(paid.settings[0], "model=scripted/echo", out=run.folder / "other")
    shutil.copy(max(run.folder.glob("other/calls/*")), run.out / "calls" / "part-00000090.parquet")
    (run.out / "calls" / "part-00000091.parquet").write_text("not Parquet")
    pq.write_table(pa.table({"x": [1]}), run.out / "episodes" / "mine.parquet")
    assert command("verify", run.out).count("is not part of the run") == 3
    assert bought_by_resume(run, paid) == 0 and len(list(run.out.glob("set-aside/*/calls/*"))) == 2
    repair(run)
    assert list(run.out.glob("set-aside/*/episodes/mine.parquet"))


def test_the_files_that_the_driver_keeps_stay_in_place(crashed, paid):
    names = ("running.marks", "deaths.json", "unfinished.json", "warnings.jsonl")
    for name in names:
        (crashed.out / name).write_text("{}")
    assert "not part" not in command("verify", crashed.out)
    flip(crashed.log)
    flip(crashed.out / "manifest.json")
    repair(crashed)
    assert all((crashed.out / name).read_text().startswith("{}") for name in names)
    # What was set aside has a manifest and a journal, but is not a second run.
    assert command("sql", crashed.folder, "SELECT DISTINCT run FROM calls", "--format=csv").split() == ["run", "run"]


def test_records_after_damage_in_a_journal_survive_with_their_cost(crashed, paid):
    flip(crashed.log)
    assert f"{crashed.log} is damaged at byte" in command("status", crashed.out, code=2)
    assert "Part of the journal is gone" in repair(crashed)
    assert crashed.one("SELECT count(*) FROM calls WHERE status = 'ok'") >= CALLS - 2
    assert bought_by_resume(crashed, paid) <= 2


def rewrite_journal(lab, change):
    """Give each record a frame of its own, and damage those for which `change` is true."""
    with closing(JournalReader(lab.log)) as reader:
        records = [record for frame in reader for record in frame]
    lab.log.unlink()
    with closing(Journal(lab.log)) as journal:
        for record in records:
            journal.append([record])
            if change(record):
                flip(lab.log, journal.size - 2)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "bought"), [(Began, 0), (Asked, 1), (Sent, 0), (Answered, 1)])
def test_one_lost_record_costs_at_most_its_own_call(crashed, paid, kind, bought):
    seen = []

    def is_lost(record):
        if not record.episode.endswith("-9"):
            return False
        seen.append(type(record))
        is_end = isinstance(record, Ended)
        return is_end or (isinstance(record, kind) and seen.count(kind) == (1 if kind is Began else 2))

    rewrite_journal(crashed, is_lost)
    repair(crashed)
    whole = {(episode, reply): messages for episode, reply, messages in paid.prompts}
    for episode, reply, messages in crashed.sql(PROMPTS):
        pairs = zip(messages, whole[episode, reply], strict=bool(messages))
        assert all(kept == sent or kept["role"] == "missing" for kept, sent in pairs)
    assert bought_by_resume(crashed, paid) == bought


def test_a_score_whose_answer_is_lost_says_that_its_cost_leaves_a_call_out(crashed):
    lost = []
    rewrite_journal(crashed, lambda each: isinstance(each, Answered) and not lost and not lost.append(each.episode))
    repair(crashed)
    assert crashed.one(f"SELECT calls, lost_calls FROM episodes WHERE episode_id = '{lost[0]}'") == (4, 1)


def test_a_journal_that_has_lost_its_end_is_found_by_the_money(crashed, paid):
    os.truncate(crashed.log, crashed.log.stat().st_size // 2)
    assert "ends early" in command("verify", crashed.out, code=1)
    repair(crashed)
    assert 0 < bought_by_resume(crashed, paid) < 16


@pytest.mark.slow
@pytest.mark.parametrize("step", ["write_part", "write_manifest", "unlisted.set_aside"])
def test_a_repair_that_is_cut_off_can_be_run_again(crashed, paid, monkeypatch, step):
    last_file(crashed, "calls").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(f"episweep.storage.repair.{step}", Mock(side_effect=OSError(28, "No space left on device")))
        assert "No space left" in command("verify", crashed.out, "--repair", code=3)
    repair(crashed)
    assert crashed.sql(RESULTS) == paid.results
    assert crashed.one("SELECT count(*), sum(cost_usd) FROM calls") == (CALLS - 16 + 4, pytest.approx(paid.usd))


def test_a_live_run_can_be_checked_but_not_repaired(run):
    with closing(store.Store(run.out)):
        assert "all sound" in command("verify", run.out)
        assert "Another Episweep process" in command("verify", run.out, "--repair", code=2)


def slow_copy(moments, target, rng):
    """Copy as rsync does: list the files at one moment, and read each at a later one, if it is still there."""
    listed = rng.randrange(len(moments))
    for path in sorted(contents(moments[listed])):
        name = path.relative_to(moments[listed])
        if (source := rng.choice(moments[listed : listed + 3]) / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target / name)


@pytest.fixture(scope="module")
def busy(tmp_path_factory, paid):
    """Copies of a run that compacts while episodes are in play, and merges its files."""
    lab, moments = Lab(tmp_path_factory.mktemp("busy")), []

    def copying(function):
        def copy_then_call(*arguments):
            moments.append(shutil.copytree(lab.out, lab.folder / f"moment-{len(moments)}", ignore=drafts))
            return function(*arguments)

        return copy_then_call

    drafts = shutil.ignore_patterns("*.tmp", "ballast")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "COMPACT_BYTES", 3000)
        patch.setattr(compact, "_MERGE_AT", 2)
        patch.setattr(compact, "write_manifest", copying(compact.write_manifest))
        patch.setattr(unlisted, "delete_replaced", copying(unlisted.delete_replaced))
        lab.run(*paid.settings, f"seed=range({EPISODES})", "concurrency=5")
    return moments


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_copy_of_a_live_run_opens_or_can_be_repaired(lab, paid, busy, seed):
    rng = random.Random(seed)
    for _ in range(1 + seed % 2):
        slow_copy(busy, lab.out, rng)
    repair(lab)
    assert set(lab.sql(RESULTS)) <= set(paid.results)
    assert lab.one("SELECT count(*) - count(DISTINCT (episode_id, reply)) FROM calls WHERE status = 'ok'") == 0
    assert lab.one("SELECT coalesce(sum(cost_usd), 0) FROM calls") <= paid.usd * (1 + 1e-9)
    kept = lab.one("SELECT count(*) FROM calls WHERE status = 'ok' AND request_key NOT LIKE 'damaged%'")
    billed = paid.server.ledger()["billed"]
    assert lab.resume().scored == EPISODES and lab.sql(RESULTS) == paid.results
    assert paid.server.ledger()["billed"] - billed <= CALLS - kept


@pytest.fixture
def old(lab):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), lab.folder)
    return lab


def test_a_run_of_format_1_is_checked_without_a_write_and_a_cut_file_is_named(old):
    before = contents(old.out)
    assert "without checksums" in command("verify", old.out) and contents(old.out) == before
    os.truncate(path := last_file(old, "calls"), 900)
    assert str(path) in command("sql", old.out, "FROM calls", code=2)
    repair(old)
    assert old.resume(f"task={old.folder}/kept.py").scored == 6


def test_a_run_of_format_1_gets_back_the_manifest_that_it_lost(old):
    tables = [old.sql(f"FROM {table} ORDER BY ALL") for table in ("episodes", "calls", "steps", "said")]
    fields = read_manifest(old.out).fields
    (old.out / "manifest.json").unlink()
    repair(old)
    assert [old.sql(f"FROM {table} ORDER BY ALL") for table in ("episodes", "calls", "steps", "said")] == tables
    assert read_manifest(old.out).fields == fields
