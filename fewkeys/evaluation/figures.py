"""The figures of one model, from its answers and losses and those of its two baselines."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.facts import DEEPEST, Question
from ..data.tasks import TASKS
from ..utils.losses import perplexity
from .measure import Answers, Measured

N_POSITION_BINS, N_DEPTH_BINS = 8, 4
_LEAST_GAP = 1.0  # nats per answer; where dense attention is no further ahead of the window, there is nothing to keep


@dataclass(frozen=True)
class Retrieval:
    """On some of the questions. Each `_error` is a standard error over them."""

    n_facts: int  # the questions
    right: int
    lost: int  # right under dense attention, and wrong here
    answer_kl: float | None  # nats per answer, from dense attention
    answer_kl_error: float | None
    answer_loss: float | None  # nats per answer; guessing a code costs 11.4
    answer_loss_error: float | None
    kept: float | None  # places `answer_loss` between window-only attention (0) and dense attention (1)
    kept_error: float | None


@dataclass(frozen=True)
class Figures:
    """At one length."""

    length: int
    tasks: dict[str, Retrieval]
    prompt_keys_read: float  # by the prompt's average token
    keys_read: float  # by a new token
    cache_bytes: int
    prefill_seconds: float
    decode_tokens_per_second: float | None


@dataclass(frozen=True)
class Row(Figures):
    """One model. What is not by length is at the greatest, and `retrieval` is on the codes."""

    name: str
    baseline: str | None  # the window-only row that `kept` starts from
    by_length: list[Figures]
    retrieval: Retrieval
    retrieval_by_depth: list[Retrieval]
    retrieval_by_length: list[Retrieval]
    perplexity: float | None
    late_perplexity: float | None  # in the last quarter of the positions, where a budget binds most
    deviation: float | None  # nats: how far a late token's loss lies from the source's, in either direction
    perplexity_by_position: list[float | None]
    loss_error_by_position: list[float | None]  # nats: the standard error of the difference from the source


def _mean(values: Tensor) -> float | None:
    return float(values.mean()) if len(values) else None


def _error(values: Tensor) -> float | None:
    return float(values.std() / len(values) ** 0.5) if len(values) > 1 else None


def _perplexity(losses: Tensor) -> float | None:
    return perplexity(losses) if len(losses) else None


def retrieval(own: Answers, dense: Answers, window: Answers | None) -> Retrieval:
    """From the answers to the same questions."""
    kept = kept_error = None
    if window is not None and len(own.loss) > 1 and (gap := (window.loss - dense.loss).mean()) >= _LEAST_GAP:
        kept = float((window.loss - own.loss).mean() / gap)
        kept_error = _error(((window.loss - own.loss) - kept * (window.loss - dense.loss)) / gap)  # to first order
    counts = len(own.right), int(own.right.sum()), int((dense.right & ~own.right).sum())
    return Retrieval(*counts, _mean(own.kl), _error(own.kl), _mean(own.loss), _error(own.loss), kept, kept_error)


def row(
    name: str,
    keys_read: dict[int, float],
    own: Measured,
    dense: Measured,
    window: tuple[str, Measured] | None,
    questions: Sequence[Question],
) -> Row:
    """`questions` are those at the greatest length. The others have the same tasks, in the same order."""

    def on(length: int, chosen: Tensor) -> Retrieval:
        ours, theirs, *floor = (x.by_length[length].answers.select(chosen) for x in measured)
        return retrieval(ours, theirs, floor[0] if floor else None)

    def figures(length: int) -> Figures:
        _, prompt_keys, timing, _ = own.by_length[length]
        tasks = {task: on(length, chosen) for task, chosen in of_task.items() if chosen.any()}
        costs = timing.cache_bytes, timing.prefill_seconds, timing.tokens_per_second
        return Figures(length, tasks, prompt_keys, keys_read[length], *costs)

    measured, longest = [own, dense, *([window[1]] if window else [])], max(own.by_length)
    of_task = {task: torch.tensor([question.task == task for question in questions]) for task in TASKS}
    by_length = [figures(length) for length in own.by_length]
    depths = torch.tensor([question.depth for question in questions])
    depth_bins = (depths / DEEPEST * N_DEPTH_BINS).long().clamp(max=N_DEPTH_BINS - 1)
    position_bins = [own.places * N_POSITION_BINS // longest == n for n in range(N_POSITION_BINS)]
    # A passage leaves room for a question, so "late" counts from the last scored token.
    late, excess = own.places >= max(own.places.tolist(), default=0) - longest // 4, own.losses - dense.losses
    return Row(
        **vars(by_length[-1]),
        name=name,
        baseline=None if window is None else window[0],
        by_length=by_length,
        retrieval=by_length[-1].tasks["codes"],
        retrieval_by_depth=[on(longest, of_task["codes"] & (depth_bins == n)) for n in range(N_DEPTH_BINS)],
        retrieval_by_length=[x.tasks["codes"] for x in by_length],
        perplexity=_perplexity(own.losses),
        late_perplexity=_perplexity(own.losses[late]),
        deviation=_mean(excess[late].abs()),
        perplexity_by_position=[_perplexity(own.losses[chosen]) for chosen in position_bins],
        loss_error_by_position=[_error(excess[chosen]) for chosen in position_bins],
    )
