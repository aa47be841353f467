"""What a command can reach, and the limits that stop it. Every command here ends by itself if a limit fails."""

import asyncio
import os
import shutil
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from episweep.errors import SandboxFailed
from episweep.sandbox import slots
from support.lab import until
from support.sandboxes import Sleeper, run, sandbox, with_box

pytestmark = pytest.mark.sandbox
_UNUSED_UID = 54321


@pytest.fixture(params=["root", "ordinary user"])
def each_user(request):
    if request.param == "root" or os.getuid():
        if request.param == "root" and os.getuid():
            pytest.skip("needs root")
        yield
        return
    run("")  # Whatever is loaded on first use may lie where only root can read.
    os.setresuid(_UNUSED_UID, _UNUSED_UID, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def python(code):
    return f"python3 - <<'END'\n{code}\nEND"


def test_a_command_gives_its_output_and_exit_code():
    first, signalled = run(r"cat a/b.txt; pwd; printf 'é\xff' >&2; exit 3", "kill -TERM $$", files={"a/b.txt": "hi\n"})
    assert (first.exit_code, first.stdout, first.stderr) == (3, "hi\n/work\n", "é\ufffd")
    assert signalled.exit_code == 143


def test_a_command_sees_no_variable_file_or_process_of_the_users(tmp_path, monkeypatch, each_user):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-secret")
    hidden = [tmp_path, __file__, "/root", "/home", "/etc/shadow", "/usr/src", "/sys", "/var"]
    variables, files, processes, writable = run(
        "env; cat /proc/*/environ",
        f"ls -d {' '.join(map(str, hidden))}",
        "echo /proc/[0-9]*; id -un; grep CapEff /proc/self/status",
        "for place in / /etc /dev /run /usr /usr/bin /tmp /dev/shm /work; do test -w $place && echo $place; done",
    )
    assert "PATH=" in variables.stdout and "sk-test" not in variables.stdout
    assert files.stdout == ""
    assert processes.stdout.split() == ["/proc/1", "/proc/2", "agent", "CapEff:", "0" * 16]
    assert writable.stdout.split() == ["/tmp", "/dev/shm", "/work"]


def test_a_command_has_a_loopback_of_its_own_and_no_other_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        [result] = run(
            python(f"""
import socket
print([name for _, name in socket.if_nameindex() if not name.endswith("0") or name == "eth0"])
print(socket.socket().connect_ex({server.getsockname()}) != 0)
own = socket.create_server(("localhost", 0))
print(socket.socket().connect_ex(own.getsockname()))
""")
        )
    assert result.stdout == "['lo']\nTrue\n0\n"


def test_calls_that_namespaces_and_limits_do_not_cover_are_refused():
    [result] = run(
        python("""
import os, socket
for attempt in (lambda: os.memfd_create("x"), lambda: socket.socket(socket.AF_VSOCK)):
    try:
        attempt()
    except OSError as error:
        print(error.strerror)
""")
        + "\nipcmk -M 4096 || echo no segment; unshare --user true || echo no namespace"
    )
    assert result.stdout.splitlines() == [
        "Function not implemented",
        "Address family not supported by protocol",
        "no segment",
        "no namespace",
    ]


def test_a_command_that_signals_its_group_or_parent_ends_only_itself():
    parent, group = run("kill -INT $PPID; kill -KILL $PPID; echo on", "touch kept; kill -KILL 0")
    assert (parent.stdout, group.exit_code) == ("on\n", 137)


@pytest.mark.parametrize(("limit", "asked"), [(0.3, None), (0.3, 3600), (0.3, float("nan")), (60, 0.3)])
def test_the_time_limit_can_be_lowered_for_a_command_but_not_raised(limit, asked):
    result = with_box(lambda box: box.run("echo so far; sleep 20", timeout=asked), timeout=limit)
    assert (result.exit_code, result.stdout) == (124, "so far\n")
    assert result.stderr == "sandbox: The command timed out at its time limit of 0.3 s.\n"


def test_memory_is_limited_for_one_process_and_for_all_together(each_user):
    hold = "python3 -c 'import time; data = b\"x\" * (30 << 20); time.sleep(20)'"
    shared = "import mmap, time; m = mmap.mmap(-1, 200 << 20); [m.write(bytes(1 << 20)) for _ in range(200)]"
    one, together, mapped = run(
        python("data = b'x' * (200 << 20)"),
        f"{hold} & {hold} & {hold} & wait",
        python(f"{shared}; time.sleep(20)"),
        memory_mb=64,
    )
    assert one.exit_code == 1 and "MemoryError" in one.stderr
    for result in (together, mapped):
        assert result.exit_code == 137 and "memory limit of 64 MB" in result.stderr


def test_memory_that_forks_share_counts_once():
    forks = "import os, time; data = b'x' * (30 << 20); os.fork(); os.fork(); time.sleep(0.15)"
    assert run(python(forks), memory_mb=64)[0].exit_code == 0


def test_processes_and_threads_are_limited(each_user):
    forks = """
import os, time
for number in range(40):
    if not os.fork():
        time.sleep(20)
        os._exit(0)
    print(number)
"""
    threads = "import threading, time; [threading.Thread(target=time.sleep, args=[20]).start() for _ in range(40)]"
    forked, threaded, within, kernel = run(
        f"exec {python(forks)}",
        python(threads),
        "for i in 1 2 3 4 5 6 7; do sleep 0.1 & done; wait",
        # The supervisor looks only now and then, so the kernel must refuse by itself.
        "ulimit -u 100 || (ulimit -u 1; python3 -c 'import os; os.fork()')",
        processes=8,
    )
    for result in (forked, threaded):
        assert result.exit_code == 137 and "limit of 8 processes" in result.stderr
    assert len(forked.stdout.split()) <= 8 and within.exit_code == 0
    assert "BlockingIOError" in kernel.stderr


def test_output_is_limited(each_user):
    past, within = run("seq 1000000", "head -c 10485 /dev/zero", output_mb=0.01)
    assert (past.exit_code, len(past.stdout)) == (137, 10485) and "output limit of 0.01 MB" in past.stderr
    assert (within.exit_code, len(within.stdout)) == (0, 10485)


@pytest.mark.parametrize(
    "command",
    [
        "head -c 5M /dev/zero > big; true",
        "for i in 1 2 3 4 5; do head -c 300K /dev/zero > part$i; done; true",
        "truncate -s 5M sparse",
        "head -c 5M /dev/zero > /tmp/big; true",
        "head -c 5M /dev/zero > /dev/shm/big; true",
    ],
)
def test_disk_is_limited_and_the_sandbox_stays_usable(command, each_user):
    past, after = run(command, "ls; head -c 1020K /dev/zero > full", files={"first": "1"}, disk_mb=1)
    assert past.exit_code == 137 and past.stderr.count("disk limit of 1 MB") == 1
    assert (after.exit_code, after.stdout) == (0, "first\n")


def test_the_number_of_files_and_the_length_of_a_path_are_limited():
    many, deep, after = run("seq 21000 | xargs touch", f"mkdir -p {'d/' * 600}", "ls")
    assert many.exit_code == 137 and "limit of 20,000 files" in many.stderr
    assert deep.exit_code == 137 and "limit of 1,000 bytes" in deep.stderr and after.stdout == ""


def test_the_record_is_limited_and_a_copy_or_a_move_adds_no_content_to_it():
    noise = "head -c 60K /dev/urandom > noise"
    *within, past, after = run(noise, "cp noise copy; mv noise moved", noise, "ls", record_mb=0.1)
    assert [result.exit_code for result in within] == [0, 0]
    assert past.exit_code == 137 and "record limit of 0.1 MB" in past.stderr and "undone" in past.stderr
    assert after.stdout.split() == ["copy", "moved"]


def test_a_command_that_bash_cannot_take_fails_as_a_command():
    results = run("echo \0", "echo \ud800", "echo " + "x" * 3_000_000)
    assert [(each.exit_code, each.stderr[:18]) for each in results] == [(126, "sandbox: A command")] * 3


def test_no_process_outlives_its_command():
    sleeper = Sleeper()
    [result] = run(f"{sleeper} & setsid nohup {sleeper} & sleep 0.05; echo done")
    assert result.stdout == "done\n" and not sleeper.processes()


def test_a_cancelled_command_ends_and_changes_nothing():
    sleeper = Sleeper()

    async def script(box):
        command = asyncio.create_task(box.run(f"touch early; setsid {sleeper} & wait"))
        await sleeper.started()
        command.cancel()
        return await box.run("ls")

    assert with_box(script).stdout == ""
    until(lambda: not sleeper.processes(), 10)


def test_leaving_the_block_ends_a_command_that_still_runs():
    sleeper = Sleeper()

    async def play():
        async with sandbox() as box:
            command = asyncio.create_task(box.run(str(sleeper)))
            await sleeper.started()
        await asyncio.wait([command])
        await asyncio.to_thread(until, lambda: not sleeper.processes(), 10)
        with pytest.raises(RuntimeError, match="closed"):
            await box.run("true")

    asyncio.run(play())


def test_commands_wait_for_a_slot_without_losing_their_time(monkeypatch):
    monkeypatch.setenv(slots.VARIABLE, "1")

    async def timed():
        async with sandbox(timeout=1) as box:
            return await box.run("date +%s.%N; sleep 0.3; date +%s.%N")

    async def play():
        return await asyncio.gather(*(timed() for _ in range(5)))

    results = asyncio.run(play())
    times = [float(time) for result in sorted(results, key=lambda each: each.stdout) for time in result.stdout.split()]
    assert [result.exit_code for result in results] == [0] * 5 and times == sorted(times)


def test_slots_are_shared_with_the_machines_other_workers(monkeypatch):
    monkeypatch.setenv(slots.VARIABLE, "1")

    async def script(box):
        with await asyncio.to_thread(slots.take, 1, threading.Event()):
            command = asyncio.create_task(box.run("true"))
            await asyncio.sleep(0.3)
            assert not command.done()
        return await command

    assert with_box(script).exit_code == 0


def test_a_sandbox_killed_from_outside_is_no_result_even_if_the_task_swallows_the_error():
    sleeper = Sleeper()

    async def script(box):
        command = asyncio.create_task(box.run(str(sleeper)))
        await sleeper.started()
        sleeper.processes()[0].parent().kill()
        await asyncio.gather(command, return_exceptions=True)

    with pytest.raises(SandboxFailed, match="killed from outside"):
        with_box(script)


def test_it_refuses_where_bubblewrap_is_missing_or_may_not_run(tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "setpriv").symlink_to(shutil.which("setpriv"))
        monkeypatch.setenv("PATH", folder)
        with pytest.raises(SandboxFailed, match="apt install bubblewrap"):
            run(f"touch {marker}")
        fake = Path(folder, "bwrap")
        fake.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
        fake.chmod(0o755)
        with pytest.raises(SandboxFailed, match=r"uid map: Permission denied.*user namespaces"):
            run(f"touch {marker}")
    assert not marker.exists()
