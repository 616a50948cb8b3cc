"""Native Sparse Attention (Yuan et al., arXiv 2502.11089): compress, select and slide, mixed by a gate."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..cache.nsa import NSACache, NSALayer
from ..configuration.nsa import FORCED_BLOCKS, NSAConfig
from ..integrations.quantization import UnquantizedLinear, UnquantizedParent
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Partial, ScoringHeads, Span, TopK, accumulation_dtype
from .attention import Attention, Step
from .backbone import SparseModel
from .causal_lm import FewKeysForCausalLM
from .layers import Learned, initialized


class Branches:
    """The three branches of one layer, over its keys and values and their summaries."""

    def __init__(
        self, config: NSAConfig, layer_idx: int, ops: Primitives, layout: Layout, keys: tuple[Tensor, ...]
    ) -> None:
        self.ops, self.layout, self.read_summaries = ops, layout, config.read_summaries
        self.k, self.v, *self.summaries = keys
        self.summary_k = self.summaries[0]
        self.run, self.block = config.compress_block_size, config.select_block_size
        self.budget = config.at_layer("nsa_select_topk", layer_idx)
        self.window = config.at_layer("sliding_window_size", layer_idx)
        self.lag = self.window if config.gate == "mass" else 0  # the horizon is this far behind the query
        self.finished = layout.span(skip=self.lag, unit=self.run)

    def compress(self, q: Tensor, skip: Blocks | None = None) -> Partial:
        return self.ops.band(q, self.summary_k, self.summaries[1], self.finished, skip)

    def compress_and_pick(self, q: Tensor) -> tuple[Partial, Tensor]:
        compressed, voters = self.ops.scoring_band(q, self.summary_k, self.summaries[1], self.finished)
        return compressed, self.pick_by_query(voters)

    def select(self, q: Tensor, picks: Tensor) -> Partial:
        return self.ops.blocks(q, self.k, self.v, self.layout.span(skip=self.lag), Blocks(picks, self.block))

    def slide(self, q: Tensor) -> Partial:
        return self.ops.band(q, self.k, self.v, self.layout.span(self.window))

    def pick_by_query(self, voters: ScoringHeads) -> Tensor:
        """The first block, the two newest, and the others whose summaries the group attends to most."""

        def split() -> tuple[Tensor, Span]:
            reach = self.layout.span(skip=self.lag)
            first, newest = reach.lo // self.block, (reach.hi - 1) // self.block
            forced = [first.where(newest >= first, -1), *(n.where(n > first, -1) for n in (newest - 1, newest))]
            return torch.stack(forced, -1), Span(first + 1, newest - 1)

        forced, others = self.layout.once(("forced blocks", self.lag), split)
        ballot = TopK(others, self.budget - FORCED_BLOCKS, lists=self.k.shape[1], pool=self.block // self.run)
        return _with(forced, self.ops.select([voters], ballot))

    def pick_by_key(self, u: Tensor, block_k: Tensor) -> Tensor:
        """The finished blocks that score best against u, and the query's own unfinished one."""
        finished, stop = self.layout.span(unit=self.block), self.layout.stop
        own = (stop // self.block).where(stop % self.block > 0, -1).int()[..., None]
        voters = ScoringHeads(u.expand(*block_k.shape[:2], stop.shape[1], -1), block_k, finished)
        return _with(own, self.ops.select([voters], TopK(finished, self.budget, lists=None)))

    def by_mass(self, q: Tensor, dense: bool = False) -> Tensor:
        """One softmax over the window, the selected older blocks, and the summaries of the rest if they are read."""
        covered = self.layout.n_slots <= self.window + self.budget * self.block
        if dense or (covered and not self.summary_k.requires_grad):  # in training, the key map must stay in the graph
            return self.ops.window(q, self.k, self.v, self.layout)
        picks = self.pick_by_query(ScoringHeads(q, self.summary_k, self.finished))
        if not self.read_summaries:
            return self.ops.merge([self.select(q, picks), self.slide(q)])
        rest = self.compress(q, skip=Blocks(picks, self.block // self.run))
        stand_ins = Partial(rest.out, rest.lse + math.log(self.run))  # each summary stands for a run of keys
        return self.ops.merge([stand_ins, self.select(q, picks), self.slide(q)])


def _with(forced: Tensor, picks: Tensor) -> Tensor:
    return torch.cat([forced[:, None].expand(*picks.shape[:3], -1), picks], -1)


class NSAAttention(UnquantizedParent, Attention):
    config: NSAConfig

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
        layout = step.layout
        cache: NSALayer = step.cache  # type: ignore[assignment]
        q = self.rotate(self.queries(x), step)
        k, v, *_ = cache.extend(*self.keys_and_values(x, step), layout)
        summaries = cache.summaries(k, v, layout, self.compress_proj)
        ops = self.primitives(q, step)
        branches = Branches(self.config, self.layer_idx, ops, layout, (k, v, *summaries))
        if self.config.gate == "mass":
            return (self.output(branches.by_mass(q, step.dense)),)

        if self.config.select_by == "query":
            compressed, picks = branches.compress_and_pick(q)
            selected = branches.select(q, picks)
        else:
            compressed, u = branches.compress(q), self.block_scorer(q)
            # Adding u . k to the logits is what lets u learn.
            selected = branches.select(q + u / ops.scale, branches.pick_by_key(u, cache.means("block_keys", k, layout)))
        return (self.output(ops.mix([compressed.out, selected.out, branches.slide(q).out], self._gates(x))),)

    def _gates(self, x: Tensor) -> Tensor:
        """Broadcastable to (3, B, H, T)."""
        logits = self.branch_gate(x).to(accumulation_dtype(x.dtype))
        if self.config.gate == "softmax":
            return logits.softmax(0).view(3, 1, 1, 1)
        return logits.sigmoid().unflatten(2, (-1, 3)).permute(3, 0, 2, 1)


class NSAModel(SparseModel):
    config_class, cache_class, attention_class = NSAConfig, NSACache, NSAAttention


class NSAForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = NSAConfig, NSACache, NSAModel
