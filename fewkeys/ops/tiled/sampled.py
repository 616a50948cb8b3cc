"""Probing and reading the keys that a tile of queries shares, in plain PyTorch. See ops/prefill.py."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantization import dequantize
from ..tiles import GOLDEN, HEAD_STEP, MOST_WEIGHT, NEIGHBOURS, SINKS, TILE, WINDOW, Draw, ProbeSets, Tiles
from ..types import Partial, Probes, accumulation_dtype


def probe_wanted(
    probe: Callable[[Probes, Tensor, float], tuple[Tensor, Tensor]],
    tiles: Tiles,
    sets: ProbeSets,
    squares: Tensor,
    scale: float,
) -> Tensor:
    """`Primitives.probe`, by a function that takes a list of the wanted sets."""
    far_sums = squares.new_zeros(sets.queries.shape)
    kv_heads, tile_ids, _ = wanted = sets.wanted.nonzero().unbind(1)
    if len(tile_ids):
        queries, starts = sets.queries[wanted], tiles.first + TILE * tile_ids[:, None]
        q = tiles.grouped[kv_heads[:, None], queries // TILE, tile_ids[:, None], queries % TILE]
        far = torch.cat([torch.full_like(starts, SINKS), starts - WINDOW], 1)
        by_key, far_sums[wanted] = probe(Probes(q, kv_heads, starts + queries % TILE + 1, far), tiles.k, scale)
        rows = kv_heads * squares.shape[1] + tile_ids
        squares.flatten(0, 1).index_add_(0, rows, by_key, alpha=1 / sets.wanted.shape[2])
    return far_sums


def probe_tiled(probes: Probes, k: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    k = dequantize(k, probes.q.dtype).to(accumulation_dtype(probes.q.dtype))
    by_key, by_probe = k.new_zeros(len(probes.q), k.shape[1]), k.new_empty(probes.q.shape[:2])
    for n, (q, head, stops, (far_first, far_stop)) in enumerate(zip(*probes, strict=True)):
        first, stop = int(stops.min()), int(stops.max())
        logits = (q.to(k.dtype) * scale) @ k[head, :stop].T
        logits[:, first:].masked_fill_(torch.arange(first, stop, device=k.device) >= stops[:, None], -torch.inf)
        squares = logits.softmax(1).clamp_(min=1e-15).square_()  # the floor avoids subnormal numbers, which are slow
        by_key[n, :stop], by_probe[n] = squares.mean(0), squares[:, far_first:far_stop].sum(1)
    return by_key, by_probe


def draw_keys(scores: Tensor, first: int, draw: Draw) -> Tensor:
    """(Hkv, tiles, n): one over the weight of each key before a tile's window, or 0 if it was not drawn."""
    starts = first + TILE * torch.arange(scores.shape[1], device=scores.device)[:, None]
    n_keys = first + TILE * (scores.shape[1] - 1) - WINDOW
    means = F.pad(scores[..., : n_keys + NEIGHBOURS], (NEIGHBOURS, 0))
    for gap in 1, 3, 9:  # three sums of three make a centred sum of 27
        means = (means[..., : -2 * gap] + means[..., gap:-gap]).add_(means[..., 2 * gap :])
    probabilities = torch.maximum(means.div_(2 * NEIGHBOURS + 1), scores[..., :n_keys], out=means)
    probabilities.div_(draw.threshold * starts.to(scores.dtype).rsqrt()).clamp_(max=1)
    probabilities[..., :SINKS] = 1
    probabilities[..., first - WINDOW :] *= torch.arange(first - WINDOW, n_keys, device=scores.device) < starts - WINDOW
    steps = torch.arange(n_keys + len(starts) + HEAD_STEP * len(scores), dtype=torch.float64, device=scores.device)
    uniform = steps.add_(draw.offset).mul_(GOLDEN).frac_().to(scores.dtype)
    is_drawn = probabilities > uniform.as_strided(probabilities.shape, (HEAD_STEP, 1, 1))
    return probabilities.clamp_(min=1 / MOST_WEIGHT).mul_(is_drawn)


def attend_sampled_tiled(q: Tensor, k: Tensor, v: Tensor, probabilities: Tensor, scale: float) -> Partial:
    result = Partial(torch.empty_like(q), probabilities.new_empty(q.shape[:2]))
    q, out, lse = (x.unflatten(1, (probabilities.shape[1], -1)).unflatten(0, (len(k), -1)) for x in (q, *result))
    for head, by_tile in enumerate(probabilities):
        for tile, drawn in enumerate(by_tile):
            keys = drawn.nonzero()[:, 0]
            gathered = (dequantize(x[head].index_select(0, keys), q.dtype) for x in (k, v))
            operands = q[head, :, tile].flatten(0, 1), *gathered
            own_out, own_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *(x[None, None] for x in operands), attn_mask=-drawn[keys].log()[None, None, None], scale=scale
            )
            out[head, :, tile], lse[head, :, tile] = own_out.view(out[head, :, tile].shape), own_lse.view(len(q[0]), -1)
    return result
