"""The trained planners by themselves, with tiny models."""

import math
from collections import Counter

import pytest

from episweep import ConfigError
from episweep.tasks.dialogue.cases import Example
from episweep.tasks.dialogue.domain import built_in
from episweep.tasks.dialogue.measures import Baseline
from episweep.tasks.dialogue.params import TRAINED, Training
from episweep.tasks.dialogue.planners.checkpoint import Card

pytestmark = pytest.mark.slow

STRATEGIES = built_in("tutoring").strategies
SHORT, LONG = ["Student: I do not know"], ["Teacher: How would you say the train leaves at noon", "Student: il treno"]
EXAMPLES = [Example(SHORT, "Hint"), Example(LONG, "Correction")] * 4


@pytest.fixture
def build(tiny):
    import torch

    from episweep.tasks.dialogue.planners import networks

    def build(planner, input_tokens=512):
        torch.manual_seed(0)
        return networks.pretrained(Card(planner, "tutoring", str(tiny[planner]), STRATEGIES, input_tokens))

    return build


def test_the_input_is_the_newest_whole_turns_and_an_overlong_turn_keeps_its_end(build):
    network = build("encoder", input_tokens=10)

    def seen(history):
        return network.tokenizer.decode(network.encode([history])["input_ids"][0])

    assert seen(LONG) == "<s> Student : il treno </s>"
    assert seen(LONG[:1]) == "<s> would you say the train leaves at noon </s>"


@pytest.mark.parametrize("planner", TRAINED)
def test_neither_neighbours_in_a_batch_nor_dropout_change_a_choice(build, planner):
    network = build(planner)
    actions = [network.action_for("Hint"), network.action_for("Question")]
    alone, together = network.log_probs([SHORT], actions[:1]), network.log_probs([SHORT, LONG], actions)
    assert together[0].item() == pytest.approx(alone.item(), abs=1e-4)
    for seed in (None, 7):
        assert network.choose([SHORT], [seed])[0] == network.choose([LONG, SHORT], [3, seed])[1]


@pytest.mark.parametrize("planner", ["encoder", "flan_t5_select"])
def test_labels_are_sampled_with_the_probabilities_that_training_uses(build, planner):
    network = build(planner)
    stated = network.log_probs([SHORT] * 5, [[index] for index in range(5)]).exp().tolist()
    drawn = Counter(choice.label for choice in network.choose([SHORT] * 1000, range(1000)))
    assert [drawn[label] / 1000 for label in sorted(STRATEGIES)] == pytest.approx(stated, abs=0.05)
    assert math.fsum(stated) == pytest.approx(1)


@pytest.mark.parametrize("planner", TRAINED)
@pytest.mark.parametrize("reward", [1, -1])
def test_an_update_makes_a_rewarded_action_likelier_and_a_punished_one_rarer(build, planner, reward):
    import torch

    from episweep.tasks.dialogue.training.games import Trajectory
    from episweep.tasks.dialogue.training.reinforce import update

    network = build(planner)
    action = network.choose([SHORT], [1])[0].action
    before = network.log_probs([SHORT], [action]).item()
    optimizer = torch.optim.AdamW(network.module.parameters(), 1e-4)
    loss = update(network, optimizer, [Trajectory([SHORT], [action], [reward])], Baseline(), Training())
    assert loss == pytest.approx(-before * reward)
    assert (network.log_probs([SHORT], [action]).item() - before) * reward > 0


@pytest.mark.parametrize("planner", TRAINED)
def test_fine_tuning_learns_the_labels_and_the_checkpoint_keeps_them(build, planner, tmp_path):
    from episweep.tasks.dialogue.planners import networks
    from episweep.tasks.dialogue.training.supervised import fine_tune

    settings = Training(epochs=12, batch_size=2, sft_lr=2e-2, warmup_steps=2)
    rows = list(fine_tune(build(planner), EXAMPLES * 2, EXAMPLES[:2], settings, 0, tmp_path))
    assert rows[-1]["loss"] < rows[0]["loss"]
    choices = networks.load(tmp_path / "sft").choose([SHORT, LONG], [None, None])
    assert [choice.label for choice in choices] == ["Hint", "Correction"]
    assert {file.suffix for file in (tmp_path / "sft").iterdir()} == {".json", ".safetensors"}


def test_the_checkpoint_is_the_best_epoch_on_validation_not_the_last(build, tmp_path):
    from episweep.tasks.dialogue.planners import networks
    from episweep.tasks.dialogue.training.supervised import fine_tune, score

    network = build("encoder")
    # Validation wants what the untrained planner says, so training can only make it worse.
    valid = [Example(history, network.choose([history], [None])[0].label) for history in (SHORT, LONG)]
    train = [Example(each.history, "Hint" if each.label != "Hint" else "Others") for each in valid]
    settings = Training(epochs=25, sft_lr=2e-2, warmup_steps=25)
    scores = [row["macro_f1"] for row in fine_tune(network, train, valid, settings, 0, tmp_path)]
    assert score(networks.load(tmp_path / "sft"), valid, train, 2)["macro_f1"] == max(scores) > scores[-1]


def test_fine_tuning_that_is_broken_off_ends_with_the_same_weights(build, tmp_path):
    from episweep.tasks.dialogue.training.supervised import fine_tune

    def epochs(network, name):
        (tmp_path / name).mkdir(exist_ok=True)
        settings = Training(epochs=3, batch_size=2, sft_lr=1e-2, warmup_steps=2)
        return fine_tune(network, EXAMPLES, EXAMPLES, settings, 0, tmp_path / name)

    rows = list(epochs(unbroken := build("encoder"), "unbroken"))
    next(epochs(build("encoder"), "broken"))
    assert list(epochs(resumed := build("encoder"), "broken")) == rows
    assert all(weight.equal(resumed.weights()[name]) for name, weight in unbroken.weights().items())


def test_a_model_that_cannot_be_loaded_is_named(tiny, tmp_path):
    from episweep.tasks.dialogue.planners import networks

    for planner, model in (("encoder", tmp_path), ("flan_t5_select", tiny["encoder"])):
        with pytest.raises(ConfigError, match=f"Cannot load '{model}' as the model of planner {planner}"):
            networks.pretrained(Card(planner, "tutoring", str(model), STRATEGIES, 512))
