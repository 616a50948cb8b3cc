"""Memory Sparse Attention: one softmax over learned memory tokens and each query's top-k keys.

As in IndexCache (arXiv 2603.12201), a Full layer picks the keys, and the Shared layers after it read the same places.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..cache.memory_sparse import IndexCache, IndexLayer
from ..cache.window import Keys
from ..configuration.memory_sparse import MemorySparseConfig
from ..ops.modes import is_transformed
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Partial, ScoringHeads, Span, TopK
from .attention import Attention, Step
from .backbone import FewKeysModel
from .causal_lm import FewKeysForCausalLM
from .decode import below_break_even, read_picks, short_contexts, top_keys
from .fast_paths import with_fast_paths
from .heads import FewKeysForSequenceClassification, FewKeysForTokenClassification
from .layers import Learned
from .parallel import AllHeads
from .prefill import prompt_attention
from .ternary import TernaryLinear, TernaryParent

_SHORT_STEP = 2**17  # logits; the fused step reads the keys once for each query head


class HeadGroup(NamedTuple):
    """The local heads or the global ones, with their queries and keys."""

    heads: slice
    q: Tensor
    keys: Keys
    window: int | None

    def span(self, skip: int = 0) -> Span:
        return self.keys.layout.span(self.window, skip)

    def to_slots(self, picks: Tensor) -> Tensor:
        """Indices into `keys` as cache slots. They differ once a window has dropped keys."""
        return picks if self.keys.offset is None else _shifted(picks, self.keys.offset)

    def from_slots(self, picks: Tensor) -> Tensor:
        return picks if self.keys.offset is None else _shifted(picks, -self.keys.offset)


def _shifted(picks: Tensor, offset: Tensor) -> Tensor:
    return torch.where(picks >= 0, picks + offset[:, None, None].int(), -1)


@with_fast_paths
def memory_sparse_attention(
    q: Tensor, keys: Keys | None, step: Step, local_keys: Keys | None = None, memory: Partial | None = None
) -> Tensor:
    """(B, H, T, D) from rotated queries of that shape. Pretrained weights have only global heads, and no memory.

    `keys` belong to the global heads, and `local_keys` to the first ones, which see only a window. `memory` is each
    query's attention over the memory tokens.
    """
    ops, groups = step.primitives(q), []
    n_local = 0 if local_keys is None else step.config.num_local_heads * q.shape[1] // step.config.num_key_value_heads
    if local_keys is not None:
        groups.append(HeadGroup(slice(n_local), q[:, :n_local], local_keys, step.setting("local_window_size")))
    if keys is not None:
        groups.append(HeadGroup(slice(n_local, None), q[:, n_local:], keys, None))
    picks = _indices(ops, groups, step)
    outputs = []
    for n, group in enumerate(groups):
        if step.dense and memory is None and group.window is None:
            outputs.append(prompt_attention(group.q, group.keys, step))
            continue
        if step.dense:
            parts = [ops.band(group.q, *group.keys[:2], group.span())]
        else:
            parts = _read(ops, group, picks[n % len(picks)], step)
        if memory is not None:
            parts.append(Partial(memory.out[:, group.heads], memory.lse[:, group.heads]))
        outputs.append(ops.merge(parts))
    return outputs[0] if len(outputs) == 1 else torch.cat([x.transpose(1, 2) for x in outputs], 2).transpose(1, 2)


def _indices(ops: Primitives, groups: list[HeadGroup], step: Step) -> list[Tensor]:
    """Top-k slots (B, lists, T, k): for each group with a list per head, or under layer scope one list for all."""
    cache: IndexLayer = step.cache  # type: ignore[assignment]
    shared, full_layer, q = step.indices.by_layer, step.config.full_layer_of(step.layer_idx), groups[0].q
    if step.dense:  # no top-k runs, so get_indices will show -1
        lists = 1 if step.config.index_scope == "layer" else sum(group.q.shape[1] for group in groups)
        if full_layer == step.layer_idx:
            cache.set_picks([q.new_full((len(q), lists, 1), -1, dtype=torch.int32)], step.setting("sparse_topk"))
        return []
    if full_layer < step.layer_idx and full_layer in shared:  # a stock model's last layers may drop earlier queries
        return [picks[:, :, -q.shape[2] :].to(q.device) for picks in shared[full_layer]]
    if not step.indices.keep_all:
        shared.clear()
    if step.config.index_scope == "layer":
        picks = [_top_keys(ops if step.shard is None else AllHeads(ops, step.shard), groups, step, lists=1)]
    else:
        picks = [_top_keys(ops, [group], step, lists=None) for group in groups]
    shared[full_layer] = picks
    cache.set_picks([x[:, :, -1] for x in picks], step.setting("sparse_topk"))
    return picks


def _top_keys(ops: Primitives, groups: list[HeadGroup], step: Step, lists: int | None) -> Tensor:
    """The best keys outside the recent window: by each head's logits, or by probability summed over the groups."""
    widest, recent = groups[-1], step.setting("recent_window_size")
    scoring = [ScoringHeads(g.q, g.keys.keys, g.span(), None if g is widest else g.keys.offset) for g in groups]
    best = TopK(widest.span(recent), step.setting("sparse_topk"), lists)
    if not (lists and step.approximate and step.config.ranks_single_keys(step.layer_idx)):
        return widest.to_slots(ops.select(scoring, best))
    picks = top_keys(ops, widest.q, widest.keys, step, recent, best.count, lists)
    is_short = short_contexts(widest.keys.layout, step)
    return picks if is_short is None else ops.select(scoring, best).where(is_short, picks)


def _read(ops: Primitives, group: HeadGroup, picks: Tensor, step: Step) -> list[Partial]:
    """Attention over the picked keys, and over the recent ones."""
    q, (k, v, layout, offset), config = group.q, group.keys, step.config
    recent, full_layer = step.setting("recent_window_size"), config.full_layer_of(step.layer_idx)
    # The Full layer picked among all keys but its own recent ones, and for local heads within its own window.
    left_out = config.at_layer("recent_window_size", full_layer)
    sees_further = group.window is not None and group.window > config.at_layer("local_window_size", full_layer)
    if recent >= left_out and picks.shape[3] >= layout.n_slots - left_out and offset is None and not sees_further:
        return [ops.band(q, k, v, group.span())]  # every key was picked
    if step.approximate and config.ranks_single_keys(full_layer) and recent <= left_out:
        return read_picks(ops, q, group.keys, step, picks, left_out, recent)
    parts = [ops.blocks(q, k, v, group.span(recent), Blocks(group.from_slots(picks), 1))]
    parts += below_break_even(ops, q, group.keys, step, recent)
    if recent:
        parts.append(ops.band(q, k, v, layout.span(min(recent, group.window or recent))))
    return parts


def _is_short_step(q: Tensor, step: Step) -> bool:
    """Whether it is a step on the CPU kernels whose time would go to calling them, and the fused one can take it."""
    layout, cache = step.layout, step.cache
    if not (layout.goes_on and step.config.index_scope == "head" and step.prefill is None and step.shard is None):
        return False
    is_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or is_transformed(q))
    is_short = q.shape[0] * q.shape[1] * layout.n_slots <= _SHORT_STEP
    return is_inference and is_short and not (step.dense or cache.quantizes) and step.primitives(q).backend == "llvm"


class MemorySparseAttention(TernaryParent, Attention):
    config: MemorySparseConfig
    attend = staticmethod(memory_sparse_attention)

    def __init__(self, config: MemorySparseConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx, TernaryLinear if config.ternary_projections else nn.Linear)
        if config.n_memory_tokens:
            shape = config.num_key_value_heads, config.n_memory_tokens, self.head_dim
            self.memory_keys = Learned(*shape, initializer=partial(init.normal_, std=0.02))
            self.memory_values = Learned(*shape, initializer=partial(init.normal_, std=0.02))
            start = partial(init.constant_, val=config.memory_bias_init)
            self.memory_bias = Learned(config.num_attention_heads, initializer=start)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> tuple[Tensor]:
        # Outside a decode step the weights may have changed, so their cached ternary form is dropped.
        if self.config.ternary_projections and not (x.shape[1] == 1 and not step.layout.fresh):
            for module in self.modules():
                if isinstance(module, TernaryLinear):
                    module.forget()
        return (self.output(self._heads_output(x, step)),)

    def _heads_output(self, x: Tensor, step: Step) -> Tensor:
        q, n_local = self.queries(x), self.config.num_local_heads
        if _is_short_step(q, step):
            return self._short_step(x, q, step)
        memory = self._read_memory(q, step) if self.config.n_memory_tokens else None
        q, (k, v) = self.rotate(q, step), self.keys_and_values(x, step)
        local = step.cache.update(k[:, :n_local], v[:, :n_local], step.layout, ordered=True) if n_local else None
        keys = step.cache.extend(k[:, n_local:], v[:, n_local:], step.layout) if n_local < k.shape[1] else None
        return self.attend(q, keys, step, local, memory)

    def _short_step(self, x: Tensor, unrotated: Tensor, step: Step) -> Tensor:
        """The same with one call for each group of heads, and without putting the window's ring in order."""
        from ..ops.cpu.topk_step import Heads, topk_step_llvm

        config, layout, shared = self.config, step.layout, step.indices.by_layer
        cache: IndexLayer = step.cache  # type: ignore[assignment]
        q, (k, v), n_local = self.rotate(unrotated, step), self.keys_and_values(x, step), config.num_local_heads
        memory, groups = None, []
        if config.n_memory_tokens:
            bias = self.memory_bias(q.new_empty(0, dtype=torch.float32))
            memory = [unrotated, self.memory_keys(q), self.memory_values(q), bias]
        (local_k, k), (local_v, v) = (y.split_with_sizes([n_local, y.shape[1] - n_local], 1) for y in (k, v))
        if (window := cache.window) is not None:
            groups.append((window.window, window.is_ring, cache.update(local_k, local_v, layout)))
        if k.shape[1]:
            groups.append((layout.n_slots, False, cache.extend(k, v, layout)))
        if selects := (full_layer := config.full_layer_of(step.layer_idx)) not in shared:
            count, size = min(step.setting("sparse_topk"), layout.n_slots), q.shape[1] // config.num_key_value_heads
            shapes = [(len(q), keys.keys.shape[1] * size, 1, count) for *_, keys in groups]
            shared.clear()
            shared[full_layer] = [q.new_empty(shape, dtype=torch.int32) for shape in shapes]
        out, first = torch.empty_like(q), 0
        for (width, is_ring, keys), picks in zip(groups, shared[full_layer], strict=True):
            heads = Heads(first, keys.keys, keys.values, picks.cpu(), width, is_ring)
            topk_step_llvm(out, q, heads, layout, step.setting("recent_window_size"), selects, memory)
            first += picks.shape[1]
        if selects:
            cache.picks.set(torch.cat(shared[full_layer], 1).squeeze(2))
        return out

    def _read_memory(self, unrotated: Tensor, step: Step) -> Partial:
        """Memory tokens have no position, so the query meets them before RoPE."""
        own = (lambda by_head: by_head) if step.shard is None else step.shard.own
        k, v = (own(x(unrotated)).expand(len(unrotated), -1, -1, -1) for x in (self.memory_keys, self.memory_values))
        span = step.layout.once("memory tokens", lambda: Span(zero := step.layout.stop[:1] * 0, zero + k.shape[2]))
        out, lse = step.primitives(unrotated).band(unrotated, k, v, span)
        return Partial(out, lse + own(self.memory_bias(lse))[:, None])


class MemorySparseModel(FewKeysModel):
    config_class, cache_class, attention_class = MemorySparseConfig, IndexCache, MemorySparseAttention

    @property
    def splits_by_head(self) -> bool:
        """A ternary layer's scales cover the whole matrix, and local heads would all fall to the first processes."""
        return not (self.config.ternary_projections or self.config.num_local_heads)


class MemorySparseForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = MemorySparseConfig, IndexCache, MemorySparseModel


class MemorySparseForSequenceClassification(FewKeysForSequenceClassification):
    config_class, model_class = MemorySparseConfig, MemorySparseModel


class MemorySparseForTokenClassification(FewKeysForTokenClassification):
    config_class, model_class = MemorySparseConfig, MemorySparseModel
