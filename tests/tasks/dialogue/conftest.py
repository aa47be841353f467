import json
import re

import pytest

import episweep
from episweep.tasks.dialogue import baselines
from episweep.tasks.dialogue.cases import example_file
from episweep.tasks.dialogue.domain import BUILT_IN, built_in
from support.server import Server


@pytest.fixture
def write_cases(tmp_path):
    def write_cases(rows, name="cases.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return tmp_path / name

    return write_cases


@pytest.fixture
def listing():
    def listing(listed=150, target=100, item="lamp", **more):
        about = {"buyer_item_description": f"A {item}.", "seller_item_description": f"A {item}, secretly dented."}
        return {"item_name": item, "seller_price": listed, "buyer_price": target, **about, **more}

    return listing


@pytest.fixture
def play(tmp_path_factory):
    """Runs a sweep against a provider on loopback, whose models are named after the roles."""

    def play(replies, *settings, out=None, **server_settings):
        out = out or tmp_path_factory.mktemp("run")
        roles = "model=openai/agent", "roles.user=openai/user", "roles.critic=openai/critic", "api.rpm=1000000"
        with Server(replies=replies, **server_settings) as server:
            episweep.run(*roles, *server.overrides(), *settings, out=str(out))
            bodies = [request.body for request in server.requests()]
        return episweep.Results(episweep.connect(out), folder=out), bodies

    return play


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders with a tiny untrained RoBERTa and T5, by planner. Their vocabulary is the words of the built-in texts."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    torch.set_num_threads(1)
    torch.manual_seed(0)
    texts = [repr(baselines._NEEDS), "My move is"]
    for domain in map(built_in, BUILT_IN):
        texts += [repr(domain.strategies), domain.agent.name, domain.user.name, example_file(domain).read_text()]
    words = ["<s>", "<pad>", "</s>", "<unk>", *sorted(set(re.findall(r"\w+|[^\w\s]", " ".join(texts))))]
    size, root = len(words), tmp_path_factory.mktemp("tiny")
    roberta = transformers.RobertaConfig(
        vocab_size=size,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        initializer_range=0.1,
        max_position_embeddings=514,
    )
    t5 = transformers.T5Config(
        vocab_size=size, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, pad_token_id=1, eos_token_id=2
    )
    t5.decoder_start_token_id = 1
    for name, model, template in (
        ("roberta", transformers.RobertaModel(roberta), "<s> $A </s>"),
        ("t5", transformers.T5ForConditionalGeneration(t5), "$A </s>"),
    ):
        tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 2)])
        specials = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
        wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=512, **specials)
        wrapped.save_pretrained(root / name)
        model.save_pretrained(root / name)
    return {"encoder": root / "roberta", "flan_t5_select": root / "t5", "flan_t5_generate": root / "t5"}
