"""The models that the CPU benchmark compares, and the calls that it times."""

import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import fewkeys

from .timing import seconds

MECHANISMS = ("nsa", "memory_sparse", "growing_memory", "mosrah")
_CONFIGS: dict[str, Callable[..., Any]] = {
    "stock": LlamaConfig,
    # Llama on our kernels and cache, which shows what sparsity earns and what plumbing earns.
    "dense": fewkeys.DenseConfig,
    "nsa": fewkeys.NSAConfig,
    "memory_sparse": fewkeys.MemorySparseConfig,
    "growing_memory": fewkeys.GrowingMemoryConfig,
    "mosrah": fewkeys.MoSRAHConfig,
}
SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2**18,
}
_VOCABULARY_PER_LAYER = 1664  # keeps the output layer's share of the work as it is in SmolLM2-135M's 30 layers


def build(name: str, layers: int, dtype: torch.dtype = torch.bfloat16, **fields: Any) -> Any:
    """Random weights, default fields, and SmolLM2-135M's layer shapes."""
    torch.manual_seed(0)
    shape = {**SMOLLM2, "num_hidden_layers": layers, "vocab_size": layers * _VOCABULARY_PER_LAYER}
    attention = fields.pop("attn_implementation", None)
    config = _CONFIGS[name](**shape | fields)
    return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).eval()


def build_all(layers: int, names: Iterable[str] = tuple(_CONFIGS), **options: Any) -> dict[str, Any]:
    return {name: build(name, layers, **options) for name in names}


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(3, _VOCABULARY_PER_LAYER, (batch, length), generator=torch.Generator().manual_seed(0))


def time_training(model: Any, input_ids: Tensor, **inputs: Any) -> float:
    """Seconds for a forward and a backward."""
    model.train()
    taken = seconds(lambda: model(input_ids, labels=input_ids, use_cache=False, **inputs).loss.backward())
    model.eval().zero_grad()
    return taken


def compare(
    title: str, models: Mapping[str, Any], measure: Callable[[Any], Iterable[float]], repeats: int = 1
) -> dict[str, list[float]]:
    """The medians of each model's figures. The models take turns."""
    rounds: dict[str, list[Iterable[float]]] = {name: [] for name in models}
    print(title, end=":", file=sys.stderr, flush=True)
    for _ in range(repeats):
        for name, model in models.items():
            print(end=".", file=sys.stderr, flush=True)
            rounds[name].append(measure(model))
    print(file=sys.stderr)
    return {name: [statistics.median(x) for x in zip(*figures, strict=True)] for name, figures in rounds.items()}
