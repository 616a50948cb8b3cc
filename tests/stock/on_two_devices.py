"""Gemma 3, split between the CPU and the stand-in device. A script, since torch cannot forget a device."""

import os
import sys

import torch
from accelerate import dispatch_model

from fewkeys.compat import CACHE_NAME
from tests.placement.stand_in import NAME, install
from tests.stock.families import LEFT_PADDED, MECHANISMS, TOKENS, assert_close, generated_logits, logits, sparse_model

PLACES = {
    **dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"], "cpu"),
    **dict.fromkeys(["model.layers.2", "model.layers.3", "model.norm", "lm_head"], f"{NAME}:0"),
}


def results(model, path):
    cache = model.cache_class(model.config)
    logits(model, TOKENS[:, :30], cache=cache)
    cache.save(path)
    return [
        logits(model, use_cache=False),
        logits(model, attention_mask=LEFT_PADDED, use_cache=False)[LEFT_PADDED],
        logits(model, TOKENS[:, 30:], **{CACHE_NAME: model.cache_class.load(path, model)}),
        generated_logits(model, num_beams=2),
        generated_logits(model, cache_implementation="static", disable_compile=True),
    ]


if __name__ == "__main__":
    install()
    torch.set_num_threads(1)
    os.fsync = lambda _: None  # which takes seconds on a busy disk
    for mechanism in MECHANISMS:
        model = sparse_model("gemma3_text", mechanism, tie_word_embeddings=False)
        model.config.fewkeys["attention_backend"] = "tiled"
        expected = results(model, sys.argv[1])
        model = dispatch_model(model, PLACES, main_device="cpu", skip_keys=model._skip_keys_device_placement)
        assert model.lm_head.weight.device.type == NAME
        assert_close([x.cpu() for x in results(model, sys.argv[1])], expected)
