"""Runs a model one layer at a time over many samples, so that a layer can be fitted before the next one runs."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..modeling.attention import SharedIndices
from ..modeling.causal_lm import FewKeysForCausalLM
from ..ops.layout import Layout
from .samples import Sample

MOST_TOKENS = 2**18  # whose states a fit holds at once, however many steps it takes


class ResidualStream:
    """Each sample's hidden states (1, T, d) as they enter layer `depth`, and what the layer before shared."""

    def __init__(self, model: FewKeysForCausalLM, samples: Sequence[Sample]) -> None:
        self.model, self.depth = model, 0
        self.states: list[Tensor] = [model.model.embed_tokens(sample.tokens) for sample in samples]
        self.shared: list[list[Any]] = [[] for _ in samples]
        self.rotations = [model.model.rope.at(sample.positions, model.dtype) for sample in samples]
        self.layout = Layout.without_past(torch.ones_like(samples[0].tokens, dtype=torch.bool), None)

    def __len__(self) -> int:
        return len(self.states)

    @property
    def layer(self) -> Any:
        return self.model.model.layers[self.depth]

    def branch(self, samples: slice) -> ResidualStream:
        """A stream of some of the samples that goes on by itself."""
        branch = copy.copy(self)
        branch.states, branch.shared = self.states[samples], self.shared[samples]
        branch.rotations = self.rotations[samples]
        return branch

    def after_attention(self, n: int, layer: Any = None) -> tuple[Any, ...]:
        """Sample n's states after the attention of the next layer, or of `layer` in its place, then what it shares."""
        context = {"layout": self.layout, "rotation": self.rotations[n], "indices": SharedIndices()}
        return (layer or self.layer).attention_block(self.states[n], *self.shared[n], **context)

    def attend(self, layer: Any = None) -> None:
        """Runs the first half of the layer."""
        for n in range(len(self)):
            self.states[n], *self.shared[n] = self.after_attention(n, layer)

    def feed_forward(self) -> None:
        """Runs its second half."""
        for n in range(len(self)):
            self.states[n] = self.layer.mlp_block(self.states[n])
        self.depth += 1

    def advance(self, n_layers: int = 1) -> None:
        for _ in range(n_layers):
            self.attend()
            self.feed_forward()

    def finish(self) -> list[Tensor]:
        """What the language-model head would read."""
        self.advance(len(self.model.model.layers) - self.depth)
        return [self.model.model.norm(state) for state in self.states]


@contextmanager
def recorded(module: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """The input and output of each call of a module."""
    calls: list[tuple[Tensor, Tensor]] = []
    with module.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
        yield calls
