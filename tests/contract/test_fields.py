"""Every config field changes something."""

from dataclasses import fields

import pytest
import torch

from fewkeys.configuration.base import FewKeysConfig
from tests.contract.cases import CLASSES, GROWING_MEMORY, MEMORY_SPARSE, MOSRAH, NSA, YARN, every_mechanism
from tests.contract.harness import logits_of, random_model, random_tokens

BACKBONE_CHANGES = dict(
    qk_norm=True,
    attention_bias=True,
    attention_output_bias=True,
    mlp_bias=True,
    tie_word_embeddings=True,
    rms_norm_eps=0.1,
    rope_parameters=YARN,
)
CHANGES = [
    (
        NSA,
        dict(
            compress_block_size=4,
            select_block_size=2,
            nsa_select_topk=3,
            sliding_window_size=6,
            select_by="key",
            gate="softmax",
            dense_windows=[None, 5],
            no_rope_layers=[1, 0],
        ),
    ),
    (
        MEMORY_SPARSE,
        dict(
            n_memory_tokens=0,
            sparse_topk=5,
            local_window_size=8,
            num_local_heads=0,
            index_topk_freq=1,
            index_topk_pattern="FF",
            index_scope="layer",
            recent_window_size=1,
            ternary_projections=True,
            dense_windows=[None, 5],
            no_rope_layers=[1, 0],
        ),
    ),
    (
        GROWING_MEMORY.but(sliding_window=5),
        dict(
            kv_share_group=2,
            use_memory=False,
            sliding_window=6,
            n_sink=1,
            normalize_kv_input=True,
            no_rope_layers=[1, 1, 1, 0],
        ),
    ),
    (
        MOSRAH,
        dict(
            num_mosrah_heads=8,
            num_selected_heads=3,
            num_global_heads=0,
            window_size=6,
            n_sink=1,
            routing="topk",
            rope_mode="semantic_sequence",
            mosrah_rope_parameters=YARN,
            router_aux_loss_coef=1.0,
            no_rope_layers=[1, 0],
        ),
    ),
]


@pytest.mark.parametrize(("case", "changes"), CHANGES, ids=[case.mechanism for case, _ in CHANGES])
@torch.no_grad()
def test_each_field_changes_the_loss(case, changes, runtime):
    tokens = random_tokens(runtime)
    before = random_model(case, runtime)(tokens, labels=tokens).loss
    for name, value in (BACKBONE_CHANGES | changes).items():
        if name != "ternary_projections" or runtime.dtype == torch.float64:
            after = random_model(case.but(**{name: value}), runtime)(tokens, labels=tokens).loss
            assert (after - before).abs() > 1e-5, name


@pytest.mark.parametrize(("case", "changes"), CHANGES, ids=[case.mechanism for case, _ in CHANGES])
def test_no_field_of_a_mechanism_is_left_out(case, changes):
    tested_elsewhere = {"memory_bias_init"}  # It sets a starting value, which randomising replaces.
    tested_elsewhere |= {"strict_budget", "prefill_threshold"}  # They change no loss: see tests/prefill.
    tested_elsewhere.add("read_summaries")  # It needs another gate: see the next test.
    own = {field.name for field in fields(CLASSES[case.mechanism][0])} - {field.name for field in fields(FewKeysConfig)}
    assert own and own <= changes.keys() | tested_elsewhere


def test_reading_the_summaries_changes_the_logits(runtime):
    models = [random_model(NSA.but(gate="mass", read_summaries=read), runtime) for read in (True, False)]
    for layer in models[0].model.layers:  # so that both select the same blocks
        torch.nn.init.eye_(layer.self_attn.compress_proj.weight)
    with_them, without = (logits_of(model, random_tokens(runtime)) for model in models)
    assert (with_them - without).abs().max() > 0.01


@every_mechanism
@pytest.mark.parametrize("name", ["attention_dropout", "residual_dropout"])
def test_dropout_acts_in_training_only(case, runtime, name):
    model, tokens = random_model(case.but(**{name: 0.3}), runtime), random_tokens(runtime)
    expected = logits_of(random_model(case, runtime), tokens)
    runtime.assert_close(logits_of(model, tokens), expected)
    dropped = logits_of(model.train(), tokens)
    assert dropped.isfinite().all() and (dropped - expected).abs().max() > 0.01
