"""MoSRAH's router loss and head load in Trainer's logs."""

import inspect
import subprocess
import sys

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback

import fewkeys
from tests.training.common import (
    DOCUMENTS,
    MECHANISMS,
    VARIANTS,
    arguments,
    dataset,
    model_of,
    padded,
    tokenizer,
    trainer_of,
)

CASE = VARIANTS["mosrah-topk"]


@torch.no_grad()
def expected_log(model, documents, prefix=""):
    batch = padded(documents)
    output = model(batch["input_ids"], batch["attention_mask"])
    shares = output.head_load / output.head_load.double().mean(1, keepdim=True)
    values = {"router_loss": output.aux_loss, "head_load_max": shares.max(), "head_load_min": shares.min()}
    return pytest.approx({prefix + name: value.item() for name, value in values.items()}, rel=1e-5)


def routing_in(log):
    return {name: value for name, value in log.items() if "router" in name or "head_load" in name}


class Reporter(TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


@pytest.mark.parametrize("name", ["mosrah", "mosrah-topk"])
def test_reporters_and_history_get_training_and_evaluation_apart(name, tmp_path):
    model = model_of(VARIANTS[name])
    # Two steps of two batches cover the documents once, with an evaluation between them.
    options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=2, logging_steps=2)
    trainer = trainer_of(model, tmp_path, learning_rate=0, eval_strategy="steps", eval_steps=1, **options)
    trainer.eval_dataset = dataset(DOCUMENTS[:2])
    trainer.add_callback(reporter := Reporter())
    fewkeys.log_routing(trainer)
    fewkeys.log_routing(trainer)
    trainer.train()
    training, evaluation = expected_log(model, DOCUMENTS), expected_log(model, DOCUMENTS[:2], "eval_")
    for logs in (reporter.logs, trainer.state.log_history):
        assert [routing_in(log) for log in logs] == [evaluation, training, evaluation, {}]


def test_an_evaluation_counts_only_its_own_batches(tmp_path):
    model = model_of(CASE)
    trainer = trainer_of(model, tmp_path)
    fewkeys.log_routing(trainer)
    trainer.predict(dataset())
    model.generate(torch.tensor(DOCUMENTS[3:]), max_new_tokens=2)
    metrics = trainer.evaluate(dataset(DOCUMENTS[:1]), metric_key_prefix="held_out")
    assert routing_in(metrics) == expected_log(model, DOCUMENTS[:1], "held_out_")


def test_a_model_from_model_init_is_watched(tmp_path):
    collator = DataCollatorForSeq2Seq(tokenizer())
    trainer = Trainer(None, arguments(tmp_path), collator, dataset(), model_init=lambda: model_of(CASE))
    fewkeys.log_routing(trainer)
    trainer.train()
    assert routing_in(trainer.state.log_history[0]) == expected_log(model_of(CASE), DOCUMENTS)


def test_a_model_without_a_router_logs_as_before(tmp_path):
    trainer = trainer_of(model_of(MECHANISMS["nsa"]), tmp_path)
    fewkeys.log_routing(trainer)
    trainer.train()
    assert [routing_in(log) for log in trainer.state.log_history] == [{}, {}]


@pytest.mark.parametrize("name", ["lora_config", "log_routing"])
def test_a_signature_that_names_a_lazy_import_can_be_read(name):
    assert inspect.signature(getattr(fewkeys, name)).parameters


def test_importing_the_package_loads_no_trainer():
    check = "import sys, fewkeys; assert not {'transformers.trainer', 'peft', 'trl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
