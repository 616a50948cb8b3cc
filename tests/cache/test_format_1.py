"""A cache that was saved in format 1 always opens. Never write the files in format_1/ again."""

import zlib
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.contract.cases import CLASSES
from tests.contract.harness import cached_logits, logits_of
from tests.generation.support import generate, recorded_lengths, refused

BACKBONE = dict(
    vocab_size=17, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, head_dim=4
)
FIELDS = {
    "nsa": dict(compress_block_size=2, select_block_size=2, nsa_select_topk=4, sliding_window_size=3),
    "memory_sparse": dict(n_memory_tokens=2, sparse_topk=3, local_window_size=4, ternary_projections=False),
    "growing_memory": dict(kv_share_group=1, sliding_window=[4, None], n_sink=1),
    "mosrah": dict(num_mosrah_heads=4, num_selected_heads=2, window_size=4, n_sink=1),
}
DEFAULTS_THEN = {
    "nsa": dict(gate="sigmoid"),
    "memory_sparse": dict(memory_bias_init=0.0),
    "growing_memory": dict(normalize_kv_input=False),
    "mosrah": dict(routing="balanced", num_global_heads=0),
}
TOKENS = (torch.arange(36).view(2, 18) ** 2 // 3) % 17
MASK = (torch.arange(18) >= torch.tensor([[0], [3]])).long()
SAVED = 13  # columns


def exact_model(mechanism):
    config = CLASSES[mechanism][0](**BACKBONE, **FIELDS[mechanism], qk_norm=False, **DEFAULTS_THEN[mechanism])
    return with_exact_weights(AutoModelForCausalLM.from_config(config))


def stored_cache(mechanism, model):
    return model.cache_class.load(Path(__file__).with_name("format_1") / f"{mechanism}.safetensors", model)


@torch.no_grad()
def with_exact_weights(model):
    """They come from integers, so they have the same bits on every machine."""
    for name, weight in model.named_parameters():
        values = [zlib.crc32(f"{n**3} {name}".encode()) % 251 - 125 for n in range(weight.numel())]
        weight.copy_(torch.tensor(values).view_as(weight) / 128)
    return model.eval()


@pytest.mark.parametrize("mechanism", FIELDS)
def test_a_stored_cache_continues_like_one_pass(mechanism):
    model = exact_model(mechanism)
    cache = stored_cache(mechanism, model)
    logits = cached_logits(model, TOKENS, cache, [SAVED, SAVED + 1, 18], MASK)
    torch.testing.assert_close(logits, logits_of(model, TOKENS, attention_mask=MASK)[:, SAVED:])


def assert_reads(model, cache, tokens, n_tokens):
    with recorded_lengths(model) as lengths:
        output = generate(model, tokens, MASK, cache=cache, max_new_tokens=1)
    assert sum(lengths) == n_tokens
    positions = (MASK.cumsum(1) - 1).clamp(min=0)
    expected = logits_of(model, tokens, attention_mask=MASK, position_ids=positions)[:, -1]
    torch.testing.assert_close(output.logits[0], expected)


@pytest.mark.parametrize("mechanism", FIELDS)
def test_it_holds_no_tokens_and_serves_several_questions(mechanism, tmp_path):
    model, other = exact_model(mechanism), torch.cat([TOKENS[:, :SAVED], (TOKENS[:, SAVED:] + 1) % 17], 1)
    cache = stored_cache(mechanism, model)
    with refused(cache, "has seen 13 tokens, but the prompt has only 5"):
        generate(model, TOKENS[:, SAVED:], MASK[:, SAVED:], cache=cache)
    assert_reads(model, cache, TOKENS, 18 - SAVED)
    assert_reads(model, cache, other, 18 - SAVED)
    cache.save(tmp_path / "cache")
    assert_reads(model, model.cache_class.load(tmp_path / "cache", model), TOKENS, 18 - SAVED)


@pytest.mark.parametrize("mechanism", FIELDS)
def test_other_weights_are_refused(mechanism):
    model = exact_model(mechanism)
    model.model.layers[0].mlp.up_proj.weight.data[0] += 1
    with pytest.raises(ValueError, match=r"up_proj\.weight differs"):
        stored_cache(mechanism, model)
