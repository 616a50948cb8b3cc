"""Attention layers on a GPU, beside the faster of SDPA's flash and cuDNN back ends, and beside fla.

Inputs are random and in bfloat16, with heads of size 128. Times are per layer;
ours include selection, gates and cache updates.
"""

import importlib.util
import itertools
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

import fewkeys
from fewkeys.configuration.base import STRICT_UP_TO
from fewkeys.modeling.mechanisms import MECHANISMS
from fewkeys.modeling.prefill import where_it_pays
from fewkeys.ops.layout import Layout
from fewkeys.ops.prefill import Sampling, sampled_attention
from fewkeys.ops.primitives import Primitives

from .autotuning import quick_autotuning
from .budgets import BUDGETS
from .stack import Stack
from .timing import medians, print_row, replayed, seconds

HEAD_SIZE, DECODE_BATCH, LAYERS, REPEATS = 128, 8, 4, 3
SDPA = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
Work = Callable[[], Tensor]
Peers = Callable[[Tensor, Tensor, Tensor], dict[str, Work]]


def random(*shape: int, grad: bool = False) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16, requires_grad=grad)


def random_qkv(batch: int, length: int, heads: int, kv_heads: int, grad: bool = False) -> list[Tensor]:
    return [random(batch, length, n, HEAD_SIZE, grad=grad) for n in (heads, kv_heads, kv_heads)]


def bare_config(kind: Any, heads: int, kv_heads: int, layers: int = LAYERS, **fields: Any) -> Any:
    """A config for a stack without projections, their norms or RoPE."""
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": HEAD_SIZE, "qk_norm": False}
    return kind(vocab_size=8, hidden_size=16, num_hidden_layers=layers, no_rope_layers=[0] * layers, **shape, **fields)


def under(backend: SDPBackend, work: Work) -> Tensor:
    with sdpa_kernel(backend):
        return work()


def on_each_sdpa(work: Work) -> dict[str, Work]:
    return {name: partial(under, backend, work) for name, backend in SDPA.items()}


def dense(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Work]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return on_each_sdpa(partial(F.scaled_dot_product_attention, q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True))


def repeated(work: Work, layers: int) -> Work:
    """A peer runs once for each of our layers, since a GPU slows down under a long load."""

    def run() -> Tensor:
        for _ in range(layers - 1):
            work()
        return work()

    return run


def report(case: str, sides: dict[str, Callable[[], float]], layers: int = 1) -> None:
    times = medians(sides, REPEATS)
    times = {name: time / layers for name, time in times.items()}
    ours = times.pop("ours")
    peer = min(times, key=times.__getitem__)
    print_row(case, ours, peer, times[peer])


@torch.no_grad()
def forward(case: str, sides: dict[str, Work], layers: int = 1) -> None:
    sides = {name: work if name == "ours" else repeated(work, layers) for name, work in sides.items()}
    report(f"{case}, forward", {name: partial(seconds, work) for name, work in sides.items()}, layers)


def backward(case: str, sides: dict[str, Work], inputs: list[Tensor]) -> None:
    def measure(work: Work) -> float:
        out = work()
        return seconds(partial(torch.autograd.grad, out, inputs, torch.randn_like(out), allow_unused=True))

    report(f"{case}, backward", {name: partial(measure, work) for name, work in sides.items()})


def prefill(case: str, config: Any, length: int, peers: Peers = dense, train: bool = False) -> None:
    qkv = random_qkv(1, length, config.num_attention_heads, config.num_key_value_heads, grad=True)
    stack, x = Stack(config, qkv), random(1, length, config.hidden_size)
    forward(case, {"ours": lambda: stack(x)[0], **peers(*qkv)}, config.num_hidden_layers)
    if train:
        del stack.model.layers[1:]
        backward(case, {"ours": lambda: stack(x)[0], **peers(*qkv)}, qkv)


@torch.no_grad()
def decode(case: str, config: Any, length: int) -> None:
    """One token per row. Both sides replay a CUDA graph, and ours is compiled, as under `generate`'s static cache."""
    chunk = math.gcd(length, 4096)  # the prompt comes in chunks, to save memory
    q, k, v = random_qkv(DECODE_BATCH, chunk, config.num_attention_heads, config.num_key_value_heads)
    stack, x = Stack(config, [q, k, v]), random(DECODE_BATCH, chunk, config.hidden_size)
    cache = stack.model.cache_class(config, max_cache_len=length + 256)
    for _ in range(length // chunk):
        k.normal_(), v.normal_()
        stack(x, cache)
    torch.compiler.reset()
    step = partial(torch.compile(stack.__call__, fullgraph=True), x[:, -1:].clone(), cache)
    k, v = random(2, DECODE_BATCH, k.shape[2], length, HEAD_SIZE).transpose(2, 3)  # as a cache holds them
    peers = dense(q[:, -1:].clone(), k, v)
    sides = {"ours": step, **{name: repeated(work, config.num_hidden_layers) for name, work in peers.items()}}
    timed = {name: replayed(work) for name, work in sides.items()}
    report(f"{case}, decode at batch {DECODE_BATCH}", timed, config.num_hidden_layers)


def nsa(length: int) -> None:
    for heads, kv_heads in ((64, 4), (32, 8), (16, 8)):
        prefill(f"nsa {heads}/{kv_heads}", bare_config(fewkeys.NSAConfig, heads, kv_heads), length, train=True)


def nsa_by_length(length: int) -> None:
    """Where nsa breaks even."""
    for shorter in (length // 16, length // 8, length // 4, length // 2):
        prefill(f"nsa 32/8 at {shorter} tokens", bare_config(fewkeys.NSAConfig, 32, 8), shorter)


def nsa_decode(length: int) -> None:
    for heads in (32, 16):
        decode(f"nsa {heads}/8", bare_config(fewkeys.NSAConfig, heads, 8), length)


def nsa_beside_fla(length: int) -> None:
    """fla has summaries of 64, and no window without flash-attn. We run our window branch all the same, on one key."""
    if importlib.util.find_spec("fla") is None:
        print("| nsa beside fla: not run, since fla-core is not installed | | | |")
        return
    os.environ["FLA_CACHE_RESULTS"] = "0"  # what it chose in the rehearsal, on a busy GPU, must not count
    from fla.ops.nsa import parallel_nsa

    def fla(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Work]:
        gate = random(*q.shape[:3]).sigmoid()
        return {"fla": partial(parallel_nsa, q, k, v, g_cmp=gate, g_slc=gate, block_counts=16, block_size=64)}

    config = bare_config(fewkeys.NSAConfig, 64, 4, compress_block_size=64, sliding_window_size=1, gate="sigmoid")
    with quick_autotuning():
        prefill("nsa 64/4 on fla's settings", config, length, fla, train=True)


MEMORY_SPARSE = {
    "head scope": {},
    "layer scope": {"index_scope": "layer", "num_local_heads": 0},
}


def memory_sparse(length: int, measure: Callable[[str, Any, int], None] = prefill) -> None:
    for name, fields in MEMORY_SPARSE.items():
        config = bare_config(fewkeys.MemorySparseConfig, 32, 8, index_topk_freq=4, **fields)
        measure(f"memory_sparse 32/8, {name}, 1 Full layer in 4", config, length)


def memory_sparse_decode(length: int) -> None:
    memory_sparse(length, decode)


def as_pretrained(mechanism: str, fields: dict[str, Any]) -> Any:
    """With the settings that `convert` and `attn_implementation` give a pretrained model."""
    return bare_config(lambda **backbone: MECHANISMS[mechanism].config_class.for_pretrained(backbone, fields), 32, 8, 2)


def pretrained_configs() -> list[Any]:
    return [as_pretrained(mechanism, {}) for mechanism in ("nsa", "memory_sparse")]


def pretrained(length: int) -> None:
    for config, tokens in itertools.product(pretrained_configs(), (length // 4, length)):
        prefill(f"{config.mechanism} 32/8, pretrained defaults, at {tokens} tokens", config, tokens)


def like_granite(length: int, heads: int, kv_heads: int, size: int, device: str = "cuda") -> list[Tensor]:
    """Random q, k and v (1, heads, T, D), of which the rule for long prompts reads as much as it does of Granite's.

    Most heads spread their attention and give half of it to the first token. One in sixteen attends sharply.
    """
    q, k, v = (
        torch.randn(1, length, n, size, device=device, dtype=torch.bfloat16) for n in (heads, kv_heads, kv_heads)
    )
    q *= torch.where(torch.arange(heads, device=device) % 16 == 0, 6, 0.5)[:, None]
    q[..., 0], k[..., 0] = torch.arange(1, length + 1, device=device).log()[:, None] + 1.5, 0
    k[:, 0], k[:, 0, :, 0] = 0, size**0.5
    return [x.transpose(1, 2) for x in (q, k, v)]


def long_prompts(length: int) -> None:
    """Sampling the keys of a pretrained model's prompt, probes and draws included. Sets GPU_PROMPT_BREAK_EVEN."""
    for shape, tokens in itertools.product([(32, 8, 128), (16, 4, 64)], [length * n // 8 for n in (2, 3, 4, 8, 16)]):
        q, k, v = like_granite(tokens, *shape)
        layout = Layout.without_past(q.new_ones(1, tokens, dtype=torch.bool), None)
        sampling = Sampling(as_pretrained("nsa", {}).prefill_threshold, STRICT_UP_TO, [0], seed=0)
        ops = Primitives("auto", q)
        ours = partial(sampled_attention, ops, q, k, v, layout, where_it_pays(sampling, ops, q, break_even=0))
        logits, share = shape[0] * tokens**2 / 2, ours()[1] / (tokens**2 / 2)
        case = "{}/{} of size {} at {} tokens, reading {:.0%} of {:.1e} logits".format(*shape, tokens, share, logits)
        forward(case, {"ours": repeated(ours, LAYERS), **dense(*(x.transpose(1, 2) for x in (q, k, v)))}, LAYERS)


def pretrained_budgets(length: int) -> None:
    """The cheaper settings whose quality docs/quality.md gives."""
    for name, (mechanism, fields) in BUDGETS.items():
        if fields:
            prefill(f"{name}, 32/8", as_pretrained(mechanism, fields), length)


def pretrained_decode(length: int) -> None:
    for config in pretrained_configs():
        decode(f"{config.mechanism} 32/8, pretrained defaults", config, length)


def growing_memory(length: int) -> None:
    prefill("growing_memory 32/8, 8 layers", bare_config(fewkeys.GrowingMemoryConfig, 32, 8, 8), length)


def growing_memory_decode(length: int) -> None:
    decode("growing_memory 32/8, 8 layers", bare_config(fewkeys.GrowingMemoryConfig, 32, 8, 8), length)


def mosrah(length: int) -> None:
    """Routed heads can't be parted from their projections, so both sides are whole attention layers."""
    shape = {"vocab_size": 8, "hidden_size": 16 * HEAD_SIZE, "num_attention_heads": 16, "num_hidden_layers": 1}
    stack, x = Stack(fewkeys.MoSRAHConfig(**shape)), random(1, length, 16 * HEAD_SIZE, grad=True)
    config = LlamaConfig(**shape, attn_implementation="sdpa")
    llama = LlamaAttention(config, 0).to(x)
    rotation = LlamaRotaryEmbedding(config).cuda()(x, torch.arange(length, device="cuda")[None])
    sides = {"ours": lambda: stack(x)[0], **on_each_sdpa(lambda: llama(x, rotation, None)[0])}
    forward("mosrah, whole layer", sides)
    backward("mosrah, whole layer", sides, [x])


def mosrah_attention(length: int) -> None:
    """The window and 16 routed heads with a quarter of the tokens each: no routing, packing or projections."""
    local, routed = random_qkv(1, length, 16, 16, grad=True), random_qkv(16, length // 4, 1, 1, grad=True)
    layouts = [Layout.without_past(x[0].new_ones(x[0].shape[:2], dtype=torch.bool), None) for x in (local, routed)]
    ops = Primitives("auto", local[0])

    def attend(qkv: list[Tensor], layout: Layout, window: int | None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return ops.window(q, k, v, layout, window).transpose(1, 2).flatten()

    def ours() -> Tensor:
        return torch.cat([attend(local, layouts[0], 128), attend(routed, layouts[1], None)])

    sides = {"ours": ours, **dense(*local)}
    forward("mosrah, attention alone", sides)
    backward("mosrah, attention alone", sides, local + routed)


CASES = {
    case.__name__: case
    for case in (
        *(nsa_beside_fla, nsa, nsa_decode, memory_sparse, memory_sparse_decode),
        *(long_prompts, pretrained, pretrained_budgets, pretrained_decode),
        *(growing_memory, growing_memory_decode, nsa_by_length, mosrah, mosrah_attention),
    )
}
