"""Runs generate, and compares what it saw with one pass over the tokens that it produced."""

from contextlib import contextmanager

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fewkeys.compat import CACHE_NAME
from tests.contract.cases import BACKBONE, CASES
from tests.contract.harness import cached_logits, logits_of, new_cache, random_tokens
from tests.contract.runtimes import DEFAULT_RUNTIMES, RUNTIMES, Runtime

PROMPT = 22
NEW = 6

# Each mechanism with everything that it can keep in a cache, windows and sinks included.
MECHANISMS = {
    "nsa": CASES["nsa"].but(num_hidden_layers=2, dense_windows=[6, None]),
    "memory_sparse": CASES["memory_sparse"],
    "growing_memory": CASES["growing_memory"].but(
        num_hidden_layers=3, kv_share_group=1, sliding_window=[5, None, 4], n_sink=2
    ),
    "mosrah": CASES["mosrah"].but(n_sink=1),
}
every_mechanism = pytest.mark.parametrize("case", MECHANISMS.values(), ids=MECHANISMS)


def pytest_generate_tests(metafunc):
    """`fast` is `runtime` without the eager back end, which generate drives no differently."""
    if "fast" in metafunc.fixturenames:
        device = metafunc.config.getoption("device")
        names = metafunc.config.getoption("runtime") or [name for name in DEFAULT_RUNTIMES[device] if name != "eager"]
        metafunc.parametrize("fast", [Runtime(*RUNTIMES[name], device) for name in names], ids=names)


def prompts(runtime, *pads, length=PROMPT):
    """Tokens and their mask, with one row for each number of pads on the left."""
    mask = torch.arange(length) >= torch.tensor(pads)[:, None]
    return random_tokens(runtime, len(pads), length), mask.long().to(runtime.device)


def word_tokenizer():
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(BACKBONE["vocab_size"])}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0", padding_side="left")


def generate(model, tokens=None, mask=None, **options):
    defaults = dict(max_new_tokens=NEW, pad_token_id=0, output_logits=True, return_dict_in_generate=True)
    return model.generate(tokens, attention_mask=mask, **defaults | options)


def extended(mask, tokens):
    return torch.nn.functional.pad(mask, (0, tokens.shape[1] - mask.shape[1]), value=1)


def assert_matches_one_pass(model, runtime, output, mask, sequences=None):
    sequences = output.sequences if sequences is None else sequences
    fed = sequences[:, :-1]
    expected = logits_of(model, fed, attention_mask=extended(mask, fed))[:, mask.shape[1] - 1 :]
    runtime.assert_close(torch.stack(output.logits, 1), expected, dtype=torch.float32)  # generate's type
    if (cache := output.get(CACHE_NAME)) is not None:
        assert cache.get_seq_length() == fed.shape[1]


def filled_cache(model, tokens, mask=None, length=None, **options):
    cache = new_cache(model, **options)
    cached_logits(model, tokens, cache, [0, length or tokens.shape[1]], mask)
    return cache


def tensors_of(cache):
    stores = [cache.metadata, *cache.layers]
    return {(n, name): tensor for n, store in enumerate(stores) for name, tensor in store.tensors.items()}


def addresses_of(cache):
    return {name: tensor.data_ptr() for name, tensor in tensors_of(cache).items()}


@contextmanager
def refused(cache, match, error=ValueError):
    """The block raises, and leaves every bit of the cache as it was."""
    before = {name: tensor.clone() for name, tensor in tensors_of(cache).items()}
    state = cache.get_seq_length(), cache.is_recording, cache.mid_forward
    with pytest.raises(error, match=match):
        yield
    torch.testing.assert_close(tensors_of(cache), before, rtol=0, atol=0)
    assert (cache.get_seq_length(), cache.is_recording, cache.mid_forward) == state


@contextmanager
def recorded_lengths(model):
    """The number of tokens in each forward."""
    lengths = []
    hook = model.model.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    try:
        yield lengths
    finally:
        hook.remove()
