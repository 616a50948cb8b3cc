"""Sets of layers that share one K and V (Brandon et al., arXiv 2405.12981), and a memory that grows with depth."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import initialization as init

from ..cache.growing_memory import GrowingMemoryCache, GrowingMemoryLayer
from ..configuration.growing_memory import GrowingMemoryConfig
from ..integrations.quantization import UnquantizedLinear, UnquantizedParent
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Span
from .attention import Attention, Step
from .backbone import FewKeysModel
from .causal_lm import FewKeysForCausalLM
from .layers import Learned, initialized


class GrowingMemoryAttention(UnquantizedParent, Attention):
    """Shares the set's keys, values and their layout, then the memory's keys and values, each (B, Hkv, T, sets, D)."""

    config: GrowingMemoryConfig

    def __init__(self, config: GrowingMemoryConfig, layer_idx: int) -> None:
        sets = config.layer_sets
        set_idx = next(n for n, layers in enumerate(sets) if layer_idx in layers)
        opens_set = layer_idx == sets[set_idx][0]
        super().__init__(config, layer_idx, has_kv=opens_set)
        self.opens_set = opens_set
        self.writes = config.use_memory and opens_set and set_idx < len(sets) - 1
        self.n_slots = set_idx if config.use_memory else 0
        std = config.initializer_range / math.sqrt(2 * config.num_hidden_layers)
        initialized(self.o_proj, partial(init.normal_, std=std))
        width = config.num_key_value_heads * self.head_dim
        # With two sets, the only softmax is over one slot, and keys would never learn.
        self.memory_key_proj = UnquantizedLinear(width, width, bias=False) if self.writes and len(sets) > 2 else None
        if self.n_slots:
            self.memory_gate = Learned(1, initializer=init.zeros_)

    def forward(self, x: Tensor, residual: Tensor, step: Step, *shared: Any) -> tuple[Any, ...]:
        config = self.config
        cache: GrowingMemoryLayer = step.cache  # type: ignore[assignment]
        seen, memory = shared[:3], shared[3:]
        if self.opens_set:
            new_k, new_v = self.keys_and_values(x if config.normalize_kv_input else residual, step)
            seen = cache.extend_window(new_k, new_v, step.layout, ordered=cache.windows_differ)[:3]
            if self.writes:
                memory = self._write(cache.running_mean(new_v, step.layout), memory)
        q = self.queries(x)
        ops = self.primitives(q, step)
        k, v, layout = seen
        window = config.at_layer("sliding_window", self.layer_idx)
        heads = ops.window(self.rotate(q, step), k, v, layout, window, config.n_sink)
        if self.n_slots:
            gate = self.memory_gate(heads)
            weights = torch.cat([torch.ones_like(gate), gate]).view(2, 1, 1, 1)
            heads = ops.mix([heads, self._read(ops, q, memory)], weights)
        return self.output(heads), *seen, *memory

    def _write(self, mean: Tensor, memory: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        slot = [mean]
        if self.memory_key_proj is not None:
            slot.insert(0, self._heads(self.memory_key_proj(mean.transpose(1, 2).flatten(2)), None))
        earlier = [[old] for old in memory] or [[] for _ in slot]
        return tuple(torch.cat([*old, new[:, :, :, None]], 3) for old, new in zip(earlier, slot, strict=True))

    def _read(self, ops: Primitives, q: Tensor, memory: tuple[Tensor, ...]) -> Tensor:
        """Each token attends to its own slot of every earlier set."""
        batch, _, length, n_written, _ = memory[0].shape
        tokens = torch.arange(length, device=q.device, dtype=torch.int32)[None]
        span = Span(tokens * n_written, tokens * n_written + self.n_slots)
        own = Blocks(tokens[..., None].expand(batch, 1, -1, -1), n_written)
        return ops.blocks(q, memory[0].flatten(2, 3), memory[-1].flatten(2, 3), span, own).out


class GrowingMemoryModel(FewKeysModel):
    config_class, cache_class, attention_class = GrowingMemoryConfig, GrowingMemoryCache, GrowingMemoryAttention


class GrowingMemoryForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = GrowingMemoryConfig, GrowingMemoryCache, GrowingMemoryModel
