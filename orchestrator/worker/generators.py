"""Makes the global generators of `random` and NumPy follow the episode whose code is running.

Their functions are replaced by ones that look for the episode in the context. Outside an episode they act as before.
`asyncio.as_completed` is replaced too, since it starts its coroutines in a random order.
"""

import asyncio
import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, cached_property, wraps
from hashlib import sha256
from typing import Any

from episweep.worker.waits import is_third_party


class Generators:
    """The two generators of one episode or step. Each is made when it is first used."""

    def __init__(self, seed: str) -> None:
        self._seed = seed

    @cached_property
    def python(self) -> random.Random:
        return random.Random(self._seed)

    @cached_property
    def numpy(self) -> Any:
        import numpy as np

        return np.random.RandomState(np.frombuffer(sha256(self._seed.encode()).digest(), np.uint32))


current: ContextVar[Generators | None] = ContextVar("generators", default=None)
# A module that was searched can take only replacements from then on.
_searched: dict[str, object] = {}


def install() -> None:
    """Call it again after task code is loaded, for names that it took with `from random import ...` before."""
    replacements = _replace_functions()
    for key, module in sys.modules.copy().items():
        if _searched.get(key) is module and key != "__main__":
            continue
        _searched[key] = module
        scope = getattr(module, "__dict__", {})
        is_users = scope.get("__name__") == "__main__" or not is_third_party(scope.get("__file__") or random.__file__)
        for name, value in list(scope.items()) if is_users else ():
            if id(value) in replacements:
                scope[name] = replacements[id(value)]


@cache
def _replace_functions() -> dict[int, Callable[..., Any]]:
    """Gives each replacement by the id of its original, which it keeps alive."""
    import numpy as np

    replacements = {}
    for module, kind in ((random, "python"), (np.random, "numpy")):
        for name in module.__all__:
            original = getattr(module, name)
            if not isinstance(original, type) and hasattr(getattr(Generators(""), kind), name):
                replacements[id(original)] = replacement = _following(original, module.__name__, kind, name)
                setattr(module, name, replacement)
    # A library that took `shuffle` or `choice` earlier holds a method of this object, which draws through these two.
    vars(random._inst).update(random=random.random, getrandbits=random.getrandbits)
    replacements[id(asyncio.as_completed)] = asyncio.as_completed = _starting_in_order(asyncio.as_completed)
    return replacements


def _starting_in_order(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def as_completed(fs: Any, **keywords: Any) -> Any:
        if current.get() and not asyncio.isfuture(fs):
            fs = list(map(asyncio.ensure_future, dict.fromkeys(fs)))
        return original(fs, **keywords)

    return as_completed


def _following(original: Callable[..., Any], module: str, kind: str, name: str) -> Callable[..., Any]:
    @wraps(original)
    def draw(*args: Any, **keywords: Any) -> Any:
        own = current.get()
        return (getattr(getattr(own, kind), name) if own else original)(*args, **keywords)

    draw.__module__, draw.__qualname__ = module, name  # so that it is pickled by name
    return draw
