"""Fits growing_memory: chooses the KV-sharing layers, refits them, and distils."""

import copy
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..configuration.base import FewKeysConfig
from ..modeling.causal_lm import FewKeysForCausalLM
from ..utils.distillation import hidden_divergence
from ..utils.progress import progress
from .distilling import distil, distil_layers
from .job import Job, Recipe
from .regression import Regression, token_weights
from .stream import MOST_TOKENS, ResidualStream, recorded

_SAVING = 0.25
_TRIAL_LENGTH = 1024
_N_REGRESSED = 12  # passages for least squares
_STEPS_PER_WHOLE_STEP = 4
# Step sizes, as shares of each matrix's output: within a set, and then through the whole model.
_OWNER = {"q_proj": 0.025, "k_proj": 0.025, "v_proj": 0.04, "o_proj": 0.04}
_SHARING = {"q_proj": 0.05, "o_proj": 0.08, "gate_proj": 0.012, "up_proj": 0.012, "down_proj": 0.012}
_WHOLE = {"v_proj": 0.004, "o_proj": 0.004, "memory_gate": 0.005, "memory_key_proj": 0.02}
_WHOLE_SHARING = _WHOLE | {"q_proj": 0.008, "o_proj": 0.015}


def count_sharing_layers(config: FewKeysConfig, cache_saving: float | None, sets_given: bool) -> int:
    """How many layers are to be chosen."""
    able = _able_to_share(config)
    if sets_given:
        if cache_saving is not None:
            raise ValueError("cache_saving chooses the sets, and kv_share_group gives them. Pass only one.")
        if unable := [n for layers in config.layer_sets for n in layers[1:] if n not in able]:
            raise ValueError(
                f"kv_share_group puts layer {unable[0]} in a set with a layer of another window, or across a full or "
                "sliding layer. Start a set there."
            )
        return 0
    saving, depth = _SAVING if cache_saving is None else cache_saving, config.num_hidden_layers
    if not isinstance(saving, int | float) or not 0 < saving < 1:
        raise ValueError(f"cache_saving must be a number between 0 and 1, but is {saving!r}.")
    if (count := math.ceil(saving * depth - 1e-9)) > len(able):
        raise ValueError(
            f"cache_saving={saving} needs {count} of the {depth} layers to share keys and values, but only {len(able)} "
            "follow a layer with their own window and RoPE. Lower it, or choose another mechanism."
        )
    return count


def _able_to_share(config: FewKeysConfig) -> list[int]:
    kinds = {n: (config.set_window(n), config.at_layer("no_rope_layers", n) == 0) for n in config.sparse_layers}
    return [n for n in kinds if kinds[n] == kinds.get(n - 1)]


def _start(job: Job) -> FewKeysForCausalLM:
    if not job.n_sharing:
        return job.build()
    unshared = job.build(copy_weights=False, use_memory=False)  # the source, with each layer's keys handed on
    sizes = cheapest_sets(sharing_costs(unshared, job), job.n_sharing, unshared.config.num_hidden_layers)
    sets = zip(itertools.accumulate(sizes), sizes, strict=True)
    return job.build(kv_share_group=[size for stop, size in sets if not unshared.config.is_dense(stop - 1)])


def sharing_costs(teacher: FewKeysForCausalLM, job: Job) -> dict[int, float]:
    """For each layer, the divergence from the teacher if it alone shared its predecessor's keys, after a quick fit."""
    passages = job.passages[:, :_TRIAL_LENGTH]
    n_fitted = min(_N_REGRESSED, len(passages) - 1)
    stream, tried = ResidualStream(teacher, job.samples(passages[: n_fitted + 2])), slice(n_fitted, None)
    wanted = stream.branch(tried).finish()
    able, costs = _able_to_share(teacher.config), {}
    for n, layer in enumerate(progress(teacher.model.layers, "Choosing the sets")):
        fitted, trial = stream.branch(slice(n_fitted)), stream.branch(tried)
        stream.attend()
        if n in able:
            sharing = copy.deepcopy(layer)
            sharing.self_attn.opens_set = False
            _copy_queries(sharing, teacher.model.layers[n - 1])
            _fit_output(sharing, fitted, stream.states)
            trial.attend(sharing)
            trial.feed_forward()
            pairs = zip(trial.finish(), wanted, strict=True)
            costs[n] = sum(hidden_divergence(teacher, *pair) for pair in pairs)
        stream.feed_forward()
    return costs


def cheapest_sets(costs: dict[int, float], n_sharing: int, depth: int) -> list[int]:
    """The sizes of the sets, chosen greedily. Keys from further back are taken to serve worse."""

    def sets(sharing: set[int]) -> list[range]:
        owners = [n for n in range(depth + 1) if n not in sharing]
        return [range(first, stop) for first, stop in itertools.pairwise(owners)]

    def cost(sharing: set[int]) -> float:
        return sum(costs[n] * math.sqrt(n - layers[0]) for layers in sets(sharing) for n in layers[1:])

    chosen: set[int] = set()
    for _ in range(n_sharing):
        chosen = min((chosen | {n} for n in costs if n not in chosen), key=cost)
    return [len(layers) for layers in sets(chosen)]


def _fit_sets(model: FewKeysForCausalLM, job: Job) -> None:
    """Set by set, on the model's own states, so that each also makes up for what it can of the errors before it."""
    samples = job.samples(job.passages[: _n_kept(job.passages.shape[1], job.steps)])
    student, teacher = ResidualStream(_without_memory(model), samples), ResidualStream(job.teacher, samples)
    sets = model.config.layer_sets
    last = max((n for n, layers in enumerate(sets) if len(layers) > 1), default=-1)
    for layers in progress(sets[: last + 1], "Fitting the sets"):
        for stream in student, teacher:
            stream.advance(layers[0] - stream.depth)  # past full and sliding layers
        if len(layers) > 1:
            _start_sharing(student.branch(slice(_N_REGRESSED)), teacher.branch(slice(_N_REGRESSED)), len(layers))
        teacher.advance(len(layers))
        if len(layers) > 1:
            distil_layers(student, teacher.states, [_OWNER] + [_SHARING] * len(layers[1:]), job.steps)
        student.advance(len(layers))


def _start_sharing(student: ResidualStream, teacher: ResidualStream, n_layers: int) -> None:
    owner = student.layer
    for stream in student, teacher:
        stream.advance()
    for _ in range(n_layers - 1):
        teacher.attend()
        _copy_queries(student.layer, owner)
        _fit_output(student.layer, student, teacher.states)
        teacher.feed_forward()
        student.advance()


def _without_memory(model: FewKeysForCausalLM) -> FewKeysForCausalLM:
    """On the same storage. The memory's gates are still shut, and its entries would take room for each sample."""
    config = copy.copy(model.config)
    config.use_memory = False
    with torch.device("meta"):
        plain = type(model)(config)
    plain.load_state_dict(model.state_dict(), strict=False, assign=True)
    return plain.eval().requires_grad_(False)


def _copy_queries(layer: Any, owner: Any) -> None:
    """The owner's queries know its keys, which the layer's own do not. They get to read the layer's input."""
    attention = layer.self_attn
    attention.q_proj.load_state_dict(owner.self_attn.q_proj.state_dict())
    if attention.q_norm is not None:
        attention.q_norm.load_state_dict(owner.self_attn.q_norm.state_dict())
    own, wanted = layer.input_layernorm.weight.float(), owner.input_layernorm.weight.float()
    attention.q_proj.weight.mul_(wanted * own / (own.square() + 1e-4 * own.square().mean()))
    attention.o_proj.weight.zero_()


def _fit_output(layer: Any, stream: ResidualStream, wanted: list[Tensor]) -> None:
    """Changes the output matrix so that the states come as close as they can to the wanted ones."""
    regression, o_proj = Regression(), layer.self_attn.o_proj
    for n in range(len(stream)):
        with recorded(o_proj) as calls:
            state = stream.after_attention(n, layer)[0]
        regression.add(calls[0][0], wanted[n] - state, token_weights(wanted[n]))
    o_proj.weight.add_(regression.solve().T)


def _improve(model: FewKeysForCausalLM, job: Job) -> FewKeysForCausalLM:
    _fit_sets(model, job)
    sharing = {n for layers in model.config.layer_sets for n in layers[1:]}
    rates = [_WHOLE_SHARING if n in sharing else _WHOLE for n in range(model.config.num_hidden_layers)]
    distil(model, job, rates, job.steps // _STEPS_PER_WHOLE_STEP)
    return model


def _n_kept(length: int, steps: int) -> int:
    """The passages whose states are held while the sets are fitted."""
    return max(min(steps // 2, MOST_TOKENS // length), _N_REGRESSED)


def _n_passages(length: int, steps: int) -> int:
    return _n_kept(length, steps) + steps // _STEPS_PER_WHOLE_STEP


RECIPE = Recipe(lambda config: 1024, 576, _n_passages, _start, _improve)
