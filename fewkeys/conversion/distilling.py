"""Distillation: of hidden states, a few layers at a time, and then of the whole model's logits."""

import itertools

import torch
from torch import Tensor

from ..modeling.causal_lm import FewKeysForCausalLM
from ..utils.distillation import distillation_loss
from ..utils.progress import progress
from .job import Job
from .optimizer import WhitenedAdam, tuned_matrices
from .regression import token_weights
from .samples import Sample
from .stream import ResidualStream

_ROWS = 512  # of logits at a time
_SIZING = slice(2)  # the samples that steps are sized on


def distil_layers(stream: ResidualStream, targets: list[Tensor], rates: list[dict[str, float]], n_steps: int) -> None:
    """Tunes the stream's next layers, one for each entry of `rates`, towards the target states after them."""
    if not n_steps:
        return
    sizing = stream.branch(_SIZING)
    with WhitenedAdam([one for by_name in rates for one in tuned_matrices(sizing, by_name)], n_steps) as optimizer:
        for n in itertools.islice(itertools.cycle(range(len(stream))), n_steps):
            sample = stream.branch(slice(n, n + 1))
            with torch.enable_grad():
                sample.advance(len(rates))
            (state,) = sample.states
            optimizer.step(state, ((state - targets[n]) * token_weights(targets[n]).square()).to(state.dtype))


def distil(model: FewKeysForCausalLM, job: Job, rates: list[dict[str, float]], n_steps: int) -> None:
    """Lowers KL(teacher || model). The text's own next tokens play no part, so its style is not learned."""
    if not n_steps:
        return
    # From the last passage back, since the layers were fitted on the first.
    samples = job.samples(job.passages[-1 - torch.arange(n_steps) % len(job.passages)])
    sizing = ResidualStream(model, job.samples(job.passages[_SIZING]))
    with WhitenedAdam([one for by_name in rates for one in tuned_matrices(sizing, by_name)], n_steps) as optimizer:
        for sample in progress(samples, "Distilling"):
            optimizer.step(*_hidden_and_gradient(model, job.teacher, sample))


@torch.enable_grad()
def _hidden_and_gradient(
    model: FewKeysForCausalLM, teacher: FewKeysForCausalLM, sample: Sample
) -> tuple[Tensor, Tensor]:
    inputs = {"input_ids": sample.tokens, "position_ids": sample.positions, "use_cache": False}
    with torch.no_grad():
        teacher_hidden = teacher.model(**inputs).last_hidden_state[0]
    hidden, gradients = model.model(**inputs).last_hidden_state[0], []
    for rows, teacher_rows in zip(hidden.split(_ROWS), teacher_hidden.split(_ROWS), strict=True):
        rows = rows.detach().requires_grad_()
        loss = distillation_loss(model.lm_head(rows), teacher.lm_head(teacher_rows)) / len(hidden)
        gradients.append(torch.autograd.grad(loss, rows)[0])
    return hidden, torch.cat(gradients)
