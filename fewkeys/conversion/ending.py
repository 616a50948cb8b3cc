"""Tries attention settings on a passage's last tokens alone, over keys that dense attention gave the rest."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache.window import Keys
from ..modeling.attention import SharedIndices, Step
from ..modeling.causal_lm import FewKeysForCausalLM
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from ..utils.distillation import token_divergences


class Ending:
    """`model` is a fresh nsa or memory_sparse conversion. Its own budget plays no part."""

    def __init__(self, model: FewKeysForCausalLM, tokens: Tensor, n_tokens: int) -> None:
        self.model = model
        self.layers: Any = model.model.layers
        x = model.model.embed_tokens(tokens[None].to(model.device))
        self.whole = Layout.without_past(x.new_ones(x.shape[:2], dtype=torch.bool), None)
        whole_step, self.step = self._step(self.whole), self._step(self.whole.last(n_tokens))
        self.keys: list[tuple[Tensor, Tensor]] = []
        self.ends: list[tuple[Tensor, Tensor, Tensor]] = []  # by layer: its input, its queries, its heads' outputs
        for n in range(len(self.layers)):
            q, k, v = self._project(n, x, whole_step)
            heads = self._dense(n, q, k, v, whole_step)
            self.keys.append((k, v))
            self.ends.append((x[:, -n_tokens:].clone(), q[:, :, -n_tokens:].clone(), heads[:, :, -n_tokens:].clone()))
            x = self._finish_layer(n, x, heads)
        self.logits = self._logits(x[:, -n_tokens:])

    def sparse(self, config: Any, layers: Sequence[int]) -> Iterator[Tensor]:
        """Each layer's heads (1, H, T, D) under the budget of `config`. The first layer picks keys for all."""
        layout, indices, config = self.step.layout, SharedIndices(), copy.copy(config)
        if config.mechanism == "memory_sparse":
            config.index_topk_pattern = "F" * (layers[0] + 1) + "S" * (len(self.layers) - layers[0] - 1)
        for n in layers:
            step = Step(config, n, layout, self.layers[n].cache_class(config, n, kept=False), indices)
            yield self.layers[n].self_attn.attend(self.ends[n][1], Keys(*self.keys[n], layout), step)

    def error(self, layer: int, heads: Tensor) -> Tensor:
        """(T,): the squared change that these heads make to the layer's output."""
        change = (heads - self.ends[layer][2])[0].transpose(0, 1).flatten(1)
        return F.linear(change, self.layers[layer].self_attn.o_proj.weight).float().square().sum(1)

    def divergence(self, layer: int, heads: Tensor) -> Tensor:
        """(T,): the change that they make to the predictions, where all other layers attend densely."""
        x = self._finish_layer(layer, self.ends[layer][0], heads)
        for n in range(layer + 1, len(self.layers)):
            q, *new = self._project(n, x, self.step)
            k, v = (torch.cat([old[:, :, : -x.shape[1]], own], 2) for old, own in zip(self.keys[n], new, strict=True))
            x = self._finish_layer(n, x, self._dense(n, q, k, v, self.step))
        return token_divergences(self._logits(x), self.logits)

    def _step(self, layout: Layout) -> Step:
        store = self.layers[0].cache_class(self.model.config, 0, kept=False)
        return Step(
            self.model.config,
            0,
            layout,
            store,
            SharedIndices(),
            rotation=self.model.model.rope.at(layout.index, self.model.dtype),
        )

    def _primitives(self, q: Tensor) -> Primitives:
        return Primitives(self.model.config.backend, q, n_keys=self.whole.n_slots)

    def _project(self, n: int, x: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        attention, x = self.layers[n].self_attn, self.layers[n].input_layernorm(x)
        return attention.rotate(attention.queries(x), step), *attention.keys_and_values(x, step)

    def _dense(self, n: int, q: Tensor, k: Tensor, v: Tensor, step: Step) -> Tensor:
        return self._primitives(q).window(q, k, v, step.layout, self.model.config.at_layer("dense_windows", n))

    def _finish_layer(self, n: int, x: Tensor, heads: Tensor) -> Tensor:
        return self.layers[n]._feed_forward(x + self.layers[n].self_attn.output(heads))

    def _logits(self, x: Tensor) -> Tensor:
        return self.model.lm_head(self.model.model.norm(x))[0]
