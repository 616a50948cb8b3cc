"""The chunked loss, against each family's own."""

import pytest
import torch
import torch.nn.functional as F

import fewkeys
from fewkeys.training.loss import summed_losses
from fewkeys.utils import losses
from tests.contract.test_cost import Results
from tests.data.conftest import own_cache  # noqa: F401
from tests.data.words import word_tokenizer, words
from tests.stock.families import TOKENS, assert_close, tiny_model
from tests.training.common import gradients_of

ONE_LAYER = {"num_hidden_layers": 1}
FAMILIES = {
    "granite": {"logits_scaling": 0.3, "tie_word_embeddings": True},
    "cohere": {"logit_scale": 3.0},
    "gemma2": {"final_logit_softcapping": 0.5},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4},
    "gpt2": {},
    "phi": {},  # its output layer has a bias
    "opt": {"ffn_dim": 8, "word_embed_proj_dim": 16},  # it calls a part of its backbone
}
LABELS = TOKENS.masked_fill(TOKENS % 5 == 0, -100)
BATCH = {"input_ids": TOKENS, "position_ids": torch.arange(43).expand(2, -1), "labels": LABELS}
IS_TARGET = LABELS[:, 1:] != -100


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(losses, "_CPU_CHUNK", 97 * 20)


def assert_same_loss(model, actual, expected):
    assert_close(actual, expected)
    actual.backward()
    gradients = gradients_of(model)
    model.zero_grad()
    expected.backward()
    torch.testing.assert_close(gradients, gradients_of(model), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_its_gradients_are_the_models_own(family, small_chunks):
    model = tiny_model(family, **ONE_LAYER, **FAMILIES[family])
    loss = sum(summed_losses(model, BATCH)) / IS_TARGET.sum()
    assert_same_loss(model, loss, model(**BATCH).loss)
    own = F.cross_entropy(model(TOKENS[:1]).logits[0, :-1], TOKENS[0, 1:], reduction="none")
    assert_close(losses.token_losses(model, TOKENS[0]), own)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_teacher_and_label_smoothing_see_the_final_logits(small_chunks, is_sharded):
    model, teacher = (tiny_model(name, **ONE_LAYER, **FAMILIES[name]) for name in ("granite", "gemma2"))
    options = {"label_smoothing": 0.2, "teacher": teacher, "teacher_weight": 0.3, "is_sharded": is_sharded}
    loss, _ = summed_losses(model, BATCH, **options)
    ours, theirs = (x(TOKENS).logits[:, :-1][IS_TARGET].log_softmax(1) for x in (model, teacher))
    expected = 0.7 * F.cross_entropy(ours, LABELS[:, 1:][IS_TARGET], label_smoothing=0.2, reduction="sum")
    expected = expected + 0.3 * F.kl_div(ours, theirs.detach(), log_target=True, reduction="sum")
    assert_same_loss(model, loss / 70, expected / 70)
    assert not any(weight.grad is not None for weight in teacher.parameters())


def test_a_batch_without_targets_gives_every_weight_a_zero_gradient():
    """Or DDP would wait for them."""
    model = tiny_model("llama", **ONE_LAYER)
    sum(summed_losses(model, BATCH | {"labels": torch.full_like(LABELS, -100)})).backward()
    assert not any(weight.grad.any() for weight in model.parameters())


def test_what_the_backward_pass_keeps_does_not_grow_with_the_vocabulary(monkeypatch):
    monkeypatch.setattr(losses, "_CPU_CHUNK", 4000 * 8)
    model, kept = tiny_model("llama", **ONE_LAYER, vocab_size=4000), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        summed_losses(model, BATCH, teacher=model, teacher_weight=0.5)
    assert sum(len(x) for x in kept if x.shape[1:] == (4000,) and x.shape[0] != 32) <= 3 * 8  # one chunk's


def test_train_never_holds_a_rows_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "_CPU_CHUNK", 4000 * 32)  # as large as the output layer
    source = tiny_model("llama", **ONE_LAYER, vocab_size=4000)
    (tmp_path / "text.txt").write_text(words(3 + n % 90 for n in range(254)))
    options = {"teacher": source, "label_smoothing_factor": 0.1, "save_strategy": "no", "use_cpu": True}
    with Results() as results:
        fewkeys.train(source, tmp_path / "out", data=tmp_path / "text.txt", tokenizer=word_tokenizer(), **options)
    assert max(results.sizes) == 4000 * 32
