"""Field names and defaults are public, and survive saving."""

import pytest
from transformers import AutoConfig, LlamaConfig

import fewkeys
from fewkeys.conversion.families import backbone_fields
from tests.contract.cases import every_case

DEFAULTS = {
    fewkeys.NSAConfig: dict(
        compress_block_size=16,
        select_block_size=64,
        nsa_select_topk=16,
        sliding_window_size=256,
        select_by="query",
        gate="mass",
        qk_norm=True,
    ),
    fewkeys.MemorySparseConfig: dict(
        n_memory_tokens=32,
        sparse_topk=128,
        local_window_size=256,
        index_topk_freq=2,
        index_topk_pattern=None,
        index_scope="head",
        recent_window_size=0,
        ternary_projections=True,
        memory_bias_init=-3.5,
        qk_norm=True,
    ),
    fewkeys.GrowingMemoryConfig: dict(
        kv_share_group=2, use_memory=True, sliding_window=None, n_sink=0, normalize_kv_input=True, qk_norm=True
    ),
    fewkeys.MoSRAHConfig: dict(
        num_mosrah_heads=16,
        num_selected_heads=4,
        window_size=128,
        n_sink=0,
        num_global_heads=1,
        routing="topk",
        rope_mode="main_sequence",
        mosrah_rope_parameters=dict(rope_type="default", rope_theta=10000.0),
        router_aux_loss_coef=0.01,
    ),
}


@pytest.mark.parametrize("config_class", DEFAULTS)
def test_defaults(config_class):
    expected = dict(qk_norm=False, residual_dropout=0, attention_backend="auto") | DEFAULTS[config_class]
    config = config_class()
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize("config_class", DEFAULTS)
def test_pretrained_weights_gain_no_norm_and_no_head(config_class):
    backbone = backbone_fields(LlamaConfig())
    config = config_class.for_pretrained(backbone, {})
    assert not config.qk_norm and config_class.for_pretrained(backbone | {"qk_norm": True}, {}).qk_norm
    if config_class is fewkeys.MoSRAHConfig:
        assert (config.routing, config.num_global_heads) == ("balanced", 0)


def test_selection_by_key_has_a_gate_that_it_can_use():
    assert fewkeys.NSAConfig(select_by="key").gate == "sigmoid"


@pytest.mark.parametrize(("kv_heads", "local_heads"), [(1, 0), (3, 1), (6, 3)])
def test_half_the_kv_heads_are_local(kv_heads, local_heads):
    config = fewkeys.MemorySparseConfig(hidden_size=48, num_attention_heads=6, num_key_value_heads=kv_heads)
    assert config.num_local_heads == local_heads


@every_case
def test_a_config_keeps_its_fields_through_saving(case, tmp_path):
    config = case.config()
    config.save_pretrained(tmp_path)
    loaded = AutoConfig.from_pretrained(tmp_path)
    assert type(loaded) is type(config)
    assert {name: getattr(loaded, name) for name in case.fields} == case.fields
