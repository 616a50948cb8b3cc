"""transformers' sequence and token classification heads on our backbone."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification
from trl import RewardConfig, RewardTrainer

import fewkeys
from tests.contract.cases import CLASSES
from tests.contract.harness import randomize
from tests.hub.models import TOKENS, code_block, contents, tiny
from tests.training.common import DOCUMENTS, arguments, first_step, tokenizer

every_mechanism = pytest.mark.parametrize("name", CLASSES)
TASKS = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
}
LIVE = torch.arange(TOKENS.shape[1]) < torch.tensor([[20], [99]])
PADDED = TOKENS.clamp(min=1) * LIVE


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Language models, by mechanism."""
    folder = tmp_path_factory.mktemp("language models")
    for name in CLASSES:
        for part in tiny(name), tokenizer():
            part.save_pretrained(folder / name)
    return folder


@every_mechanism
def test_a_new_head_scores_the_language_models_states(name, saved):
    sequence, token = (
        auto_class.from_pretrained(saved / name, num_labels=3, pad_token_id=0)
        for auto_class in (AutoModelForSequenceClassification, AutoModelForTokenClassification)
    )
    alone = tiny(name).model(PADDED[:1, :20]).last_hidden_state[0]
    assert 0.01 < sequence.score.weight.std() < 0.03
    output = sequence(PADDED, attention_mask=LIVE, labels=(labels := torch.tensor([2, 0])))
    torch.testing.assert_close(output.logits[0], sequence.score(alone[-1]))
    torch.testing.assert_close(output.loss, F.cross_entropy(output.logits, labels))
    output = token(PADDED, attention_mask=LIVE, labels=(labels := (PADDED % 3).where(LIVE, -100)))
    torch.testing.assert_close(output.logits[0, :20], token.score(alone))
    torch.testing.assert_close(output.loss, F.cross_entropy(output.logits.mT, labels))


def test_only_the_head_may_be_missing(saved, tmp_path):
    with pytest.raises(OSError, match=r"lacks .* weights, such as model\.layers\.2"):
        AutoModelForSequenceClassification.from_pretrained(saved / "nsa", num_hidden_layers=3)
    AutoModelForSequenceClassification.from_pretrained(saved / "nsa").save_pretrained(tmp_path)
    with pytest.raises(OSError, match="lm_head"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(("name", "auto_class"), list(zip(["memory_sparse", "mosrah"], TASKS, strict=True)))
def test_a_classifier_travels_with_its_code(name, auto_class, saved, bare, tmp_path):
    model = randomize(getattr(transformers, auto_class).from_pretrained(saved / name, num_labels=3, pad_token_id=0))
    model.save_pretrained(first := tmp_path / "first")
    card = (first / "README.md").read_text()
    assert f"pipeline_tag: {TASKS[auto_class]}" in card
    code = """
        import contextlib, transformers
        with contextlib.chdir(first): exec(snippet)
        model.save_pretrained(again)
        result = [model(torch.tensor(tokens)).logits.tolist()]
        for other in auto_classes:
            result.append(type(getattr(transformers, other).from_pretrained(source, trust_remote_code=True)).__name__)
    """
    places = {"first": first, "again": tmp_path / "again", "source": saved / name}
    logits, *names = bare.run(
        code, snippet=code_block(card, "python"), tokens=PADDED.tolist(), auto_classes=[*TASKS], **places
    )
    torch.testing.assert_close(torch.tensor(logits), model(PADDED).logits)
    assert contents(tmp_path / "again") == contents(first)
    assert [x.removeprefix(type(model.config).__name__[:-6]) for x in names] == [
        x.removeprefix("AutoModel") for x in TASKS
    ]


@every_mechanism
def test_reward_trainer_takes_a_step(name, saved, tmp_path):
    chosen, rejected = ([[max(token, 1) for token in x] for x in pair] for pair in (DOCUMENTS[:2], DOCUMENTS[2:]))
    data = Dataset.from_dict({"chosen_ids": chosen, "rejected_ids": rejected})
    trainer = RewardTrainer(str(saved / name), arguments(tmp_path, RewardConfig), train_dataset=data)
    with torch.no_grad():
        good, bad = ([trainer.model(torch.tensor([x])).logits.item() for x in side] for side in (chosen, rejected))
    loss, gradients = first_step(trainer)
    assert loss == pytest.approx(sum(math.log1p(math.exp(y - x)) for x, y in zip(good, bad, strict=True)) / 2, rel=1e-4)
    assert gradients["score.weight"].any() and gradients["model.embed_tokens.weight"].any()


def test_an_adapter_keeps_its_head(saved, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(saved / "nsa")
    model = get_peft_model(model, fewkeys.lora_config(model, task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path)
    reloaded = AutoPeftModelForSequenceClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded(TOKENS[:1]).logits, model(TOKENS[:1]).logits)
