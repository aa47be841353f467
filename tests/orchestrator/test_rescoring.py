import subprocess
import sys

import pytest

from episweep import ConfigError
from support.commands import command
from support.interviews import OTHER_LAST_PROMPT, VERSION_2, write

FREE = ("model=scripted/echo", "seed=range(3)")
OTHER_SCORE = ('"letters": len(answer)', '"letters": "many", "extra": 1')
OTHER_ROWS = ('text=answer, sizes=[len(answer), 1], more={"seed": episode.seed}', "text=7")
NOW_FAILS = ("    return {", "    if episode.seed == 1:\n        raise episweep.Unscorable('Odd.')\n    return {")


def outcomes(lab):
    episodes = "SELECT episode_id, status, error, metrics.letters, metrics.mood, calls, ended_at FROM episodes"
    rows = "SELECT episode_id, text, sizes, more FROM last_words"
    return lab.sql(f"{episodes} ORDER BY ALL"), lab.sql(f"{rows} ORDER BY ALL")


def test_each_rescore_can_be_undone_in_turn(lab):
    lab.run(write(lab), *FREE)
    first = outcomes(lab)
    write(lab, OTHER_ROWS)
    assert "changed in 3 episodes" in command("rescore", lab.out)
    second = outcomes(lab)
    write(lab, OTHER_ROWS, OTHER_SCORE, NOW_FAILS)
    command("rescore", lab.out)
    assert "have changed" not in command("rescore", lab.out) and first != second != outcomes(lab)
    assert lab.one(f"SELECT sum(metrics.letters) FROM '{lab.out}/replaced-scores/0002/episodes.parquet'") == 42

    assert "3 episodes" in command("rescore", lab.out, "--undo") and outcomes(lab) == second
    command("rescore", lab.out, "--undo")
    assert outcomes(lab) == first and lab.one("SELECT count(metrics.extra) FROM episodes") == 0
    assert "nothing to undo" in command("rescore", lab.out, "--undo", code=2)
    command("verify", lab.out)


def test_after_an_undo_the_run_is_that_of_the_earlier_code_again(lab):
    lab.run(write(lab), *FREE)
    write(lab, OTHER_SCORE)
    command("rescore", lab.out)
    command("rescore", lab.out, "--undo")
    with pytest.raises(ConfigError, match="3 would get other scores"):
        lab.resume()
    write(lab)
    assert lab.resume().scored == 3


def test_an_undo_leaves_later_episodes_alone_and_the_report_says_that_the_cell_is_mixed(lab):
    lab.run(task := write(lab), *FREE)
    write(lab, ('"letters": len(answer)', '"letters": 0'))
    command("rescore", lab.out)
    lab.run(task, "model=scripted/echo", "seed=3")
    command("rescore", lab.out, "--undo")
    assert lab.sql("SELECT metrics.letters FROM episodes ORDER BY seed") == [(14,), (14,), (14,), (0,)]
    assert "mixes two states" in " ".join(command("report", lab.out).split())


@pytest.mark.parametrize(
    ("edits", "code", "words"),
    [
        ([], 0, "Its scores are the same"),
        ([OTHER_SCORE], 0, "The metric 'letters' was 14.0, and is now 'many'"),
        ([OTHER_LAST_PROMPT], 1, "9 of its 10 recorded replies"),
        ([("    return {", "    [][0]\n    return {")], 1, "IndexError"),
    ],
)
def test_a_dry_run_says_what_would_change_and_stores_nothing(lab, edits, code, words):
    lab.run(write(lab), *FREE)
    id = lab.one("SELECT min(episode_id) FROM episodes")
    before = {path: path.read_bytes() for path in lab.out.rglob("*") if path.is_file()}
    write(lab, *edits)
    assert words in command("rescore", lab.out, "--dry-run", id, code=code)
    assert before == {path: path.read_bytes() for path in lab.out.rglob("*") if path.is_file()}


def test_breakpoint_works_in_a_dry_run(lab):
    lab.run(write(lab), "model=scripted/echo")
    write(lab, ("    return {", "    breakpoint()\n    return {"))
    words = ["-m", "episweep", "rescore", lab.out, "--dry-run", lab.one("SELECT episode_id FROM episodes")[:6]]
    done = subprocess.run([sys.executable, *words], input="p answer[::-1]\nc\n", capture_output=True, text=True)
    assert done.returncode == 0 and "?esle gnihtynA" in done.stdout and "scores are the same" in done.stdout


def test_an_earlier_version_keeps_its_own_scores(lab):
    lab.run(write(lab), *FREE)
    write(lab, VERSION_2)
    lab.resume(reuse=True)
    write(lab, VERSION_2, ('"letters": len(answer)', '"letters": 0'))
    command("rescore", lab.out)
    query = "SELECT task_version, avg(metrics.letters) FROM episodes JOIN cells USING (cell_id) GROUP BY ALL"
    assert sorted(lab.sql(query)) == [(1, 14), (2, 0)]
