"""Runs one model over the probes: it reads each passage once, and answers every question from that cache."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ..compat import CACHE_NAME
from ..configuration.stock import RECURRENT_LAYERS, layer_types
from ..data.facts import FREE_TOKENS, Probe, Question
from ..modeling.generation import is_our_cache
from ..utils.losses import even_sample, losses_at
from ..utils.progress import progress
from .models import prompt_keys_read
from .prompt_progress import prompt_progress
from .timing import Timing, timed_generate, warm_up

_NEW_TOKENS = FREE_TOKENS - 1  # for the time per token
# Whatever the checkpoint's generation config says.
_GREEDY = {
    **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "prompt_lookup_num_tokens": None},
    **{"use_cache": True, "cache_implementation": None, "return_dict_in_generate": True},
}


class Answers(NamedTuple):
    """One value per question. Losses and divergences are in nats, summed over the tokens of an answer."""

    right: Tensor
    loss: Tensor
    kl: Tensor

    def select(self, questions: Tensor) -> Answers:
        return Answers(*(x[questions] for x in self))


class AtLength(NamedTuple):
    answers: Answers
    prompt_keys_read: float
    timing: Timing  # on the first passage
    logits: list[Tensor]  # of each answer's tokens; only the reference keeps them


class Measured(NamedTuple):
    by_length: dict[int, AtLength]
    places: Tensor  # of the scored text tokens, over all probes of the greatest length; none without perplexity
    losses: Tensor  # of those tokens


@torch.no_grad()
def measure(
    model: PreTrainedModel,
    name: str,
    probes: Mapping[int, Sequence[Probe]],
    reference: Measured | None,
    with_perplexity: bool,
) -> Measured:
    """Without a `reference`, the model is its own."""
    was_training, by_length = model.training, {}
    try:
        model.eval()
        for length, of_length in probes.items():
            dense_logits = None if reference is None else reference.by_length[length].logits
            by_length[length] = _at_length(model, f"{name}, {length:,} tokens", of_length, dense_logits)
        return Measured(by_length, *_text_losses(model, probes[max(probes)] if with_perplexity else []))
    finally:
        model.train(was_training)


def _text_losses(model: PreTrainedModel, probes: Sequence[Probe]) -> tuple[Tensor, Tensor]:
    """From a plain forward. The tokens of a prompt that `generate` reads may share a selection with later ones."""
    places = [even_sample(probe.text) for probe in probes]
    losses = []
    for probe, scored in zip(probes, places, strict=True):
        with prompt_progress(model, len(probe.tokens)):
            losses.append(losses_at(model, probe.tokens, scored))
    return (torch.cat(places), torch.cat(losses)) if probes else (torch.empty(0, device="cpu"),) * 2


def _at_length(
    model: PreTrainedModel, title: str, probes: Sequence[Probe], dense_logits: Sequence[Tensor] | None
) -> AtLength:
    scores: list[tuple[Tensor, Tensor, Tensor]] = []
    kept, keys_read = [], []
    warm_up(model, probes[0].tokens[None], **_GREEDY, max_new_tokens=_NEW_TOKENS)
    for probe in probes:
        reading, cache = timed_generate(model, probe.tokens[None], **_GREEDY, **_exactly(1))
        keys_read.append(prompt_keys_read(model.config, cache, len(probe.tokens)))
        if probe is probes[0]:
            prompt = torch.cat([probe.tokens, probe.questions[0].prompt[:1]])[None]
            steps, _ = timed_generate(model, prompt, **_GREEDY, **_exactly(_NEW_TOKENS), **_continuing(model, cache))
            timing = steps._replace(prefill_seconds=reading.prefill_seconds)
        for question in progress(probe.questions, title, unit="question"):
            logits = _answer_logits(model, probe.tokens, question, cache)
            dense = logits if dense_logits is None else dense_logits[len(scores)]
            scores.append(_scores(logits, dense, question.answer[question.scored]))
            if dense_logits is None:
                kept.append(logits)
        del cache  # before the next is filled
    answers = Answers(*map(torch.stack, zip(*scores, strict=True)))
    return AtLength(answers, sum(keys_read) / len(keys_read), timing, kept)


def _exactly(n_tokens: int) -> dict[str, int]:
    return {"min_new_tokens": n_tokens, "max_new_tokens": n_tokens}


def _continuing(model: PreTrainedModel, cache: Cache | None) -> dict[str, Any]:
    """What lets `generate` go on from a passage. Our caches return to its end by themselves."""
    if is_our_cache(cache):
        return {CACHE_NAME: cache}
    if cache is not None and RECURRENT_LAYERS.isdisjoint(layer_types(model.config.get_text_config())):
        return {CACHE_NAME: copy.deepcopy(cache)}
    return {}  # the recurrent state may lie outside the cache, so the passage is read again


def _answer_logits(model: PreTrainedModel, passage: Tensor, question: Question, cache: Cache | None) -> Tensor:
    """(scored tokens, vocabulary), from decode steps that are fed the right answer."""
    prompt, answer = torch.cat([passage, question.prompt])[None].to(model.device), question.answer.tolist()

    def force(input_ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.full_like(scores, -torch.inf)
        forced[:, answer[min(input_ids.shape[1] - prompt.shape[1], len(answer) - 1)]] = 0  # a GPU may run a step ahead
        return forced

    options = {**_GREEDY, **_exactly(len(answer)), **_continuing(model, cache), "eos_token_id": None}
    mask = torch.ones_like(prompt)
    output = model.generate(prompt, attention_mask=mask, logits_processor=[force], output_logits=True, **options)
    return torch.cat(output.logits).cpu()[question.scored]


def _scores(logits: Tensor, dense_logits: Tensor, answer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Greedy decoding gives the answer if, and only if, each of its tokens is the likeliest after those before it."""
    own, dense = logits.log_softmax(-1), dense_logits.log_softmax(-1)
    loss = F.nll_loss(own, answer, reduction="sum")
    kl = (dense.exp() * (dense - own)).where(dense > -torch.inf, 0).sum().clamp(min=0)
    return (logits.argmax(-1) == answer).all() & loss.isfinite(), loss, kl
