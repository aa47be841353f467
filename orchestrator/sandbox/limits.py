"""The limits of a sandbox, with their defaults."""

from dataclasses import dataclass

# A command's output and changes are stored as one value, and Parquet takes none above 2 GB.
_MOST = {
    "timeout": 86_400,
    "memory_mb": 1 << 20,
    "processes": 10_000,
    "output_mb": 64,
    "disk_mb": 512,
    "record_mb": 1024,
}
_LEAST = {"timeout": 0.001, "memory_mb": 16, "processes": 1, "output_mb": 0.001, "disk_mb": 0.01, "record_mb": 0.001}


@dataclass(frozen=True)
class SandboxLimits:
    """`record_mb` bounds the compressed changes of all commands together. The others hold for each command."""

    timeout: float = 60
    memory_mb: float = 1024
    processes: int = 128
    output_mb: float = 1
    disk_mb: float = 64
    record_mb: float = 128

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds, noun = ((int,), "whole number") if name == "processes" else ((int, float), "number")
            if type(value) not in kinds or not _LEAST[name] <= value <= _MOST[name]:
                raise ValueError(
                    f"A sandbox's {name} must be a {noun} from {_LEAST[name]:,} to {_MOST[name]:,}, not {value!r:.80}."
                )
