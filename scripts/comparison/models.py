"""The models that are compared, each with the MLP width that brings it closest to the dense model's size."""

import functools
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

import fewkeys  # noqa: F401  # registers the model types

from .plan import Plan

HEADS = 4
# A large base leaves channels that hardly turn over a row, in which a key can be matched at any distance.
ROPE = {"rope_type": "default", "rope_theta": 500000.0}


def variants(plan: Plan) -> dict[str, dict[str, Any]]:
    """What each model's config has beyond the backbone. Fields left out keep their defaults."""
    nsa = {
        "model_type": "fewkeys_nsa",
        "compress_block_size": plan.block,
        "select_block_size": plan.block,
        "nsa_select_topk": 6,
        "sliding_window_size": plan.window,
    }
    local_heads = HEADS - 3  # with the global head and two routed ones, a token uses as many as in the other models
    mosrah = {
        "model_type": "fewkeys_mosrah",
        "num_attention_heads": local_heads,
        "num_key_value_heads": local_heads,
        "num_mosrah_heads": 2 * HEADS,
        "num_selected_heads": 2,
        "window_size": plan.window,
        "mosrah_rope_parameters": dict(ROPE),
    }
    return {
        "dense": {"model_type": "fewkeys_dense"},
        "dense, QK-norm": {"model_type": "fewkeys_dense", "qk_norm": True},
        "window only": {"model_type": "fewkeys_window", "window_size": plan.window, "n_sink": 0},
        "nsa": nsa,
        "nsa, sigmoid": nsa | {"gate": "sigmoid"},
        "memory_sparse": {
            "model_type": "fewkeys_memory_sparse",
            "sparse_topk": plan.picks,
            "local_window_size": plan.window,
        },
        "growing_memory": {"model_type": "fewkeys_growing_memory"},
        "growing_memory, no memory": {"model_type": "fewkeys_growing_memory", "use_memory": False},
        "mosrah": mosrah,
        "mosrah, balanced": mosrah | {"routing": "balanced"},
    }


def _model(name: str, plan: Plan, vocabulary: int, mlp_width: int) -> PreTrainedModel:
    backbone = {
        "vocab_size": vocabulary,
        "hidden_size": plan.width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": plan.layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "head_dim": plan.width // HEADS,
        "rope_parameters": dict(ROPE),
        "use_cache": False,
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**backbone | variants(plan)[name]))


@functools.cache
def mlp_width(name: str, plan: Plan) -> int:
    """A multiple of 8, which matrix kernels need to be fast."""
    dense_width = 4 * plan.width
    with torch.device("meta"):
        dense, own = (_model(model, plan, 8, dense_width).num_parameters() for model in ("dense", name))
    return dense_width + 8 * round((dense - own) / (3 * plan.width * plan.layers) / 8)


def build(name: str, plan: Plan, vocabulary: int, seed: int) -> PreTrainedModel:
    width = mlp_width(name, plan)
    torch.manual_seed(seed)
    return _model(name, plan, vocabulary, width)
