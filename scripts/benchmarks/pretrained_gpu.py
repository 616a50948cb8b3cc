"""Stock models with random weights through `generate` on a GPU: by their own attention, and by ours, dense and sparse.

Each model has a process of its own, so that all compile side by side. They are timed one at a time.
"""

import gc
import math
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig, StaticCache

from fewkeys.compat import CACHE_NAME
from fewkeys.configuration.base import STRICT_UP_TO
from fewkeys.modeling import decode

from .whole_model import LLAMA_1B, time_generate

GRANITE_350M = {
    "vocab_size": 100352,
    "hidden_size": 1024,
    "shared_intermediate_size": 2048,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "layer_types": ["attention"] * 28,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "position_embedding_type": "rope",
    "tie_word_embeddings": True,
    "max_position_embeddings": 2**17,
}
SHAPES = {
    "Granite 4.0 350m": {"model_type": "granitemoehybrid", **GRANITE_350M},
    "Llama-3.2-1B": {"model_type": "llama", **LLAMA_1B},
}
STOCK = "stock"
# Each column's attn_implementation, and whether its steps are sparse.
SIDES = {
    STOCK: ("sdpa", False),
    "nsa, dense": ("nsa", False),
    "nsa, sparse": ("nsa", True),
    "memory_sparse, dense": ("memory_sparse", False),
    "memory_sparse, sparse": ("memory_sparse", True),
}


class Point(NamedTuple):
    cache: str  # a key of GPU_BREAK_EVEN
    batch: int
    length: int


DEFAULT_POINTS = [Point("default", 1, n) for n in (64, 1024, 4096, 32768)]
DEFAULT_POINTS += [Point("default", 8, n) for n in (1024, 8192, 32768)]
STATIC_POINTS = [Point("static", 1, 4096), Point("static", 1, 32768), Point("static", 8, 16384)]  # a compilation each


class Plan(NamedTuple):
    shapes: dict[str, dict[str, Any]] = SHAPES
    points: list[Point] = DEFAULT_POINTS + STATIC_POINTS
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    new_tokens: int = 16
    compile_config: CompileConfig = CompileConfig(dynamic=False)


class Times(NamedTuple):
    prefill: float
    step: float
    is_replayed: bool  # as one CUDA graph


class Runner:
    """One side's model in one shape."""

    def __init__(self, plan: Plan, shape: str, side: str) -> None:
        self.plan, (self.attention, self.is_sparse) = plan, SIDES[side]
        config = AutoConfig.for_model(**plan.shapes[shape])
        with torch.device(plan.device):
            model = AutoModelForCausalLM.from_config(config, dtype=plan.dtype, attn_implementation=self.attention)
        self.model, self.replayed = model.eval(), {}

    def compile(self, point: Point) -> None:
        """The step depends on the cache's capacity alone, so a short prompt will do."""
        counters = torch._dynamo.utils.counters
        counters.clear()
        self._generate(point, min(point.length, STRICT_UP_TO + 64), self._cache(point), 4)
        self.replayed[point] = counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]

    def time(self, point: Point) -> Times:
        """Of the second call, in which no step is the first of its length or records a graph."""
        if point.cache == "static" and point not in self.replayed:
            self.compile(point)
        cache = self._cache(point)
        times = [self._generate(point, point.length, cache, self.plan.new_tokens) for _ in range(2)]
        return Times(*times[1], self.replayed.get(point, False))

    def _cache(self, point: Point) -> Any:
        if point.cache == "default":
            return None
        kind = StaticCache if self.attention == "sdpa" else self.model.cache_class
        return kind(self.model.config, max_cache_len=point.length + 256)

    def _generate(self, point: Point, length: int, cache: Any, new_tokens: int) -> tuple[float, float]:
        decode.GPU_BREAK_EVEN[point.cache] = 0 if self.is_sparse else math.inf
        options = {} if cache is None else {CACHE_NAME: cache, "compile_config": self.plan.compile_config}
        if cache is not None:
            cache.reset()
        prompt = torch.randint(1, self.model.config.vocab_size, (point.batch, length))
        return time_generate(self.model, prompt, new_tokens, **options)


_RUNNERS: dict[tuple[str, str], Runner] = {}


def run(plan: Plan, shape: str, side: str, method: str, point: Point) -> Any:
    """What a process is asked to do. It keeps its model, and gives the rest of its memory back."""
    try:
        if (shape, side) not in _RUNNERS:
            _RUNNERS[shape, side] = Runner(plan, shape, side)
        return getattr(_RUNNERS[shape, side], method)(point)
    finally:
        gc.collect()
        torch.cuda.empty_cache()
