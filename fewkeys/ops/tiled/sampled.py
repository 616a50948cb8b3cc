"""Probing and reading the keys that a tile of queries shares, in plain PyTorch. See ops/prefill.py."""

import torch
from torch import Tensor

from ..quantization import dequantize
from ..types import Partial, Probes, accumulation_dtype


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
