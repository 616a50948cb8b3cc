"""Tiny models and data, and a Trainer that keeps its first gradients."""

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from tokenizers import Tokenizer, models
from transformers import (
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import fewkeys
from tests.contract.cases import BACKBONE, CASES
from tests.contract.harness import noise, random_model, random_tokens
from tests.contract.runtimes import Runtime

# In float64 no near tie decides a top-k or a rounding. transformers still takes the loss in float32.
EXACT = Runtime("tiled", torch.float64, "cpu")
SINGLE = Runtime("tiled", torch.float32, "cpu")

MECHANISMS = {
    "nsa": CASES["nsa"],
    "memory_sparse": CASES["memory_sparse-ternary"],
    "growing_memory": CASES["growing_memory"],
    "mosrah": CASES["mosrah"].but(router_aux_loss_coef=1.0),
}
# Those with other parameters, or with parameters that only some inputs reach.
VARIANTS = MECHANISMS | {
    "nsa-mass": CASES["nsa-mass"].but(tie_word_embeddings=True),
    "nsa-key": CASES["nsa-key-tokens"],
    "memory_sparse-mixed": CASES["memory_sparse-per-layer"].but(ternary_projections=True),
    "mosrah-topk": CASES["mosrah-topk"].but(router_aux_loss_coef=1.0),
}
each_mechanism = pytest.mark.parametrize("case", MECHANISMS.values(), ids=MECHANISMS)
each_variant = pytest.mark.parametrize("case", VARIANTS.values(), ids=VARIANTS)

DOCUMENTS = [row[:n].tolist() for row, n in zip(random_tokens(EXACT, rows=4), (29, 18, 2, 23), strict=True)]


def model_of(case, dtype=torch.float64):
    return random_model(case, EXACT).to(dtype)


@torch.no_grad()
def adapted(case, config=None):
    """A model whose adapter has moved from its start."""
    model = model_of(case)
    model = get_peft_model(model, config or fewkeys.lora_config(model, r=2))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(0.1 * noise(name, *parameter.shape) + (0 if "lora_" in name else parameter))
    return model.eval()


def dataset(documents=DOCUMENTS):
    return Dataset.from_dict({"input_ids": documents, "labels": documents})


def tokenizer():
    vocabulary = {f"t{n}": n for n in range(BACKBONE["vocab_size"])}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "t0")), pad_token="t0", eos_token="t1"
    )


def padded(documents):
    return DataCollatorForSeq2Seq(tokenizer())(dataset(documents).to_list())


def gradients_of(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def expected_step(model, documents=DOCUMENTS):
    """The loss and gradients of one batch, taken one unpadded document at a time and with no Trainer."""
    count = sum(len(document) - 1 for document in documents)
    rows = [torch.tensor([document]) for document in documents]
    loss = sum(model.train()(row, labels=row, num_items_in_batch=count).loss for row in rows)
    loss.backward()
    gradients = gradients_of(model)
    model.zero_grad()
    return loss.item(), gradients


def assert_same_gradients(actual, expected, tolerance=1e-5):
    """Each parameter on its own scale, or a wrong gradient of a small one would pass."""
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= tolerance * gradient.norm() + 1e-9, name


def assert_same_direction(actual, expected):
    """For bfloat16, whose rounding changes some of the keys that are picked."""
    flat = [torch.cat([by_name[name].flatten().double() for name in expected]) for by_name in (actual, expected)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.9


class FirstGradients(TrainerCallback):
    values = None

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.values = self.values or gradients_of(model)


def arguments(folder, kind=TrainingArguments, **options):
    defaults = dict(
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=len(DOCUMENTS),
        max_grad_norm=0,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return kind(str(folder), **defaults | options)


def trainer_of(model, folder, collator=None, **options):
    collator = collator or DataCollatorForSeq2Seq(tokenizer())
    return Trainer(model, arguments(folder, **options), collator, dataset(), dataset())


def first_step(trainer):
    trainer.add_callback(gradients := FirstGradients())
    trainer.train()
    return logged(trainer, "loss")[0], gradients.values


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]
