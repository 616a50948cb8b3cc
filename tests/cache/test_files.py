"""Saving a cache, so that a long prompt is read once."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fewkeys.cache import file
from tests.contract.cases import LENGTH, every_case
from tests.contract.harness import cached_logits, logits_of, new_cache, random_model, random_tokens
from tests.generation.support import (
    MECHANISMS,
    NEW,
    assert_matches_one_pass,
    every_mechanism,
    filled_cache,
    generate,
    prompts,
    recorded_lengths,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompt.safetensors"


@every_case
def test_a_loaded_cache_continues_like_one_pass(case, fast, path):
    """The cache changes between growing and static at each stop, before and after its windows fill."""
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 5, length=LENGTH)
    cache, logits = new_cache(model), []
    for edges, capacity in [([0, 2], LENGTH), ([2, 3, 17], None), ([17, 18, 25], 40), ([25, 26, LENGTH], None)]:
        logits.append(cached_logits(model, tokens, cache, edges, mask))
        cache.save(path)
        cache = type(cache).load(path, model, capacity)
    fast.assert_close(torch.cat(logits, 1)[mask == 1], logits_of(model, tokens, attention_mask=mask)[mask == 1])


@every_mechanism
def test_a_reloaded_model_generates_without_reading_the_prompt(case, fast, path, tmp_path):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    filled_cache(model, tokens, mask).save(str(path))
    model.save_pretrained(tmp_path / "model")
    placement = {"model.layers.1": "disk"} | {
        name: fast.device
        for name in ["lm_head", "model.embed_tokens", "model.norm", "model.rope", "model.layers.0", "model.layers.2"]
    }
    reloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=placement, offload_folder=tmp_path / "offload", attention_backend=fast.backend
    )
    with recorded_lengths(reloaded) as lengths:
        output = generate(reloaded, tokens, mask, cache=model.cache_class.load(path, reloaded))
    assert lengths == [1] * NEW
    assert_matches_one_pass(model, fast, output, mask)


@every_mechanism
def test_recorded_history_is_saved_too(case, fast, path):
    model, tokens = random_model(case, fast), random_tokens(fast)
    cache = new_cache(model)
    cache.activate_past_recording()
    cached_logits(model, tokens, cache, [0, LENGTH])
    cache.save(path)
    loaded = type(cache).load(path, model)
    loaded.crop(9 - LENGTH)
    fast.assert_close(cached_logits(model, tokens, loaded, [9, LENGTH]), logits_of(model, tokens)[:, 9:])
    assert loaded.is_recording


@every_mechanism
def test_a_file_holds_neither_spare_capacity_nor_cropped_tokens(case, fast, path):
    model, (tokens, mask), saved = random_model(case, fast), prompts(fast, 0, 7), []
    for capacity, seed in [(None, 1), (200, 2)]:
        cache = new_cache(model, max_cache_len=capacity)
        cache.activate_past_recording()
        tokens[:, 13:] = random_tokens(fast, 2, 9, seed)
        cached_logits(model, tokens, cache, [0, 22], mask)
        cache.crop(-9)
        cache.save(path)
        saved.append(load_file(path))
    fast.assert_all_close(*saved)


@every_mechanism
def test_another_models_file_is_refused(case, fast, path):
    model = random_model(case, fast)
    filled_cache(model, random_tokens(fast)).save(path)
    tuned = random_model(case, fast)
    tuned.model.layers[1].mlp.down_proj.weight.data *= 1.01
    for other, match in [
        (tuned, "layers.1.mlp.down_proj.weight differs"),
        (random_model(case.but(rms_norm_eps=0.1), fast), "its rms_norm_eps is 1e-06"),
        (random_model(case, fast).bfloat16(), "its dtype"),
        *((random_model(other, fast), "another model") for other in MECHANISMS.values() if other != case),
    ]:
        with pytest.raises(ValueError, match=match):
            other.cache_class.load(path, other)
    with pytest.raises(ValueError, match="takes the model"):
        model.cache_class.load(path, model.config)
    with pytest.raises(ValueError, match="holds 12 tokens and needs 31"):
        model.cache_class.load(path, model, max_cache_len=12)


@every_mechanism
def test_a_truncated_foreign_or_newer_file_is_refused(case, fast, path):
    model = random_model(case, fast)
    with pytest.raises(FileNotFoundError):
        model.cache_class.load(path, model)
    filled_cache(model, random_tokens(fast)).save(path)
    whole, tensors = path.read_bytes(), {name: tensor.clone() for name, tensor in load_file(path).items()}
    with safe_open(path, "pt") as opened:
        metadata = opened.metadata()
    for size in [0, 100, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="is truncated"):
            model.cache_class.load(path, model)
    save_file(tensors, path)
    with pytest.raises(ValueError, match="not a saved cache"):
        model.cache_class.load(path, model)
    save_file(tensors, path, metadata | {"fewkeys_cache_format": "4"})
    with pytest.raises(ValueError, match=r"has cache format 4.*Upgrade"):
        model.cache_class.load(path, model)


def test_saving_destroys_nothing(fast, path, tmp_path, monkeypatch):
    model, tokens = random_model(MECHANISMS["nsa"], fast), random_tokens(fast)
    cache, weights = filled_cache(model, tokens), tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(2)}, weights)
    filled_cache(model, tokens, length=5).save(path)
    before = {entry: entry.read_bytes() for entry in tmp_path.iterdir()}
    for taken in [weights, tmp_path]:
        with pytest.raises(FileExistsError, match="not a saved cache"):
            cache.save(taken)
    with pytest.raises(ValueError, match="empty"):
        new_cache(model).save(path)

    def fill_the_disk(_, draft, *__):
        draft.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(file, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        cache.save(path)
    assert {entry: entry.read_bytes() for entry in tmp_path.iterdir()} == before
