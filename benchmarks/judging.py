"""Measures the memory that `episweep judge` needs, and how often its corrected interval holds the truth.

python benchmarks/judging.py [--episodes 1000 1000000] [--only memory coverage]
"""

import sys
from pathlib import Path

import harness
from harness import EPISWEEP

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

TASK = """
from dataclasses import dataclass
from episweep import task

@dataclass(frozen=True)
class Params:
    cell: int = 0

@task
async def chat(params: Params, episode):
    words = " ".join(f"w{episode.rng.randrange(9999)}" for _ in range(60))
    heard = await episode.agent("host", system="Host.").reply(words + " deal" * (episode.seed % 3 > 0))
    await episode.agent("guest", system="Guest.").reply(heard)
"""
QUESTIONS = """questions: {deal: {ask: 'Is "deal" said?', answer: yes_no}}"""


def memory(sizes: list[int]) -> None:
    body = []
    for size in sizes:
        with harness.scratch() as folder:
            (folder / "chat.py").write_text(TASK)
            (folder / "questions.yaml").write_text(QUESTIONS)
            sweep = [
                f"task={folder / 'chat.py'}",
                "model=scripted/echo",
                "task.cell=0,1,2,3",
                f"seed=range({size // 4})",
            ]
            played = harness.measure([*EPISWEEP, "run", *sweep, f"out={folder / 'run'}"])
            questions = [folder / "run", folder / "questions.yaml"]
            judged = harness.measure([*EPISWEEP, "judge", *questions, "model=scripted/keyword"])
            [row] = harness.rows(folder / "run", "SELECT count(value) AS answers FROM judgments")
        figures = [f"{judged.peak_mb:,.0f}", f"{played.peak_mb:,.0f}", f"{1000 * judged.cpu / size:.2f}"]
        body.append([f"{size:,}", f"{row['answers']:,}", *figures])
    harness.print_table(["Episodes", "Answers", "MB to judge", "MB to play", "ms of CPU a judgment"], body)


def coverage(trials: int) -> None:
    from support.simulated_judges import rate, rating, simulate

    kinds = {f"Rate {truth}, {size:,} episodes": rate(truth, size) for size in (150, 5000) for truth in (0.1, 0.5, 0.9)}
    kinds |= {
        "Rate 0.5, 5,000 episodes, 10% false alarms": rate(0.5, 5000, 0.1),
        "Rating, 5,000 episodes": rating(5000),
    }
    found = {name: simulate(*kind, trials) for name, kind in kinds.items()}
    body = [[name, f"{share:.1%}", f"{width:.2f}"] for name, (share, width) in found.items()]
    harness.print_table(["Question", "Coverage", "Median width"], body)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--episodes", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--trials", type=int, default=4000)
    parser.add_argument("--only", nargs="+", choices=["memory", "coverage"], default=["memory", "coverage"])
    options = parser.parse_args()
    harness.print_machine()
    if "memory" in options.only:
        memory(options.episodes)
    if "coverage" in options.only:
        coverage(options.trials)


if __name__ == "__main__":
    main()
