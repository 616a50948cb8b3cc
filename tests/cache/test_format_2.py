"""A cache that was saved in format 2 always opens. Never write the files in format_2/ again.

Each model read the first 13 columns of `TOKENS` in a forward, and then `generate` read the other five.
"""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.cache.test_format_1 import BACKBONE, FIELDS, SAVED, TOKENS, assert_reads, exact_model, with_exact_weights

STOCK = {
    "qwen2-nsa": (
        dict(use_sliding_window=True, sliding_window=4, layer_types=["sliding_attention", "full_attention"]),
        FIELDS["nsa"],
    ),
    "llama-memory_sparse": ({}, dict(sparse_topk=3, recent_window_size=2, index_topk_freq=2)),
}


def model_of(kind):
    if kind in FIELDS:
        return exact_model(kind)
    (family, mechanism), (fields, budget) = kind.split("-"), STOCK[kind]
    config = AutoConfig.for_model(family, **BACKBONE, **fields, num_key_value_heads=1)
    config.fewkeys = dict(budget)
    return with_exact_weights(AutoModelForCausalLM.from_config(config, attn_implementation=mechanism))


@pytest.mark.parametrize("kind", [*FIELDS, *STOCK])
def test_a_stored_cache_knows_its_tokens_its_snapshots_and_its_model(kind):
    model, path = model_of(kind), Path(__file__).with_name("format_2") / f"{kind}.safetensors"
    for column, n_read in [(17, 1), (SAVED, 18 - SAVED), (0, 18)]:
        tokens = torch.cat([TOKENS[:, :column], (TOKENS[:, column:] + 1) % 17], 1)
        assert_reads(model, model.cache_class.load(path, model), tokens, n_read)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    with pytest.raises(ValueError, match=r"up_proj\.weight differs"):
        model.cache_class.load(path, model)
