"""Starts `episweep` commands and scripts as forks of a process that has already imported the package.

Imports take most of a short command's time. A fork is still a real process, with its own session, folder, environment,
signals and exit code. It differs from a fresh start in what is read on import, in the short waits of `support.waits`,
and in that it does not free its modules at exit.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import types
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

_PRELOADED = (
    *(f"episweep.cli.{name}" for name in ("play", "report", "sql", "status")),
    *(f"episweep.storage.{name}" for name in ("compact", "plan_export", "views")),
    *("dotenv", "encodings.idna", "episweep.providers.native", "numpy.random"),
)
_HASH_SEED = {"PYTHONHASHSEED": "0"}
_NUMBER = struct.Struct("i")
_LARGEST_REQUEST = 1 << 20


class Fork:
    """A running `python -m MODULE ...` or `python -c SCRIPT ...`, with as much of `subprocess.Popen` as tests use."""

    def __init__(self, arguments, cwd, env, stdout, stderr, stdin=None):
        self.args, self.returncode = arguments, None
        reader, writer = os.pipe()
        self._news = os.fdopen(reader, "rb", buffering=0)
        request = json.dumps([self.args, str(cwd), env]).encode()
        with Path(os.devnull).open("rb") as nothing:
            streams = [each if isinstance(each, int) else each.fileno() for each in (stdin or nothing, stdout, stderr)]
            socket.send_fds(_server(), [request], [*streams, writer])
        os.close(writer)
        self.pid = self._read()

    def _read(self):
        data = self._news.read(_NUMBER.size)
        assert data, "the server of forks has died"
        return _NUMBER.unpack(data)[0]

    def wait(self, timeout=None):
        if self.returncode is None:
            watch = select.poll()
            watch.register(self._news, select.POLLIN)
            if not watch.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._news:
                self.returncode = self._read()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server():
    """The socket to this test process's server, which ends when the socket closes."""
    from support.waits import SHORT_WAITS  # The server runs this file alone.

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command, env = [sys.executable, "-P", __file__], os.environ | _HASH_SEED
        process = subprocess.Popen([*command, json.dumps(SHORT_WAITS)], stdin=theirs, env=env, start_new_session=True)
    atexit.register(process.wait)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    return ours


def _serve():
    """Returns only in a fork that is to run a command, with its request and its files."""
    for name in _PRELOADED:
        import_module(name)
    for name, value in json.loads(sys.argv[1]).items():
        module, _, constant = name.rpartition(".")
        setattr(import_module(module), constant, value)
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, files, _, _ = socket.recv_fds(requests, _LARGEST_REQUEST, 4)
            if not request:
                os._exit(0)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended watchers leave no zombies
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _fork_and_watch(news=files[3])
                return json.loads(request), files[:3]
            for file in files:
                os.close(file)


def _fork_and_watch(news):
    """Returns in the new process. This one waits for it, and reports its exit code."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(BrokenPipeError):
            os.write(news, _NUMBER.pack(code))
        os._exit(0)
    os.setsid()
    os.write(news, _NUMBER.pack(os.getpid()))
    os.close(news)


def _run(request, streams):
    (option, program, *arguments), folder, environment = request
    sys.argv = [option, *arguments]
    for number, file in enumerate(streams):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment | _HASH_SEED)
    sys.modules["numpy.random"].seed()  # Else all forks would draw the same numbers.
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(program, vars(script))


def _exit_code(request, streams):
    try:
        _run(request, streams)
    except SystemExit as error:
        if not isinstance(error.code, int | None):
            raise
        return error.code or 0
    return 0


def _end(code):
    """Do all that Python does at exit but free the modules, which would be a third of a short command's time."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    _end(_exit_code(*_serve()))
