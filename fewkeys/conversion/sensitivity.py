"""Measures what a budget does to one layer's output, and what that does to the model's predictions."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..cache.window import Keys
from ..compat import CACHE_NAME
from ..modeling.attention import SharedIndices, Step, dense_attention
from ..modeling.mechanisms import model_class_of
from ..ops.prefill import DENSE_TAIL, Sampling, sampled_attention
from ..utils.distillation import token_divergences


class _Call(NamedTuple):
    """One layer's dense attention."""

    q: Tensor
    keys: Keys
    step: Step
    out: Tensor


def last_logits(model: PreTrainedModel, tokens: Tensor, count: int, **inputs: Any) -> Tensor:
    """(count, vocabulary), from tokens (T,)."""
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = count
    return model(tokens[None].to(model.device), **inputs).logits[0, -count:]


class SensitivityProbe:
    """Runs a passage's last `n_queries` tokens again and again, over the keys that dense attention gave the rest.

    `teacher` is a "dense" model of any family. Hooks on its cache's layers record their attention, or replace it.
    """

    def __init__(self, teacher: PreTrainedModel, tokens: Tensor, n_queries: int) -> None:
        self.teacher, self.queries = teacher, tokens[-n_queries:]
        self.cache = teacher.cache_class(teacher.config)
        last_logits(teacher, tokens[:-n_queries], 1, **{CACHE_NAME: self.cache})
        self.cache.activate_past_recording()
        self.calls: dict[int, _Call] = {}
        self.logits = self._logits({})
        self.projections = {n: _output_weight(teacher, n, call.out) for n, call in self.calls.items()}

    def sparse(self, config: Any, layers: Sequence[int]) -> Iterator[Tensor]:
        """Each layer's attention output (1, H, T, D) under the budget of `config`. The first picks keys for all."""
        mechanism, indices, config = model_class_of(config.mechanism).model_class, SharedIndices(), copy.copy(config)
        if hasattr(config, "index_topk_pattern"):
            config.index_topk_pattern = "F" * (layers[0] + 1) + "S" * (config.num_hidden_layers - layers[0] - 1)
        for n in layers:
            q, keys, step, _ = self.calls[n]
            store = mechanism.cache_class.layer_class(config, n, kept=False)
            yield mechanism.attention_class.attend(q, keys, step._replace(config=config, cache=store, indices=indices))

    def sampled(self, layer: int, threshold: float) -> tuple[Tensor, float]:
        """The layer's attention output under this `prefill_threshold`, and the keys that it read."""
        q, (k, v, layout, _), step, _ = self.calls[layer]
        out, n_read = sampled_attention(
            step.primitives(q), q, k, v, layout, Sampling(threshold, 0, [DENSE_TAIL], layer)
        )
        return out, float(n_read)

    def sensitivity(self, layer: int, out: Tensor) -> Tensor:
        """(T,): the divergence that each token's error costs, judged by an attention output that has a large one."""
        error = self.error(layer, out)
        # Where a token's output hardly moves, its divergence is rounding and says nothing.
        return self.divergence(layer, out) / (error + 0.1 * error.mean()).clamp(min=1e-30)

    def error(self, layer: int, out: Tensor) -> Tensor:
        """(T,): the squared change that this attention output makes after the layer's output projection."""
        change, weight = (out - self.calls[layer].out)[0].transpose(0, 1).flatten(1), self.projections[layer]
        return (change if weight is None else F.linear(change, weight)).float().square().sum(1).cpu()

    def divergence(self, layer: int, out: Tensor) -> Tensor:
        """(T,): the change that it makes to the predictions, where all other layers attend densely."""
        known = {n: call.out for n, call in self.calls.items() if n < layer}
        return token_divergences(self._logits(known | {layer: out}), self.logits).cpu()

    def _logits(self, outputs: Mapping[int, Tensor]) -> Tensor:
        """With these layers' attention outputs in place of their own. The first run records every layer's."""

        def attend(q: Tensor, keys: Keys, step: Step) -> Tensor:
            out = outputs[step.layer_idx] if step.layer_idx in outputs else dense_attention(q, keys, step)
            if not outputs:  # copies, since later runs overwrite the cache
                self.calls[step.layer_idx] = _Call(q, Keys(keys[0].clone(), keys[1].clone(), *keys[2:]), step, out)
            return out

        for n in self.cache.config.sparse_layers:
            self.cache.attention_layers[n].attention_hook = attend
        logits = last_logits(self.teacher, self.queries, len(self.queries), **{CACHE_NAME: self.cache})
        self.cache.crop(-len(self.queries))
        return logits


def _output_weight(model: PreTrainedModel, layer: int, out: Tensor) -> Tensor | None:
    """That of the layer's output projection, if it is a plain one. Otherwise all heads weigh the same."""
    for module in model.get_decoder().modules():
        if getattr(module, "layer_idx", None) == layer:
            for linear in (getattr(module, name, None) for name in ("o_proj", "out_proj", "dense")):
                if type(linear) is nn.Linear and linear.in_features == out.shape[1] * out.shape[3]:
                    return linear.weight
    return None
