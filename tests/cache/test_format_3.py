"""An int8 cache that was saved in format 3 always opens. Never write the file in format_3/ again."""

from pathlib import Path

import torch

from tests.cache.test_format_1 import MASK, SAVED, TOKENS, exact_model
from tests.contract.harness import cached_logits


def test_a_stored_int8_cache_continues_like_a_new_one():
    model = exact_model("nsa")
    model.config.cache_dtype = "int8"
    stored = model.cache_class.load(Path(__file__).with_name("format_3") / "nsa.safetensors", model)
    expected = cached_logits(model, TOKENS, model.cache_class(model.config), [0, SAVED, 18], MASK)[:, SAVED:]
    torch.testing.assert_close(cached_logits(model, TOKENS, stored, [SAVED, 18], MASK), expected)
