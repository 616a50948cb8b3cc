"""The decode steps of memory_sparse and mosrah that are one call of a CPU kernel, against the general path."""

from unittest import mock

import pytest
import torch

from fewkeys.compat import CACHE_NAME
from fewkeys.modeling import linear, memory_sparse
from fewkeys.ops.cpu.support import llvm_obstacle
from tests.contract.cases import CASES, YARN
from tests.contract.harness import random_model
from tests.contract.runtimes import Runtime
from tests.generation.support import assert_matches_one_pass, extended, generate, prompts

pytestmark = pytest.mark.skipif(llvm_obstacle() is not None, reason="the CPU kernels cannot run here")
RUNTIME = Runtime("llvm", torch.float32, "cpu")


def spy(name):
    module = pytest.importorskip(f"fewkeys.ops.cpu.{name}")
    return mock.patch.object(module, f"{name}_llvm", wraps=getattr(module, f"{name}_llvm"))


@pytest.mark.parametrize("pads", [(0, 0), (0, 4)])
@pytest.mark.parametrize("fields", [{"routing": "balanced"}, {"routing": "topk", "mosrah_rope_parameters": YARN}])
def test_routed_steps_leave_a_cache_that_can_be_cropped_and_continued(fields, pads, monkeypatch):
    monkeypatch.setattr(linear, "_FEWEST_WEIGHTS", 1)
    model, (tokens, mask) = random_model(CASES["mosrah"].but(**fields), RUNTIME), prompts(RUNTIME, *pads)
    (cache := model.cache_class(model.config)).activate_past_recording()
    with spy("routed_step") as kernel:
        first = generate(model, tokens, mask, max_new_tokens=20, **{CACHE_NAME: cache})
    assert kernel.call_count == 19 * model.config.num_hidden_layers
    assert_matches_one_pass(model, RUNTIME, first, mask)
    cache.crop(-6)
    mask = extended(mask, tokens := first.sequences[:, :-3])
    assert_matches_one_pass(model, RUNTIME, generate(model, tokens, mask, **{CACHE_NAME: cache}), mask)


def test_a_router_that_ties_takes_the_first_free_heads(monkeypatch):
    monkeypatch.setattr(linear, "_FEWEST_WEIGHTS", 1)
    model, (tokens, mask) = random_model(CASES["mosrah"].but(routing="balanced"), RUNTIME), prompts(RUNTIME, 0, 1)
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.router.weight)
    assert_matches_one_pass(model, RUNTIME, generate(model, tokens, mask), mask)


@pytest.mark.parametrize("name", ["memory_sparse", "memory_sparse-pattern", "memory_sparse-all-local"])
def test_a_short_step_picks_and_reads_as_a_long_one(name, monkeypatch):
    model, (tokens, mask) = random_model(CASES[name], RUNTIME), prompts(RUNTIME, 0, 4, 18, length=20)
    with spy("topk_step") as kernel:
        fused = generate(model, tokens, mask, max_new_tokens=12)
        assert (n_calls := kernel.call_count)
        monkeypatch.setattr(memory_sparse, "_SHORT_STEP", 0)
        general = generate(model, tokens, mask, max_new_tokens=12)
        assert kernel.call_count == n_calls
    RUNTIME.assert_close(torch.stack(fused.logits), torch.stack(general.logits))
    for n in range(model.config.num_hidden_layers):
        picks, expected = (x[CACHE_NAME].get_indices(n).sort().values for x in (fused, general))
        assert torch.equal(picks, expected)
