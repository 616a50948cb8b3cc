"""Runs a model one layer at a time over many passages, so that a layer can be fitted before the next one runs."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..modeling.attention import SharedIndices, Step
from ..modeling.causal_lm import FewKeysForCausalLM
from ..ops.layout import Layout
from .lessons import Lesson

MOST_TOKENS = 2**18  # whose states a fit holds at once, however many steps it takes


class Stream:
    """Each lesson's residual stream (1, T, d) as it enters layer `depth`, and what the layer before shared."""

    def __init__(self, model: FewKeysForCausalLM, lessons: Sequence[Lesson]) -> None:
        self.model, self.depth = model, 0
        self.states: list[Tensor] = [model.model.embed_tokens(lesson.tokens) for lesson in lessons]
        self.shared: list[list[Any]] = [[] for _ in lessons]
        self.rotations = [model.model.rope.at(lesson.positions, model.dtype) for lesson in lessons]
        self.layout = Layout.without_past(torch.ones_like(lessons[0].tokens, dtype=torch.bool), None)

    def __len__(self) -> int:
        return len(self.states)

    @property
    def layer(self) -> Any:
        return self.model.model.layers[self.depth]

    def branch(self, lessons: slice) -> "Stream":
        """A stream of some of the lessons that goes on by itself."""
        branch = copy.copy(self)
        branch.states, branch.shared = self.states[lessons], self.shared[lessons]
        branch.rotations = self.rotations[lessons]
        return branch

    def step(self, n: int) -> Step:
        store = self.layer.cache_class(self.model.config, self.depth, kept=False)
        return Step(self.model.config, self.depth, self.layout, store, SharedIndices(), rotation=self.rotations[n])

    def normalized(self, n: int) -> Tensor:
        return self.layer.input_layernorm(self.states[n])

    def attention(self, n: int, module: nn.Module | None = None) -> tuple[Any, ...]:
        """For lesson n, the output of the layer's attention or of a module in its place, then what it shares."""
        return (module or self.layer.self_attn)(self.normalized(n), self.states[n], self.step(n), *self.shared[n])

    def attend(self, module: nn.Module | None = None) -> None:
        """Adds the attention's output to every state."""
        for n in range(len(self)):
            update, *self.shared[n] = self.attention(n, module)
            self.states[n] = self.states[n] + update

    def feed_forward(self) -> None:
        """Finishes the layer."""
        for n in range(len(self)):
            self.states[n] = self.layer._feed_forward(self.states[n])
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
