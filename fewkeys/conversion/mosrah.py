"""Fits mosrah: the routed heads take over from the source's heads that lose most under the window."""

from typing import Any

import torch
from torch import Tensor

from ..configuration.base import FewKeysConfig
from ..modeling.causal_lm import FewKeysForCausalLM
from ..utils.progress import progress
from .distilling import distil_layers
from .job import Job, Recipe
from .regression import Regression, token_weights
from .stream import MOST_TOKENS, ResidualStream, recorded

# Step sizes, as shares of each matrix's output. Least squares leaves little to gain, and larger ones raised the error.
_RATES = {"q_proj": 0.003, "k_proj": 0.003, "v_proj": 0.003, "o_proj": 0.003, "router": 0.05}
_N_SAMPLED = 2  # samples on which heads are compared and copied


def _narrowest_window(config: FewKeysConfig) -> int:
    return min(config.at_layer("window_size", n) for n in config.sparse_layers)


def _check(config: FewKeysConfig, length: int) -> None:
    if length <= (seen := _narrowest_window(config) + config.n_sink):
        raise ValueError(
            f"The window and sinks ({seen}) cover passages of {length} tokens, which would teach the routed heads "
            "nothing. Choose a greater length or a smaller window_size."
        )


def _start(job: Job) -> FewKeysForCausalLM:
    """Window-only attention, with routed heads that add nothing yet."""
    model = job.build()
    for n in model.config.sparse_layers:
        attention: Any = model.model.layers[n].self_attn
        attention.ensemble.o_proj.zero_()
        if model.config.num_selected_heads == model.config.num_mosrah_heads:
            attention.router.weight.zero_()
    return model


def _fit_layers(model: FewKeysForCausalLM, job: Job) -> FewKeysForCausalLM:
    """Layer by layer, so that each also makes up for what it can of the errors before it."""
    samples = job.samples(job.passages)
    student, teacher = ResidualStream(model, samples), ResidualStream(job.teacher, samples)
    for layer in progress(model.model.layers, "Fitting the layers"):
        if model.config.is_dense(layer.layer_idx):
            teacher.advance()
            student.advance()
            continue
        sample = teacher.branch(slice(_N_SAMPLED))
        teacher.attend()
        _copy_heads(layer.self_attn, sample, _ranked_heads(layer, sample))
        _fit_outputs(layer.self_attn, student, teacher.states)
        teacher.feed_forward()
        distil_layers(student, teacher.states, [_RATES], job.steps)
        student.advance()
    return model


def _ranked_heads(layer: Any, teacher: ResidualStream) -> Tensor:
    """The teacher's heads, starting with the one whose output the window changes most."""
    dense, losses = teacher.layer.self_attn, []
    matrices = dense.o_proj.weight.float().unflatten(1, (-1, dense.head_dim))  # (d, H, D)
    metrics = torch.einsum("dhm,dhn->hmn", matrices, matrices)
    for n, state in enumerate(teacher.states):
        with recorded(dense.o_proj) as whole, recorded(layer.self_attn.local.o_proj) as windowed:
            teacher.after_attention(n)
            teacher.after_attention(n, layer)
        errors = ((whole[0][0] - windowed[0][0]).float() * token_weights(state))[0].unflatten(1, (-1, dense.head_dim))
        losses.append((torch.einsum("thm,hmn->thn", errors, metrics) * errors).sum((0, 2)))
    return torch.stack(losses).sum(0).argsort(descending=True, stable=True)


def _copy_heads(attention: Any, teacher: ResidualStream, ranked: Tensor) -> None:
    """Routed heads have no biases and no QK-norm, so least squares folds what it can of those into their matrices."""
    config, dense = attention.config, teacher.layer.self_attn
    heads = ranked[torch.arange(config.num_mosrah_heads) % config.num_selected_heads % len(ranked)]
    kv_heads = heads // (config.num_attention_heads // config.num_key_value_heads)
    parts = ("q_proj", dense.q_norm, heads), ("k_proj", dense.k_norm, kv_heads), ("v_proj", None, kv_heads)
    for name, norm, picked in parts:
        linear = getattr(dense, name)
        matrices = linear.weight.unflatten(0, (-1, config.head_dim))[picked].permute(2, 0, 1).flatten(1)  # (d, L * D)
        if norm is not None or linear.bias is not None:
            regression = Regression()
            for x in map(teacher.layer.input_layernorm, teacher.states):
                regression.add(x, dense._heads(linear(x), norm)[:, picked].transpose(1, 2).flatten(2))
            matrices = regression.solve()
        getattr(attention.ensemble, name).copy_(matrices.unflatten(1, (-1, config.head_dim)).transpose(0, 1))


def _fit_outputs(attention: Any, stream: ResidualStream, wanted: list[Tensor]) -> None:
    """Changes both paths' output matrices together, so that the states come as close as they can to the wanted ones."""
    regression, routed = Regression(), attention.ensemble.o_proj
    for n, state in enumerate(stream.states):
        local, update, heads = _head_outputs(attention, stream, n)
        regression.add(torch.cat([local, heads], 2), wanted[n] - state - update, token_weights(wanted[n]))
    change = regression.solve()
    n_local = attention.local.o_proj.in_features
    attention.local.o_proj.weight.add_(change[:n_local].T)
    routed.copy_(change[n_local:].view_as(routed))


def _head_outputs(attention: Any, stream: ResidualStream, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """The local heads' outputs, the local path's, and the routed heads' under the router's weights (1, T, L * D)."""
    routed = attention.ensemble.o_proj
    n_features, width = routed.shape[0] * routed.shape[1], routed.shape[2]
    with recorded(attention.local.o_proj) as local, recorded(attention.ensemble) as pieces:
        for first in range(0, n_features, width):  # output matrices that hand on `width` of the features as they are
            routed.zero_().view(n_features, width).diagonal(-first).fill_(1)
            stream.after_attention(n)
    return *local[0], torch.cat([piece for _, piece in pieces], 2)[..., :n_features]


def _n_passages(length: int, steps: int) -> int:
    return max(min(steps, MOST_TOKENS // length), 8)


RECIPE = Recipe(lambda config: 4 * _narrowest_window(config), 8, _n_passages, _start, _fit_layers, _check)
