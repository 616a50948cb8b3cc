"""Teaches a model what its teacher computes: a few layers at a time by their states, then as a whole by its logits."""

import itertools

import torch
from torch import Tensor

from ..modeling.causal_lm import FewKeysForCausalLM
from ..utils.distillation import distillation_loss
from ..utils.progress import progress
from .descent import Descent, tuned_matrices
from .job import Job
from .lessons import Lesson
from .regression import token_weights
from .stream import Stream

_ROWS = 512  # of logits at a time
_SAMPLE = slice(2)  # the lessons that steps are sized on


def distil_layers(stream: Stream, wanted: list[Tensor], rates: list[dict[str, float]], n_steps: int) -> None:
    """Tunes the stream's next layers, one for each entry of `rates`, towards the states wanted after them."""
    if not n_steps:
        return
    sample = stream.branch(_SAMPLE)
    with Descent([one for by_name in rates for one in tuned_matrices(sample, by_name)], n_steps) as descent:
        for n in itertools.islice(itertools.cycle(range(len(stream))), n_steps):
            lesson = stream.branch(slice(n, n + 1))
            with torch.enable_grad():
                lesson.advance(len(rates))
            (state,) = lesson.states
            descent.step(state, ((state - wanted[n]) * token_weights(wanted[n]).square()).to(state.dtype))


def distil(model: FewKeysForCausalLM, job: Job, rates: list[dict[str, float]], n_steps: int) -> None:
    """Lowers KL(teacher || model). The text's own next tokens play no part, so its style is not learned."""
    if not n_steps:
        return
    # From the last passage back, since the layers were fitted on the first.
    lessons = job.lessons(job.passages[-1 - torch.arange(n_steps) % len(job.passages)])
    sample = Stream(model, job.lessons(job.passages[_SAMPLE]))
    with Descent([one for by_name in rates for one in tuned_matrices(sample, by_name)], n_steps) as descent:
        for lesson in progress(lessons, "Distilling"):
            descent.step(*_hidden_and_slope(model, job.teacher, lesson))


@torch.enable_grad()
def _hidden_and_slope(model: FewKeysForCausalLM, teacher: FewKeysForCausalLM, lesson: Lesson) -> tuple[Tensor, Tensor]:
    inputs = {"input_ids": lesson.tokens, "position_ids": lesson.positions, "use_cache": False}
    with torch.no_grad():
        wanted = teacher.model(**inputs).last_hidden_state[0]
    hidden, slopes = model.model(**inputs).last_hidden_state[0], []
    for rows, wanted_rows in zip(hidden.split(_ROWS), wanted.split(_ROWS), strict=True):
        rows = rows.detach().requires_grad_()
        loss = distillation_loss(model.lm_head(rows), teacher.lm_head(wanted_rows), n_tokens=len(hidden))
        slopes.append(torch.autograd.grad(loss, rows)[0])
    return hidden, torch.cat(slopes)
