"""The tool loop as an Inspect AI evaluation, as lean as the dialogue in `with_inspect.py`."""

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, system_message, use_tools
from inspect_ai.tool import Tool, tool
from lines import READER, arguments, page, request
from with_inspect import evaluate


@tool
def read() -> Tool:
    async def execute(number: int) -> str:
        """Read one page of the archive.

        Args:
            number: The page's number.
        """
        return page(number)

    return execute


if __name__ == "__main__":
    size = arguments()
    samples = [Sample(request(seed, size.turns)) for seed in range(size.episodes)]
    evaluate(Task(samples, solver=[system_message(READER), use_tools(read()), generate()]), size)
