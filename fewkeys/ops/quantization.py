"""Keys and values in 8 bits. A head vector of D numbers becomes D integers, followed by the bytes of its scale.

One tensor holds both, so a cache moves such vectors like any others. No token's form depends on another token.
"""

import torch
from torch import Tensor

SCALE_BYTES = 2  # a bfloat16


def is_quantized(x: Tensor) -> bool:
    return x.dtype == torch.int8


def quantize(x: Tensor) -> Tensor:
    """(..., D) -> (..., D + SCALE_BYTES). Rounding the scale leaves every quotient below 127.5."""
    x = x.detach().float()
    scale = x.abs().amax(-1, keepdim=True).div_(127).clamp_(min=1e-30).bfloat16()
    return torch.cat([(x / scale).round_().to(torch.int8), scale.view(torch.int8)], -1)


def dequantize(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x itself, unless it is quantised."""
    if not is_quantized(x):
        return x
    scale = x[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
    return x[..., :-SCALE_BYTES].to(dtype).mul_(scale)
