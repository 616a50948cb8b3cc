"""Memory Sparse Attention: one softmax over learned slots and top-k keys, picked once for several layers (IndexCache,
arXiv 2603.12201)."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..cache.memory_sparse import IndexCache
from ..cache.window import Keys
from ..configuration.memory_sparse import MemorySparseConfig
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Partial, ScoringHeads, Span, TopK
from .attention import Attention, Step
from .backbone import SparseModel
from .causal_lm import FewKeysForCausalLM
from .layers import Learned
from .ternary import TernaryLinear, TernaryParent


class HeadGroup(NamedTuple):
    """The local heads or the others, with their keys."""

    heads: slice
    q: Tensor
    seen: Keys
    window: int | None

    def span(self, skip: int = 0) -> Span:
        return self.seen.layout.span(self.window, skip)

    def to_slots(self, picks: Tensor) -> Tensor:
        offset = self.seen.offset
        return picks if offset is None else torch.where(picks >= 0, picks + offset[:, None, None].int(), -1)

    def from_slots(self, picks: Tensor) -> Tensor:
        offset = self.seen.offset
        return picks if offset is None else torch.where(picks >= 0, picks - offset[:, None, None].int(), -1)


def pick_keys(config: MemorySparseConfig, layer_idx: int, ops: Primitives, groups: list[HeadGroup]) -> list[Tensor]:
    """A Full layer's slots, (B, lists, T, k) for each group or once for all. The group that sees furthest is last."""
    count, recent = config.at_layer("sparse_topk", layer_idx), config.at_layer("recent_window_size", layer_idx)

    def vote(voting: list[HeadGroup], lists: int | None) -> Tensor:
        widest = voting[-1]
        voters = [ScoringHeads(g.q, g.seen.keys, g.span(), None if g is widest else g.seen.offset) for g in voting]
        return widest.to_slots(ops.select(voters, TopK(widest.span(recent), count, lists)))

    if config.index_scope == "layer":
        return [vote(groups, lists=1)]
    return [vote([group], lists=None) for group in groups]


def read_keys(
    config: MemorySparseConfig, layer_idx: int, ops: Primitives, group: HeadGroup, picks: Tensor
) -> list[Partial]:
    """Attention over the picked keys and over the recent ones."""
    q, (k, v, layout, _) = group.q, group.seen
    full_layer = config.full_layer_of(layer_idx)
    recent, unpicked = (config.at_layer("recent_window_size", n) for n in (layer_idx, full_layer))
    wider = group.window is not None and group.window > config.at_layer("local_window_size", full_layer)
    if recent >= unpicked and picks.shape[3] >= layout.n_slots - unpicked and group.seen.offset is None and not wider:
        return [ops.band(q, k, v, group.span())]  # every key was picked
    parts = [ops.blocks(q, k, v, group.span(recent), Blocks(group.from_slots(picks), 1))]
    if recent:
        parts.append(ops.band(q, k, v, layout.span(min(recent, group.window or recent))))
    return parts


def _no_picks(config: MemorySparseConfig, q: Tensor) -> Tensor:
    return q.new_full((len(q), 1 if config.index_scope == "layer" else q.shape[1], 1, 1), -1, dtype=torch.int32)


def _newest(picks: Sequence[Tensor]) -> Tensor:
    """(B, H or 1, k): the last token's picks."""
    if len(picks) == 1:
        return picks[0][:, :, -1]
    width = max([x.shape[3] for x in picks])
    return torch.cat([nn.functional.pad(x[:, :, -1], (0, width - x.shape[3]), value=-1) for x in picks], 1)


class MemorySparseAttention(TernaryParent, Attention):
    config: MemorySparseConfig

    def __init__(self, config: MemorySparseConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx, TernaryLinear if config.ternary_projections else nn.Linear)
        if config.n_memory_tokens:
            shape = config.num_key_value_heads, config.n_memory_tokens, self.head_dim
            self.memory_keys = Learned(*shape, initializer=partial(init.normal_, std=0.02))
            self.memory_values = Learned(*shape, initializer=partial(init.normal_, std=0.02))
            start = partial(init.constant_, val=config.memory_bias_init)
            self.memory_bias = Learned(config.num_attention_heads, initializer=start)

    def forward(self, x: Tensor, residual: Tensor, step: Step, *picks: Tensor) -> tuple[Tensor, ...]:
        config, layer_idx = self.config, self.layer_idx
        if config.ternary_projections and not (x.shape[1] == 1 and not step.layout.fresh):
            for module in self.modules():
                if isinstance(module, TernaryLinear):
                    module.forget()
        heads, picks = self._attend(x, step, picks)
        last_reader = config.full_layer_of(layer_idx + 1) > layer_idx  # then the next layer need not hold two sets
        return self.output(heads), *(() if last_reader else picks)

    def _attend(self, x: Tensor, step: Step, picks: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        config, layer_idx, q = self.config, self.layer_idx, self.queries(x)
        ops = self.primitives(q, step)
        slots = self._read_slots(ops, q, step) if config.n_memory_tokens else None
        q = self.rotate(q, step)
        groups = self._groups(q, *self.keys_and_values(x, step), step)
        if not picks or config.full_layer_of(layer_idx) == layer_idx:
            picks = (_no_picks(config, q),) if step.dense else tuple(pick_keys(config, layer_idx, ops, groups))
            step.cache.set("picks", _newest(picks))
        outputs = [
            self._read(ops, group, None if step.dense else picks[n % len(picks)], slots).transpose(1, 2)
            for n, group in enumerate(groups)
        ]
        heads = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)
        return heads.transpose(1, 2), picks

    def _read(self, ops: Primitives, group: HeadGroup, picks: Tensor | None, slots: Partial | None) -> Tensor:
        """One softmax over the slots and the picked keys, or without picks, all that the group may see."""
        k, v, layout, _ = group.seen
        if picks is not None:
            parts = read_keys(self.config, self.layer_idx, ops, group, picks)
        elif slots is None:
            return ops.window(group.q, k, v, layout, group.window)  # which may be PyTorch's fused attention
        else:
            parts = [ops.band(group.q, k, v, group.span())]
        if slots is not None:
            parts.append(Partial(slots.out[:, group.heads], slots.lse[:, group.heads]))
        return ops.merge(parts)

    def _groups(self, q: Tensor, k: Tensor, v: Tensor, step: Step) -> list[HeadGroup]:
        n_local, groups = self.config.num_local_heads, []
        split = n_local * q.shape[1] // k.shape[1]
        if n_local:
            seen = step.cache.extend_window(k[:, :n_local], v[:, :n_local], step.layout, ordered=True)
            window = self.config.at_layer("local_window_size", self.layer_idx)
            groups.append(HeadGroup(slice(split), q[:, :split], seen, window))
        if n_local < k.shape[1]:
            seen = step.cache.extend(k[:, n_local:], v[:, n_local:], step.layout)
            groups.append(HeadGroup(slice(split, None), q[:, split:], seen, None))
        return groups

    def _read_slots(self, ops: Primitives, unrotated: Tensor, step: Step) -> Partial:
        """The slots have no position, so the query meets them before RoPE."""
        k, v = (slots(unrotated).expand(len(unrotated), -1, -1, -1) for slots in (self.memory_keys, self.memory_values))
        zero = step.layout.stop[:1] * 0
        out, lse = ops.band(unrotated, k, v, step.layout.once("memory slots", lambda: Span(zero, zero + k.shape[2])))
        return Partial(out, lse + self.memory_bias(lse)[:, None])


class MemorySparseModel(SparseModel):
    config_class, cache_class, attention_class = MemorySparseConfig, IndexCache, MemorySparseAttention


class MemorySparseForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = MemorySparseConfig, IndexCache, MemorySparseModel
