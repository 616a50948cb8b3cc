"""The path that every conversion with data takes: passages, a held-out share, the mechanism's recipe, a report."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from ..data.facts import answered_probes
from ..data.kinds import as_kinds
from ..data.passages import passages, spread
from ..utils.loading import cast_weights
from . import calibration, growing_memory, mosrah
from .job import Job, Recipe
from .report import HeldOut, PoorFitError, make_report, score

RECIPES: dict[str, Recipe] = {
    "nsa": calibration.RECIPE,
    "memory_sparse": calibration.RECIPE,
    "growing_memory": growing_memory.RECIPE,
    "mosrah": mosrah.RECIPE,
}
_FEWEST_PASSAGES, _FEWEST_OF_A_KIND = 4, 2
_HELD_OUT_TOKENS, _N_CODES = 8192, 48  # for each kind of text
_WORST = 2.0  # times the source's perplexity


def _n_held_out(length: int) -> int:
    return min(-(-_HELD_OUT_TOKENS // length), 8)


def passages_by_kind(data: Any, tokenizer: PreTrainedTokenizerBase, length: int, n_fitted: int) -> dict[str, Tensor]:
    """Each kind of text gives an equal share of those to fit on, as far as it has them, and its own to hold out."""
    kinds, found = as_kinds(data), {}
    count = max(_n_held_out(length) + -(-n_fitted // len(kinds)), _FEWEST_PASSAGES)
    if len(kinds) == 1:
        return {kind: passages(texts, tokenizer, length, count, _FEWEST_PASSAGES) for kind, texts in kinds.items()}
    for kind, texts in kinds.items():
        try:
            found[kind] = passages(texts, tokenizer, length, count, _FEWEST_OF_A_KIND)
        except ValueError as error:
            raise ValueError(f"{kind}: {error}") from error
    if (n_found := sum(map(len, found.values()))) - len(found) < _FEWEST_PASSAGES - 1:
        raise ValueError(
            f"The data has {n_found} passages of {length:,} tokens, but one of each kind is held out, and "
            f"{_FEWEST_PASSAGES - 1} are needed to fit on. Give more text, or choose a shorter length."
        )
    return found


def _split(passages: Tensor) -> tuple[Tensor, Tensor]:
    """Those to fit on, shuffled, and one to a quarter of them to hold out, spread evenly."""
    count = min(_n_held_out(passages.shape[1]), max(len(passages) // 4, 1))
    held = torch.zeros(len(passages), dtype=torch.bool)
    held[spread(count, len(passages))] = True
    return passages[~held][torch.randperm(len(passages) - count)], passages[held]


def hold_out(kinds: Mapping[str, Tensor], tokenizer: PreTrainedTokenizerBase) -> tuple[Tensor, dict[str, HeldOut]]:
    """The passages to fit on, in which the kinds take turns since a recipe may use only the first few, and the rest."""
    parts = {kind: _split(passages.cpu()) for kind, passages in kinds.items()}
    turns = itertools.zip_longest(*(kept for kept, _ in parts.values()))
    kept = torch.stack([passage for turn in turns for passage in turn if passage is not None])
    return kept, {kind: HeldOut(held, answered_probes(held, tokenizer, _N_CODES)) for kind, (_, held) in parts.items()}


def fit(recipe: Recipe, job: Job, held_out: Mapping[str, HeldOut], dtype: torch.dtype) -> PreTrainedModel:
    """The result has `dtype`, which may be narrower than the one worked in."""
    model = recipe.start(job).requires_grad_(False)
    scores = [score(job.teacher, held_out), score(model, held_out, with_answers=False)]
    model = cast_weights(recipe.improve(model, job), dtype).requires_grad_(True)
    model.conversion_report = report = make_report(held_out, [*scores, score(model, held_out)], " ".join(job.notes))
    if not all(part.after <= _WORST * part.source for part in (report, *report.kinds.values())):
        raise PoorFitError(model)
    logging.get_logger("transformers").warning(report)  # the only level that shows by default
    return model
