"""Tiny models of families that keep their own architecture when converted."""

import copy
import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, LlavaConfig

import fewkeys
from tests.stock import tiny
from tests.stock.families import BUDGETS, tiny_config

FAMILIES = ["gemma3_text", "qwen3_moe", "phi3", "olmo2", "lfm2", "llava"]  # lfm2 has recurrent layers


def quick(partners, *families):
    """Each family with its partner, as test cases. Those that are not named run with the slow checks."""
    pairs = zip(FAMILIES, partners, strict=True)
    return [pytest.param(*pair, marks=() if pair[0] in families else pytest.mark.outside) for pair in pairs]


@functools.cache
def _built(family):
    if family != "llava":
        return tiny.build(AutoModelForCausalLM, tiny.tiny_config(family))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    text = tiny_config("llama", num_hidden_layers=2, initializer_range=0.2)
    config = LlavaConfig(text_config=text, vision_config=vision, image_token_index=96, tie_word_embeddings=False)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


def source_of(family):
    return copy.deepcopy(_built(family))


def converted(family, mechanism="nsa"):
    return fewkeys.convert(_built(family), mechanism, **BUDGETS[mechanism])


def load(folder, family=None, **options):
    return (AutoModelForImageTextToText if family == "llava" else AutoModelForCausalLM).from_pretrained(
        folder, **options
    )
