"""A cache serves only the model that filled it, as that was then, in memory and from a file."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open

from fewkeys.cache import base, fingerprint
from fewkeys.compat import CACHE_NAME
from tests.contract.harness import noise
from tests.generation.models import assert_right, every_model, model_of, read, text
from tests.generation.support import generate

PROMPT = text(25)
DOCUMENT = PROMPT[:, :20]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


@pytest.fixture(autouse=True)
def no_model_is_small(monkeypatch):
    monkeypatch.setattr(fingerprint, "_SMALL_MODEL", 0)


def assert_refused(model, cache, path, match):
    """Saving after the change must not make the cache the new model's."""
    cache.save(path)
    for use in [
        lambda: model(PROMPT[:, 20:], cache=cache),
        lambda: model.generate(input_ids=PROMPT, cache=cache, max_new_tokens=1),
        lambda: type(cache).load(path, model),
    ]:
        with pytest.raises(ValueError, match=match):
            use()
    assert cache.get_seq_length() == 20


@torch.no_grad()
def with_adapters(model):
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.copy_(0.1 * noise(name, *weight.shape))
    return model.eval()


@every_model
@pytest.mark.parametrize("through_data", [False, True], ids=["in place", "through data"])
@torch.no_grad()
def test_a_few_embedding_rows_changed(kind, through_data, path):
    cache = read(model := model_of(kind, vocab_size=49152), DOCUMENT)
    weight = model.get_input_embeddings().weight
    (weight.data if through_data else weight)[5:45] *= 1.01
    assert_refused(model, cache, path, "embed_tokens.weight differs")


@every_model
def test_another_adapter(kind, path):
    cache = read(model := with_adapters(model_of(kind)), DOCUMENT)
    model.set_adapter("other")
    assert_refused(model, cache, path, "its adapter")
    with pytest.raises(ValueError, match="its adapter"):
        model(PROMPT[:, 20:21], cache=cache)
    model.set_adapter("default")
    with model.disable_adapter():
        assert_refused(model, cache, path, "its adapter")
    assert_right(model, generate(model.get_base_model(), PROMPT, cache=type(cache).load(path, model)), PROMPT)


@pytest.mark.parametrize("kind", ["nsa", "llama-nsa"])
def test_another_budget(kind, path):
    cache = read(model := model_of(kind), DOCUMENT)
    model.config.fewkeys = (model.config.fewkeys or {}) | {"nsa_select_topk": 5}
    assert_refused(model, cache, path, "its nsa_select_topk is 4")
    cache.reset()
    assert_right(model, generate(model, PROMPT, cache=cache), PROMPT)


@torch.no_grad()
def test_a_cache_that_was_filled_after_an_uncounted_edit_serves():
    read(model := with_adapters(model_of("nsa")), DOCUMENT)
    model.merge_adapter()
    assert_right(model, generate(model.get_base_model(), PROMPT, cache=model(DOCUMENT)[CACHE_NAME]), PROMPT)
    model.get_input_embeddings().weight.data *= 1.01
    assert_right(model, generate(model.get_base_model(), PROMPT, cache=read(model, DOCUMENT)), PROMPT)


@every_model
def test_a_zeroed_block_in_any_tensor_of_a_file(kind, path):
    read(model := model_of(kind), DOCUMENT).save(path)
    whole = path.read_bytes()
    with safe_open(path, "pt") as file:
        sizes = [file.get_tensor(name).nbytes for name in file.offset_keys()]
    damaged = {
        whole[: -sum(sizes[n:])] + bytes(sizes[n]) + whole[len(whole) - sum(sizes[n + 1 :]) :]
        for n in range(len(sizes))
        if sizes[n]
    }
    assert len(damaged) > 4
    for content in damaged - {whole}:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            model.cache_class.load(path, model)


@pytest.mark.parametrize("kind", ["nsa", "llama-memory_sparse"])
def test_torchao_weights(kind, path):
    quantization = pytest.importorskip("torchao.quantization")

    def quantized(scale):
        model = model_of(kind).float()
        model.model.layers[0].mlp.up_proj.weight.data[3] *= scale
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return model

    cache = read(quantized(1), DOCUMENT)
    assert_refused(quantized(2), cache, path, "up_proj.weight differs")
    twin = quantized(1)
    assert_right(twin, generate(twin, PROMPT, cache=type(cache).load(path, twin)), PROMPT)


@pytest.mark.parametrize("kind", ["mosrah", "llama-nsa"])
@torch.no_grad()
def test_decode_steps_read_no_weights_for_it(kind, monkeypatch):
    model, assistant, calls = model_of(kind), model_of(kind), []

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs))

    count(base, "fingerprint")
    count(fingerprint, "_checksums")
    model.generate(PROMPT, max_new_tokens=5)
    assert not calls
    for options in [{}, {"prefill_chunk_size": 2}, {"prompt_lookup_num_tokens": 2}, {"assistant_model": assistant}]:
        generate(model, PROMPT, cache=model.cache_class(model.config), **options)
        assert calls == ["fingerprint", "_checksums"]
        calls.clear()
    cache = read(model, text(9, rows=2))
    for _ in range(3):
        model(text(1, rows=2), cache=cache)
    model(DOCUMENT)
    assert calls.count("_checksums") == 1
