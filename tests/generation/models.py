"""Every kind of model that takes our caches: each mechanism on our backbone, and stock families by name."""

import pytest
import torch

from fewkeys.stock.recurrent import resumes_recurrence
from tests.contract.harness import random_model
from tests.contract.runtimes import RUNTIMES, Runtime
from tests.generation.support import MECHANISMS, extended
from tests.stock import families

# Qwen 2 has sliding layers here, and LFM2 convolutional ones.
STOCK = ["llama-nsa", "llama-memory_sparse", "qwen2-memory_sparse", "lfm2-nsa"]
FIELDS = {
    "qwen2": {"layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
# What these compare is decided before any kernel runs, so one back end serves.
EXACT = Runtime(*RUNTIMES["tiled"], "cpu")

every_model = pytest.mark.parametrize("kind", [*MECHANISMS, *STOCK])
WITHOUT_WINDOWS = ("llama-nsa", "llama-memory_sparse")


def model_of(kind, **fields):
    if kind in MECHANISMS:
        return random_model(MECHANISMS[kind].but(**fields), EXACT)
    family, mechanism = kind.split("-")
    fields = {"num_hidden_layers": 2, "eos_token_id": None, **FIELDS.get(family, {}), **fields}
    model = families.sparse_model(family, mechanism, **fields).double()
    if family == "lfm2":
        resumes_recurrence(model)  # its trial forwards, once in a process, would be counted as reading
    return model


def text(length, seed=0, rows=1):
    """Without id 0, which generate takes for padding."""
    return torch.randint(1, 61, (rows, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def read(model, tokens, capacity=None, **inputs):
    cache = model.cache_class(model.config, capacity)
    model(tokens, cache=cache, **inputs)
    return cache


@torch.no_grad()
def assert_right(model, output, prompt, mask=None):
    """generate saw the logits of one pass without a cache."""
    logits = torch.stack(output.logits, 1)
    fed = torch.cat([prompt, output.sequences[:, -logits.shape[1] : -1]], 1)
    mask = extended(torch.ones_like(prompt) if mask is None else mask, fed)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = model(fed, attention_mask=mask, position_ids=positions, use_cache=False).logits
    EXACT.assert_close(logits, expected[:, prompt.shape[1] - 1 :], dtype=torch.float32)
