"""Tiny models, and what must stay the same about them."""

import re

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.contract.cases import BACKBONE, CASES
from tests.contract.harness import random_model, random_tokens
from tests.contract.runtimes import Runtime

RUNTIME = Runtime("tiled", torch.float32, "cpu")
TOKENS = random_tokens(RUNTIME, rows=2)


def tiny(name):
    """Any case of the contract's table, in float32, with every parameter randomised."""
    return random_model(CASES[name], Runtime("tiled", torch.float64, "cpu")).float()


def tiny_llama():
    return LlamaForCausalLM(LlamaConfig(**BACKBONE))


def save_tokenizer(folder):
    words = models.WordLevel({str(n): n for n in range(BACKBONE["vocab_size"])}, unk_token="0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)


def state_of(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers()), "logits": model(TOKENS).logits}


def assert_same_state(state, model):
    """`state` is a `state_of`, from this process or another."""
    torch.testing.assert_close({name: torch.as_tensor(x) for name, x in state.items()}, state_of(model), rtol=0, atol=0)


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


def code_block(card, language):
    return re.search(rf"(?ms)^```{language}\n(.*?)^```$", card)[1]
