"""Training, and the libraries that load a model again, on conversions that keep their own architecture."""

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, get_peft_model
from transformers import Trainer, TrainerState
from trl import DPOConfig, DPOTrainer

import fewkeys
from tests.conversion.sources import FAMILIES, converted, load, quick, source_of
from tests.data.conftest import own_cache  # noqa: F401
from tests.data.words import EOS, word_tokenizer, words
from tests.stock.families import BUDGETS, assert_close, assert_differs, tiny_model
from tests.stock.sweep import TOKENS, logits
from tests.training.common import arguments, tokenizer

DOCUMENTS = [[*row[:n], EOS] for row, n in zip(TOKENS.tolist() * 2, (27, 3, 20, 10), strict=True)]  # two rows of 32
TEXTS = Dataset.from_dict({"text": [words(document[:-1]) for document in DOCUMENTS]})
# With more tokens than the models, as Gemma 3's has.
USUAL = {"data": TEXTS, "eval_data": TEXTS, "tokenizer": word_tokenizer(99, adds_bos=False), "length": 32}
USUAL |= {"use_cpu": True, "max_steps": 1, "save_strategy": "no"}


def log_probabilities(model):
    """Of each document on its own."""
    return torch.cat([logits(model, torch.tensor([document]))[0, :-1] for document in DOCUMENTS]).log_softmax(1)


@pytest.mark.parametrize(("family", "teacher"), quick(FAMILIES[3:] + FAMILIES[:3], "qwen3_moe", "lfm2"))
def test_documents_stay_apart_for_student_and_teacher(family, teacher, tmp_path):
    source_of(family).save_pretrained(tmp_path / "source")
    options = {"fields": BUDGETS["nsa"], "teacher": source_of(teacher), "teacher_weight": 1.0, "learning_rate": 1e-2}
    trained = fewkeys.train(tmp_path / "source", tmp_path / "out", **options, **USUAL)
    ours, theirs = log_probabilities(converted(family)), log_probabilities(source_of(teacher))
    targets = torch.tensor([token for document in DOCUMENTS for token in document[1:]])
    assert trained.loss_before == pytest.approx(float(F.nll_loss(ours, targets)), rel=1e-4)
    assert first_loss(tmp_path / "out") == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(1).mean()), 1e-3)
    assert_close(logits(load(tmp_path / "out", family)), logits(trained.model))
    assert_differs(logits(trained.model), logits(converted(family)))


def first_loss(folder):
    return next(
        x["loss"] for x in TrainerState.load_from_json(folder / "trainer_state.json").log_history if "loss" in x
    )


def test_a_model_that_was_loaded_by_name_is_trained_with_that_mechanism(tmp_path):
    model = fewkeys.train(tiny_model("llama", "memory_sparse", num_hidden_layers=1), tmp_path, **USUAL).model
    assert model.config.mechanism == "memory_sparse"


def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    with pytest.raises(ValueError, match="it gives 98"):
        fewkeys.train(source_of("olmo2"), tmp_path, **USUAL | {"eval_data": Dataset.from_dict({"text": ["w5 w98"]})})


def test_experts_resume_and_the_best_checkpoint_is_loaded_whole(tmp_path, monkeypatch):
    def stop_at_the_third(trainer, *args):
        if trainer.state.global_step == 2:
            raise InterruptedError
        return step(trainer, *args)

    def train(output, **more):
        options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
        options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        return fewkeys.train(tmp_path / "source", tmp_path / output, **USUAL | options | more).model

    converted("qwen3_moe").save_pretrained(tmp_path / "source")
    assert torch.equal(logits(train("whole")), logits(load(tmp_path / "whole" / "checkpoint-1")))
    step = Trainer.training_step
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Trainer, "training_step", stop_at_the_third)
        train("broken")
    train("broken", resume_from_checkpoint=True)
    assert torch.equal(*(logits(load(tmp_path / run / "checkpoint-3")) for run in ("whole", "broken")))


def changed(model):
    for weight in model.parameters():
        weight.data *= 1.2
    return model


def fresh(family, folder):
    source_of(family).save_pretrained(folder)
    return fewkeys.convert(folder, "nsa", **BUDGETS["nsa"])


def from_a_changed_source(family, folder):
    source_of(family).save_pretrained(folder)
    return fewkeys.convert(changed(load(folder, family)), "nsa", **BUDGETS["nsa"])


def loaded(family, folder):
    converted(family).save_pretrained(folder)
    return load(folder, family)


def changed_since_loading(family, folder):
    return changed(loaded(family, folder))


CASES = [
    ("gemma3_text", fresh),
    ("qwen3_moe", from_a_changed_source),
    ("phi3", loaded),
    ("lfm2", changed_since_loading),
]


@pytest.mark.parametrize(("family", "make"), CASES)
def test_an_adapter_reopens_on_the_model_that_it_was_trained_on(family, make, tmp_path):
    model = make(family, tmp_path / "model")
    model = get_peft_model(model, fewkeys.lora_config(model, r=2, init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))
    assert (tmp_path / "adapter" / "_base_model").exists() == (make is not loaded)


@pytest.mark.parametrize(("family", "make"), [*CASES, ("llava", fresh)])
def test_dpos_reference_is_the_model_itself(family, make, tmp_path):
    model = make(family, tmp_path / "model")
    pairs = Dataset.from_dict({"prompt": ["t2"] * 4, "chosen": [""] * 4, "rejected": [""] * 4})
    trainer = DPOTrainer(model, args=arguments(tmp_path, DPOConfig), train_dataset=pairs, processing_class=tokenizer())
    assert_close(logits(trainer.ref_model.eval()), logits(model.eval()))
