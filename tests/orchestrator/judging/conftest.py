import pytest

# The guest says "deal" unless the seed is a multiple of 3, or `task.eager` is off and the seed is even.
HAGGLE = """
@dataclass(frozen=True)
class Params:
    eager: bool = True

@task
async def haggle(params: Params, episode: Episode):
    deal = episode.seed % 3 > 0 and (params.eager or episode.seed % 2 == 1)
    offer = await episode.agent("host", system="Host.").reply(f"Offer {episode.seed}.")
    await episode.agent("guest").reply(f"{offer} That is {'a deal' if deal else 'too much'}.")
    return {"deal": deal}
"""


@pytest.fixture
def played(lab):
    """Plays a study with a scripted model, and leaves a file of one question beside it."""
    (lab.folder / "questions.yaml").write_text("questions:\n  agreed: {ask: 'Is \"a deal\" said?', answer: yes_no}\n")
    task = lab.task(HAGGLE, "haggle.py")
    return lambda seeds=6, *settings: lab.run(task, "model=scripted/echo", f"seed=range({seeds})", *settings)
