"""Native Sparse Attention (Yuan et al., arXiv 2502.11089): compress, select and slide, mixed by a gate."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..cache.nsa import NSACache, NSALayer, block_means
from ..cache.window import Keys
from ..configuration.nsa import FORCED_BLOCKS, NSAConfig
from ..integrations.quantization import UnquantizedLinear, UnquantizedParent
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Partial, ScoringHeads, Span, TopK, accumulation_dtype
from .attention import Attention, Step
from .backbone import FewKeysModel
from .causal_lm import FewKeysForCausalLM
from .decode import read_picks, short_contexts, top_keys
from .fast_paths import with_fast_paths
from .heads import FewKeysForSequenceClassification, FewKeysForTokenClassification
from .layers import Learned, initialized
from .prefill import prompt_attention


@with_fast_paths
def nsa_attention(
    q: Tensor,
    keys: Keys,
    step: Step,
    key_map: Callable[[Tensor], Tensor] | None = None,
    gates: Tensor | None = None,
    block_scorer: Tensor | None = None,
) -> Tensor:
    """(B, H, T, D) from rotated queries of that shape. The last three are learned; pretrained weights have none.

    `key_map` turns a block's mean key into its compressed key. `gates`, broadcastable to (3, B, H, T), weigh the
    compressed, selected and window branches; without them one softmax covers all three (the "mass" gate). With
    `block_scorer` (D,), blocks are ranked by its dot product with their mean key, whatever the query.
    """
    config: NSAConfig = step.config
    cache: NSALayer = step.cache  # type: ignore[assignment]
    (k, v, layout, _), ops = keys, step.primitives(q)
    window, topk = step.setting("sliding_window_size"), step.setting("nsa_select_topk")
    block_size = config.select_block_size
    # Under one softmax no key may count twice, so the other two branches end where the window begins.
    skipped = window if gates is None else 0

    if step.prefill is not None and config.ranks_single_keys(step.layer_idx):  # neither fast path reads a summary
        if step.dense:
            out = prompt_attention(q, keys, step)
        else:  # as many keys, but the best single ones
            picks = top_keys(ops, q, keys, step, window, topk * block_size, lists=k.shape[1])
            out = ops.merge(read_picks(ops, q, keys, step, picks, window, window))
        if step.approximate and (is_short := short_contexts(layout, step)) is not None:
            return nsa_attention(q, keys, step._replace(approximate=False, prefill=None), key_map).where(is_short, out)
        if cache.capacity is None:
            cache.skip_selection()
        else:  # its summaries stay in place
            block_means(cache, cache.summary_keys, k, step.layout, q.dtype)
        return out

    # A summary, the paper's compressed token, is the mean of a block. A query sees those of finished blocks.
    means = partial(block_means, cache, layout=step.layout, dtype=q.dtype)
    if config.read_summaries:
        summary_k, summary_v = means(cache.summary_keys, k, then=key_map), means(cache.summary_values, v)
    else:  # they serve only to select blocks
        summary_k = means(cache.summary_keys, k.detach())

    finished = layout.span(skip=skipped, unit=config.compress_block_size)

    def selected_attention(queries: Tensor, blocks: Tensor) -> Partial:
        return ops.blocks(queries, k, v, layout.span(skip=skipped), Blocks(blocks, block_size))

    def window_attention() -> Partial:  # a band is attention over one range of keys per query
        return ops.band(q, k, v, layout.span(window))

    if gates is None:
        covered = layout.n_slots <= config.budget(step.layer_idx)
        if step.dense or (covered and not summary_k.requires_grad):  # in training, key_map must stay in the graph
            return prompt_attention(q, keys, step)
        blocks = _top_blocks_by_query(ops, ScoringHeads(q, summary_k, finished), layout, skipped, topk, config)
        parts = [selected_attention(q, blocks), window_attention()]
        if config.read_summaries:  # of the blocks that were not selected, each weighing as much as its keys
            rest = ops.band(q, summary_k, summary_v, finished, Blocks(blocks, block_size // config.compress_block_size))
            parts.insert(0, Partial(rest.out, rest.lse + math.log(config.compress_block_size)))
        return ops.merge(parts)

    if block_scorer is None and layout.n_slots <= topk * block_size:  # every block is picked
        compressed, selected = (ops.band(q, *x) for x in ((summary_k, summary_v, finished), (k, v, layout.span())))
        if layout.n_slots <= window and not step.dropout:
            return ops.mix([compressed.out, selected.out, selected.out], gates)
    elif block_scorer is None:
        compressed, scoring = ops.scoring_band(q, summary_k, summary_v, finished)
        selected = selected_attention(q, _top_blocks_by_query(ops, scoring, layout, skipped, topk, config))
    else:
        compressed = ops.band(q, summary_k, summary_v, finished)
        block_k = means(cache.block_keys, k)
        blocks = _top_blocks_by_key(ops, block_scorer, block_k, layout, topk, block_size)
        # Adds block_scorer . k to each logit. A top-k has no gradient, so the scorer learns only here.
        selected = selected_attention(q + block_scorer / ops.scale, blocks)
    return ops.mix([compressed.out, selected.out, window_attention().out], gates)


def _top_blocks_by_query(
    ops: Primitives, scoring: ScoringHeads, layout: Layout, skipped: int, topk: int, config: NSAConfig
) -> Tensor:
    """(B, Hkv, T, topk): the first block, the two newest, and those whose summaries the group attends to most."""
    size = config.select_block_size

    def forced_and_candidates() -> tuple[Tensor, Span]:
        visible = layout.span(skip=skipped)
        first, newest = visible.lo // size, (visible.hi - 1) // size
        forced = [first.where(newest >= first, -1), *(n.where(n > first, -1) for n in (newest - 1, newest))]
        return torch.stack(forced, -1), Span(first + 1, newest - 1)

    forced, candidates = layout.once(("forced blocks", skipped, size), forced_and_candidates)
    best = TopK(candidates, topk - FORCED_BLOCKS, lists=scoring.k.shape[1], pool=size // config.compress_block_size)
    return _prepend(forced, ops.select([scoring], best))


def _top_blocks_by_key(ops: Primitives, u: Tensor, block_k: Tensor, layout: Layout, topk: int, size: int) -> Tensor:
    """(B, Hkv, T, topk + 1): the query's own unfinished block, and the finished ones that score best against u."""
    finished, stop = layout.span(unit=size), layout.stop
    own = (stop // size).where(stop % size > 0, -1).int()[..., None]
    scoring = ScoringHeads(u.expand(*block_k.shape[:2], stop.shape[1], -1), block_k, finished)
    return _prepend(own, ops.select([scoring], TopK(finished, topk, lists=None)))


def _prepend(forced: Tensor, blocks: Tensor) -> Tensor:
    return torch.cat([forced[:, None].expand(*blocks.shape[:3], -1), blocks], -1)


class NSAAttention(UnquantizedParent, Attention):
    config: NSAConfig
    attend = staticmethod(nsa_attention)

    def __init__(self, config: NSAConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.compress_proj: nn.Module = nn.Identity()  # no gradient reaches a map that serves selection alone
        if config.read_summaries:
            self.compress_proj = initialized(UnquantizedLinear(self.head_dim, self.head_dim, bias=False), init.eye_)
        if config.select_by == "key":
            self.block_scorer = Learned(self.head_dim, initializer=partial(init.normal_, std=config.initializer_range))
        self.branch_gate: nn.Module
        if config.gate == "sigmoid":
            self.branch_gate = UnquantizedLinear(config.hidden_size, config.num_attention_heads * 3)
        elif config.gate == "softmax":
            self.branch_gate = Learned(3, initializer=init.zeros_)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> tuple[Tensor]:
        q = self.rotate(self.queries(x), step)
        keys = step.cache.update(*self.keys_and_values(x, step), step.layout)
        block_scorer = self.block_scorer(q) if self.config.select_by == "key" else None
        return (self.output(self.attend(q, keys, step, self.compress_proj, self._gates(x), block_scorer)),)

    def _gates(self, x: Tensor) -> Tensor | None:
        if self.config.gate == "mass":
            return None
        logits = self.branch_gate(x).to(accumulation_dtype(x.dtype))
        if self.config.gate == "softmax":
            return logits.softmax(0).view(3, 1, 1, 1)
        return logits.sigmoid().unflatten(2, (-1, 3)).permute(3, 0, 2, 1)


class NSAModel(FewKeysModel):
    config_class, cache_class, attention_class = NSAConfig, NSACache, NSAAttention
    splits_by_head = True


class NSAForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = NSAConfig, NSACache, NSAModel


class NSAForSequenceClassification(FewKeysForSequenceClassification):
    config_class, model_class = NSAConfig, NSAModel


class NSAForTokenClassification(FewKeysForTokenClassification):
    config_class, model_class = NSAConfig, NSAModel
