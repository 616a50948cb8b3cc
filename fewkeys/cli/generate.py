"""Runs `fewkeys generate`."""

import argparse

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.tokens import check_vocabulary
from ..evaluation.timing import time_generation
from .chat import end_tokens, has_template, is_formatted, tokenize_message
from .display import Display, describe, longer_context, timing_table
from .interrupts import quick_exit
from .loading import Checkpoint
from .messages import note
from .options import sampling_options
from .prompt import tokenize_prompt


@quick_exit()
def run(arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint(arguments)
    own_options = {"dense_prompt": True} if arguments.dense_prompt else {}
    tokenizer = checkpoint.tokenizer()
    options = sampling_options(arguments.temperature)
    is_chat = _is_chat(arguments, tokenizer)
    prompt, extent = _prompt_tokens(arguments, tokenizer, checkpoint, is_chat)

    model = checkpoint.sparse_model()
    if is_chat:
        options["eos_token_id"] = end_tokens(model, tokenizer)
    note(f"Reading {extent} with {describe(model)}.")
    if is_chat:
        note("The prompt is a message in the model's chat template. --no-chat continues it as plain text.")
    note(f"The prompt ends: {tokenizer.decode(prompt[0, -40:])!r}\n")
    display = Display(tokenizer)
    torch.manual_seed(arguments.seed)
    ours = time_generation(model, prompt, display, max_new_tokens=arguments.max_new_tokens, **options, **own_options)
    if has_template(tokenizer) and not is_chat and not display.text.strip():
        note("The model added nothing to this text. To have it answer, add --chat or use `fewkeys ask`.")
    timings = {checkpoint.mechanism: ours}
    del model  # so that only one model has to fit

    if checkpoint.is_dense and not arguments.no_compare:
        note("\nTiming stock attention on the same prompt.")
        model = checkpoint.stock_model()
        timings[f"stock {model.config._attn_implementation}"] = time_generation(
            model, prompt, min_new_tokens=ours.new_tokens, max_new_tokens=ours.new_tokens, **options
        )
    note(f"\n{prompt.shape[1]:,} prompt tokens, {ours.new_tokens:,} new\n{timing_table(timings)}")


def _is_chat(arguments: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> bool:
    if arguments.chat and not has_template(tokenizer):
        raise ValueError(f"{tokenizer.name_or_path} has no chat template. Leave out --chat.")
    if arguments.chat is not None:
        return arguments.chat
    if arguments.prompt_file is not None or not has_template(tokenizer):
        return False
    return not is_formatted(tokenizer, arguments.prompt)


def _prompt_tokens(
    arguments: argparse.Namespace, tokenizer: PreTrainedTokenizerBase, checkpoint: Checkpoint, is_chat: bool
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
    prompt = (tokenize_message if is_chat else tokenize_prompt)(tokenizer, arguments.prompt, limit, keep)
    is_cut = prompt.n_tokens > len(prompt.tokens)
    if is_cut and not may_cut:
        raise ValueError(
            f"The prompt has {prompt.size}, but only {limit:,} fit: {reason}. Shorten it, or have it cut with "
            f"--keep first, --keep last or --max-prompt-tokens N.{longer_context(checkpoint, config)}"
        )
    if not prompt.tokens:
        raise ValueError("The tokenizer gives this prompt no tokens. Check --tokenizer.")
    check_vocabulary(max(prompt.tokens), checkpoint.config)
    extent = f"only the {keep} {limit:,} of {prompt.size} ({reason})" if is_cut else f"all {prompt.size}"
    return torch.tensor([prompt.tokens]), extent
