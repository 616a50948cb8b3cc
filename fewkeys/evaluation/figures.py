"""The figures of one model, from its losses and those of its two baselines."""

from dataclasses import dataclass

from torch import Tensor

from ..utils.losses import perplexity
from .facts import DEEPEST
from .measure import Measured

N_POSITION_BINS, N_DEPTH_BINS = 8, 4
_LEAST_GAP = 1.0  # nats per answer; where dense attention is no further ahead of the window, there is nothing to keep


@dataclass(frozen=True)
class Retrieval:
    """On some of the facts. `kept` places `answer_loss` between window-only attention (0) and dense attention (1)."""

    n_facts: int
    answer_loss: float | None  # nats per code; guessing costs 11.4
    kept: float | None
    kept_error: float | None  # its standard error over the facts


@dataclass(frozen=True)
class Row:
    name: str
    baseline: str | None  # the window-only row that `kept` starts from
    keys_read: float
    perplexity: float
    late_perplexity: float  # in the last quarter of the positions, where a budget binds most
    deviation: float  # nats: how far a late token's loss lies from the source's, on average, in either direction
    perplexity_by_position: list[float | None]
    retrieval: Retrieval  # at the greatest length
    retrieval_by_depth: list[Retrieval]
    retrieval_by_length: list[Retrieval]
    cache_bytes: int
    prefill_seconds: float
    decode_tokens_per_second: float | None


def retrieval(own: Tensor, dense: Tensor, window: Tensor | None) -> Retrieval:
    """From the answer losses of the same facts."""
    n_facts, loss = len(own), float(own.mean()) if len(own) else None
    if window is None or n_facts < 2 or not (gap := (window - dense).mean()) >= _LEAST_GAP:
        return Retrieval(n_facts, loss, None, None)
    kept = (window - own).mean() / gap
    scatter = ((window - own) - kept * (window - dense)).std()  # a ratio of means, to first order
    return Retrieval(n_facts, loss, float(kept), float(scatter / gap / n_facts**0.5))


def row(
    name: str, keys_read: float, own: Measured, dense: Measured, window: tuple[str, Measured] | None, depths: Tensor
) -> Row:
    """`depths` belongs to the facts at the greatest length."""
    longest = max(own.answers)

    def on(length: int, facts: Tensor | slice = slice(None)) -> Retrieval:
        floor = None if window is None else window[1].answers[length][facts]
        return retrieval(own.answers[length][facts], dense.answers[length][facts], floor)

    position_bins = own.places * N_POSITION_BINS // longest
    by_position = [own.losses[position_bins == n] for n in range(N_POSITION_BINS)]
    depth_bins = (depths / DEEPEST * N_DEPTH_BINS).long().clamp(max=N_DEPTH_BINS - 1)
    # The questions take the end of a passage, so "late" counts from the last scored token.
    late = own.places >= own.places.max() - longest // 4
    return Row(
        name=name,
        baseline=None if window is None else window[0],
        keys_read=keys_read,
        perplexity=perplexity(own.losses),
        late_perplexity=perplexity(own.losses[late]),
        deviation=float((own.losses - dense.losses)[late].abs().mean()),
        perplexity_by_position=[perplexity(losses) if len(losses) else None for losses in by_position],
        retrieval=on(longest),
        retrieval_by_depth=[on(longest, depth_bins == n) for n in range(N_DEPTH_BINS)],
        retrieval_by_length=[on(length) for length in own.answers],
        cache_bytes=own.timing.cache_bytes,
        prefill_seconds=own.timing.prefill_seconds,
        decode_tokens_per_second=own.timing.tokens_per_second,
    )
