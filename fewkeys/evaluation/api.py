"""`evaluate`: checks the request, then measures one model after another."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields as dataclass_fields
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.base import is_count
from ..data.facts import make_probes
from ..data.tokens import check_vocabulary
from ..modeling.mechanisms import MECHANISMS, is_converted, mechanism_of, saved_mechanism
from ..utils.devices import checked_device, cpu_by_default
from ..utils.loading import config_of, load_whole, tokenizer_for
from .figures import Row, row
from .measure import Measured, measure
from .models import check_sparse, sparse_model, step_keys_read, window_budget, window_model
from .report import Report

type Model = str | os.PathLike[str] | PreTrainedModel
_LONGEST_BY_DEFAULT = 8192


def evaluate(
    source: Model,
    *models: Model,
    data: Any,
    tokenizer: PreTrainedTokenizerBase | str | None = None,
    lengths: Sequence[int] | None = None,
    n_facts: int = 40,
    n_chains: int | None = None,
    n_lists: int | None = None,
    n_passages: int = 1,
    perplexity: bool = True,
    window: bool = True,
    seed: int = 0,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    **fields: Any,
) -> Report:
    """Sets `models` beside their dense `source`, and beside window-only attention that reads as many keys.

    Each is "nsa" or "memory_sparse" (both by default), which take the config fields among the further keywords, or a
    folder, a Hub id or a loaded model. `dtype` and `device` are for loading the source; the others follow it.

    Each model reads `n_passages` of each length once, or more passages if the questions need the room. It is asked for
    `n_facts` codes, and by default for a quarter as many chains and lists. `perplexity=False` saves a second reading,
    and `window=False` the window-only models.
    """
    device = None if device is None else checked_device(device)
    if isinstance(source, torch.nn.Module):
        _check_as_loaded(source, dtype, device)
    config = config_of(source)
    is_dense = not is_converted(config)
    entries, own_fields, lengths = checked_request(config, models, lengths, fields)
    counts = _question_counts(n_facts, n_chains, n_lists, n_passages)
    with cpu_by_default():
        probes = make_probes(data, tokenizer_for(tokenizer, config.name_or_path), lengths, counts, n_passages, seed)
    longest = lengths[-1]
    questions = [question for probe in probes[longest] for question in probe.questions]
    texts = [*(probe.tokens for probe in probes[longest]), *(x for q in questions for x in (q.prompt, q.answer))]
    check_vocabulary(int(torch.cat(texts).max()), config)

    def run(name: str, model: PreTrainedModel) -> Measured:
        return measure(model, name, probes, reference, perplexity)

    def row_of(name: str, its: PreTrainedConfig, own: Measured, floor: tuple[str, Measured] | None = None) -> Row:
        with cpu_by_default():
            n_keys = {length: step_keys_read(its, length, on_device) for length in lengths}
            return row(name, n_keys, own, reference, floor, questions)

    dense = _loaded(source, dtype or "auto", device)
    on_device = dense.device
    # On our kernels and cache too, so that a difference in time comes from sparsity alone.
    first, model = ("dense", sparse_model(dense, "dense", {})) if is_dense else (str(mechanism_of(config)), dense)
    reference = measure(model, first, probes, None, perplexity)
    if not torch.cat([reference.losses, reference.by_length[longest].answers.loss]).isfinite().all():
        raise ValueError(f"The source's losses are not finite in {dense.dtype}. Load it in float32 or bfloat16.")
    rows, window_rows, windows = [row_of(first, model.config, reference)], [], {}
    for name, entry in entries.items():
        if _is_mechanism(entry):
            model = sparse_model(dense, str(entry), own_fields[entry])
        else:
            model = _loaded(entry, dense.dtype, dense.device)
            if mechanism := _budgeted(entry):
                model = sparse_model(model, mechanism, {})
        own, its = run(name, model), model.config
        del model  # so that only two models have to fit
        budget = window_budget(its, config, longest) if is_dense and window else longest
        if budget < longest and budget not in windows:
            label, model = f"window of {budget:,}", window_model(dense, budget)
            windows[budget] = label, run(label, model)
            window_rows.append(row_of(label, model.config, windows[budget][1]))
        rows.append(row_of(name, its, own, windows.get(budget)))
    setting = config.name_or_path, _hardware(dense.device), str(dense.dtype).removeprefix("torch.")
    return Report(*setting, lengths, n_facts, len(probes[longest]), seed, rows + window_rows)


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


def _question_counts(n_facts: int, n_chains: int | None, n_lists: int | None, n_passages: int) -> dict[str, int]:
    given = {"facts": (n_facts, 1), "passages": (n_passages, 1), "chains": (n_chains, 0), "lists": (n_lists, 0)}
    for name, (count, least) in given.items():
        if not (is_count(count, least) or (count is None and not least)):
            raise ValueError(f"The number of {name} must be an integer of at least {least}, but is {count!r}.")
    others = {"chains": n_chains, "lists": n_lists}
    return {"codes": n_facts} | {task: n_facts // 4 if count is None else count for task, count in others.items()}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type
