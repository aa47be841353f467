import asyncio

import pytest

from episweep.worker import eager
from support.server import Server


@pytest.mark.parametrize("ending", ["at once", "later", "cancelled"])
def test_a_coroutine_runs_at_once_and_goes_on_in_a_task_if_it_waits(ending):
    seen = []

    async def write(drained):
        seen.append("began")
        try:
            await drained.wait()
        except asyncio.CancelledError:
            seen.append("cancelled")
        else:
            seen.append("ended")

    async def main():
        drained = asyncio.Event()
        if ending == "at once":
            drained.set()
        started = eager.start(asyncio.get_running_loop(), write(drained))
        assert seen[0] == "began" and started.done() == (ending == "at once")
        started.cancel() if ending == "cancelled" else drained.set()
        await started

    asyncio.run(main())
    assert seen == ["began", "cancelled" if ending == "cancelled" else "ended"]


def test_a_body_larger_than_the_sockets_buffer_arrives_whole(lab):
    own = lab.task("""
        @task
        async def long(params, episode):
            await episode.agent("a").reply("word " * 2_000_000)
    """)
    with Server() as server:
        assert lab.run(own, "model=openai/m", *server.overrides()).scored == 1
    assert lab.one("SELECT input_tokens FROM calls") >= 2_000_000
