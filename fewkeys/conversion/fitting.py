"""The path that every conversion with data takes: passages, a held-out share, the mechanism's recipe, a report."""

import dataclasses

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import logging

from ..data.passages import spread
from ..utils.loading import cast_weights
from . import calibration, growing_memory, mosrah
from .job import Job, Recipe
from .report import ConversionReport, PoorFitError, held_out_perplexity

RECIPES: dict[str, Recipe] = {
    "nsa": calibration.RECIPE,
    "memory_sparse": calibration.RECIPE,
    "growing_memory": growing_memory.RECIPE,
    "mosrah": mosrah.RECIPE,
}
FEWEST_PASSAGES = 4
_HELD_OUT_TOKENS = 8192
_WORST = 2.0  # times the source's perplexity


def n_held_out(length: int) -> int:
    return min(-(-_HELD_OUT_TOKENS // length), 8)


def split(passages: Tensor) -> tuple[Tensor, Tensor]:
    """Those to fit on, shuffled, and at most a quarter to hold out, spread evenly."""
    count = min(n_held_out(passages.shape[1]), len(passages) // 4)
    held = torch.zeros(len(passages), dtype=torch.bool)
    held[spread(count, len(passages))] = True
    return passages[~held][torch.randperm(len(passages) - count)], passages[held]


def fit(recipe: Recipe, job: Job, dtype: torch.dtype) -> PreTrainedModel:
    """`job` has all the passages. The result has `dtype`, which may be narrower than the one worked in."""
    kept, held_out = split(job.passages)
    job = dataclasses.replace(job, passages=kept)
    model = recipe.start(job).requires_grad_(False)
    source, before = held_out_perplexity(job.teacher, held_out), held_out_perplexity(model, held_out)
    model = cast_weights(recipe.improve(model, job), dtype).requires_grad_(True)
    after, (n_passages, length) = held_out_perplexity(model, held_out), held_out.shape
    model.conversion_report = report = ConversionReport(source, before, after, n_passages, length, " ".join(job.notes))
    if not report.after <= _WORST * report.source:
        raise PoorFitError(model)
    logging.get_logger("transformers").warning(report)  # the only level that shows by default
    return model
