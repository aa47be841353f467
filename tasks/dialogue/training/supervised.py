"""Supervised fine-tuning: predict the strategy that a person chose next."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch

from episweep.tasks.dialogue.cases import Example
from episweep.tasks.dialogue.measures import macro_f1
from episweep.tasks.dialogue.params import Training
from episweep.tasks.dialogue.planners.networks import Network
from episweep.tasks.dialogue.training.progress import Row, finite, restore_state, save_checkpoint, save_state

T = TypeVar("T")


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def fine_tune(
    network: Network, train: Sequence[Example], valid: Sequence[Example], settings: Training, seed: int, folder: Path
) -> Iterator[Row]:
    """Yield a row for each epoch, also for those done before a kill. The best by validation goes to `folder/sft`."""
    optimizer, state = _optimizer(network), folder / "sft-state.safetensors"
    rows: list[Row] = (restore_state(state, network, optimizer) or {"rows": []})["rows"]
    yield from rows
    for epoch in range(len(rows) + 1, settings.epochs + 1):
        loss = _train_epoch(network, optimizer, train, settings, seed, epoch)
        row = {"stage": "sft", "step": epoch, "loss": loss, **score(network, valid, train, settings.batch_size)}
        if all(row["macro_f1"] > earlier["macro_f1"] for earlier in rows):
            save_checkpoint(network, folder / "sft")
        rows.append(row)
        save_state(state, network, optimizer, {"rows": rows})
        yield row


def score(network: Network, examples: Sequence[Example], train: Sequence[Example], batch_size: int) -> Row:
    """The planner's F1, beside that of always answering the training split's commonest label."""
    ordered = sorted(examples, key=lambda example: sum(map(len, example.history)))
    gold = [example.label for example in ordered]
    predicted = [
        choice.label
        for batch in batches(ordered, batch_size)
        for choice in network.choose([example.history for example in batch], [None] * len(batch))
    ]
    majority = Counter(example.label for example in train).most_common(1)[0][0]
    return {
        "examples": len(gold),
        "macro_f1": macro_f1(gold, predicted),
        "accuracy": fmean(truth == guess for truth, guess in zip(gold, predicted, strict=True)),
        "majority_f1": macro_f1(gold, [majority] * len(gold)),
    }


def learning_rate(step: int, total: int, settings: Training) -> float:
    """Linear warm-up, then linear decay. Steps count from 1."""
    if step <= settings.warmup_steps:
        return settings.sft_lr * step / settings.warmup_steps
    return settings.sft_lr * (total - step + 1) / (total - settings.warmup_steps)


def _optimizer(network: Network) -> Any:
    # Biases and LayerNorm weights are the one-dimensional parameters.
    parameters = list(network.module.parameters())
    groups = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": 0.01},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, eps=1e-8, fused=True)


def _train_epoch(
    network: Network, optimizer: Any, train: Sequence[Example], settings: Training, seed: int, epoch: int
) -> float:
    # Seeded by epoch, so that a resumed training takes the same steps as an unbroken one.
    stream = random.Random(f"{seed}/epoch/{epoch}")
    torch.manual_seed(stream.getrandbits(63))
    per_epoch, total = math.ceil(len(train) / settings.batch_size), 0.0
    network.module.train()
    for step, batch in enumerate(batches(stream.sample(train, len(train)), settings.batch_size), 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate((epoch - 1) * per_epoch + step, settings.epochs * per_epoch, settings)
        with network.precision(settings.bf16):
            actions = [network.action_for(example.label) for example in batch]
            loss = -network.log_probs([example.history for example in batch], actions).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total += finite(loss.item(), "sft_lr") * len(batch)
    network.module.eval()
    return total / len(train)
