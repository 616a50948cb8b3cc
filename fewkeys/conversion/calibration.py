"""Moves nsa's or memory_sparse's budget to the layers that need it, and chooses which layers are Full.

Cutting one layer's budget to almost nothing shows how far each token's prediction depends on that layer. Any other
setting is taken to cost in proportion to the error that it leaves in the layer's output, which one attention call
measures. That is an estimate, so the result stays only if the whole model then predicts more like its source.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..configuration.base import STRICT_UP_TO
from ..configuration.nsa import FORCED_BLOCKS
from ..modeling.mechanisms import settings_of
from ..utils.distillation import token_divergences
from ..utils.progress import progress
from .allocation import Choice, cheapest
from .job import Job, Recipe
from .sensitivity import SensitivityProbe, last_logits
from .thresholds import ThresholdSearch

_BUDGET_FIELDS = {
    "nsa": ("sliding_window_size", "nsa_select_topk"),
    "memory_sparse": ("recent_window_size", "sparse_topk"),
}
_UNITS = 4  # in the average layer's budget
_COSTS = (1, 2, 3, 4, 6, 8, 12, 16)
_ABLATED = 0.25  # units
_LENGTH, _N_PASSAGES, _N_QUERIES = 8192, 6, 384
_N_TRIALS = 3  # passages on which the result must beat the even budget
_SPAN, _N_SPANS = 6, 6  # of noise that the last tokens repeat


class _Setting(NamedTuple):
    cost: int
    config: Any  # with one budget for all layers


def _check(config: Any, length: int) -> None:
    for name in _BUDGET_FIELDS[config.mechanism]:
        if not isinstance(getattr(config, name), int):
            raise ValueError(f"Calibration chooses {name} for each layer. Give one value, as the average, or no data.")
    if (budget := _keys(config)) >= length - _n_queries(length):
        raise ValueError(
            f"A budget of {budget:,} keys all but covers passages of {length:,} tokens, so there is nothing to "
            "calibrate. Choose a greater length or a smaller budget, or leave out the data."
        )


def _keys(config: Any) -> int:
    window, picks = (getattr(config, name) for name in _BUDGET_FIELDS[config.mechanism])
    return window + picks * getattr(config, "select_block_size", 1)


def _n_queries(length: int) -> int:
    return min(_N_QUERIES, length // 4)


def _scaled(config: Any, units: float, window_share: float | None = None) -> Any:
    """The config with that much budget. The window keeps its share unless one is given."""
    (window_name, picks_name), is_nsa = _BUDGET_FIELDS[config.mechanism], config.mechanism == "nsa"
    keys = int(_keys(config) * units / _UNITS)
    window = int(getattr(config, window_name) * units / _UNITS if window_share is None else keys * window_share)
    window = max(window, int(is_nsa))
    picks = (keys - window) // getattr(config, "select_block_size", 1)
    scaled = copy.copy(config)
    setattr(scaled, window_name, window)
    setattr(scaled, picks_name, max(picks, FORCED_BLOCKS if is_nsa else 1))
    return scaled


def _settings(config: Any, length: int) -> list[_Setting]:
    """Up to the first cost that covers the passage. The config's own setting is among them."""
    settings = []
    for cost in _COSTS:
        scaled = [_scaled(config, cost, share) for share in (None, 0.5)]
        settings += [_Setting(cost, x) for x in scaled if _keys(x) * _UNITS <= _keys(config) * cost]
        if cost >= _UNITS and _keys(scaled[0]) >= length:
            break
    return settings


def _groups(config: Any) -> tuple[list[range], int]:
    """The longest group of layers that each sparse layer may pick keys for, and how many of them may pick."""
    layers = config.sparse_layers
    if config.mechanism == "nsa":
        return [range(n, n + 1) for n in range(len(layers))], len(layers)
    full = [n for n, layer in enumerate(layers) if config.full_layer_of(layer) == layer]
    if config.index_topk_pattern is not None:
        return list(itertools.starmap(range, itertools.pairwise([*full, len(layers)]))), len(full)
    reach = 2 * config.index_topk_freq if len(full) < len(layers) else 1
    return [range(n, min(n + reach, len(layers))) for n in range(len(layers))], len(full)


def _with_recall(passage: Tensor, n_queries: int, n_tokens: int) -> Tensor:
    """Makes the last tokens repeat noise from far back. Prose alone hardly uses the heads that retrieve."""
    tokens, n_spans = passage.clone(), min(_N_SPANS, n_queries // (2 * _SPAN))
    early = tokens[1 : 1 + len(tokens) // 2 // _SPAN * _SPAN].view(-1, _SPAN)
    places, noise = torch.randperm(len(early))[:n_spans], torch.randint(n_tokens, (n_spans, _SPAN))
    early[places] = noise
    tokens[len(tokens) - noise.numel() :] = noise.flatten()
    return tokens


def _losses(
    probe: SensitivityProbe, sensitivities: list[Tensor], settings: list[_Setting], groups: list[range]
) -> Iterator[tuple[tuple[int, ...], float]]:
    """By first layer, stop and setting: the estimated divergence from each group of layers, and from its prefixes."""
    layers = settings[0].config.sparse_layers
    for group, (n, setting) in itertools.product(groups, enumerate(settings)):
        loss = 0.0
        for place, out in zip(group, probe.sparse(setting.config, [layers[x] for x in group]), strict=True):
            loss += float((sensitivities[place] * probe.error(layers[place], out)).sum())
            yield (group.start, place + 1, n), loss


def _search(config: Any, job: Job, thresholds: ThresholdSearch | None) -> dict[str, Any]:
    """The budget's fields with the least estimated divergence. `thresholds` measures on the same passages."""
    length, n_queries = job.passages.shape[1], _n_queries(job.passages.shape[1])
    layers, settings, (groups, n_groups) = config.sparse_layers, _settings(config, length), _groups(config)
    losses: Counter[tuple[int, ...]] = Counter()
    for passage in progress(job.passages[:_N_PASSAGES], "Calibrating"):
        probe = SensitivityProbe(job.teacher, _with_recall(passage, n_queries, job.vocab_size), n_queries)
        sensitivities = [probe.sensitivity(n, *probe.sparse(_scaled(config, _ABLATED), [n])) for n in layers]
        losses.update(dict(_losses(probe, sensitivities, settings, groups)))
        if thresholds is not None:
            thresholds.measure(probe, sensitivities)
    choices = [Choice(a, b, n, settings[n].cost * (b - a), loss) for (a, b, n), loss in losses.items()]
    chosen = cheapest(choices, len(layers), n_groups, _UNITS * len(layers))

    by_layer = {layers[n]: settings[x.setting].config for x in chosen for n in range(x.first, x.stop)}
    every_layer = range(config.num_hidden_layers)
    found: dict[str, Any] = {
        name: [getattr(by_layer.get(n, config), name) for n in every_layer] for name in _BUDGET_FIELDS[config.mechanism]
    }
    if config.mechanism == "memory_sparse":
        full = {layers[x.first] for x in chosen}
        found["index_topk_pattern"] = "".join("F" if n in full else "S" for n in every_layer)
    return found


def _trial(passage: Tensor, n_tokens: int) -> Tensor:
    """The passage with last tokens that the search never predicted. The old ones move to just after the first."""
    n_queries = _n_queries(len(passage))
    return _with_recall(torch.cat([passage[:1], passage[1:].roll(n_queries)]), n_queries, n_tokens)


def _predictions(model: PreTrainedModel, tokens: Tensor, is_strict: bool = True) -> Tensor:
    inputs = {"use_cache": False} if is_strict else {"use_cache": True, "strict_budget": False}
    return last_logits(model, tokens, _n_queries(len(tokens)), **inputs)


def _set_budget(model: PreTrainedModel, fields: dict[str, Any]) -> None:
    model.config.fewkeys = (model.config.fewkeys or {}) | fields


def _divergences(model: PreTrainedModel, job: Job, budgets: list[dict[str, Any]], is_strict: bool) -> list[float]:
    """Under each budget, the whole model's mean KL divergence from its source. The model keeps the last budget."""
    passages, totals = job.passages[:_N_TRIALS], [0.0] * len(budgets)
    for passage in progress(passages, "Checking the calibration"):
        tokens = _trial(passage, job.vocab_size)
        wanted = _predictions(job.teacher, tokens)
        for n, budget in enumerate(budgets):
            _set_budget(model, budget)
            totals[n] += float(token_divergences(_predictions(model, tokens, is_strict), wanted).mean())
    return [total / len(passages) for total in totals]


def _keep_if_better(model: PreTrainedModel, job: Job, found: dict[str, Any], what: str, is_strict: bool) -> None:
    even = {name: getattr(settings_of(model.config), name) for name in found}
    before, after = _divergences(model, job, [even, found], is_strict)
    if not after <= before:
        _set_budget(model, even)
        job.notes.append(
            f"Calibration made the model worse and was undone: {what} is the same as without data. Its KL "
            f"divergence from the source is {before:.3g}, and would have been {after:.3g}."
        )


def _calibrated(model: PreTrainedModel, job: Job) -> PreTrainedModel:
    config, length = settings_of(model.config), job.passages.shape[1]
    has_tiles = model.device.type == "cpu" and not config.strict_budget and length - _n_queries(length) >= STRICT_UP_TO
    thresholds = ThresholdSearch(config) if has_tiles and isinstance(config.prefill_threshold, float) else None
    found = _search(config, job, thresholds)
    if thresholds is not None:
        _keep_if_better(model, job, {"prefill_threshold": thresholds.best()}, "prefill_threshold", is_strict=False)
    _keep_if_better(model, job, found, "the budget", is_strict=True)
    return model


RECIPE = Recipe(lambda _: _LENGTH, 0, lambda *_: _N_PASSAGES, lambda job: job.build(), _calibrated, _check)
