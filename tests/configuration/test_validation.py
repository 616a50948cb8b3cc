"""A bad config raises ValueError, naming the field and what would be valid."""

import pytest

from tests.contract.cases import GROWING_MEMORY, MEMORY_SPARSE, MOSRAH, NSA, every_mechanism

POSITIVE = "at least 1|positive"
NOT_NEGATIVE = "at least 0|non-negative"
PER_LAYER = "per layer"
DYNAMIC = dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)
LONGROPE = DYNAMIC | dict(
    rope_type="longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8, original_max_position_embeddings=512
)

# The field, a bad value, and a pattern for the part of the message that says what is valid.
BACKBONE_MISTAKES = [
    ("num_key_value_heads", 3, "divi|multiple"),
    ("num_key_value_heads", 0, POSITIVE),
    ("num_attention_heads", 0, POSITIVE),
    ("num_hidden_layers", 0, POSITIVE),
    ("head_dim", 15, "even"),
    ("attention_dropout", 1.5, "0.*1"),
    ("residual_dropout", -0.1, "0.*1"),
    ("attention_backend", "flash", "auto.*tiled.*triton"),
    ("no_rope_layers", [1], PER_LAYER),
    ("layer_types", ["full_attention"], PER_LAYER),
    ("layer_types", "full_attention", PER_LAYER),
    ("rope_parameters", DYNAMIC, "yarn"),
    ("rope_parameters", LONGROPE, "yarn"),
]
MISTAKES = [
    (NSA, "compress_block_size", 0, POSITIVE),
    (NSA, "compress_block_size", 3, "divi|multiple"),
    (NSA, "select_block_size", 0, POSITIVE),
    (NSA, "nsa_select_topk", 2, "at least 3"),
    (NSA, "nsa_select_topk", [4, 2], "at least 3"),
    (NSA, "nsa_select_topk", [4, 4, 4], PER_LAYER),
    (NSA, "sliding_window_size", 0, POSITIVE),
    (NSA, "sliding_window_size", 2.5, "int"),
    (NSA, "sliding_window_size", "256", "int"),
    (NSA, "select_by", "value", "query.*key"),
    (NSA, "gate", "tanh", "sigmoid.*softmax.*mass"),
    (NSA.but(gate="mass"), "select_by", "key", "query"),
    (NSA, "layer_types", ["nsa", "mosrah"], "'nsa', 'full_attention', 'sliding_attention'"),
    (NSA.but(dense_windows=[4, None]), "layer_types", ["full_attention", "nsa"], "window of its own"),
    (NSA, "sliding_window", 5, "None unless layer_types"),
    (MOSRAH.but(layer_types=["sliding_attention", "mosrah"]), "sliding_window", None, "window of the"),
    (NSA, "dense_windows", [4], PER_LAYER),
    (NSA, "dense_windows", [None, 0], POSITIVE),
    (MEMORY_SPARSE, "n_memory_tokens", -1, NOT_NEGATIVE),
    (MEMORY_SPARSE, "sparse_topk", 0, POSITIVE),
    (MEMORY_SPARSE, "sparse_topk", [4], PER_LAYER),
    (MEMORY_SPARSE, "local_window_size", 0, POSITIVE),
    (MEMORY_SPARSE, "recent_window_size", -1, NOT_NEGATIVE),
    (MEMORY_SPARSE, "num_local_heads", 3, "num_key_value_heads|KV heads"),
    (MEMORY_SPARSE, "num_local_heads", -1, "0"),
    (MEMORY_SPARSE, "index_topk_freq", 0, POSITIVE),
    (MEMORY_SPARSE, "index_topk_pattern", "SF", "start|first"),
    (MEMORY_SPARSE, "index_topk_pattern", "FSS", "2 letters"),
    (MEMORY_SPARSE, "index_topk_pattern", "FX", "F.*S"),
    (MEMORY_SPARSE.but(dense_windows=[4, None]), "index_topk_pattern", "FS", "start|first"),
    (MEMORY_SPARSE, "index_scope", "token", "head.*layer"),
    (GROWING_MEMORY, "kv_share_group", 0, POSITIVE),
    (GROWING_MEMORY, "kv_share_group", [2, 3], "sum"),
    (GROWING_MEMORY, "kv_share_group", [4, 0], POSITIVE),
    (GROWING_MEMORY, "sliding_window", 0, POSITIVE),
    (GROWING_MEMORY, "sliding_window", [4, 4], PER_LAYER),
    (GROWING_MEMORY, "no_rope_layers", [1, 1, 0, 1], r"the same for layers \[1, 2\]"),
    (GROWING_MEMORY, "n_sink", -1, NOT_NEGATIVE),
    (MOSRAH, "num_selected_heads", 1, "at least 2"),
    (MOSRAH, "num_selected_heads", 4, "divi|multiple"),
    (MOSRAH.but(routing="topk"), "num_selected_heads", 7, "num_mosrah_heads"),
    (MOSRAH, "window_size", 0, POSITIVE),
    (MOSRAH, "window_size", [4], PER_LAYER),
    (MOSRAH, "n_sink", -1, NOT_NEGATIVE),
    (MOSRAH, "num_global_heads", -1, NOT_NEGATIVE),
    (MOSRAH, "routing", "random", "balanced.*topk"),
    (MOSRAH, "rope_mode", "none", "main_sequence.*semantic_sequence"),
    (MOSRAH, "mosrah_rope_parameters", DYNAMIC, "yarn"),
    (MOSRAH, "router_aux_loss_coef", -1.0, NOT_NEGATIVE),
]


def assert_refused(case, name, value, valid):
    with pytest.raises(ValueError, match=name) as error:
        case.but(**{name: value}).config()
    assert error.match(valid)


@every_mechanism
@pytest.mark.parametrize(("name", "value", "valid"), BACKBONE_MISTAKES, ids=[name for name, *_ in BACKBONE_MISTAKES])
def test_a_bad_backbone_field_is_refused(case, name, value, valid):
    assert_refused(case, name, value, valid)


@pytest.mark.parametrize(
    ("case", "name", "value", "valid"), MISTAKES, ids=[f"{case.mechanism}-{name}" for case, name, *_ in MISTAKES]
)
def test_a_bad_mechanism_field_is_refused(case, name, value, valid):
    assert_refused(case, name, value, valid)


def test_a_config_per_layer_is_refused():
    with pytest.raises(ValueError, match="per_layer_config is not supported"):
        NSA.but(per_layer_config={0: {"intermediate_size": 64}}).config().check_fields()
