"""The dialogue as an Inspect AI evaluation, with all that its `eval` documents as optional turned off.

So unlike Episweep it keeps no transcripts here. Its logs go to the working folder.
"""

import os
import sys
from argparse import Namespace

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, get_model
from inspect_ai.solver import Generate, Solver, TaskState, solver
from lines import MAX_TOKENS, SYSTEMS, arguments, opening

LEANEST = {
    "display": "none",
    "ctl_server": False,
    "log_realtime": False,
    "log_samples": False,
    "log_model_api": False,
    "log_images": False,
    "log_level_transcript": "critical",
    "log_header_only": True,
    "score": False,
    "score_display": False,
}


@solver
def dialogue(turns: int) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        model, text = get_model(), state.input_text
        histories = [[ChatMessageSystem(content=system)] for system in SYSTEMS.values()]
        for turn in range(turns):
            history = histories[turn % 2]
            history.append(ChatMessageUser(content=text))
            output = await model.generate(history)
            history.append(output.message)
            text = output.completion
        return state

    return solve


def evaluate(task: Task, size: Namespace) -> None:
    [log] = eval(
        task,
        model=get_model("openai-api/bench/m", base_url=f"{size.root}/v1", api_key="none"),
        max_tokens=MAX_TOKENS,
        max_connections=size.concurrency,
        log_buffer=size.episodes,
        **LEANEST,
    )
    if log.status != "success":
        sys.exit(log.error.traceback if log.error else log.status)
    os._exit(0)  # unloading its modules is no cost of a call


if __name__ == "__main__":
    size = arguments()
    evaluate(Task([Sample(opening(seed)) for seed in range(size.episodes)], solver=dialogue(size.turns)), size)
