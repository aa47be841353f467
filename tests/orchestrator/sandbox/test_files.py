"""The folder: what lasts between commands, and what the task can read and write."""

import asyncio
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep.sandbox.folder import FolderEntry, content, pack, put, relative, unpack
from support.sandboxes import run, sandbox, with_box

NAMES = st.sampled_from(["a", "b", "é", "\udcff", "x\ny"])
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)
WALKS = st.lists(NAMES | st.sampled_from(["..", ".", "", "work"]), max_size=5).map("/".join)
ENTRIES = st.builds(FolderEntry, st.integers(0, 0o177777), st.integers(), st.binary(max_size=2), st.none() | PATHS)
FOLDERS = st.dictionaries(PATHS, ENTRIES, max_size=6)


@given(FOLDERS, FOLDERS, FOLDERS)
def test_changes_turn_the_old_folder_into_the_new(old, new, both):
    assert unpack(old | both, pack(old | both, new | both)) == new | both


@given(st.dictionaries(NAMES, WALKS, max_size=4), PATHS, WALKS)
def test_a_written_file_reads_back_and_other_paths_give_it_or_nothing(links, path, other):
    folder = {name: FolderEntry(stat.S_IFLNK, 0, to.encode(errors="surrogateescape")) for name, to in links.items()}
    put(folder, relative(path), b"written", 0)
    assert content(folder, path) == content(folder, f"/work/{path}") == b"written"
    try:
        assert content(folder, other) == b"written"
    except FileNotFoundError as error:
        assert error.filename == other


@pytest.mark.sandbox
def test_contents_modes_times_links_and_deletions_last_from_one_command_to_the_next():
    listing = r"find . -mindepth 1 -printf '%p %y %m %n %T@ %l\n' | sort | cat -v; cat d/e/* hard | cksum"
    made, seen, linked = run(
        rf"""set -e; rm old; mkdir -p d/e empty; head -c 999 /dev/urandom > d/e/noise; printf x > $'d/e/\xff\n'
        ./run.sh > out; ln out hard; ln -s /etc/passwd away; ln -s d/e near; mkfifo pipe; touch -d 1999-01-01 out
        touch locked /tmp/gone; chmod 000 locked; chmod 500 d; {listing}""",
        f"{listing}; chmod 000 d .",
        "echo more >> out; cat hard; ls /tmp; stat -c %a d",
        files={"old": b"\0", "run.sh": "#!/bin/sh\necho ran"},
    )
    assert made.exit_code == 0 and made.stdout == seen.stdout and "./old" not in seen.stdout
    assert linked.stdout == "ran\nmore\n0\n"


@pytest.mark.sandbox
def test_reading_follows_links_inside_the_folder_only_and_never_waits(tmp_path):
    (secret := tmp_path / "secret").write_text("mine")

    async def script(box):
        await box.run(
            f"ln -s {secret} away; ln -s {tmp_path} there; ln -s ../..{secret} up; ln -s loop loop; mkfifo pipe;"
            r"mkdir d; printf 'ok\xff' > d/file; ln -s /work/d whole; ln -s ../d/file d/near"
        )
        for path in ("away", "there/secret", "up", "loop", "pipe", "d", "none", "d/file/x", str(secret), "../x", ""):
            with pytest.raises(FileNotFoundError):
                await box.read(path)
        return await box.read("whole/near"), await box.read_bytes("/work/d/file")

    assert with_box(script) == ("ok\ufffd", b"ok\xff")


@pytest.mark.sandbox
def test_writing_replaces_whatever_a_command_put_in_the_way():
    async def script(box):
        await box.run("echo kept > own; ln own a; ln -s own b; mkdir -p c/d; mkfifo e; ln -s /tmp f; touch g")
        for path in ("a", "b", "c", "e", "f/x", "g/x"):
            await box.write(path, f"{path}\n")
        return await box.run("cat own a b c e f/x g/x; test a -nt own")

    result = with_box(script)
    assert (result.exit_code, result.stdout.split()) == (0, ["kept", "a", "b", "c", "e", "f/x", "g/x"])


@pytest.mark.sandbox
def test_gathered_commands_reads_and_writes_take_effect_in_the_order_of_the_calls():
    async def script(box):
        return await asyncio.gather(
            box.run("sleep 0.1; echo 1 >> log"), box.read("log"), box.write("log", "2\n"), box.run("cat log")
        )

    _, read, _, last = with_box(script)
    assert (read, last.stdout) == ("1\n", "2\n")


@pytest.mark.sandbox
def test_a_write_that_does_not_fit_changes_nothing():
    async def script(box):
        with pytest.raises(OSError, match="Raise its disk_mb"):
            await box.write("a", bytes(2 << 20))
        return await box.read("a")

    assert with_box(script, {"a": "first"}, disk_mb=1) == "first"


@pytest.mark.parametrize(
    ("files", "limits", "words"),
    [
        ({"../a": ""}, {}, "not a file in the sandbox's folder"),
        ({"/etc/a": ""}, {}, "not a file in the sandbox's folder"),
        ({"a" * 256: ""}, {}, "too long"),
        ({"a": 1}, {}, "must be text or bytes"),
        ({"a": "", "a/b": ""}, {}, "both a file and a folder"),
        ({"a": bytes(2 << 20)}, {"disk_mb": 1}, "Raise its disk_mb"),
        ({}, {"memory": 1}, "no limit 'memory'. It has timeout, memory_mb"),
        ({}, {"timeout": None}, "timeout must be a number"),
        ({}, {"disk_mb": float("nan")}, "disk_mb must be a number from 0.01 to 512"),
        ({}, {"processes": 1.5}, "processes must be a whole number"),
    ],
)
def test_bad_files_and_limits_are_refused_by_name(files, limits, words):
    with pytest.raises((ValueError, TypeError, OSError), match=words):
        sandbox(files, **limits)
