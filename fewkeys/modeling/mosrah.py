"""Mixture of Sparse Routed Attention Heads, from Chris O'Quinn's SHRAM: a local path plus K of L routed heads.

A routed head is an expert: it attends only among the tokens that are routed to it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from ..cache.mosrah import MoSRAHCache, MoSRAHLayer
from ..configuration.mosrah import MoSRAHConfig
from ..integrations.quantization import UnquantizedLinear, UnquantizedParent
from ..integrations.trainer import keep_router_loss
from ..ops.dispatch import Routes
from ..ops.layout import assign_slots
from ..ops.modes import refuse_vmap
from ..ops.types import accumulation_dtype
from .attention import Attention, Step, WindowAttention
from .backbone import FewKeysModel
from .causal_lm import FewKeysForCausalLM
from .ensemble import BottleneckedEnsembleAttention, Packing, RoutedStep, head_layout
from .heads import FewKeysForSequenceClassification, FewKeysForTokenClassification
from .inputs import IGNORED
from .routing import balance_loss, best_heads, head_mask, regret_loss, route_in_rounds


class RoutingTotals(NamedTuple):
    """Of the layers so far. A decode step has none."""

    loss: Tensor  # (B, T): each token's auxiliary loss, summed
    load: Tensor  # (layers, L): the tokens that each head received
    logits: Tensor  # (layers, B, T, L)


class GlobalHeads(Attention):
    """Heads that every token goes to, like the shared experts of a mixture. They are plain causal attention."""

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> tuple[Tensor]:
        cache: MoSRAHLayer = step.cache  # type: ignore[assignment]
        q, new = self.rotate(self.queries(x), step), self.keys_and_values(x, step._replace(prefix=None))
        keys = cache.extend(*new, step.layout, cache.global_buffers)
        return (self.output(step.primitives(q).window(q, *keys[:3])),)


class MoSRAHAttention(UnquantizedParent):
    """The sum of a local path over a window, global heads, and a routed path where each token goes to K of L heads."""

    def __init__(self, config: MoSRAHConfig, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.local = WindowAttention(config, layer_idx)
        n_global = config.num_global_heads
        self.global_heads = GlobalHeads(config, layer_idx, n_heads=n_global) if n_global else None
        self.router = UnquantizedLinear(config.hidden_size, config.num_mosrah_heads, bias=False)
        self.ensemble = BottleneckedEnsembleAttention(config, layer_idx)

    def forward(self, x: Tensor, residual: Tensor, step: Step, *from_previous: Tensor) -> tuple[Tensor, ...]:
        layout, count, balanced = step.layout, self.config.num_selected_heads, self.config.routing == "balanced"
        cache: MoSRAHLayer = step.cache  # type: ignore[assignment]
        unrouted = self.local(x, residual, step)[0]  # first, so that a GPU is busy while the host works out the routes
        if self.global_heads is not None:
            unrouted = unrouted + self.global_heads(x, residual, step)[0]
        logits, ensemble = self.router(x).to(accumulation_dtype(x.dtype)), self.ensemble
        if type(ensemble) is BottleneckedEnsembleAttention and ensemble.takes_step(x, cache, layout):
            assert step.rotation is not None
            packing = RoutedStep(cache, layout, logits, step.rotation)
            return (unrouted + ensemble(x, step.rotation.positions, layout.live, packing=packing),)
        heads = (
            route_in_rounds(logits, count, layout, cache.open_round(layout)) if balanced else best_heads(logits, count)
        )
        cache.record_routes(heads, layout)
        routed = head_mask(heads, logits.shape[2], layout.live)
        weights = torch.zeros_like(logits).scatter(2, heads, logits.gather(2, heads).softmax(2))
        out = unrouted + self._attend(x, heads, routed, weights, step)
        if x.shape[1] == 1 and not layout.fresh:  # decoding needs no losses
            return (out,)
        loss = (regret_loss if balanced else balance_loss)(logits.softmax(2), routed, count, layout) * layout.live
        load, logits = routed.sum((0, 1))[None], logits[None]
        if from_previous:
            before = RoutingTotals(*from_previous)
            loss, load, logits = before.loss + loss, torch.cat([before.load, load]), torch.cat([before.logits, logits])
        return out, *RoutingTotals(loss, load, logits)

    def _attend(self, x: Tensor, heads: Tensor, routed: Tensor, weights: Tensor, step: Step) -> Tensor:
        """Packs the tokens by head, runs the heads, and returns each token's weighted sum of their outputs."""
        cache: MoSRAHLayer = step.cache  # type: ignore[assignment]
        routed, past = routed.mT, cache.head_bounds(x)  # (B, L, T)
        starts = None if step.layout.plain else step.layout.opens_document[:, None]
        start, stop = assign_slots(routed, starts, *past)
        cache.set_head_bounds(start[..., -1:], stop[..., -1:])
        assert step.rotation is not None
        in_main = self.config.rope_mode == "main_sequence"
        positions = step.rotation.positions[:, None].expand_as(stop) if in_main else stop - start - 1
        weights, active, routes, active_heads, rope_cache = weights.mT, routed, None, None, None
        if x.shape[1] > 1:
            tokens, active, routes = _pack(heads, routed, stop - past.stop - 1)
            start, stop, positions, weights = (y.gather(2, tokens) for y in (start, stop, positions, weights))
        else:
            active_heads = (
                heads[:, 0] if heads.numel() <= routed.shape[1] else None
            )  # more rows need all the weights anyway
            rope_cache = step.layout if in_main else None
        layout = head_layout(cache, active, start, stop, past, x.shape[1] > 1)
        packing = Packing(cache, layout, weights * active, routes, active_heads, rope_cache)
        return self.ensemble(x, positions, active, packing=packing)


def _pack(heads: Tensor, routed: Tensor, rank: Tensor) -> tuple[Tensor, Tensor, Routes]:
    """MoE dispatch: each head's token indices (B, L, capacity), which of them are in use, and the routes back.

    `heads` is (B, T, K). `routed` and `rank`, a token's place among its head's new ones, are (B, L, T).
    """
    batch, n_heads, length = routed.shape
    columns = torch.arange(length, device=rank.device)
    refuse_vmap(rank)
    width = max(int(rank[..., -1].max()) + 1, 1)
    # Unused places name the last token, so that bounds never fall along a head.
    tokens = rank.new_full((batch, n_heads, width + 1), length - 1)
    tokens = tokens.scatter_(2, rank.where(routed, width), columns.expand_as(rank))[..., :width]
    rows = torch.arange(batch, device=rank.device)[:, None, None]
    places = (rows * n_heads + heads) * width + rank.mT.gather(2, heads).clamp(min=0)
    routes = Routes((rows * length + tokens).flatten(), places.flatten(0, 1), routed.any(1).view(-1, 1))
    return tokens, columns[:width] <= rank[..., -1:], routes


@dataclass
class MoSRAHModelOutput(BaseModelOutputWithPast):
    token_aux_loss: Tensor | None = None  # (B, T): the loss of each token's document, averaged over the layers
    head_load: Tensor | None = None  # (layers, L): the tokens that each head received
    router_logits: tuple[Tensor, ...] | None = None  # (B * T, L) per layer


@dataclass
class MoSRAHCausalLMOutput(CausalLMOutputWithPast):
    aux_loss: Tensor | None = None
    head_load: Tensor | None = None


class MoSRAHModel(FewKeysModel):
    config_class, cache_class, attention_class = MoSRAHConfig, MoSRAHCache, MoSRAHAttention

    def build_output(self, shared: list[Any], **fields: Any) -> MoSRAHModelOutput:
        if shared:
            totals = RoutingTotals(*shared)
            new = slice(-fields["last_hidden_state"].shape[1], None)  # without a tuned prefix
            fields.update(token_aux_loss=totals.loss[:, new] / len(totals.load), head_load=totals.load)
            fields.update(router_logits=totals.logits[:, :, new].flatten(1, 2).unbind())
        return MoSRAHModelOutput(**fields)


class MoSRAHForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = MoSRAHConfig, MoSRAHCache, MoSRAHModel

    def train(self, mode: bool = True) -> MoSRAHForCausalLM:
        keep_router_loss(self.config)
        return super().train(mode)

    def build_output(
        self, base: MoSRAHModelOutput, targets: Tensor | None, n_targets: Tensor | int | None, **fields: Any
    ) -> MoSRAHCausalLMOutput:
        by_token = base.token_aux_loss
        if by_token is not None and base.head_load is not None:
            if targets is None:
                aux_loss = by_token.sum() / (base.head_load[0].sum() // self.config.num_selected_heads).clamp(min=1)
            else:
                counted = targets.to(by_token.device) != IGNORED
                n_targets = counted.sum().clamp(min=1) if n_targets is None else n_targets
                aux_loss = (by_token * counted).sum() / torch.as_tensor(n_targets, device=by_token.device)
            if fields["loss"] is not None:
                fields["loss"] = fields["loss"] + self.config.router_aux_loss_coef * aux_loss.to(fields["loss"].device)
            fields.update(aux_loss=aux_loss, head_load=base.head_load)
        return MoSRAHCausalLMOutput(**fields)


class MoSRAHForSequenceClassification(FewKeysForSequenceClassification):
    config_class, model_class = MoSRAHConfig, MoSRAHModel


class MoSRAHForTokenClassification(FewKeysForTokenClassification):
    config_class, model_class = MoSRAHConfig, MoSRAHModel
