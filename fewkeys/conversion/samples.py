"""Calibration samples: passages, altered so that short ones also exercise recall and long distances."""

from typing import NamedTuple

import torch
from torch import Tensor

_SPAN = 16  # tokens that recur together
_TOKENS_PER_REPEAT = 128
_N_JUMPS = 3
_REACH = 8  # positions span at most this many passages


class Sample(NamedTuple):
    tokens: Tensor  # (1, T)
    positions: Tensor  # (1, T)


def make_samples(passages: Tensor, n_tokens: int, n_positions: int, device: torch.device) -> list[Sample]:
    """One sample per passage, in random order. `n_tokens` is the vocabulary's size."""
    length = passages.shape[1]
    return [
        Sample(with_repeats(passage, n_tokens)[None].to(device), with_jumps(length, n_positions)[None].to(device))
        for passage in passages[torch.randperm(len(passages))]
    ]


def with_repeats(passage: Tensor, n_tokens: int) -> Tensor:
    """Makes some spans recur, and half of them noise. Prose alone hardly uses the heads that copy from far back."""
    tokens, n_spans = passage.clone(), len(passage) // _SPAN
    spans = tokens[: n_spans * _SPAN].view(n_spans, _SPAN)[1:]  # the first tokens are the attention's sink
    n_repeats = len(passage) // _TOKENS_PER_REPEAT
    earlier, later = torch.randperm(len(spans))[: 2 * n_repeats].view(2, n_repeats).sort(0).values
    spans[earlier[::2]] = torch.randint(n_tokens, spans[earlier[::2]].shape)
    spans[later] = spans[earlier]
    return tokens


def with_jumps(length: int, n_positions: int) -> Tensor:
    """Positions that skip ahead a few times, so that RoPE's long distances occur (Zhu et al., arXiv 2309.10400)."""
    spare = max(min(n_positions, _REACH * length) - length, 0)
    skipped = torch.randint(spare + 1, (_N_JUMPS,)).sort().values
    skipped[-1] = spare
    index = torch.arange(length)
    passed = index[:, None] >= torch.randint(1, length, (_N_JUMPS,)).sort().values
    return index + (passed * skipped).amax(1)
