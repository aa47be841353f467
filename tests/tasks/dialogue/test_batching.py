import asyncio
import threading

import pytest

from episweep.tasks.dialogue.planners.trained import Batcher


def test_waiting_episodes_share_batches_that_run_off_the_event_loop():
    batches = []

    def choose(histories, seeds):
        batches.append((len(histories), threading.current_thread()))
        return list(seeds)

    async def ask():
        batcher = Batcher(choose)
        return await asyncio.gather(*(batcher.choose(["Hello"], seed) for seed in range(40)))

    assert asyncio.run(ask()) == list(range(40))
    assert [size for size, _ in batches] == [16, 16, 8]
    assert threading.current_thread() not in {thread for _, thread in batches}


def test_a_failed_batch_fails_its_own_episodes_and_no_later_one():
    async def ask():
        batcher = Batcher(lambda histories, seeds: [1 / seed for seed in seeds])
        with pytest.raises(ZeroDivisionError):
            await batcher.choose(["Hello"], 0)
        return await batcher.choose(["Hello"], 2)

    assert asyncio.run(ask()) == 0.5
