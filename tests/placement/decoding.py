"""How a pretrained model decodes on an accelerator. Name this file to pytest, with `--device standin` or `cuda`."""

import subprocess
import sys

import pytest
import torch
from transformers import CompileConfig

import fewkeys
from fewkeys.compat import CACHE_NAME
from fewkeys.modeling import decode
from fewkeys.ops.backends import load_backend
from tests.cache.test_int8 import RoundingCache
from tests.generation.test_compiled import Graphs
from tests.placement.launches import per_step
from tests.prefill.test_decode import by_the_rule
from tests.prefill.test_generate import SIZES, TOKENS, by_name, generate, mechanism  # noqa: F401
from tests.stock.families import assert_close, assert_differs, logits, tiny_model

LONG = TOKENS[:, :2060]
CACHES = pytest.mark.parametrize("cache", ["default", "static"])


def continued(model, tokens=LONG, mask=None, cache="default", n=4, **options):
    """The output, with the logits (B, n, V) of its new tokens on the CPU."""
    options = {"max_new_tokens": n, "min_new_tokens": n, "disable_compile": "compile_config" not in options} | options
    options |= {"cache_implementation": "static"} if cache == "static" else {}
    output = generate(model, tokens.to(model.device), None if mask is None else mask.to(model.device), **options)
    return output, torch.stack(output.logits, 1).cpu()


def dense(output, row=0, **inputs):
    """Stock attention's logits for the same new tokens."""
    tokens = output.sequences[row : row + 1, :-1].cpu()
    return logits(tiny_model("llama", "sdpa", **SIZES), tokens, **inputs)[:, -len(output.logits) :]


@pytest.fixture
def fused(device, monkeypatch):
    """Sends the stand-in's 16-bit tensors to PyTorch's fused attention and norm, as CUDA's go."""
    if device == "cuda":
        return
    attend, normalize = torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.rms_norm

    def one_launch(q, k, v, attn_mask=None, **options):
        with torch.utils._python_dispatch._disable_current_modes():
            mask = attn_mask if attn_mask is None else attn_mask.cpu()
            mask = mask.float() if mask is not None and mask.is_floating_point() else mask
            out = attend(*(x.cpu().float() for x in (q, k, v)), mask, **options).to(q)
        return out.clone()

    def one_norm(x, shape, weight=None, eps=None):
        with torch.utils._python_dispatch._disable_current_modes():
            out = normalize(x.cpu(), shape, None if weight is None else weight.cpu(), eps).to(x)
        return out.clone()

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", one_launch)
    monkeypatch.setattr(torch.nn.functional, "rms_norm", one_norm)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda x: not x.is_cpu), raising=False)
    monkeypatch.setattr("fewkeys.ops.backends.triton_obstacle", lambda _: "the stand-in has no Triton")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@CACHES
def test_a_long_row_is_dense_and_a_short_one_beside_it_keeps_the_rule(mechanism, cache, device):  # noqa: F811
    model, mask = by_name(mechanism).to(device), (torch.arange(2060) >= torch.tensor([[0], [2020]])).long()
    output, actual = continued(model, LONG.expand(2, -1), mask, cache)
    assert_close(actual[:1], dense(output))
    short = output.sequences[1:, 2020:-1].cpu()
    assert_close(actual[1:], logits(by_name(mechanism), short)[:, -4:])
    assert_differs(actual[1:], logits(tiny_model("llama", "sdpa", **SIZES), short)[:, -4:])


@pytest.mark.parametrize("is_converted", [False, True])
def test_dense_steps_leave_a_cache_that_the_rule_can_go_on_from(mechanism, is_converted, device, tmp_path):  # noqa: F811
    model = (fewkeys.convert(by_name(mechanism), mechanism) if is_converted else by_name(mechanism)).to(device)
    output, actual = continued(model, n=7)
    assert_close(actual, dense(output))
    stepped, read, tokens = output[CACHE_NAME], model.cache_class(model.config), output.sequences
    assert mechanism == "nsa" or (stepped.get_indices(0) == -1).all()
    stepped.save(tmp_path / "cache")
    logits(model, tokens[:, :-1], past_key_values=read, dense_prompt=True)
    expected = logits(model, tokens[:, -1:], past_key_values=read).cpu()
    for cache in stepped, *(model.cache_class.load(tmp_path / "cache", model, size) for size in (None, 2100)):
        assert_close(logits(model, tokens[:, -1:], past_key_values=cache).cpu(), expected)


@CACHES
def test_past_the_break_even_a_step_reads_the_best_keys(mechanism, cache, device, monkeypatch):  # noqa: F811
    """Without a GPU, in Triton's interpreter. That would take minutes over the prompt, so it takes over later."""
    monkeypatch.setitem(decode.GPU_BREAK_EVEN, cache, 2 * 8 * 2400)
    model = by_name(mechanism, **{"index_topk_freq": 1, "sparse_topk": 16} if mechanism == "memory_sparse" else {}).to(
        device
    )
    output, actual = continued(model, cache=cache, n=2)
    assert_close(actual, dense(output))  # below the break-even

    def switch(*_):
        kept.config = type(kept.config).from_dict(kept.config.to_dict() | {"attention_backend": "triton"})

    kept = model.cache_class(model.config, 2560 if cache == "static" else None)
    model.register_forward_hook(switch)
    used = set()
    monkeypatch.setattr("fewkeys.ops.custom_ops.load_backend", lambda name: used.add(name) or load_backend(name))
    output, actual = continued(model, TOKENS, n=2, past_key_values=kept)
    assert_close(actual.double(), by_the_rule(mechanism, output.sequences[:, :-1].cpu()))
    assert_differs(actual, dense(output))
    assert "triton" in used


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_static_step_is_one_graph_that_can_be_replayed(mechanism, is_sparse, device, monkeypatch):  # noqa: F811
    if is_sparse:
        monkeypatch.setitem(decode.GPU_BREAK_EVEN, "static", 0)
    torch.compiler.reset()
    model, graphs = by_name(mechanism).to(device), Graphs()
    if device != "cuda":  # the graph calls for Triton, and the tiled back end answers
        tiled = load_backend("tiled")
        monkeypatch.setattr("fewkeys.ops.custom_ops.load_backend", lambda _: tiled)
        model.config.fewkeys |= {"attention_backend": "triton"}
    _, actual = continued(model, cache="static", **graphs.as_option())
    assert_close(actual, continued(model)[1] if not is_sparse else continued(model, cache="static")[1])
    (graph,) = graphs
    calls = [node.target for node in graph.graph.nodes if node.op.startswith("call")]
    assert not {"item", "tolist", "nonzero", "cpu"} & {getattr(x, "__name__", x) for x in calls}
    assert not [x for x in calls if torch.Tag.cudagraph_unsafe in getattr(x, "tags", ())]
    assert any("select_replayable" in str(x) for x in calls) == is_sparse
    values = (node.meta.get("example_value") for node in graph.graph.nodes)
    assert {x.device.type for x in values if torch.is_tensor(x)} == {device}


@pytest.mark.parametrize("is_sparse", [False, True])
def test_cuda_replays_the_step_of_a_stock_model(mechanism, is_sparse, device, monkeypatch):  # noqa: F811
    if device != "cuda":
        pytest.skip("needs CUDA graphs")
    if is_sparse:
        monkeypatch.setitem(decode.GPU_BREAK_EVEN, "static", 0)
    torch.compiler.reset()
    model, counters = by_name(mechanism).to(device), torch._dynamo.utils.counters
    counters.clear()
    _, actual = continued(model, cache="static", n=8, compile_config=CompileConfig(fullgraph=True))
    assert_close(actual, continued(model, cache="static", n=8)[1])
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]


@CACHES
def test_an_int8_cache_is_read_as_its_rounded_keys_and_values(mechanism, cache, device):  # noqa: F811
    output, actual = continued(by_name(mechanism, cache_dtype="int8").to(device), cache=cache)
    assert output[CACHE_NAME].layers[0].tensors["keys"].dtype == torch.int8
    expected = dense(output, past_key_values=RoundingCache())
    # In float32, a few numbers round the other way.
    assert (actual - expected).abs().max() < 0.2 * (dense(output) - expected).abs().max()


@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize(("length", "padding"), [(64, 0), (64, 9), (2060, 0), (2060, 9)])
def test_a_dense_step_launches_less_than_stock(mechanism, length, padding, device):  # noqa: F811
    tokens = TOKENS[:, :length].expand(2, -1).to(device)
    mask = (torch.arange(length) >= torch.tensor([[0], [padding]])).long().to(device)

    def counts(name, depth):
        model = tiny_model("llama", name, **SIZES | {"num_hidden_layers": depth}).to(device, torch.bfloat16)
        return per_step(model, tokens, mask)

    ours, stock = ([counts(name, depth) for depth in (1, 3)] for name in (mechanism, "sdpa"))
    assert 0 > ours[0].total() - stock[0].total() > ours[1].total() - stock[1].total()
    assert ours[1]["wait"] <= stock[1]["wait"]


@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize("padding", [0, 9])
def test_fused_steps_in_16_bits_give_the_logits_of_stock(mechanism, padding, device):  # noqa: F811
    ours, stock = (tiny_model("llama", name, **SIZES).to(device, torch.float16) for name in (mechanism, "sdpa"))
    mask = (torch.arange(60) >= torch.tensor([[0], [padding]])).long()
    output, actual = continued(ours, TOKENS[:, :120].view(2, 60), mask)
    for row, first in enumerate([0, padding]):
        tokens = output.sequences[row : row + 1, first:-1]
        exact = logits(tiny_model("llama", "sdpa", **SIZES), tokens.cpu())[0, -4:]
        error, stock_error = ((x.cpu() - exact).norm() for x in (actual[row], logits(stock, tokens)[0, -4:]))
        assert error < 2 * stock_error


def test_a_checkpoint_runs_its_own_copy_of_the_kernels(device, tmp_path):
    if device != "cuda":
        pytest.skip("tests/hub checks this in the interpreter")
    model = fewkeys.convert(by_name("nsa"), "nsa")
    model.save_pretrained(tmp_path)
    code = f"""
import sys, torch, transformers
sys.modules["fewkeys"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(".", trust_remote_code=True).cuda()
model.config.attention_backend = "triton"
print(*model(torch.tensor({TOKENS[:, :200].tolist()}).cuda()).logits[0, -1].tolist())
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    actual = torch.tensor([float(x) for x in run.stdout.splitlines()[-1].split()])
    assert_close(actual, logits(model, TOKENS[:, :200])[0, -1])
