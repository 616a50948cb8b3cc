"""Moves nsa's or memory_sparse's budget to the layers that need it, and chooses which layers are Full.

Starving one layer shows how far each token's prediction depends on it. A setting is taken to do the same harm in
proportion to the error that it leaves in the layer's output, and that error costs only one attention call to measure.
That is an estimate, so the result stays only if the whole model then predicts new endings more like its source.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..configuration.nsa import FORCED_BLOCKS
from ..modeling.causal_lm import FewKeysForCausalLM
from ..utils.distillation import token_divergences
from ..utils.progress import progress
from .allocation import Choice, cheapest
from .ending import Ending
from .job import Job, Recipe

_BUDGET_FIELDS = {
    "nsa": ("sliding_window_size", "nsa_select_topk"),
    "memory_sparse": ("recent_window_size", "sparse_topk"),
}
_UNITS = 4  # in the average layer's budget
_PRICES = (1, 2, 3, 4, 6, 8, 12, 16)
_STARVED = 0.25  # units
_LENGTH, _N_PASSAGES, _ENDING = 8192, 6, 384
_N_TRIALS = 3  # passages on which the result must beat the even budget
_SPAN, _N_SPANS = 6, 6  # of noise that the ending repeats


class _Setting(NamedTuple):
    price: int
    config: Any  # with one budget for all layers


def check_calibration(config: Any, length: int) -> None:
    if not config.sparse_layers:
        raise ValueError("Every layer of this model keeps its own window, so there is nothing to calibrate.")
    for name in _BUDGET_FIELDS[config.mechanism]:
        if not isinstance(getattr(config, name), int):
            raise ValueError(f"Calibration chooses {name} for each layer. Give one value, as the average, or no data.")
    if (budget := _keys(config)) >= length - _ending(length):
        raise ValueError(
            f"A budget of {budget:,} keys all but covers passages of {length:,} tokens, so there is nothing to "
            "calibrate. Choose a greater length or a smaller budget, or leave out the data."
        )


def _keys(config: Any) -> int:
    window, picks = (getattr(config, name) for name in _BUDGET_FIELDS[config.mechanism])
    return window + picks * getattr(config, "select_block_size", 1)


def _ending(length: int) -> int:
    return min(_ENDING, length // 4)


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
    """Up to the first price that covers the passage. The config's own setting is among them."""
    settings = []
    for price in _PRICES:
        scaled = [_scaled(config, price, share) for share in (None, 0.5)]
        settings += [_Setting(price, x) for x in scaled if _keys(x) * _UNITS <= _keys(config) * price]
        if price >= _UNITS and _keys(scaled[0]) >= length:
            break
    return settings


def _runs(config: Any) -> tuple[list[range], int]:
    """The longest run that each sparse layer may pick keys for, and how many of them may pick."""
    layers = config.sparse_layers
    if config.mechanism == "nsa":
        return [range(n, n + 1) for n in range(len(layers))], len(layers)
    full = [n for n, layer in enumerate(layers) if config.full_layer_of(layer) == layer]
    if config.index_topk_pattern is not None:
        return list(itertools.starmap(range, itertools.pairwise([*full, len(layers)]))), len(full)
    reach = 2 * config.index_topk_freq if len(full) < len(layers) else 1
    return [range(n, min(n + reach, len(layers))) for n in range(len(layers))], len(full)


def _with_recall(passage: Tensor, n_ending: int, n_tokens: int) -> Tensor:
    """Makes the ending repeat noise from far back. Prose alone hardly uses the heads that retrieve."""
    tokens, n_spans = passage.clone(), min(_N_SPANS, n_ending // (2 * _SPAN))
    early = tokens[1 : 1 + len(tokens) // 2 // _SPAN * _SPAN].view(-1, _SPAN)
    places, noise = torch.randperm(len(early))[:n_spans], torch.randint(n_tokens, (n_spans, _SPAN))
    early[places] = noise
    tokens[len(tokens) - noise.numel() :] = noise.flatten()
    return tokens


def _harms(ending: Ending, settings: list[_Setting], runs: list[range]) -> Iterator[tuple[tuple[int, ...], float]]:
    """By first layer, stop and setting: the harm to each run of sparse layers, and to each start of a run."""
    config = ending.model.config
    layers, starved, weights = config.sparse_layers, _scaled(config, _STARVED), []
    for layer in layers:
        (heads,) = ending.sparse(starved, [layer])
        error = ending.error(layer, heads)
        # Where starving hardly moves a token's output, its divergence is rounding and says nothing.
        weights.append(ending.divergence(layer, heads) / (error + 0.1 * error.mean()).clamp(min=1e-30))
    for run, (n, setting) in itertools.product(runs, enumerate(settings)):
        harm = 0.0
        for place, heads in zip(run, ending.sparse(setting.config, [layers[x] for x in run]), strict=True):
            harm += float((weights[place] * ending.error(layers[place], heads)).sum())
            yield (run.start, place + 1, n), harm


def _search(model: FewKeysForCausalLM, passages: Tensor) -> dict[str, Any]:
    """The config fields with the least estimated harm."""
    config, length = model.config, passages.shape[1]
    layers, settings, (runs, n_runs) = config.sparse_layers, _settings(config, length), _runs(config)
    harms: Counter[tuple[int, ...]] = Counter()
    for passage in progress(passages, "Calibrating"):
        ending = Ending(model, _with_recall(passage, _ending(length), config.vocab_size), _ending(length))
        harms.update(dict(_harms(ending, settings, runs)))
    choices = [Choice(a, b, n, settings[n].price * (b - a), harm) for (a, b, n), harm in harms.items()]
    chosen = cheapest(choices, len(layers), n_runs, _UNITS * len(layers))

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
    """The passage with an ending that the search never predicted. The old one moves to just after the first token."""
    n_ending = _ending(len(passage))
    return _with_recall(torch.cat([passage[:1], passage[1:].roll(n_ending)]), n_ending, n_tokens)


def _predictions(model: FewKeysForCausalLM, tokens: Tensor) -> Tensor:
    return model(tokens[None].to(model.device), use_cache=False, logits_to_keep=_ending(len(tokens))).logits[0]


def _divergences(model: FewKeysForCausalLM, job: Job, budgets: list[dict[str, Any]]) -> list[float]:
    """Under each budget, the whole model's mean KL divergence from its source. The model keeps the last budget."""
    passages, totals = job.passages[:_N_TRIALS], [0.0] * len(budgets)
    for passage in progress(passages, "Checking the calibration"):
        tokens = _trial(passage, model.config.vocab_size)
        wanted = _predictions(job.teacher, tokens)
        for n, budget in enumerate(budgets):
            model.config.update(budget)  # it shapes no weight
            model.config.check_fields()
            totals[n] += float(token_divergences(_predictions(model, tokens), wanted).mean())
    return [total / len(passages) for total in totals]


def _calibrated(model: FewKeysForCausalLM, job: Job) -> FewKeysForCausalLM:
    found = _search(model, job.passages[:_N_PASSAGES])
    even = {name: getattr(model.config, name) for name in found}
    before, after = _divergences(model, job, [even, found])
    if not after <= before:
        model.config.update(even)
        job.notes.append(
            "Calibration did harm and was undone: the budget is the same as without data. Its KL divergence "
            f"from the source is {before:.3g}, and would have been {after:.3g}."
        )
    return model


RECIPE = Recipe(lambda _: _LENGTH, 0, lambda *_: _N_PASSAGES, lambda job: job.build(), _calibrated)
