"""`cache_dtype="int8"`, on every mechanism and on stock families."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

import fewkeys
from fewkeys.compat import CACHE_NAME
from fewkeys.ops.cpu.support import llvm_obstacle
from fewkeys.ops.quantization import dequantize, quantize
from tests.contract.harness import cached_logits, random_model
from tests.generation.models import EXACT, every_model, model_of, read, text
from tests.generation.support import MECHANISMS, every_mechanism, generate
from tests.stock.families import TOKENS, assert_close, logits, sparse_model, tiny_config, tiny_model


def int8_model(kind, **fields):
    if kind in MECHANISMS:
        return model_of(kind, cache_dtype="int8", **fields)
    model = model_of(kind, **fields)
    model.config.fewkeys["cache_dtype"] = "int8"
    return model


def rounded(x):
    step = (x.abs().amax(-1, keepdim=True) / 127).bfloat16().to(x.dtype)
    return (x / step).round() * step


class RoundingCache(DynamicCache):
    def update(self, k, v, *args, **kwargs):
        return super().update(rounded(k), rounded(v), *args, **kwargs)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_dense_attention_reads_the_rounded_keys_and_values(family):
    model, stock = tiny_model(family, "dense").double(), tiny_model(family).double()
    model.config.fewkeys = {"cache_dtype": "int8"}
    expected = logits(stock, **{CACHE_NAME: RoundingCache(config=stock.config)})
    assert_close(cached_logits(model, TOKENS, model.cache_class(model.config), [0, 30, 31, 32, 43]), expected)
    assert (expected - logits(stock)).abs().max() > 1e-3


@every_mechanism
def test_every_back_end_reads_it_alike_and_close_to_the_plain_cache(case, runtime):
    model, tokens = random_model(case.but(cache_dtype="int8"), runtime), text(30, rows=2).to(runtime.device)
    actual = cached_logits(model, tokens, model.cache_class(model.config), [0, 20, 21, 22, 30])
    exact, plain = (random_model(x, EXACT) for x in (case.but(cache_dtype="int8"), case))
    expected, unrounded = (logits(x, tokens.cpu(), use_cache=True) for x in (exact, plain))
    # In float32 a few numbers round the other way, and with either a near tie may change a token's picks.
    errors = [(actual.cpu() - x).abs().amax(2).median() for x in (expected, unrounded)]
    assert errors[0] < 0.1 * errors[1] and 0 < errors[1] < 0.05 * unrounded.std()


@every_model
def test_it_saves_loads_crops_reorders_and_can_be_static(kind, tmp_path):
    model, tokens = int8_model(kind), text(24, rows=2)
    expected = torch.stack(generate(model, tokens).logits)

    def check(rows=slice(None), **options):
        EXACT.assert_close(torch.stack(generate(model, tokens[rows], **options).logits), expected[:, rows])

    check(cache_implementation="static")
    read(model, tokens[:, :17]).save(tmp_path / "cache")
    cache = model.cache_class.load(tmp_path / "cache", model)
    assert any(x.dtype == torch.int8 for layer in cache.attention_layers for x in layer.tensors.values())
    cache.reorder_cache(torch.tensor([1, 0]))
    check([1, 0], cache=cache)
    if "lfm2" not in kind:  # a convolution's state cannot go back
        cache = model.cache_class(model.config)
        cache.activate_past_recording()
        logits(model, torch.cat([tokens[:, :13], text(9, seed=1, rows=2)], 1), cache=cache)
        cache.crop(-9)
        check(cache=cache)
    with pytest.raises(ValueError, match="cache_dtype"):
        model.cache_class.load(tmp_path / "cache", model_of(kind))


@pytest.mark.parametrize("kind", [*MECHANISMS, "llama-nsa"])
def test_it_takes_at_most_55_percent_of_the_bytes(kind):
    small, plain = (read(x(kind, head_dim=64).bfloat16(), text(128)).nbytes for x in (int8_model, model_of))
    assert small <= 0.55 * plain


class LargestFloats(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.numel = max(self.numel, result.numel())
        return result


@pytest.mark.parametrize("backend", ["tiled", *([] if llvm_obstacle() else ["llvm"])])
@pytest.mark.parametrize("kind", ["nsa", "memory_sparse", "growing_memory"])
def test_a_step_never_widens_the_whole_cache(kind, backend, monkeypatch):
    for module in "band", "selection":
        monkeypatch.setattr(f"fewkeys.ops.tiled.{module}.keys_at_once", lambda k: 64)
    model = int8_model(kind, attention_backend=backend).float()
    cache = read(model, text(900))
    with LargestFloats() as largest:
        logits(model, text(1), cache=cache)
    assert largest.numel < 900 * model.config.head_dim


def test_what_cannot_work_is_refused():
    model = int8_model("nsa")
    with pytest.raises(NotImplementedError, match="use_cache=False"):
        model(text(9), labels=text(9), use_cache=True).loss.backward()
    model(text(9), labels=text(9), use_cache=False).loss.backward()
    with pytest.raises(ValueError, match="cache_dtype must be"):
        model_of("nsa", cache_dtype="int4")
    with pytest.raises(ValueError, match="attention_backend"):
        fewkeys.NSAConfig(cache_dtype="int8", attention_backend="triton")
    with pytest.raises(ValueError, match="cache_dtype needs a NSACache"):
        logits(int8_model("llama-nsa"), **{CACHE_NAME: DynamicCache(config=tiny_config("llama"))})
    model = sparse_model("diffllama", "nsa")
    model.config.fewkeys["cache_dtype"] = "int8"
    with pytest.raises(ValueError, match="cannot be int8"):
        generate(model, TOKENS)


def test_a_head_size_may_be_odd():
    x = torch.randn(1, 1, 1, 9)
    torch.testing.assert_close(dequantize(quantize(x), x.dtype), rounded(x))
