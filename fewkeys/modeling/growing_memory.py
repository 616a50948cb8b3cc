"""Cross-layer attention (Brandon et al., arXiv 2405.12981): each set of consecutive layers shares one K and V.

Each set but the last also gives every token a memory entry, the running mean of its values, which later sets attend to.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import initialization as init

from ..cache.growing_memory import GrowingMemoryCache, GrowingMemoryLayer
from ..configuration.growing_memory import GrowingMemoryConfig
from ..integrations.quantization import UnquantizedLinear, UnquantizedParent
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Span
from .attention import Attention, Step
from .backbone import FewKeysModel
from .causal_lm import FewKeysForCausalLM
from .heads import FewKeysForSequenceClassification, FewKeysForTokenClassification
from .layers import Learned, initialized


class Shared(NamedTuple):
    """What a layer hands to the next."""

    keys: Tensor  # the set's, (B, Hkv, N, D)
    values: Tensor
    layout: Layout
    # At each token, one entry from each set that has written: (B, Hkv, T, sets, D).
    memory_keys: Tensor | None = None
    memory_values: Tensor | None = None


class GrowingMemoryAttention(UnquantizedParent, Attention):
    """The first layer of a set computes K and V and writes to the memory. Every layer reads both."""

    config: GrowingMemoryConfig

    def __init__(self, config: GrowingMemoryConfig, layer_idx: int) -> None:
        sets = config.layer_sets
        set_idx = next(n for n, layers in enumerate(sets) if layer_idx in layers)
        opens_set = layer_idx == sets[set_idx][0]
        super().__init__(config, layer_idx, has_kv=opens_set)
        self.opens_set = opens_set
        self.writes = config.use_memory and opens_set and set_idx < len(sets) - 1
        self.n_memories = set_idx if config.use_memory else 0
        std = config.initializer_range / math.sqrt(2 * config.num_hidden_layers)
        initialized(self.o_proj, partial(init.normal_, std=std))
        width = config.num_key_value_heads * self.head_dim
        # With two sets, the only softmax is over one entry, and keys would never learn.
        self.memory_key_proj = UnquantizedLinear(width, width, bias=False) if self.writes and len(sets) > 2 else None
        if self.n_memories:
            self.memory_gate = Learned(1, initializer=init.zeros_)

    def forward(self, x: Tensor, residual: Tensor, step: Step, *from_previous: Any) -> tuple[Any, ...]:
        config = self.config
        cache: GrowingMemoryLayer = step.cache  # type: ignore[assignment]
        if self.opens_set:
            new_k, new_v = self.keys_and_values(x if config.normalize_kv_input else residual, step)
            k, v, layout, _ = cache.update(new_k, new_v, step.layout, ordered=cache.windows_differ)
            shared = Shared(k, v, layout, *from_previous[3:])
            if self.writes:
                shared = self._write(cache.running_mean(new_v, step.layout), shared)
        else:
            shared = Shared(*from_previous)
        q = self.queries(x)
        ops, window = step.primitives(q), config.set_window(step.layer_idx)
        heads = ops.window(self.rotate(q, step), shared.keys, shared.values, shared.layout, window, config.n_sink)
        if self.n_memories:
            gate = self.memory_gate(heads)
            weights = torch.cat([torch.ones_like(gate), gate]).view(2, 1, 1, 1)
            heads = ops.mix([heads, self._read(ops, q, shared)], weights)
        return self.output(heads), *shared

    def _write(self, mean: Tensor, shared: Shared) -> Shared:
        """Adds this set's entry: the running mean of its values (B, Hkv, T, D), under a learned key."""

        def appended(memory: Tensor | None, entry: Tensor) -> Tensor:
            return entry[:, :, :, None] if memory is None else torch.cat([memory, entry[:, :, :, None]], 3)

        if self.memory_key_proj is not None:
            key = self._heads(self.memory_key_proj(mean.transpose(1, 2).flatten(2)), None)
            shared = shared._replace(memory_keys=appended(shared.memory_keys, key))
        return shared._replace(memory_values=appended(shared.memory_values, mean))

    def _read(self, ops: Primitives, q: Tensor, shared: Shared) -> Tensor:
        """Each token attends to its own entry from every earlier set."""
        assert shared.memory_values is not None
        batch, _, length, n_written, _ = shared.memory_values.shape
        values = shared.memory_values.flatten(2, 3)
        keys = values if shared.memory_keys is None else shared.memory_keys.flatten(2, 3)  # one entry needs no key
        # Flattened, token t's entries are block t, so each query lists one block.
        tokens = torch.arange(length, device=q.device, dtype=torch.int32)[None]
        span = Span(tokens * n_written, tokens * n_written + self.n_memories)
        return ops.blocks(q, keys, values, span, Blocks(tokens[..., None].expand(batch, 1, -1, -1), n_written)).out


class GrowingMemoryModel(FewKeysModel):
    config_class, cache_class, attention_class = GrowingMemoryConfig, GrowingMemoryCache, GrowingMemoryAttention


class GrowingMemoryForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = GrowingMemoryConfig, GrowingMemoryCache, GrowingMemoryModel


class GrowingMemoryForSequenceClassification(FewKeysForSequenceClassification):
    config_class, model_class = GrowingMemoryConfig, GrowingMemoryModel


class GrowingMemoryForTokenClassification(FewKeysForTokenClassification):
    config_class, model_class = GrowingMemoryConfig, GrowingMemoryModel
