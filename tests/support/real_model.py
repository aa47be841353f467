"""A small real language model behind an OpenAI-compatible server."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def serve_real_model(log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    # The weights' own bfloat16 takes twice as long on a processor that lacks it.
    command.append("--dtype=float32")
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | quiet)
    try:
        deadline = time.monotonic() + 400
        while not _listens(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield [f"model={MODEL}", f"api.base_url=http://127.0.0.1:{port}/v1"]
    finally:
        server.kill()
        server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
