"""Builds any of transformers' causal LMs tiny, and checks it under our names. As a script, it lists the outcomes."""

import copy
import sys
import tempfile
import warnings
from dataclasses import fields

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

import fewkeys
from fewkeys.compat import CACHE_NAME
from tests.stock.families import BUDGETS, assert_differs

FAMILIES = sorted(name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if not name.startswith("fewkeys"))
CACHES = {"nsa": fewkeys.NSACache, "memory_sparse": fewkeys.IndexCache}
SERVED, OWN_CACHE, REFUSED, UNBUILT = "served", "served with its own cache", "refused", "not built"

DEPTH = 4
SMALL = {
    97: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim lru_width emb_dim mamba_d_ssm",
    24: "intermediate_size ffn_dim d_ff n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size dff intermediate_size_mlp expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size dense_intermediate_size block_ff_dim prefix_dense_intermediate_size",
    DEPTH: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head "
    "n_heads decoder_attention_heads encoder_attention_heads attention_heads num_heads num_experts n_routed_experts "
    "num_local_experts moe_num_experts linear_num_value_heads rotary_dim zero_expert_num altup_num_inputs",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads num_global_key_value_heads",
    8: "head_dim kv_channels kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads "
    "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size hidden_size_per_layer_input laurel_rank mamba_dt_rank",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups num_dense_layers",
    11: "sliding_window attention_window_size",
    128: "max_position_embeddings n_positions original_max_position_embeddings max_target_positions",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
MIXED = ["linear_attention", "full_attention"] * 2
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": MIXED, "position_embedding_type": "rope"},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "attention_head_dim": 16, "num_hidden_layers": 6},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
}
TOKENS = torch.randint(3, 90, (2, 37), generator=torch.Generator().manual_seed(0))
COLUMNS = torch.arange(37)
LEFT_PADDED = (torch.tensor([[5], [0]]) <= COLUMNS).long()


def shrunk(default):
    """Keywords for a tiny config of the same class."""
    declared, depth = {field.name for field in fields(default)} | vars(default).keys(), None
    small = {name: SIZES[name] for name in declared & SIZES.keys() if vars(default).get(name) or name == "head_dim"}
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = DEPTH
    for name, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            small[name] = type(value)(**shrunk(value))
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            small[name] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.get(name, 96)
        elif name in ("layer_types", "mlp_layer_types", "layers_block_type") and value and name in declared:
            kinds = list(dict.fromkeys(value))  # each kind that the family has, in turn
            small[name] = [kinds[n % len(kinds)] for n in range(depth or DEPTH)]
    if "is_decoder" in declared:
        small["is_decoder"] = True
    return small | SPECIAL.get(default.model_type, {})


def tiny(family):
    """With eager attention and weights that matter, or None if these sizes don't suit the family."""
    try:
        default = AutoConfig.for_model(family)
        config = type(default)(**shrunk(default))
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > 2e7:
                return None
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.data.normal_(std=weight.shape[1] ** -0.5)
        return model if logits(model).isfinite().all() and generate(model) is not None else None
    except Exception:
        if "-v" in sys.argv:
            raise
        return None


def loaded(source, name):
    model = AutoModelForCausalLM.from_config(
        copy.deepcopy(source.config), attn_implementation=name, dtype=torch.float32
    )
    model.load_state_dict(source.state_dict())
    return model.eval()


@torch.no_grad()
def logits(model, tokens=TOKENS, **inputs):
    return model(tokens, **inputs).logits


def generate(model, tokens=TOKENS, mask=LEFT_PADDED, **options):
    fixed = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    return model.generate(
        tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **fixed | options
    )


def is_close(actual, expected):
    actual, expected = (torch.stack(x.logits) if hasattr(x, "logits") else x for x in (actual, expected))
    return (actual - expected).abs().max() < 1e-3 * expected.abs().max().clamp(max=1)


def outcome(source, mechanism):
    """Raises AssertionError unless the model is refused, or right in every way that it is tried."""
    try:
        model = loaded(source, mechanism)
        logits(model, use_cache=False)
        cache = generate(model).get(CACHE_NAME)
    except ValueError as error:
        assert "Sparse attention cannot serve" in str(error), error
        return REFUSED
    check_equals_dense(model, source)
    model.config.fewkeys = BUDGETS[mechanism]
    if not isinstance(cache, CACHES[mechanism]):
        return OWN_CACHE
    check_cache(model, source, CACHES[mechanism])
    return SERVED


def check_equals_dense(model, source):
    """While the budget covers the input. Eager and SDPA differ at padding, which recurrent layers may pass on."""
    references = [source, loaded(source, "sdpa")] if source._supports_sdpa else [source]
    mask = torch.stack([(COLUMNS >= 5) & (COLUMNS < 33), (COLUMNS < 9) | (COLUMNS >= 13)])
    positions = torch.cat([torch.arange(14), torch.arange(23)])[None]
    separate = torch.cat([logits(source, part) for part in TOKENS.split([14, 23], 1)], 1)
    for use_cache in (False, True):
        assert is_close(logits(model, use_cache=use_cache), logits(source)), "plain"
        ours, *theirs = (logits(x, attention_mask=mask.long(), use_cache=use_cache)[mask] for x in (model, *references))
        assert any(is_close(ours, x) for x in theirs), "padded"
        ours, theirs = (logits(x, position_ids=positions, use_cache=use_cache) for x in (model, source))
        assert is_close(ours, separate) or is_close(ours, theirs), "packed"
    assert any(is_close(generate(model), generate(x)) for x in references), "generate"


def check_cache(model, source, cache_class):
    """Under a budget far below the length."""
    expected = generate(model)
    if not all(expected[CACHE_NAME].config.dense_windows):
        assert_differs(1e2 * torch.stack(expected.logits), 1e2 * torch.stack(generate(source).logits))
    if is_close(generate(source), generate(source, use_cache=False)):
        assert is_close(expected, generate(model, use_cache=False)), "without a cache"
    assert is_close(generate(model, cache_implementation="static"), expected), "static"
    dense = generate(model, dense_prompt=True).logits[0]
    assert is_close(dense, generate(source).logits[0]) or source._is_stateful, "dense_prompt"
    cache, edited = cache_class(model.config), TOKENS.where(COLUMNS != 30, 5)
    generate(model, TOKENS[:, :25], LEFT_PADDED[:, :25], max_new_tokens=1, min_new_tokens=1, **{CACHE_NAME: cache})
    assert is_close(generate(model, edited, **{CACHE_NAME: cache}), generate(model, edited)), "continued"
    with tempfile.TemporaryDirectory() as folder:
        cache.save(f"{folder}/cache")
        cache = cache_class.load(f"{folder}/cache", model)
        assert is_close(generate(model, **{CACHE_NAME: cache}), expected), "loaded, after an edit"
    assert is_close(generate(model, num_beams=2, **{CACHE_NAME: cache}), generate(model, num_beams=2)), "beams"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.set_verbosity_error()
    for family in [name for name in sys.argv[1:] if name != "-v"] or FAMILIES:
        try:
            source = tiny(family)
            print(family, *({outcome(source, name) for name in CACHES} if source else [UNBUILT]), sep=": ", flush=True)
        except Exception as error:
            import traceback

            frame = traceback.extract_tb(error.__traceback__)[-1]
            print(
                family, "FAILED", repr(error)[:200], frame.filename.split("/")[-1], frame.lineno, sep=": ", flush=True
            )
