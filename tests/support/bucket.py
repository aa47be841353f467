"""A real S3 store for tests: SeaweedFS on loopback, and a proxy in front of it that can be slow, down or careless.

with seaweedfs(folder) as store, Proxy(store, delay=0.03) as proxy:
    os.environ |= proxy.variables()
"""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import obstore
from aiohttp import web
from obstore.store import S3Store
from yarl import URL

WEED = shutil.which("weed", path=f"{Path(__file__).parents[2]}/build/seaweedfs/bin:{os.environ.get('PATH', '')}")
BUCKET = "runs"
KEYS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@contextmanager
def seaweedfs(folder):
    """Gives the address of a store that has the bucket `BUCKET`."""
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS}
    options = [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    options += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-volume.minFreeSpace=0"]
    options += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
    command = [WEED, "server", "-s3", *options, *(f"-{name}={port}" for name, port in ports.items())]
    url, log = f"http://127.0.0.1:{ports['s3.port']}", folder / "weed.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=folder, env=KEYS, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 120
        while not _takes_objects(url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.1)
        yield url
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def client(url, prefix=None):
    keys = {name.removeprefix("AWS_").lower(): value for name, value in KEYS.items()}
    options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
    return S3Store(BUCKET, prefix=prefix, endpoint=url, **keys, **options)


def _takes_objects(url):
    """SeaweedFS makes a bucket when its administrator first writes to it."""
    with suppress(obstore.exceptions.BaseError, FileNotFoundError):
        return obstore.put(client(url), "ready", b"yes")
    return False


class Seen(NamedTuple):
    method: str
    path: str
    size: int  # of the answer
    status: int


class Proxy:
    """While it `is_down`, it answers 503. It can also ignore conditions, or lose the answers to some writes."""

    def __init__(self, store, delay=0.0):
        self.store, self.delay, self.seen = store, delay, []
        self.is_down = self.ignores_conditions = False
        self.loses_every = 0

    def variables(self):
        return KEYS | {"AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}

    def __enter__(self):
        listener, ready = socket.create_server(("127.0.0.1", 0)), threading.Event()
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(listener, ready)), daemon=True)
        self._thread.start()
        assert ready.wait(60)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(30)

    async def _serve(self, listener, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._forward)
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.01)).setup()
        await web.SockSite(runner, listener).start()
        async with aiohttp.ClientSession(auto_decompress=False, skip_auto_headers=["Content-Type"]) as self._session:
            ready.set()
            await self._stop.wait()
        await runner.cleanup()

    async def _forward(self, request):
        body = await request.read()
        await asyncio.sleep(self.delay)
        if self.is_down:
            return web.Response(status=503)
        url = URL(self.store + request.raw_path, encoded=True)
        async with self._session.request(request.method, url, headers=request.headers, data=body or None) as answer:
            content, status = await answer.read(), answer.status
        self.seen.append(Seen(request.method, request.path, len(content), status))
        if status == 412 and self.ignores_conditions:
            return web.Response(headers={"ETag": '"0"'})
        if request.method == "PUT" and self.loses_every and len(self.seen) % self.loses_every == 0:
            return web.Response(status=500)
        headers = {name: value for name, value in answer.headers.items() if name.lower() != "transfer-encoding"}
        return web.Response(body=content or None, status=status, headers=headers)
