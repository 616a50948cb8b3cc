"""Whole models through `generate`, beside a stock Llama of the same shape."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import fewkeys
from fewkeys.evaluation.timing import timed_generate

from .timing import print_row

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2**17,
}


def time_generate(model: Any, prompt: torch.Tensor, new_tokens: int, **options: Any) -> tuple[float, float]:
    """Seconds to the first token, and for each further one."""
    timing, _ = timed_generate(
        model, prompt, pad_token_id=0, min_new_tokens=new_tokens, max_new_tokens=new_tokens, **options
    )
    return timing.prefill_seconds, 1 / timing.tokens_per_second


def generate(length: int, caches: Iterable[str | None] = (None, "static")) -> None:
    """The static cache is what makes `generate` compile the step. Stock has its default cache."""
    with torch.device("cuda"):
        configs = LlamaConfig(**LLAMA_1B), fewkeys.NSAConfig(**LLAMA_1B)
        stock, ours = (AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval() for config in configs)
        prompt = torch.randint(LLAMA_1B["vocab_size"], (8, length))
    for model in (stock, ours):
        time_generate(model, prompt[:1], 2)
    case = "generate, nsa in Llama-3.2-1B's shape, batch 8"
    short = [time_generate(model, prompt[:, :1024], 24)[1] for model in (ours, stock, ours, stock)][2:]
    print_row(f"{case}, default cache, decode after 1024 tokens", short[0], "stock", short[1])
    stock_prefill, stock_step = time_generate(stock, prompt, 24)
    for cache in caches:
        torch.cuda.empty_cache()
        time_generate(ours, prompt, 4, cache_implementation=cache)
        prefill, step = time_generate(ours, prompt, 24, cache_implementation=cache)
        print_row(f"{case}, {cache or 'default'} cache, prefill", prefill, "stock", stock_prefill)
        print_row(f"{case}, {cache or 'default'} cache, decode", step, "stock", stock_step)
