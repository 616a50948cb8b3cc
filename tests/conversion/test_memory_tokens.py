import pytest
import torch
from datasets import Dataset

import fewkeys
from fewkeys import train
from tests.data.words import word_tokenizer, words
from tests.stock.families import TOKENS, assert_close, logits, tiny_model

QUIETEST = {"n_memory_tokens": 32, "memory_bias_init": -28.0}
LOWEST_LOGIT = -20  # that any first token has for itself in SmolLM2-135M


def test_added_memory_tokens_leave_the_logits_alone():
    source = tiny_model("llama", num_hidden_layers=2)
    model = fewkeys.convert(source, "memory_sparse", n_memory_tokens=8)
    torch.testing.assert_close(logits(model).log_softmax(2), logits(source).log_softmax(2), rtol=0, atol=0.005)
    assert_close(logits(fewkeys.convert(source, "memory_sparse", **QUIETEST)), logits(source))


@torch.no_grad()
def test_the_quietest_memory_tokens_do_not_outbid_a_first_token_that_shuns_itself():
    """It has no other key, so its source gives it all the attention, however low its logit is."""
    source = tiny_model("llama", num_hidden_layers=1, attention_bias=True)
    attention = source.model.layers[0].self_attn
    for projection, value in (attention.q_proj, 1), (attention.k_proj, LOWEST_LOGIT / attention.head_dim**0.5):
        projection.weight.zero_()
        projection.bias.fill_(value)
    heads = []
    for model in source, fewkeys.convert(source, "memory_sparse", **QUIETEST):
        with model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, x: heads.append(x[0])):
            model(TOKENS[:, :1])
    assert (heads[1] - heads[0]).norm() < 0.02 * heads[0].norm()


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("fields", "steps"), [({}, 60), ({"memory_bias_init": -28.0}, 180)], ids=["default", "quietest"]
)
def test_added_memory_tokens_learn_on_their_own(autocast, fields, steps):
    model = fewkeys.convert(tiny_model("llama", num_hidden_layers=2), "memory_sparse", n_memory_tokens=8, **fields)
    memory_tokens = [weight for name, weight in model.named_parameters() if ".memory_" in name]
    optimizer = torch.optim.AdamW(memory_tokens, lr=0.1, betas=(0.9, 0.95), eps=1e-20, weight_decay=0)
    scaler, losses = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16), []
    while len(losses) < steps and not (losses and losses[-1] < losses[0] - 0.2):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = model(TOKENS, labels=TOKENS).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.2


def trained(source, folder, bias=-12.0, **options):
    texts = Dataset.from_dict({"text": list(map(words, TOKENS.tolist()))})
    options |= {"learning_rate": 1e-6, "held_out": 0, "save_strategy": "no", "use_cpu": True, "length": 40}
    memory_tokens = {"mechanism": "memory_sparse", "fields": {"n_memory_tokens": 8, "memory_bias_init": bias}}
    return train(source, folder / "out", data=texts, tokenizer=word_tokenizer(), **memory_tokens, **options).model


@pytest.mark.parametrize(("bias", "steps"), [(-12.0, 60), (-28.0, 140)])
def test_train_wakes_them_at_a_rate_that_suits_the_other_weights(tmp_path, bias, steps):
    source = tiny_model("llama", num_hidden_layers=2)
    model = trained(source, tmp_path, bias, max_steps=steps, lr_scheduler_type="constant")
    attention, before = model.model.layers[0].self_attn, source.model.layers[0].self_attn
    assert 0 < (attention.q_proj.weight - before.q_proj.weight).abs().max() < 1e-3
    with torch.no_grad():
        with_memory_tokens = logits(model)
        for layer in model.model.layers:
            layer.self_attn.memory_bias.weight.fill_(-1000)
    assert (with_memory_tokens - logits(model)).abs().max() > 0.5


def test_adafactor_moves_them_too(tmp_path):
    model = trained(tiny_model("llama", num_hidden_layers=1), tmp_path, max_steps=3, optim="adafactor")
    assert (model.model.layers[0].self_attn.memory_bias.weight - model.config.memory_bias_init).abs().max() > 0.05
