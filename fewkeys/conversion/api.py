"""`convert`: checks the request, then builds the model and fits it."""

import os
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.base import is_count
from ..data.tokens import check_vocabulary
from ..integrations.hub.card import source_metadata
from ..modeling.mechanisms import is_converted, is_training_free, mechanism_of, model_class_of, settings_of
from ..utils.adapters import has_adapter, is_adapter
from ..utils.devices import checked_device, cpu_by_default, is_slow
from ..utils.loading import cast_weights, config_of, load_whole, max_positions, tokenizer_for
from .config import converted_config, dense_config
from .fitting import RECIPES, fit, hold_out, passages_by_kind
from .growing_memory import count_sharing_layers
from .job import Job, Recipe
from .weights import with_weights

_DTYPES = ("float32", "bfloat16", "float16", "float64")


@torch.inference_mode(False)
def convert(
    source: str | os.PathLike[str] | PreTrainedModel,
    mechanism: str,
    *,
    data: object = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    length: int | None = None,
    steps: int | None = None,
    cache_saving: float | None = None,
    **fields: Any,
) -> PreTrainedModel:
    """A copy of `source` (a Hub id, a folder or a model) that attends by `mechanism`.

    Llama-like models become one of our classes, and other families keep their own. An adapter's folder is merged into
    its base.

    Further keywords are config fields. `dtype`, `device` and `tokenizer` default to the source's.

    With `data`, the model is fitted on passages of `length` tokens, with `steps` steps of distillation, and gets a
    `conversion_report` on perplexity and retrieval. A dict of data by name gives several kinds of text, and a report on
    each. `cache_saving` is the share of KV-sharing layers under growing_memory, 0.25 by default.
    """
    if is_adapter(source) and is_converted(own := config_of(source)):
        if mechanism != mechanism_of(own) or fields or any(x is not None for x in (data, length, steps, cache_saving)):
            raise ValueError(
                f"{source} was trained with {mechanism_of(own)}, and is merged with that attention as it is. Leave out "
                "other mechanisms, settings and data."
            )
        return _merged(source, dtype, device)
    _check_options(mechanism, data, dtype, length, steps, cache_saving)
    chosen = None if device is None else checked_device(device)
    given: Any = source if isinstance(source, torch.nn.Module) else None
    source_config = config_of(source)
    config = converted_config(source_config, mechanism, fields)
    if data is not None:
        recipe = RECIPES[mechanism]
        steps = recipe.steps if steps is None else steps
        shares = mechanism == "growing_memory"
        n_sharing = count_sharing_layers(config, cache_saving, "kv_share_group" in fields) if shares else 0
        length = _fitting_length(config, recipe, length)
        tokenizer = tokenizer_for(tokenizer, source_config.name_or_path)
        kinds = passages_by_kind(data, tokenizer, length, recipe.n_passages(length, steps))
        check_vocabulary(max(int(tokens.max()) for tokens in kinds.values()), config)

    wanted = None if dtype in (None, "auto") else getattr(torch, str(dtype).removeprefix("torch."))
    loaded = load_whole(source, dtype=wanted or "auto") if given is None else given
    wanted, place, name = wanted or loaded.dtype, chosen or loaded.device, loaded.config.name_or_path
    metadata = source_metadata(name)
    unfit = wanted == torch.float16 or is_slow(wanted, place)  # gradients would vanish in float16
    is_quantized = getattr(loaded, "is_quantized", False)
    working = torch.float32 if data is not None and unfit and not is_quantized else wanted

    def filled(config: PreTrainedConfig, origin: PreTrainedModel, copy_weights: bool) -> PreTrainedModel:
        config.dtype, config.name_or_path = working, name
        config.card_metadata = metadata | (config.card_metadata or {})
        return with_weights(config, origin, place, copy_weights)

    # Calibration changes no weight, so it can share the teacher's, unless those may be the caller's.
    def build(copy_weights: bool = not is_training_free(mechanism) or given is not None, **found: Any) -> Any:
        return filled(converted_config(source_config, mechanism, fields | found), teacher, copy_weights)

    with torch.random.fork_rng(devices=[]), torch.no_grad(), cpu_by_default():
        if data is None:
            return filled(config, loaded, copy_weights=given is not None)
        torch.default_generator.manual_seed(0)
        teacher = filled(dense_config(source_config, config, fields), loaded, copy_weights=False).requires_grad_(False)
        assert steps is not None and tokenizer is not None
        kept, held_out = hold_out(kinds, tokenizer)
        with torch.autocast(teacher.device.type, enabled=False):
            return fit(recipe, Job(teacher, build, kept, steps, n_sharing), held_out, wanted)


def _merged(adapter: Any, dtype: torch.dtype | str | None, device: torch.device | str | None) -> PreTrainedModel:
    _check_dtype(dtype)
    place = checked_device("cpu" if device is None else device)
    if has_adapter(model := load_whole(adapter)):
        raise ValueError(f"{adapter} adapts quantised or ternary layers, which would round it away. Use it unmerged.")
    wanted = model.dtype if dtype in (None, "auto") else getattr(torch, str(dtype).removeprefix("torch."))
    return cast_weights(model, wanted).to(place)


def _check_dtype(dtype: object) -> None:
    if dtype not in (None, "auto") and str(dtype).removeprefix("torch.") not in _DTYPES:
        raise ValueError(f"dtype must be None or one of {', '.join(_DTYPES)}, but is {dtype!r}.")


def _check_options(
    mechanism: str, data: object, dtype: object, length: int | None, steps: int | None, cache_saving: float | None
) -> None:
    model_class_of(mechanism)
    if mechanism not in RECIPES and not is_training_free(mechanism):
        raise ValueError(f"{mechanism} has new weights and no recipe that fits them. Train it from scratch.")
    if mechanism not in RECIPES and data is not None:
        raise ValueError(f"{mechanism} has nothing to fit or calibrate. Leave out the data.")
    if data is None and not is_training_free(mechanism):
        raise ValueError(
            f"{mechanism} has weights that must be fitted to text. Pass data (--data on the command line), or "
            'convert to "nsa" or "memory_sparse", which need none.'
        )
    _check_dtype(dtype)
    for name, value, minimum in ("length", length, 16), ("steps", steps, 0):
        if value is not None and data is None:
            raise ValueError(f"{name} is about fitting to data. Pass data, or leave {name} out.")
        if value is not None and not is_count(value, minimum):
            raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
    if steps is not None and is_training_free(mechanism):
        raise ValueError(f"{mechanism} keeps the source's weights, so it takes no steps. Leave them out.")
    if cache_saving is not None and mechanism != "growing_memory":
        raise ValueError(f"cache_saving belongs to growing_memory, not to {mechanism}. Leave it out.")


def _fitting_length(config: PreTrainedConfig, recipe: Recipe, length: int | None) -> int:
    settings, longest = settings_of(config), max_positions(config)
    if not settings.sparse_layers:
        raise ValueError("Every layer of this model keeps its own window or type, so there is nothing to calibrate.")
    length = length or min(max(recipe.length(settings), 16), longest)
    if length > longest:
        raise ValueError(f"length must be at most the source's max_position_embeddings ({longest}), but is {length}.")
    recipe.check(settings, length)
    return length
