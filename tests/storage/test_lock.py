import errno
import fcntl
import os
from unittest.mock import Mock

import pytest

from support.commands import command


def check_reads_but_refuses_to_write(lab, cause):
    assert "2 scored" in command("status", lab.out)
    command("report", lab.out)
    for words in (["resume", lab.out], ["rescore", lab.out]):
        output = command(*words, code=2)
        assert cause in output and "Make room" not in output


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def test_a_file_system_without_locks_can_be_read_and_says_why_it_cannot_be_written(lab, monkeypatch, number):
    lab.run(lab.talk, "model=scripted/echo", "seed=range(2)")
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(number, os.strerror(number))))
    check_reads_but_refuses_to_write(lab, "has no file locks")
    assert "has no file locks" in command("run", lab.talk, "model=scripted/echo", f"out={lab.folder}/new", code=2)


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES], ids=errno.errorcode.get)
def test_a_read_only_run_can_be_read_and_says_why_it_cannot_be_written(lab, monkeypatch, number):
    lab.run(lab.talk, "model=scripted/echo", "seed=range(2)")
    open_file = os.open

    def open_read_only(path, flags, *rest, **options):
        if flags & (os.O_RDWR | os.O_WRONLY) and str(path).startswith(str(lab.out)):
            raise OSError(number, os.strerror(number))
        return open_file(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", open_read_only)
    check_reads_but_refuses_to_write(lab, "is read-only")
