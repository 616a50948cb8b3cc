"""Gives a saved adapter a base that opens as the model that it was trained on."""

import functools
import json
import shutil
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from ..trainer import callers
from .folder import destination, link_or_copy
from .naming import Provenance, local_folder, saved_config, splits_weights, track, tracked

BASE_FOLDER = "_base_model"  # Trainer uploads nothing that starts with an underscore


def track_model(model: PreTrainedModel) -> Provenance:
    """Keeps the model's name true for the libraries that load it again, and for the adapters that are trained on it."""
    if "provenance" not in vars(model):
        model.register_state_dict_pre_hook(_watch_adapter_saves)
        track(model)
    return model.provenance


def track_stock_model(model: PreTrainedModel, attention: str) -> None:
    """For a transformers model that takes our `attention`, which is saved with neither it nor its adapters."""
    name, is_converted = vars(model.config).get("_name_or_path"), hasattr(model, "attention_settings")
    if not name and not is_converted:  # a conversion needs it to save itself
        return
    provenance = track_model(model)
    earlier, provenance.stock_attention = provenance.stock_attention, attention
    is_loading = torch.get_default_device().type == "meta" or is_deepspeed_zero3_enabled()
    if is_converted and (earlier or not is_loading):  # its weights are followed already, or are new
        return
    provenance.files = local_folder(name or "")
    saved = saved_config(provenance.files)
    provenance.saved_settings = {"fewkeys": saved.get("fewkeys") or saved.get("text_config", {}).get("fewkeys") or None}


def _watch_adapter_saves(*_: Any) -> None:
    """PEFT asks for the state dict before it saves an adapter's config, and calls nothing else of the model's."""
    if "peft.config" not in sys.modules:
        return
    config_class = sys.modules["peft.config"].PeftConfig
    save = config_class.save_pretrained
    if __name__ in (watchers := getattr(save, "watchers", ())):  # each copy of this code follows its own models
        return

    @functools.wraps(save)
    def save_with_base(config: Any, save_directory: Any, **options: Any) -> None:
        owners = [x for x in tracked() if any(config is own for own in _adapter_configs(x.model))]
        before = dict(vars(config))
        try:
            if owners:
                _name_base(config, owners, destination(save_directory))
            save(config, save_directory, **options)
        finally:
            vars(config).update(before)

    save_with_base.watchers = (*watchers, __name__)  # type: ignore[attr-defined]
    config_class.save_pretrained = save_with_base


def _prompt_learner(model: nn.Module) -> Any:
    """The PeftModel around this one that is saving virtual tokens. They leave no trace on the model itself."""
    learners = (x for x in callers("save_pretrained") if hasattr(x, "prompt_encoder"))
    return next((x for x in learners if x.base_model is model), None)


def _adapter_configs(model: nn.Module) -> Iterable[Any]:
    learner = _prompt_learner(model)
    return (vars(model).get("peft_config", {}) if learner is None else learner.peft_config).values()


def _name_base(config: Any, owners: list[Provenance], adapter: Path) -> None:
    # One config may adapt several models, of which the caller is saving one.
    saving = {id(part) for x in callers("save_pretrained") if isinstance(x, nn.Module) for part in x.modules()}
    owner = next((x for x in owners if id(x.model) in saving), owners[0])
    if config.base_model_name_or_path not in (None, "", vars(owner.model)["name_or_path"]):
        return  # the user's own choice
    if owner.opens_by_name_alone():
        config.base_model_name_or_path = owner.stored_name
        return
    if any(isinstance(caller, nn.Module) for caller in callers("push_to_hub")):
        raise ValueError(
            "Nothing was pushed, since this adapter's base is saved nowhere with its attention. Save the base first, "
            "with push_to_hub (after fewkeys.convert, if it is a stock model), and set the adapter's "
            "base_model_name_or_path to that repository. save_pretrained keeps the adapter with its base."
        )
    base = adapter / BASE_FOLDER
    config.base_model_name_or_path = str(base)
    if owner.files == base:
        return
    if owner.files is not None:
        shutil.rmtree(base, ignore_errors=True)
        base.mkdir(parents=True)
        if owner.link(base):
            owner.save_tokenizer(base)  # `pipeline` looks for it in the base
            return
    try:
        _save_from_memory(owner, base)
    except ValueError as error:  # raising would end a training run, and the adapter itself is worth having
        warnings.warn(f"The adapter is saved without its base. {error}", stacklevel=1)
        config.base_model_name_or_path = str(adapter / "save-the-base-model-first")
    if splits_weights(config):
        config.init_lora_weights = True  # these weights are split already


def _save_from_memory(owner: Provenance, base: Path) -> None:
    """Further saves of one adapter, such as Trainer's checkpoints, share the first one's files."""
    layer = next((x for x in owner.model.modules() if hasattr(x, "base_layer")), _prompt_learner(owner.model))
    earlier = None if layer is None else vars(layer).get("base_folder")
    if earlier == base and (base / "config.json").exists():
        return
    if earlier is not None and (earlier / "config.json").exists():
        shutil.rmtree(base, ignore_errors=True)
        shutil.copytree(earlier, base, copy_function=link_or_copy)
    else:
        model = owner.empty_model()
        model.load_state_dict(owner.weights(), assign=True)
        if model.can_generate():
            model.generation_config = owner.model.generation_config
        model.save_pretrained(base)
        owner.save_tokenizer(base)
        if owner.is_sparse_stock():
            settings = json.loads((base / "config.json").read_bytes()) | {"attn_implementation": owner.stock_attention}
            (base / "config.json").write_text(json.dumps(settings))
    if layer is not None:
        vars(layer)["base_folder"] = base
