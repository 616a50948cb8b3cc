"""Tiny stock models with random weights, and budgets far below the length of `TOKENS`."""

import copy
import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.contract.harness import randomize

SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BUDGETS = {
    "nsa": {"compress_block_size": 2, "select_block_size": 4, "nsa_select_topk": 4, "sliding_window_size": 5},
    "memory_sparse": {"sparse_topk": 5, "recent_window_size": 3, "index_topk_freq": 2},
}
MECHANISMS = list(BUDGETS)
SLIDING = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"] * 2}
FIELDS = {
    "gemma3_text": {**SLIDING, "query_pre_attn_scalar": 20},
    "mistral": {"sliding_window": 11},
    "qwen2": {**SLIDING, "use_sliding_window": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
}
TOKENS = torch.randint(3, 97, (2, 43), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = torch.arange(43) >= torch.tensor([[7], [0]])


def tiny_config(family, **fields):
    fields = copy.deepcopy({**SIZES, **FIELDS.get(family, {}), **fields})
    if family == "gpt2":  # its layers would ignore this field, and its static cache would not
        del fields["num_key_value_heads"]
    return AutoConfig.for_model(family, **fields)


def tiny_model(family, attention="eager", **fields):
    """The weights depend on the family and fields alone."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **fields), attn_implementation=attention)
    for name, module in randomize(model).named_modules():
        if "ln_" in name:  # GPT-2's norms, which `randomize` takes for biases
            module.weight.data += 1
    return model.eval()


def sparse_model(family, mechanism, **fields):
    model = tiny_model(family, mechanism, **fields)
    model.config.fewkeys = dict(BUDGETS[mechanism])
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS, **inputs):
    return model(tokens, **inputs).logits


def generated_logits(model, **options):
    """Of four new tokens after a left-padded batch."""
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, **options}
    output = model.generate(
        TOKENS, attention_mask=LEFT_PADDED.long(), output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(output.logits)


assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def assert_differs(actual, other):
    assert (actual - other).abs().max() > 1e-2
