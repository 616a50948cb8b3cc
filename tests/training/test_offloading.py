"""`device_map`, with weights that stay on disk between calls."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.contract.harness import cached_logits, logits_of, new_cache, random_tokens
from tests.training.common import EXACT, MECHANISMS, each_mechanism, each_variant, model_of

TOKENS = random_tokens(EXACT, rows=2)
EDGES = [0, 28, 29, 30, 31]


def offloaded(model, folder):
    """Layer 1 stays in memory, so that what layers share crosses both ways."""
    model.save_pretrained(folder / "model")
    layers = {f"model.layers.{n}": "cpu" if n == 1 else "disk" for n in range(model.config.num_hidden_layers)}
    device_map = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.norm": "disk", **layers}
    return AutoModelForCausalLM.from_pretrained(folder / "model", device_map=device_map, offload_folder=folder / "off")


@each_variant
def test_offloading_keeps_the_logits(case, tmp_path):
    model = model_of(case)
    loaded, expected = offloaded(model, tmp_path), logits_of(model, TOKENS)
    EXACT.assert_close(logits_of(loaded, TOKENS), expected)
    EXACT.assert_close(cached_logits(loaded, TOKENS, new_cache(loaded), EDGES), expected)
    assert all(parameter.is_meta for parameter in loaded.model.layers[0].parameters())


@each_mechanism
def test_an_automatic_map_generates_the_same(case, tmp_path):
    model = model_of(case)
    model.save_pretrained(tmp_path / "model")
    memory = {"cpu": int(0.8 * model.get_memory_footprint())}
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map="auto", max_memory=memory, offload_folder=tmp_path / "off"
    )
    assert "disk" in loaded.hf_device_map.values()
    options = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    torch.testing.assert_close(loaded.generate(TOKENS, **options).logits, model.generate(TOKENS, **options).logits)


@pytest.mark.filterwarnings("ignore")  # looking at every object touches deprecated ones
def test_offloaded_ternary_layers_keep_no_rounded_weights(tmp_path):
    loaded = offloaded(model_of(MECHANISMS["memory_sparse"].but(hidden_size=26)), tmp_path)

    def query_weights_in_memory():
        gc.collect()
        return sum(type(x) is torch.Tensor and not x.is_meta and x.shape == (64, 26) for x in gc.get_objects())

    before = query_weights_in_memory()
    cached_logits(loaded, TOKENS, new_cache(loaded), EDGES)
    assert query_weights_in_memory() == before + 1  # that of the layer which is not offloaded
