"""What only a real GPU can show."""

import pytest
import torch
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, LlamaConfig, Trainer, TrainingArguments

import fewkeys
from fewkeys.ops.layout import Layout
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.types import Blocks, ScoringHeads, TopK

from . import test_attention
from .conftest import needs_triton
from .problems import Shape

pytestmark = [*needs_triton, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CONFIGS = [fewkeys.NSAConfig, fewkeys.MemorySparseConfig, fewkeys.GrowingMemoryConfig, fewkeys.MoSRAHConfig]


def random(*shape):
    return torch.randn(*shape, 128, device="cuda", dtype=torch.bfloat16).transpose(1, 2)


def relative_error(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


def sparse_results(backend, q, k, v, d_out, layout, picks=None):
    """Picks, then each kind of attention's output and gradients."""
    ops, inputs = Primitives(backend, q), [x.detach().requires_grad_() for x in (q, k, v)]
    own = ops.select([ScoringHeads(q, k, layout.span())], TopK(layout.span(unit=64), 16, lists=k.shape[1], pool=64))
    picks, results = own if picks is None else picks, []
    for call in (
        lambda: ops.band(*inputs, layout.span(300)),
        lambda: ops.blocks(*inputs, layout.span(300), Blocks(picks, 64)),
        lambda: ops.blocks(*inputs, layout.span(), Blocks(picks, 64)),
        lambda: ops.blocks(*inputs, layout.span(), Blocks(picks * 64, 1)),
    ):
        out = call().out
        results += [x[-1:].detach().clone() for x in (out, *torch.autograd.grad(out, inputs, d_out))]
    return own, results


def test_the_last_row_is_right_at_offsets_past_2_to_the_31(monkeypatch):
    if torch.cuda.get_device_properties().total_memory < 70e9:
        pytest.skip("needs an 80 GB card")
    rule = "fewkeys.ops.triton.attention._masking_is_cheaper"
    monkeypatch.setattr(rule, lambda q, k, span, *_: span.width == 300)  # so that each kernel has its turn
    torch.manual_seed(0)
    rows, length = 257, 4096  # the last row's queries begin at element 2 ** 31
    q, d_out = random(rows, length, 16), random(rows, length, 16)
    far_apart = torch.empty(rows, 2**23, device="cuda", dtype=torch.bfloat16)  # and so do its keys
    k, v = far_apart[:, : 2 * 2 * length * 128].normal_().view(rows, 2, 2, length, 128).unbind(1)
    layout = Layout.without_past(torch.ones(1, length, dtype=torch.bool, device="cuda"), None)
    picks, ours = sparse_results("triton", q, k, v, d_out, layout)
    last = [x[-1:].double() for x in (q, k, v, d_out)]
    exact_picks, exact = sparse_results("eager", *last, layout, picks[-1:])
    assert (picks[-1:].sort().values == exact_picks.sort().values).all(3).float().mean() > 0.999
    span, topk = layout.span(), TopK(layout.span(), 4, lists=None)
    thresholded = Primitives("triton", q).select([ScoringHeads(q, k, span)], topk)[-1:]
    exact_picks = Primitives("eager", last[0]).select([ScoringHeads(*last[:2], span)], topk)
    assert (thresholded.sort().values == exact_picks.sort().values).all(3).float().mean() > 0.999
    for actual, expected in zip(ours, exact, strict=True):
        assert relative_error(actual, expected) < 2**-7  # bfloat16's spacing


def test_the_gradient_tile_of_a_wide_group_fits_in_float32(monkeypatch):
    monkeypatch.setitem(test_attention.SHAPES, "wide", Shape(kv_heads=1, group=32, head_size=128))
    test_attention.test_matches_eager("triton", "cuda", "causal", "wide")


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_a_static_step_never_waits_for_the_device_and_replays_as_a_graph(kind):
    torch.manual_seed(0)
    config = kind(vocab_size=64, hidden_size=256, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().eval()
    tokens, caches = torch.randint(64, (2, 1600), device="cuda"), [model.cache_class(config, 1700) for _ in range(2)]
    for cache in caches:
        model(tokens[:, :1500], cache=cache)
        model(tokens[:, 1500:1501], cache=cache)
    token, graph = tokens[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = model(token, cache=caches[0]).logits
    for n in range(1501, 1600):
        token.copy_(tokens[:, n, None])
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = model(token, cache=caches[1]).logits
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(replayed, expected)
    assert caches[0].get_seq_length() == 1600


def tiny_llama():
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=3, max_position_embeddings=4096, **shape)
    return AutoModelForCausalLM.from_config(config).cuda().eval()


@pytest.mark.parametrize("mechanism", ["nsa", "memory_sparse"])
@torch.no_grad()
def test_a_stock_model_generates_like_its_conversion(mechanism):
    stock = tiny_llama()
    converted, tokens = fewkeys.convert(stock, mechanism), torch.randint(3, 64, (2, 2200), device="cuda")
    stock.set_attn_implementation(mechanism)
    mask = torch.ones_like(tokens)
    mask[0, :77] = 0
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    theirs, ours = (model.generate(tokens, attention_mask=mask, **options).logits for model in (stock, converted))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_trainer_learns_under_autocast_with_checkpointing(kind, tmp_path):
    torch.manual_seed(0)
    config = kind(vocab_size=64, hidden_size=256, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2)
    documents = [{"input_ids": [n % 50 for n in range(length)]} for length in (2300, 411)]
    settings = {"max_steps": 12, "learning_rate": 2e-3, "logging_steps": 1, "save_strategy": "no", "report_to": []}
    arguments = TrainingArguments(tmp_path, bf16=True, gradient_checkpointing=True, **settings)
    model = AutoModelForCausalLM.from_config(config)
    trainer = Trainer(model, arguments, DataCollatorWithFlattening(), train_dataset=documents)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_layers_split_between_gpu_and_cpu_keep_the_logits(kind):
    torch.manual_seed(0)
    config = kind(vocab_size=64, hidden_size=256, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    config.ternary_projections = False  # rounding to 8 bits would magnify the devices' differences
    model, tokens = AutoModelForCausalLM.from_config(config).eval(), torch.randint(64, (1, 120))
    expected = model(tokens).logits
    places = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": "cpu", "model.norm": 0, "lm_head": 0}
    model, cache = dispatch_model(model, places), model.cache_class(config)
    logits = torch.cat([model(part.cuda(), cache=cache).logits for part in tokens.split([119, 1], 1)], 1)
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=0)
