"""A model's attention layers alone, to set beside a bare attention call."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from fewkeys.modeling.attention import SharedIndices, Step
from fewkeys.ops.layout import Layout


class Given(nn.Module):
    """Stands in for a projection, with outputs made beforehand."""

    def __init__(self, outputs: Tensor) -> None:
        super().__init__()
        self.prompt, self.token = outputs, outputs[:, -1:].detach().clone()

    def forward(self, x: Tensor) -> Tensor:
        return self.token if x.shape[1] == 1 else self.prompt


class Stack:
    """Runs every layer's attention on the same input. Given q, k and v (B, T, heads, D), it skips the projections."""

    def __init__(self, config: Any, qkv: list[Tensor] | None = None) -> None:
        with torch.device("cuda"):
            self.model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        self.config = config
        for layer in self.model.layers if qkv else ():
            for name, x in zip(("q_proj", "k_proj", "v_proj"), qkv or (), strict=True):
                setattr(layer.self_attn, name, Given(x.flatten(2)))
            layer.self_attn.o_proj = nn.Identity()

    def __call__(self, x: Tensor, cache: Any = None) -> list[Tensor]:
        """Every layer's output for a single token, or the last one's for a prompt."""
        live = x.new_ones(x.shape[:2], dtype=torch.bool)
        if cache is None:
            layout = Layout.without_past(live, None, self.config.alignment)
        else:
            layout = cache.begin(live, live.long(), None, None)
        rotation = self.model.rope.at(layout.index, x.dtype)
        outputs: list[Tensor] = []
        shared: list[Any] = []
        indices = SharedIndices()
        for n, layer in enumerate(self.model.layers):
            store = layer.cache_class(self.config, n, kept=False) if cache is None else cache.layers[n]
            out, *shared = layer.self_attn(
                x, x, Step(self.config, n, layout, store, indices, rotation=rotation), *shared
            )
            outputs = [*outputs, out] if x.shape[1] == 1 else [out]
        if cache is not None:
            cache.end()
        return outputs
