"""TRL's SFTTrainer, which replaces the model's forward and loss with its own."""

import pytest
import torch
from datasets import Dataset
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl import SFTConfig, SFTTrainer

import fewkeys
from tests.training.common import (
    DOCUMENTS,
    MECHANISMS,
    arguments,
    assert_same_gradients,
    each_mechanism,
    expected_step,
    first_step,
    gradients_of,
    logged,
    model_of,
    padded,
    tokenizer,
)


def sft_trainer(model, folder, peft_config=None, **options):
    data = Dataset.from_dict({"input_ids": DOCUMENTS})
    return SFTTrainer(
        model,
        arguments(folder, SFTConfig, **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        peft_config=peft_config,
    )


@each_mechanism
@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_a_step_has_the_gradients_of_its_documents(case, packing, tmp_path):
    model = model_of(case.but(router_aux_loss_coef=0.0) if case.mechanism == "mosrah" else case)
    expected_loss, expected = expected_step(model)
    loss, gradients = first_step(sft_trainer(model, tmp_path, packing=packing, max_length=48))
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_same_gradients(gradients, expected)


@each_mechanism
def test_lora_learns_in_bfloat16(case, tmp_path):
    model = model_of(case, torch.float32)
    trainer = sft_trainer(model, tmp_path, fewkeys.lora_config(model), bf16=True, max_steps=3)
    fewkeys.log_routing(trainer)
    trainer.train()
    assert logged(trainer, "loss")[-1] < 0.97 * logged(trainer, "loss")[0]
    assert len(logged(trainer, "router_loss")) == (3 if case.mechanism == "mosrah" else 0)


def test_the_routers_get_the_balancing_loss_that_trl_gives_experts(tmp_path):
    model, batch, logits = model_of(MECHANISMS["mosrah"].but(router_aux_loss_coef=0.5)), padded(DOCUMENTS), []
    hooks = [
        layer.self_attn.router.register_forward_hook(lambda *call: logits.append(call[2].flatten(0, 1)))
        for layer in model.model.layers
    ]
    output = model(**batch)
    balancing = load_balancing_loss_func(tuple(logits), 6, 2, batch["attention_mask"])
    (output.loss + 0.5 * (balancing - output.aux_loss)).backward()
    expected = gradients_of(model)
    model.zero_grad()
    for hook in hooks:
        hook.remove()
    trainer = sft_trainer(model, tmp_path)
    assert_same_gradients(first_step(trainer)[1], expected)
    assert logged(trainer, "aux_loss")[0] == pytest.approx(balancing.item(), rel=1e-5)
