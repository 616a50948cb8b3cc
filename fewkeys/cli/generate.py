"""Continue a text with sparse attention, and time that beside stock attention."""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TextStreamer

from ..configuration.stock import is_stock
from ..data.tokens import check_vocabulary
from ..evaluation.timing import Timing, time_generation
from .loading import Checkpoint
from .messages import note
from .options import add_model_arguments, count, file_text
from .prompt import tokenize_prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="the text to continue")
    prompt.add_argument("--prompt-file", dest="prompt", type=file_text, metavar="FILE", help="the same, from UTF-8")
    parser.add_argument("--max-new-tokens", type=count, default=64, metavar="N", help="default: %(default)s")
    parser.add_argument("--max-prompt-tokens", type=count, metavar="N", help="cut a longer prompt to this")
    parser.add_argument(
        "--keep",
        choices=["first", "last"],
        help="cut a prompt that doesn't fit, and keep these tokens; default with --max-prompt-tokens: first",
    )
    # Greedy decoding sends small models into loops, whatever their attention.
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="for sampling; default: %(default)s")
    parser.add_argument("--dense-prompt", action="store_true", help="read the prompt without the budget")
    parser.add_argument("--no-compare", action="store_true", help="leave out the run with stock attention")


def run(arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint(arguments)
    own_options = {"dense_prompt": True} if arguments.dense_prompt else {}
    tokenizer = checkpoint.tokenizer()
    options = _sampling(arguments.temperature)
    prompt, extent = _prompt_tokens(arguments, tokenizer, checkpoint)

    model = checkpoint.sparse_model()
    note(f"Reading {extent} with {checkpoint.mechanism} ({type(model).__name__}, {model.dtype}, {model.device}).")
    note(f"The prompt ends: {tokenizer.decode(prompt[0, -40:])!r}\n")
    display = TextStreamer(tokenizer, skip_special_tokens=True)
    torch.manual_seed(arguments.seed)
    ours = time_generation(model, prompt, display, max_new_tokens=arguments.max_new_tokens, **options, **own_options)
    timings = {checkpoint.mechanism: ours}
    del model  # so that only one model has to fit

    if checkpoint.is_dense and not arguments.no_compare:
        note("\nTiming stock attention on the same prompt.")
        model = checkpoint.stock_model()
        timings[f"stock {model.config._attn_implementation}"] = time_generation(
            model, prompt, min_new_tokens=ours.new_tokens, max_new_tokens=ours.new_tokens, **options
        )
    note(f"\n{prompt.shape[1]:,} prompt tokens, {ours.new_tokens:,} new\n{_table(timings)}")


def _sampling(temperature: float) -> dict[str, Any]:
    if not 0 <= temperature < float("inf"):
        raise ValueError(f"--temperature must be 0 or more, but is {temperature}.")
    return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}


def _prompt_tokens(
    arguments: argparse.Namespace, tokenizer: PreTrainedTokenizerBase, checkpoint: Checkpoint
) -> tuple[Tensor, str]:
    """The tokens (1, T) to read, and words for how much of the prompt they are."""
    limit, reason = arguments.max_prompt_tokens, "--max-prompt-tokens"
    may_cut, keep = bool(limit or arguments.keep), arguments.keep or "first"
    if positions := getattr((config := checkpoint.sparse_config()).get_text_config(), "max_position_embeddings", None):
        room = positions - arguments.max_new_tokens
        fit = f"the model has {positions:,} positions, and --max-new-tokens takes {arguments.max_new_tokens:,}"
        if room < (limit or 1):
            raise ValueError(f"There is no room for {f'{limit:,} prompt tokens' if limit else 'a prompt'}: {fit}.")
        if limit is None:
            limit, reason = room, fit
    if not arguments.prompt:
        raise ValueError("The prompt is empty.")
    prompt = tokenize_prompt(tokenizer, arguments.prompt, limit, keep)
    is_cut = prompt.n_tokens > len(prompt.tokens)
    total = f"{'about ' * prompt.is_estimate}{prompt.n_tokens:,} tokens"
    if is_cut and not may_cut:
        longer = " --set max_position_embeddings=N raises the model's limit." * (
            checkpoint.is_dense and not is_stock(config)
        )
        raise ValueError(
            f"The prompt has {total}, but only {limit:,} fit: {reason}. Shorten it, or have it cut with --keep first, "
            f"--keep last or --max-prompt-tokens N.{longer}"
        )
    if not prompt.tokens:
        raise ValueError("The tokenizer gives this prompt no tokens. Check --tokenizer.")
    check_vocabulary(max(prompt.tokens), checkpoint.config)
    return torch.tensor(
        [prompt.tokens]
    ), f"only the {keep} {limit:,} of {total} ({reason})" if is_cut else f"all {total}"


def _table(timings: dict[str, Timing]) -> str:
    rows = [("", "prefill s", "decode tokens/s", "cache MiB")]
    for name, (_, prefill, rate, cache_bytes) in timings.items():
        rows.append((name, f"{prefill:.3f}", f"{rate:.1f}" if rate else "-", f"{cache_bytes / 2**20:.2f}"))
    return "\n".join("{:<15}{:>10}{:>18}{:>12}".format(*row) for row in rows)
