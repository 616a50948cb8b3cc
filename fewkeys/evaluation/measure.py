"""Runs one model over the probes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..utils.losses import even_sample, losses_at
from .facts import Probe
from .timing import Timing, time_generation

_NEW_TOKENS = 32


class Measured(NamedTuple):
    places: Tensor  # of the scored text tokens, over all probes of the greatest length
    losses: Tensor  # of those tokens
    answers: dict[int, Tensor]  # by length: the loss of each fact's whole answer
    timing: Timing


def measure(model: PreTrainedModel, probes: Mapping[int, Sequence[Probe]], advance: Callable[[], object]) -> Measured:
    was_training = model.training
    try:
        return _measure(model.eval(), probes, advance)
    finally:
        model.train(was_training)


def _measure(model: PreTrainedModel, probes: Mapping[int, Sequence[Probe]], advance: Callable[[], object]) -> Measured:
    longest = max(probes)
    places, losses, answers = [], [], {}
    for length, of_length in probes.items():
        by_fact = []
        for probe in of_length:
            text = even_sample(probe.text) if length == longest else probe.text[:0]
            asked = [text, *(fact.answer for fact in probe.facts)]
            on_text, *on_answers = losses_at(model, probe.tokens, torch.cat(asked)).split([len(x) for x in asked])
            places.append(text)
            losses.append(on_text)
            by_fact += [answer.sum() for answer in on_answers]
            advance()
        answers[length] = torch.stack(by_fact)
    prompt = probes[longest][0].tokens[None, :-_NEW_TOKENS]
    timing = time_generation(model, prompt, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, do_sample=False)
    advance()
    return Measured(torch.cat(places), torch.cat(losses), answers, timing)
