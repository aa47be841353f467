"""What a training keeps on disk. Each write is atomic, so a kill at any moment leaves a state to go on from."""

import json
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from episweep import ConfigError
from episweep.tasks.dialogue.planners.live import LIVE_WEIGHTS
from episweep.tasks.dialogue.planners.networks import Network, Tensor

Row = dict[str, Any]


def publish(network: Network, folder: Path, update: int) -> None:
    """Hand these weights to every `LivePolicy`. No episode may be in play meanwhile."""
    write_tensors(folder / LIVE_WEIGHTS, network.weights(), update)


def finite(loss: float, setting: str) -> float:
    if not math.isfinite(loss):
        raise ConfigError(f"Training diverged: the loss is {loss}. Lower task.train.{setting}, and use a new `out`.")
    return loss


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any, *, durable: bool = False) -> None:
    partial = path.with_suffix(".partial")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, {"notes": json.dumps(notes)})
    if durable:
        with partial.open("rb") as file:
            os.fsync(file.fileno())
    partial.replace(path)


def save_checkpoint(network: Network, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    network.save(partial)
    # File by file, since a folder cannot replace another at once. Only weights differ between two checkpoints, and
    # a kill in between is repaired by doing the same epoch or round again.
    folder.mkdir(exist_ok=True)
    for file in partial.iterdir():
        file.replace(folder / file.name)
    partial.rmdir()


def save_state(path: Path, network: Network, optimizer: Any, notes: Mapping[str, Any]) -> None:
    tensors = {f"weights/{name}": tensor for name, tensor in network.weights().items()}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
    write_tensors(path, tensors, notes, durable=True)


def restore_state(path: Path, network: Network, optimizer: Any) -> dict[str, Any] | None:
    """Load the weights and the optimiser's moments, and return the notes; or None if there is no state yet."""
    if not path.exists():
        return None
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    with safe_open(path, "pt") as file:
        network.set_weights({name: file.get_tensor(f"weights/{name}") for name in network.weights()})
        for key in file.keys():  # noqa: SIM118 (not a mapping)
            if key.startswith("optimizer/"):
                _, index, name = key.split("/")
                moments[int(index)][name] = file.get_tensor(key).clone()
        notes: dict[str, Any] = json.loads(file.metadata()["notes"])
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    return notes
