import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.contract.cases import (
    BACKBONE,
    CLASSES,
    GROWING_MEMORY,
    LENGTH,
    LLAMA3,
    MEMORY_SPARSE,
    NSA,
    YARN,
    every_mechanism,
)
from tests.contract.harness import logits_of, random_model, random_tokens
from tests.contract.runtimes import RUNTIMES, Runtime

COVERING = {
    # The oldest token that the last query selects opens the seventh block.
    "nsa": NSA.but(gate="mass", nsa_select_topk=7),
    "memory_sparse-head": MEMORY_SPARSE.but(n_memory_tokens=0, num_local_heads=0, sparse_topk=LENGTH),
    "memory_sparse-layer": MEMORY_SPARSE.but(
        n_memory_tokens=0, num_local_heads=0, index_scope="layer", recent_window_size=5, sparse_topk=LENGTH - 5
    ),
    "growing_memory": GROWING_MEMORY.but(
        num_hidden_layers=2, kv_share_group=1, use_memory=False, normalize_kv_input=True
    ),
}


@pytest.mark.parametrize("case", COVERING.values(), ids=COVERING)
@pytest.mark.parametrize("rope", [YARN, LLAMA3], ids=["yarn", "llama3"])
def test_a_budget_that_just_covers_the_context_gives_llama(case, runtime, rope):
    model, tokens = random_model(case.but(rope_parameters=rope), runtime), random_tokens(runtime)
    llama = AutoModelForCausalLM.from_config(LlamaConfig(**BACKBONE, rope_parameters=dict(rope)), dtype=runtime.dtype)
    assert not llama.load_state_dict(model.state_dict(), strict=False).missing_keys
    expected = logits_of(llama.to(runtime.device), tokens)
    runtime.assert_close(logits_of(model, tokens), expected, dtype=torch.float32)  # Llama's norms are float32.


@every_mechanism
def test_its_own_name_and_sdpa_mean_the_default_path(case, device):
    runtime = Runtime(*RUNTIMES["tiled-float32"], device)
    default, tokens = random_model(case, runtime), random_tokens(runtime)
    for name in [case.mechanism, "sdpa"]:
        model = AutoModelForCausalLM.from_config(case.but(attention_backend="tiled").config(), attn_implementation=name)
        model.load_state_dict(default.state_dict())
        runtime.assert_close(logits_of(model.to(device).eval(), tokens), logits_of(default, tokens), name)


@every_mechanism
def test_another_mechanisms_name_is_refused(case):
    for name in CLASSES.keys() - {case.mechanism}:
        with pytest.raises(ValueError, match=name):
            AutoModelForCausalLM.from_config(case.config(), attn_implementation=name)
