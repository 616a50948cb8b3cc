"""`evaluate`: checks the request, then measures one model after another."""

import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import fields as dataclass_fields
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.base import is_count
from ..data.passages import passages
from ..data.tokens import check_vocabulary
from ..modeling.mechanisms import MECHANISMS, is_converted, mechanism_of, saved_mechanism
from ..utils.devices import checked_device, cpu_by_default
from ..utils.loading import config_of, load_whole, tokenizer_for
from ..utils.progress import progress
from .facts import FACTS_PER_PASSAGE, Probe, plant
from .figures import row
from .measure import Measured, measure
from .models import SINKS, check_sparse, keys_read, sparse_model, window_budget, window_model
from .report import Report

Model: TypeAlias = str | os.PathLike[str] | PreTrainedModel
_LONGEST_BY_DEFAULT = 8192


def evaluate(
    source: Model,
    *models: Model,
    data: Any,
    tokenizer: PreTrainedTokenizerBase | str | None = None,
    lengths: Sequence[int] | None = None,
    n_facts: int = 40,
    seed: int = 0,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    **fields: Any,
) -> Report:
    """Sets `models` beside their dense `source`, and beside window-only attention that reads as many keys.

    Each is "nsa" or "memory_sparse" (both by default), which take the config fields among the further keywords, or a
    folder, a Hub id or a loaded model. `dtype` and `device` are for loading the source; the others follow it.
    """
    device = None if device is None else checked_device(device)
    if isinstance(source, torch.nn.Module):
        _check_as_loaded(source, dtype, device)
    config = config_of(source)
    is_dense = not is_converted(config)
    entries, own_fields, lengths = checked_request(config, models, lengths, fields)
    with cpu_by_default():
        probes = _probes(data, tokenizer_for(tokenizer, config.name_or_path), lengths, n_facts, seed, config)
        depths = torch.tensor([fact.depth for probe in probes[lengths[-1]] for fact in probe.facts])

    dense = _loaded(source, dtype or "auto", device)
    if is_dense:
        window_model(dense, SINKS + 1)  # refuses adapters and offloaded weights now, and not after the first run
    longest, n_runs = lengths[-1], sum(map(len, probes.values())) + 1

    def run(name: str, model: PreTrainedModel) -> Measured:
        with progress(None, name, total=n_runs) as bar:
            return measure(model, probes, bar.update)

    first = "dense" if is_dense else str(mechanism_of(config))
    reference = run(first, dense)
    if not reference.losses.isfinite().all():
        raise ValueError(f"The source's losses are not finite in {dense.dtype}. Load it in float32 or bfloat16.")
    rows, windows = [row(first, keys_read(dense.config, longest), reference, reference, None, depths)], {}
    for name, entry in entries.items():
        if _is_mechanism(entry):
            model = sparse_model(dense, str(entry), own_fields[entry])
        else:
            model = _loaded(entry, dense.dtype, dense.device)
            if mechanism := _budgeted(entry):
                model = sparse_model(model, mechanism, {})
        own, n_keys = run(name, model), keys_read(model.config, longest)
        budget = window_budget(model.config, config, longest) if is_dense else longest
        del model  # so that only two models have to fit
        window = f"window of {budget:,}"
        if budget < longest and budget not in windows:
            windows[budget] = window, run(window, window_model(dense, budget))
        rows.append(row(name, n_keys, own, reference, windows.get(budget), depths))
    for budget, (name, own) in windows.items():
        rows.append(row(name, keys_read(config, longest, budget), own, reference, None, depths))
    dtype_name = str(dense.dtype).removeprefix("torch.")
    return Report(config.name_or_path, _hardware(dense.device), dtype_name, lengths, len(depths), seed, rows)


def checked_request(
    source: PreTrainedConfig, models: Sequence[Model], lengths: Sequence[int] | None, fields: Mapping[str, Any]
) -> tuple[dict[str, Model], dict[Any, dict[str, Any]], list[int]]:
    """The models by name, each mechanism's fields, and the lengths. It needs neither data nor weights."""
    is_dense = not is_converted(source)
    if is_dense and (sparse := mechanism_of(source)):
        raise ValueError(f'The source must be dense, but attends by {sparse}. Call set_attn_implementation("sdpa").')
    if is_dense and not any(_is_mechanism(model) or model == source.name_or_path for model in models):
        models = [*models, own] if (own := saved_mechanism(source)) else models or ["nsa", "memory_sparse"]
    entries = _named(models)
    own_fields = _fields_by_mechanism([model for model in entries.values() if _is_mechanism(model)], fields)
    for mechanism, its in own_fields.items():
        check_sparse(source, mechanism, its)
    for model in entries.values():
        if mechanism := _budgeted(model):
            check_sparse(config_of(model), mechanism, {})
    others = [config_of(model) for model in entries.values() if not _is_mechanism(model)]
    _check_vocabularies(source, others)
    return entries, own_fields, _checked_lengths(lengths, [source, *others], fields.get("max_position_embeddings"))


def _check_as_loaded(source: PreTrainedModel, dtype: torch.dtype | str | None, device: torch.device | None) -> None:
    is_typed = str(dtype).removeprefix("torch.") in ("None", "auto", str(source.dtype).removeprefix("torch."))
    if not is_typed or (
        device and (device.type != source.device.type or device.index not in (None, source.device.index or 0))
    ):
        raise ValueError(
            f"A loaded source runs as it is ({source.dtype}, {source.device}). Change it with .to() first."
        )


def _is_mechanism(model: Model) -> bool:
    return isinstance(model, str) and model in MECHANISMS


def _budgeted(model: Model) -> str | None:
    """The mechanism of a saved stock model that has a budget, and that would load as a dense one."""
    if _is_mechanism(model) or isinstance(model, torch.nn.Module):
        return None
    return None if is_converted(config := config_of(model)) else saved_mechanism(config)


def _loaded(model: Model, dtype: torch.dtype | str, device: torch.device | str | None) -> PreTrainedModel:
    return model if isinstance(model, torch.nn.Module) else load_whole(model, dtype=dtype).to(device)


def _named(models: Sequence[Model]) -> dict[str, Model]:
    named: dict[str, Model] = {}
    for model in models:
        is_loaded = isinstance(model, torch.nn.Module)
        name = str(config_of(model)._attn_implementation) if is_loaded else os.fspath(model)
        named[f"{name} ({len(named) + 1})" if name in named or name == "dense" else name] = model
    return named


def _fields_by_mechanism(mechanisms: Sequence[Any], fields: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    known = {name: {field.name for field in dataclass_fields(MECHANISMS[name].config_class)} for name in mechanisms}
    if unused := fields.keys() - set().union(*known.values()):
        cause = f"it is no setting of {' or '.join(known)}" if known else "saved models run as they were saved"
        raise ValueError(f"Cannot set {min(unused)}: {cause}.")
    return {name: {key: value for key, value in fields.items() if key in its} for name, its in known.items()}


def _check_vocabularies(source: PreTrainedConfig, others: Sequence[PreTrainedConfig]) -> None:
    for other in others:
        if other.get_text_config().vocab_size != source.get_text_config().vocab_size:
            raise ValueError(
                f"{other.name_or_path} has another vocabulary than {source.name_or_path}. "
                "Evaluate a model beside the one that it was converted from."
            )


def _checked_lengths(
    lengths: Sequence[int] | None, configs: Sequence[PreTrainedConfig], limit: int | None
) -> list[int]:
    limits = (getattr(config.get_text_config(), "max_position_embeddings", None) for config in configs)
    positions = min(filter(None, [limit, *limits]), default=None)
    if lengths is None:
        longest = min(positions or _LONGEST_BY_DEFAULT, _LONGEST_BY_DEFAULT)
        return [longest // 2, longest]
    if not isinstance(lengths, Sequence) or not lengths or not all(is_count(length, 2) for length in lengths):
        raise ValueError(f"lengths must be a list of token counts, such as [4096, 8192], but is {lengths!r}.")
    if positions and max(lengths) > positions:
        raise ValueError(f"A model has {positions:,} positions, so it cannot read {max(lengths):,} tokens.")
    return sorted(set(lengths))


def _probes(
    data: Any, tokenizer: PreTrainedTokenizerBase, lengths: list[int], n_facts: int, seed: int, config: PreTrainedConfig
) -> dict[int, list[Probe]]:
    """Shorter probes start like the longest, and hold the same facts. A short text serves several times."""
    if not is_count(n_facts, 1):
        raise ValueError(f"The number of facts must be an integer of at least 1, but is {n_facts!r}.")
    shares = [min(FACTS_PER_PASSAGE, n_facts - first) for first in range(0, n_facts, FACTS_PER_PASSAGE)]
    texts, probes = passages(data, tokenizer, lengths[-1], len(shares)), {}
    for length in lengths:
        rng = random.Random(seed)
        probes[length] = [plant(texts[n % len(texts), :length], tokenizer, k, rng) for n, k in enumerate(shares)]
    check_vocabulary(max(int(probe.tokens.max()) for probe in probes[lengths[-1]]), config)
    return probes


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type
