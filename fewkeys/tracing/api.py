"""`trace_keys`: runs a model over one text, and returns the keys that chosen queries read."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..compat import CACHE_NAME
from ..data.tokens import check_vocabulary
from ..modeling.mechanisms import mechanism_of, model_class_of
from ..utils.loading import max_positions, tokenizer_for
from .recording import Recorder
from .trace import KeyTrace

_MOST_ENTRIES = 2**29  # layers x heads x queries x tokens, at a byte each for each of a layer's parts


def trace_keys(
    model: nn.Module,
    text: str | Sequence[int] | Tensor,
    queries: int | Iterable[int] = -1,
    *,
    layers: int | Iterable[int] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> KeyTrace:
    """The keys that the tokens at the positions `queries` read in a plain forward over one text, or its token ids.

    Negative positions count from the end. `layers` defaults to all, and a text's `tokenizer` to the model's own.
    """
    base = _without_head(model)
    config, decoder = base.config, base.config.get_text_config(decoder=True)
    if (mechanism := mechanism_of(config)) is None:
        raise ValueError('This model attends by none of our mechanisms. Load it with attn_implementation="nsa", say.')
    if not getattr(base, "_takes_our_cache", True):
        raise ValueError(f"A trace records through our cache, and a {decoder.model_type} model takes only its own.")
    if isinstance(text, str):
        tokenizer = tokenizer_for(tokenizer, config.name_or_path)
        text = tokenizer(text).input_ids
    ids = _token_ids(text, config)
    queries = _indices("queries", queries, len(ids))
    depth = decoder.num_hidden_layers
    layers = _indices("layers", range(depth) if layers is None else layers, depth)
    if (size := len(layers) * getattr(decoder, "num_attention_heads", 1) * len(queries) * len(ids)) > _MOST_ENTRIES:
        raise ValueError(f"This trace would take over {size / 2**30:.1f} GiB. Choose fewer queries or layers.")

    cache = model_class_of(mechanism).cache_class(config)
    recorder = Recorder(config, cache, layers, queries, len(ids))
    training = [module for module in base.modules() if module.training]
    try:
        for module in training:  # dropout would change the picks
            module.training = False
        with torch.no_grad():
            base(input_ids=ids[None].to(base.get_input_embeddings().weight.device), **{CACHE_NAME: cache})
    finally:
        for module in training:
            module.training = True
    if not recorder.reads:
        raise ValueError(f"None of the layers {layers} has attention. Choose others.")
    return KeyTrace(_pieces(ids.tolist(), tokenizer), queries, recorder.reads)


def _without_head(model: nn.Module) -> PreTrainedModel:
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("A trace has no place for this adapter's virtual tokens. Pass its base model.")
    found = (x for x in model.modules() if isinstance(x, PreTrainedModel)) if isinstance(model, nn.Module) else iter(())
    if (inner := next(found, None)) is None:
        raise ValueError(f"trace_keys takes a loaded model, not a {type(model).__name__}.")
    if (inner.tp_size or 1) > 1:
        raise ValueError("Under tensor parallelism a process sees only some heads. Trace the model in one process.")
    return inner.base_model


def _token_ids(given: Any, config: Any) -> Tensor:
    try:
        ids = torch.as_tensor(given)
    except TypeError, ValueError, RuntimeError:
        ids = torch.empty(0)
    ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
    if ids.ndim != 1 or not len(ids) or ids.is_floating_point() or ids.min() < 0:
        raise ValueError("text must be one text of at least one token, or its token ids without padding.")
    check_vocabulary(int(ids.max()), config)
    if len(ids) > (limit := max_positions(config)):
        raise ValueError(f"The text has {len(ids):,} tokens, and the model reads at most {limit:,}. Shorten it.")
    return ids.long()


def _indices(name: str, given: Any, count: int) -> list[int]:
    """Distinct, in the order given."""
    given = given.tolist() if hasattr(given, "tolist") else given
    try:
        indices = [range(count)[operator.index(n)] for n in (given if isinstance(given, Iterable) else [given])]
    except IndexError, TypeError:
        indices = []
    if not indices:
        raise ValueError(f"{name} must be one or more integers from {-count} to {count - 1}.")
    return list(dict.fromkeys(indices))


def _pieces(ids: list[int], tokenizer: Any) -> list[str]:
    """Each token's share of the text. A character that spans tokens goes to the last of them."""
    if tokenizer is None:
        return [f" {token}" for token in ids]
    if not hasattr(tokenizer, "backend_tokenizer"):
        return [tokenizer.decode([token]) for token in ids]
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids]
