"""`train`'s loss, against documents that are run one by one."""

import copy

import pytest
import torch
from datasets import Dataset
from transformers import Trainer

from fewkeys import train
from fewkeys.training.rows import split_rows
from fewkeys.utils import losses
from tests.contract.cases import BACKBONE
from tests.data.conftest import own_cache  # noqa: F401
from tests.data.words import EOS, word_tokenizer, words
from tests.stock.families import tiny_model
from tests.training.common import MECHANISMS, assert_same_gradients, gradients_of, model_of

SIZE, LENGTH = BACKBONE["vocab_size"], 24
TOKENIZER = word_tokenizer(SIZE, adds_bos=False)
# Rows of 20 + 4, 2 + 3 + 19, 24 and 7 tokens, so that every batch has another number of targets.
DOCUMENTS = [[3 + (7 * n + size) % (SIZE - 3) for n in range(size - 1)] + [EOS] for size in (20, 4, 2, 3, 19, 24, 7)]


def dataset(documents):
    return Dataset.from_dict({"text": [words(document[:-1]) for document in documents]})


def expected_loss(model, teacher, weight, documents, with_router=True, smoothing=0.0):
    total = 0
    for row in (torch.tensor([document]) for document in documents):
        output = model(row, labels=row)
        log_q, log_p = output.logits[0, :-1].log_softmax(1), teacher(row).logits[0, :-1].log_softmax(1).detach()
        text = torch.nn.functional.cross_entropy(log_q, row[0, 1:], reduction="sum", label_smoothing=smoothing)
        total += (1 - weight) * text + weight * (log_p.exp() * (log_p - log_q)).sum()
        total += with_router * model.config.router_aux_loss_coef * output.aux_loss * len(log_q)
    return total / sum(len(document) - 1 for document in documents)


@pytest.mark.parametrize(
    ("batch", "accumulation", "weight", "smoothing"), [(1, 4, 0.3, 0.1), (3, 2, 1.0, 0), (2, 2, None, 0)]
)
def test_a_step_mixes_text_teacher_and_router_whatever_the_batching(
    tmp_path, monkeypatch, batch, accumulation, weight, smoothing
):
    monkeypatch.setattr(losses, "_CPU_CHUNK", 7 * SIZE)
    model = model_of(MECHANISMS["mosrah"], torch.float32)
    reference, teacher, seen = copy.deepcopy(model), tiny_model("llama", vocab_size=SIZE), {}
    step = Trainer.training_step
    monkeypatch.setattr(Trainer, "training_step", lambda *x: (step(*x), seen.update(gradients_of(model)))[0])
    trained = train(
        model,
        tmp_path,
        data=dataset(DOCUMENTS),
        eval_data=dataset(DOCUMENTS),
        tokenizer=TOKENIZER,
        length=LENGTH,
        teacher=teacher if weight else None,
        teacher_weight=weight,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        label_smoothing_factor=smoothing,
        save_strategy="no",
        use_cpu=True,
    )
    expected_loss(reference.train(), teacher, weight or 0, DOCUMENTS, smoothing=smoothing).backward()
    assert_same_gradients(seen, gradients_of(reference), tolerance=1e-3)  # in float32
    held_out = expected_loss(reference.eval(), teacher, 0, DOCUMENTS, with_router=False)
    assert trained.loss_before == pytest.approx(held_out.item(), rel=1e-5)


def test_held_out_rows_are_spread_and_not_trained_on():
    texts = Dataset.from_dict({"text": [words(range(3, 402))]})
    rows, held_out, _ = split_rows(texts, None, word_tokenizer(402, adds_bos=False), 4, None, packs=True)
    firsts = [[int(row["input_ids"][0]) for row in part] for part in (rows, held_out)]
    assert firsts[1] == [103, 303]
    assert sorted(firsts[0] + firsts[1]) == list(range(3, 402, 4))


def test_a_fit_on_the_way_does_not_see_the_held_out_rows(tmp_path, monkeypatch):
    def convert(*_, data, **__):
        seen.extend(data)
        raise InterruptedError

    seen, tokenizer = [], word_tokenizer(402, adds_bos=False)
    monkeypatch.setattr("fewkeys.training.models.convert", convert)
    source, texts = tiny_model("llama", vocab_size=402), Dataset.from_dict({"text": [words(range(3, 402))]})
    with pytest.raises(InterruptedError):
        train(source, tmp_path, data=texts, tokenizer=tokenizer, mechanism="growing_memory", length=4, use_cpu=True)
    held_out = {*range(103, 107), *range(303, 307)}
    assert sorted(tokenizer(" ".join(seen)).input_ids) == sorted(set(range(3, 402)) - held_out)


def test_a_dataset_takes_no_split(tmp_path):
    with pytest.raises(ValueError, match="one split already"):
        train(tiny_model("llama"), tmp_path, data=dataset(DOCUMENTS), tokenizer=TOKENIZER, eval_split="test")
