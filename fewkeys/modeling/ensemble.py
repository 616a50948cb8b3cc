"""MoSRAH's routed heads, each over the tokens that were packed for it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from ..cache.mosrah import MoSRAHCache, MoSRAHLayer
from ..configuration.mosrah import MoSRAHConfig
from ..ops.dispatch import Routes, move
from ..ops.layout import Layout, assign_slots
from ..ops.types import Memo
from .linear import is_faster_in_float32, kernel_takes
from .rope import Rope, Rotation


class Packing(NamedTuple):
    """How a MoSRAH layer's tokens are dispatched to its routed heads, and how their outputs are combined."""

    store: MoSRAHLayer
    layout: Layout  # with one row per row and head
    weights: Tensor  # (B, L, T): applied before the output matrices, where vectors are short
    routes: Routes | None  # None for a single token, which has one place in every head
    heads: Tensor | None  # (B, K): in a decode step, the only active heads
    memo: Memo | None  # the forward's, where all layers have the same positions


class RoutedStep(NamedTuple):
    """In place of a `Packing`, for a decode step on the CPU kernels, which route the token too."""

    store: MoSRAHLayer
    layout: Layout  # the model's own
    logits: Tensor  # (B, 1, L)
    rotation: Rotation  # of the local path


class BottleneckedEnsembleAttention(nn.Module):
    """L independent heads, each with its own Q, K, V and output matrices."""

    in_generate = False  # on the CPU kernels; see modeling/linear.py

    def __init__(self, config: MoSRAHConfig, layer_idx: int = 0) -> None:
        super().__init__()
        if config.is_dense(layer_idx):
            raise ValueError(f"layer_types gives layer {layer_idx} no routed heads. Pass a mosrah layer's layer_idx.")
        self.config, self.layer_idx = config, layer_idx
        n_heads, width, size = config.num_mosrah_heads, config.hidden_size, config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Parameter(torch.empty(n_heads, width, size)) for _ in range(3))
        self.o_proj = nn.Parameter(torch.empty(n_heads, size, width))
        self.rope = Rope(config, config.mosrah_rope_parameters)
        self.initialize()

    def initialize(self) -> None:
        """Xavier over each whole stack. Matrix by matrix, the heads' outputs would drown the embeddings."""
        for weight in (self.q_proj, self.k_proj, self.v_proj, self.o_proj):
            init.xavier_uniform_(weight)

    def forward(
        self,
        packed_embeddings: Tensor,
        position_ids: Tensor,
        active_mask: Tensor,
        cache: MoSRAHCache | None = None,
        *,
        packing: Packing | RoutedStep | None = None,
    ) -> Tensor:
        """(B, L, T, d), (B, L, T) and (B, L, T) -> (B, L, T, d), which is zero where not active.

        An active query sees its head's cached keys, and the active keys up to itself. With a `packing`, a layer's
        tokens (B, n, d) come in and go out, so that the K copies of each need not outlive the projections.
        """
        x, shape = packed_embeddings, active_mask.shape
        if isinstance(packing, RoutedStep):
            return self._step(x, *packing)
        if packing is None:
            self._check_shapes(x, position_ids, active_mask)
            qkv = self._project_in(x.where(active_mask.bool()[..., None], 0))
            return _project(self._attend(*qkv, position_ids, *self._continue(active_mask.bool(), cache)), self.o_proj)
        store, layout, weights, routes, heads, memo = packing
        if routes is not None:
            qkv = self._project_in(move(x.flatten(0, 1), routes, to_heads=True).unflatten(0, shape))
        else:
            qkv = self._project_in(x[:, None].expand(*shape, -1)) if heads is None else self._project_step(x, heads)
        out = self._attend(*qkv, position_ids, store, layout, memo)
        del qkv
        out = out * weights[..., None].to(out.dtype)
        if routes is not None:
            return move(_project(out, self.o_proj).flatten(0, 2), routes, to_heads=False).view(x.shape)
        if heads is None:
            return _project(out, self.o_proj).sum(1, dtype=out.dtype)
        chosen = out[:, :, 0].take_along_dim(heads[..., None], 1)
        return self._project_chosen(chosen, [self.o_proj], heads).sum(1, keepdim=True, dtype=out.dtype)

    def takes_step(self, x: Tensor, store: MoSRAHLayer, layout: Layout) -> bool:
        """Whether a `RoutedStep` will do. It replaces some sixty calls, which are most of a short step's time."""
        if not (self.in_generate and layout.goes_on and kernel_takes(x, self.q_proj)) or self.training:
            return False
        keys = store.key_buffer.value
        return keys is not None and keys.dtype == x.dtype and self.config.rope_mode == "main_sequence"

    def _step(self, x: Tensor, store: MoSRAHLayer, layout: Layout, logits: Tensor, rotation: Rotation) -> Tensor:
        from ..ops.cpu.routed_step import routed_step_llvm

        config, positions = self.config, rotation.positions
        if config.mosrah_rope_parameters != config.rope_parameters:
            rotation = layout.once("routed step's rotation", lambda: self.rope.at(positions, x.dtype))
        weights: list[Tensor] = [self.q_proj, self.k_proj, self.v_proj, self.o_proj]
        out, heads, bounds = routed_step_llvm(
            x, logits, rotation[1:], weights, store.room_for_step(), layout, config.num_selected_heads, store.round
        )
        store.bounds.replace(bounds)
        store.record_routes(heads, layout)
        return out

    def _project_in(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each (B * L, 1, T, D)."""
        matrices: list[Tensor] = [self.q_proj, self.k_proj, self.v_proj]
        if x.shape[2] > self.config.hidden_size:  # then reading the input once saves more than joining
            matrices = [torch.cat(matrices, 2)]
        projected = [_project(x, matrix).flatten(0, 1)[:, None] for matrix in matrices]
        q, k, v = projected if len(projected) == 3 else projected[0].chunk(3, 3)
        return q, k, v

    def _project_step(self, x: Tensor, heads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same for one token (B, 1, d), and zero but in its own heads."""
        chosen = self._project_chosen(x.expand(*heads.shape, -1), [self.q_proj, self.k_proj, self.v_proj], heads)
        everywhere = chosen.new_zeros(x.shape[0], self.q_proj.shape[0], chosen.shape[2])
        everywhere = everywhere.scatter(1, heads[..., None].expand_as(chosen), chosen)
        q, k, v = everywhere.view(-1, 1, 1, chosen.shape[2]).chunk(3, 3)
        return q, k, v

    def _project_chosen(self, x: Tensor, weights: list[Tensor], heads: Tensor) -> Tensor:
        """(B, K, m) by the matrices of `heads` in each of the weights (L, m, n), with the results side by side."""
        if self.in_generate and kernel_takes(x, weights[0]):
            from ..ops.cpu.linear import chosen_products_llvm

            return chosen_products_llvm(x, weights, heads)
        size, chosen = x.shape[2], heads.reshape(-1)
        x = x.reshape(-1, size)
        if x.is_cpu and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
            # As weighted sums of the matrices' rows, which copies none of them.
            rows = torch.arange(size, device=x.device).add(chosen[:, None], alpha=size)
            parts = [F.embedding_bag(rows, y.flatten(0, 1), per_sample_weights=x, mode="sum") for y in weights]
        else:
            parts = [x[:, None] @ weight.index_select(0, chosen) for weight in weights]
        return torch.cat(parts, -1).view(*heads.shape, -1)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        store: MoSRAHLayer,
        layout: Layout,
        memo: Memo | None = None,
    ) -> Tensor:
        rotation = (memo or Memo()).once("routed rotation", lambda: self.rope.at(positions.flatten(0, 1), q.dtype))
        backend = self.config.backend
        k, v, *_ = store.extend(rotation.apply(k, backend), v, layout)
        dropout = self.config.attention_dropout if self.training else 0.0
        ops = store.primitives(
            backend, q.unflatten(0, positions.shape[:2])[:, :, 0], None, dropout, layout.n_slots * store.round
        )
        return ops.window(rotation.apply(q, backend), k, v, layout)[:, 0].unflatten(0, positions.shape[:2])

    def _continue(self, active: Tensor, cache: MoSRAHCache | None) -> tuple[MoSRAHLayer, Layout]:
        if cache is not None and getattr(cache, "mechanism", None) != "mosrah":
            raise ValueError(f"cache must be a MoSRAHCache, not a {type(cache).__name__}.")
        store = (
            MoSRAHLayer(self.config, self.layer_idx, kept=False)
            if cache is None
            else cache.attention_layers[self.layer_idx]
        )
        past = store.head_bounds(active)
        start, stop = assign_slots(active, None, *past)
        layout = head_layout(store, active, start, stop, past, measure=True)
        store.set_head_bounds(start[..., -1:], stop[..., -1:])
        return store, layout

    def _check_shapes(self, embeddings: Tensor, position_ids: Tensor, active_mask: Tensor) -> None:
        n_heads, width = self.config.num_mosrah_heads, self.config.hidden_size
        if embeddings.ndim != 4 or embeddings.shape[1::2] != (n_heads, width) or not embeddings.numel():
            raise ValueError(f"packed_embeddings must be (B, {n_heads}, T, {width}), not {tuple(embeddings.shape)}.")
        for name, x in (("position_ids", position_ids), ("active_mask", active_mask)):
            if x.shape != embeddings.shape[:3]:
                raise ValueError(f"{name} must be {tuple(embeddings.shape[:3])}, not {tuple(x.shape)}.")


def head_layout(
    store: MoSRAHLayer, active: Tensor, start: Tensor, stop: Tensor, past: tuple[Tensor, Tensor], measure: bool
) -> Layout:
    """The layout of packed tokens (B, L, T), with one row per row and head."""
    rows = [x.flatten(0, 1) for x in (active, start, stop)]
    past = past[0].flatten(0, 1), past[1].flatten(0, 1)
    room = store.capacity and store.capacity // store.round
    if not measure:
        return Layout(rows[0], rows[1], rows[2], past, room or max(int(stop.max()), 1))
    layout = Layout.measured(rows[0], rows[1], rows[2], past)
    if room and layout.n_slots > room:
        raise ValueError(f"A routed head of the static cache is full at {room} tokens.")
    return layout


def _project(x: Tensor, weight: Tensor) -> Tensor:
    if is_faster_in_float32(x, weight):
        return _project(x.float(), weight.float()).to(x.dtype)
    return torch.einsum("bltm,lmn->bltn", x, weight)
