"""Faster linear layers on a CPU, for the length of a call of `generate`.

A decode step mostly reads weights, which PyTorch's 16-bit products do at half the speed of memory. With AVX2 alone,
they are also eight times slower than float32's for a prompt. Those go to MKL, which leaves AVX-512 unused on AMD's
processors, so that oneDNN is more than twice as fast there.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.cpu.support import llvm_obstacle
from ..ops.custom_ops import linear
from .norm import fused_class

_WIDENS = torch.backends.cpu.get_cpu_capability() == "AVX2"
_PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
    and torch.cpu.get_capabilities().get("sse4a", False)  # only AMD has that
)
_MOST_TOKENS = 128 if _WIDENS else 8  # for our kernel
_FEWEST_WEIGHTS = 2**16  # a smaller model would wait longer for the compiler than for its products
_WIDENED_AT_ONCE = 2**22  # weights
_PLAIN = (Tensor, nn.Parameter)

_lock = threading.Lock()
_users: Counter[nn.Module] = Counter()  # the calls that are running on each layer


@torch.compiler.assume_constant_result
def _has_kernel() -> bool:
    return llvm_obstacle() is None


def makes_up_for_avx2() -> bool:
    """Whether 16-bit layers are as fast as float32 ones here, though the processor has no instructions for them."""
    return _WIDENS and _has_kernel()


def _is_plain(x: Tensor, dtype: torch.dtype) -> bool:
    return type(x) in _PLAIN and x.is_cpu and x.dtype is dtype


def _suits(weight: Tensor) -> bool:
    is_narrow = (dtype := weight.dtype) is torch.bfloat16 or dtype is torch.float16
    is_large = weight.ndim == 2 and weight.numel() >= _FEWEST_WEIGHTS
    is_faster = is_narrow or (_PREFERS_ONEDNN and dtype is torch.float32)
    return is_faster and is_large and _is_plain(weight, dtype) and weight.is_contiguous()


def is_faster_in_float32(x: Tensor, weight: Tensor) -> bool:
    """For their product. Not under autograd, which would keep the wider copies."""
    is_narrow = x.is_cpu and x.dtype == weight.dtype and x.element_size() == 2 and x.numel() > 8 * x.shape[-1]
    return _WIDENS and is_narrow and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))


def _linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out, wide = x.new_empty(*x.shape[:-1], len(weight)), x.float()
    for first in range(0, len(weight), step := _WIDENED_AT_ONCE // weight.shape[1] + 1):
        rows = slice(first, first + step)
        out[..., rows] = F.linear(wide, weight[rows].float(), None if bias is None else bias[rows].float())
    return out


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the arguments are what the kernel takes them for. `F.linear` raises for those that are wrong."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not _suits(weight):
        return False
    n_rows, width = weight.shape
    if bias is not None and not (_is_plain(bias, weight.dtype) and bias.shape == (n_rows,) and bias.is_contiguous()):
        return False
    return _is_plain(x, weight.dtype) and x.shape[-1:] == (width,)


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, up to the order of its sums."""
    if _fits(x, weight, bias):
        width = x.shape[-1]
        n_tokens = x.numel() // width
        if x.dtype is torch.float32:
            if n_tokens > _MOST_TOKENS and not torch.compiler.is_compiling():
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        elif 0 < n_tokens <= _MOST_TOKENS and width % 32 == 0 and _has_kernel():
            return linear(x, weight, bias)
        elif is_faster_in_float32(x, weight):
            return _linear_in_float32(x, weight, bias)
        x = x.contiguous()  # or PyTorch would round the product before it adds the bias
    return F.linear(x, weight, bias)


def kernel_takes(x: Tensor, weight: Tensor) -> bool:
    """For a product that is not a linear layer's."""
    is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    are_plain = x.element_size() <= 4 and _is_plain(x, x.dtype) and _is_plain(weight, x.dtype)
    return is_inference and are_plain and weight.numel() >= _FEWEST_WEIGHTS and _has_kernel()


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return fast_linear(input, self.weight, self.bias)


def _can_be_fast(module: nn.Module) -> bool:
    if type(module) not in (nn.Linear, FastLinear):
        cls: Any = type(module)
        return hasattr(cls, "in_generate") or hasattr(cls, "plain_class") or fused_class(cls) is not None
    weight = module._parameters.get("weight")  # a quantiser may have removed it
    return weight is not None and _suits(weight)


def _set_fast(module: Any, is_fast: bool) -> None:
    if type(module) in (nn.Linear, FastLinear):
        module.__class__ = FastLinear if is_fast else nn.Linear
    elif hasattr(type(module), "in_generate"):
        module.in_generate = is_fast
    elif plain := getattr(type(module), "plain_class", None):
        module.__class__ = type(module) if is_fast else plain
    elif is_fast:
        module.__class__ = fused_class(module.__class__)


@contextmanager
def fast_linear_layers(model: nn.Module) -> Iterator[None]:
    """Also fuses a stock model's norms, and sets `in_generate` on those of our own layers that have it.

    The layers are plain ones again afterwards, since quantisers and adapters go by their exact class.
    """
    layers = list(filter(_can_be_fast, model.modules()))
    with _lock:
        _users.update(layers)
        for layer in layers:
            _set_fast(layer, True)
    try:
        yield
    finally:
        with _lock:
            _users.subtract(layers)
            for layer in layers:
                if not _users[layer]:
                    _set_fast(layer, False)
                    del _users[layer]
