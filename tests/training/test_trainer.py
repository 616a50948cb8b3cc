"""transformers' Trainer on a `datasets` dataset."""

import pytest
import torch
from transformers import DataCollatorWithFlattening, TrainerCallback, TrainingArguments

from fewkeys.training.trainer import LanguageModelTrainer
from tests.training.common import (
    DOCUMENTS,
    MECHANISMS,
    adapted,
    assert_same_direction,
    assert_same_gradients,
    each_mechanism,
    expected_step,
    first_step,
    logged,
    model_of,
    padded,
    trainer_of,
)

ACCUMULATION = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2)
SETTINGS = {
    "padding": {},
    "accumulation": ACCUMULATION,
    "checkpointing": dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": False}),
    "reentrant": dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True}),
    "flattening": dict(collator=DataCollatorWithFlattening(), **ACCUMULATION),
    "flattening-by-lengths": dict(
        collator=DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True)
    ),
}


@each_mechanism
@pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)
def test_a_step_has_the_gradients_of_its_documents(case, options, tmp_path):
    model = model_of(case)
    expected_loss, expected = expected_step(model)
    loss, gradients = first_step(trainer_of(model, tmp_path, **options))
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_same_gradients(gradients, expected)


@each_mechanism
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "pure"])
def test_bfloat16_follows_the_exact_gradient_and_learns(case, weights, tmp_path):
    expected_loss, expected = expected_step(model_of(case))
    options = dict(bf16=True, max_steps=3, gradient_checkpointing=True, collator=DataCollatorWithFlattening())
    trainer = trainer_of(model_of(case, weights), tmp_path, **options)
    loss, gradients = first_step(trainer)
    assert loss == pytest.approx(expected_loss, rel=0.02)
    assert_same_direction(gradients, expected)
    assert logged(trainer, "loss")[-1] < 0.95 * loss


@each_mechanism
def test_evaluation_gives_the_loss_and_only_the_logits(case, tmp_path):
    model = model_of(case)
    with torch.no_grad():
        expected = model(**padded(DOCUMENTS))
    trainer = trainer_of(model, tmp_path)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    torch.testing.assert_close(torch.from_numpy(trainer.predict(trainer.eval_dataset).predictions), expected.logits)


class StopAfterTwoSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = control.should_save = state.global_step == 2


@each_mechanism
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_stopped_run_resumes_to_the_same_losses(case, lora, tmp_path):
    case = case.but(residual_dropout=0.1, tie_word_embeddings=True)
    options = dict(max_steps=5, per_device_train_batch_size=1)
    build = adapted if lora else model_of
    whole = trainer_of(build(case), tmp_path / "whole", **options)
    whole.train()
    stopped = trainer_of(build(case), tmp_path / "parts", **options)
    stopped.add_callback(StopAfterTwoSteps())
    stopped.train()
    assert len(logged(stopped, "loss")) == 2
    untrained = build(case)
    for parameter in untrained.parameters():
        if parameter.requires_grad:
            parameter.detach().zero_()
    resumed = trainer_of(untrained, tmp_path / "parts", **options)
    resumed.train(resume_from_checkpoint=True)
    assert logged(resumed, "loss") == pytest.approx(logged(whole, "loss"), rel=1e-6)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


@each_mechanism
def test_label_smoothing_predicts_the_next_token(case, tmp_path):
    model, batch = model_of(case), padded(DOCUMENTS)
    output = model(batch["input_ids"], batch["attention_mask"])
    logits, targets = output.logits[:, :-1], batch["labels"][:, 1:]
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)
    expected += output.get("aux_loss", 0)  # MoSRAH's, whose coefficient is 1 here
    loss, _ = first_step(trainer_of(model, tmp_path, label_smoothing_factor=0.1))
    assert loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(("fields", "rates"), [({}, {1e-3}), ({"memory_bias_init": -12.0}, {1e-3, 0.1})])
def test_only_added_memory_tokens_have_a_rate_of_their_own(fields, rates, tmp_path):
    model = model_of(MECHANISMS["memory_sparse"].but(**fields))
    trainer = LanguageModelTrainer(model, TrainingArguments(tmp_path, learning_rate=1e-3, use_cpu=True))
    assert {group["lr"] for group in trainer.create_optimizer().param_groups} == rates
