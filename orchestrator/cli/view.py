"""This module has `episweep view`, which serves a run to a browser."""

import errno
import socket
from pathlib import Path

import click
from aiohttp import web

from episweep.errors import ConfigError
from episweep.reports.schema import one_run
from episweep.terminal import say
from episweep.viewer.server import Viewer

USUAL_PORT = 7676


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--port", type=click.IntRange(0, 65535), help=f"By default {USUAL_PORT}, or any free one if that is taken."
)
def view(run: Path, port: int | None) -> None:
    """Browse a run in a web page, which follows the run while it goes on. Only this machine can open it."""
    with one_run(run):
        pass
    application = Viewer(run.expanduser().resolve()).application()
    listener = _listen(port)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    say(f"Open that address to see {run}. Press Ctrl-C to stop.")
    web.run_app(application, sock=listener, print=None, access_log=None, shutdown_timeout=1, handler_cancellation=True)


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(0)
        raise ConfigError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from error
