import pytest

from support.interrupt import EXAMPLES, check_interruptions


@pytest.mark.slow
def test_a_dialogue_keeps_its_scores_through_kills(lab):
    check_interruptions(lab, f"task={EXAMPLES}/small_talk.py", "seed=range(8)", kills=2)
