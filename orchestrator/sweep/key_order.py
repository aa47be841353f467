"""This module finds settings that differ only in the order of a mapping's keys.

An id ignores that order, and ids cannot change. Yet a model sees it: a schema's order is the order of the answer.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from episweep.storage.plan import Cell

_SAME = "which counts as the same episode, so only"
_REMEDIES = {
    "task": "use a new `out` for each order, or add a parameter that tells them apart",
    "sampling": "use a new `out` for each order, or give each its own name under `models`",
}


def warnings(first: Cell, second: Cell, is_stored: bool) -> list[str]:
    """What to say of two cells with one id. The `first` is the one that is played, and may be one that the run has."""
    found = [*_reordered(first.params, second.params, "task", is_section=True)]
    for model in first.sampling.keys() & second.sampling.keys():
        found += _reordered(first.sampling[model], second.sampling[model], "sampling", is_section=True)
    return [
        (
            f"The run has {key} with its keys in another order, {_SAME} that order is played."
            if is_stored
            else f"The sweep gives {key} with its keys in two orders, {_SAME} the first is played."
        )
        + f" To compare them, {_REMEDIES[key.partition('.')[0]]}."
        for key in found
    ]


def _reordered(first: Any, second: Any, key: str, is_section: bool = False) -> Iterator[str]:
    """The keys of the mappings whose order differs. The order of a section's own settings reaches no model."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        if not is_section and first.keys() == second.keys() and list(first) != list(second):
            yield key
        else:
            for name in (name for name in first if name in second):
                yield from _reordered(first[name], second[name], f"{key}.{name}")
    elif isinstance(first, list) and isinstance(second, list):
        for one, other in zip(first, second, strict=False):
            yield from _reordered(one, other, key)
