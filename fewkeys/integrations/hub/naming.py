"""Keeps a model's `name_or_path` true: loading that name gives this model, and not the one that it was made from.

TRL loads its reference model and tokenizer by that name, and PEFT records it as an adapter's base. A model that is
saved nowhere as it is names a temporary folder, written when the name is first read. The folder holds the config, the
tokenizer and links to the weights. Weights that exist only in memory are served by `load_unsaved`.
"""

import atexit
import copy
import functools
import json
import os
import re
import shutil
import tempfile
import weakref
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

_NAME = "_name_or_path"
# These leave a model's logits as they are. PEFT and TRL deal with a resized vocabulary themselves.
_IMMATERIAL = {
    *(field.name for field in fields(PreTrainedConfig)),
    *("attention_backend", "card_metadata", "format_version", "use_cache", "initializer_range", "vocab_size"),
    *("attention_dropout", "residual_dropout", "router_aux_loss_coef", "pad_token_id", "bos_token_id", "eos_token_id"),
}
_MODEL_FILES = r"(pytorch_)?model.*\.(safetensors|bin|json)|generation_config\.json|.*\.py"

_LIVE: weakref.WeakSet[Provenance] = weakref.WeakSet()


class Provenance:
    """Where one model's weights are stored, and with which settings. The model holds it as `provenance`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)
        self.source = ""  # what the model was first made from, which has its tokenizer
        self.stock_attention: str | None = None  # our name that a stock model took
        self.files: Path | None = None  # the local folder with the weights
        self.saved_settings: dict[str, Any] | None = None  # None while the weights are only in memory
        self.samples: dict[str, Tensor] = {}  # of the stored weights, to tell when those in memory have moved on
        self.temporary: dict[str, str] = {}  # folders, by the settings that they hold
        _LIVE.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Provenance, (self.model,), {**vars(self), "_model": None, "temporary": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=self._model)

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def stored_name(self) -> str:
        return vars(self.model.config).get(_NAME, "")

    def settings(self) -> dict[str, Any]:
        config = self.model.config
        if self.stock_attention:
            budget = self.model.attention_settings[1] if self.is_converted_stock() else config.fewkeys
            return {"fewkeys": json.loads(json.dumps(budget, default=str)) or None}
        return material_settings(config)

    def is_saved(self) -> bool:
        """Whether the stored name opens as this model, given its `attn_implementation`."""
        if self.stock_attention and not self.is_sparse_stock():
            return True
        if self.saved_settings is not None and self._has_new_weights():
            self.saved_settings, self.files, self.temporary = None, None, {}
        return self.saved_settings == self.settings() and (self.files is None or self.files.exists())

    def _has_new_weights(self) -> bool:
        """Training and merging move nearly every number of a tensor, so a few of each show them."""
        adapters = vars(self.model).get("peft_config", {}).values()
        if not self.samples or _is_merged(self.model) or any(map(splits_weights, adapters)):
            return False  # PEFT redoes these on the stored weights
        pairs = ((self.samples.get(name), now) for name, now in _samples(self.model).items())
        return any(then is not None and not torch.equal(then.to(now.dtype), now) for then, now in pairs)

    def is_sparse_stock(self) -> bool:
        return bool(self.stock_attention) and (
            self.model.config.get_text_config(decoder=True)._attn_implementation == self.stock_attention
        )

    def is_converted_stock(self) -> bool:
        return bool(self.stock_attention) and hasattr(self.model, "attention_settings")

    def opens_by_name_alone(self) -> bool:
        """Whether the stored name opens as this model with no `attn_implementation`."""
        has_name = saved_config(self.files).get("attn_implementation") == self.stock_attention
        return self.is_saved() and (has_name or not self.is_sparse_stock())

    def record(self, name: str, settings: dict[str, Any] | None, files: Path | None) -> None:
        """Notes that `name` holds the weights, with these settings."""
        vars(self.model.config)[_NAME], self.saved_settings, self.files, self.temporary = name, settings, files, {}
        self.samples = {}
        self.sample_weights()
        for module in self.model, self.model.base_model:  # PEFT reads this entry, and not the attribute
            vars(module)["name_or_path"] = name if self.is_saved() and not self.stock_attention else ""

    def sample_weights(self) -> None:
        """Call this while the weights are still the stored ones. An unconverted model's are transformers' concern."""
        is_followed = not self.stock_attention or self.is_converted_stock()
        if is_followed and self.saved_settings is not None and not self.samples:
            self.samples = _samples(self.model)

    def name(self) -> str:
        if self.is_saved():
            return self.stored_name
        if (key := json.dumps(self.settings(), default=str)) not in self.temporary:
            # A loader that finds no weights here quotes the path, and so the advice.
            folder = tempfile.mkdtemp(prefix="unsaved-model-call-save_pretrained-first-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            self.temporary[key] = folder
            if not self.link(Path(folder)):
                config = json.loads(self.model.config.to_json_string())
                config |= {"architectures": [type(self.model).__name__], "auto_map": {}}  # TRL reads both
                Path(folder, "config.json").write_text(json.dumps(config))
                if self.is_converted_stock():
                    _serve_unsaved(self.model.stock_class)
            self.save_tokenizer(Path(folder))
        return self.temporary[key]

    def save_tokenizer(self, folder: Path) -> None:
        if place := tokenizer_place(self.stored_name, self):
            with suppress(Exception):  # there may be none, which each kind of tokenizer reports in its own way
                tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
                if len(tokenizer) > len(tokenizer.all_special_tokens):  # without files, some are built empty
                    tokenizer.save_pretrained(folder)

    def link(self, folder: Path) -> bool:
        """Makes `folder` open as this model by links to its stored weights. Returns False if there are none."""
        if self.files is None or not (config := saved_config(self.files)):
            return False
        for file in self.files.iterdir():
            if re.fullmatch(_MODEL_FILES, file.name):
                (folder / file.name).symlink_to(file.resolve())
        if self.stock_attention:
            config["attn_implementation"] = self.stock_attention
        (folder / "config.json").write_text(json.dumps(config | self.settings()))
        return True

    def weights(self) -> dict[str, Tensor]:
        """The tensors in memory, without adapters, under the names that they have in a checkpoint."""
        plain, wanted = dict(self.model.named_buffers()) | _plain_tensors(self.model), self.empty_model().state_dict()
        if _is_merged(self.model) or any(
            name not in plain or plain[name].shape != x.shape for name, x in wanted.items()
        ):
            raise ValueError(
                "This model is saved nowhere, and its weights cannot be read back since they are sharded, offloaded, "
                "quantised or merged with an adapter. Save it with save_pretrained first."
            )
        return {name: plain[name] for name in wanted}

    def empty_model(self) -> PreTrainedModel:
        with torch.device("meta"):
            return own_class(self.model)(copy.deepcopy(self.model.config))


def own_class(model: nn.Module) -> Any:
    name = type(model).__name__.removeprefix("FSDP")  # fully_shard subclasses the model
    return next((cls for cls in type(model).__mro__ if cls.__name__ == name), type(model))


def splits_weights(adapter_config: Any) -> bool:
    """Whether the adapter starts as a part that is taken out of the weights."""
    init = str(getattr(adapter_config, "init_lora_weights", None)).lower()
    return init.startswith(("pissa", "olora", "loftq", "corda", "astra", "lora_ga"))


def _is_merged(model: nn.Module) -> bool:
    return any(vars(module).get("merged_adapters") for module in model.modules())


def _plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """By their names without PEFT's wrappers. Sharded, offloaded and quantised ones are left out."""
    return {
        re.sub(r"\.(base_layer|original_module)(?=\.)", "", name): x.data
        for name, x in model.named_parameters(remove_duplicate=False)
        if type(x) is nn.Parameter and x.is_floating_point() and not x.is_meta
    }


def _samples(model: nn.Module) -> dict[str, Tensor]:
    """About 64 evenly spaced numbers of each weight, by name and shape."""
    return {
        f"{name} {list(x.shape)}": x.flatten()[:: x.numel() // 64 + 1].to("cpu", copy=True)
        for name, x in _plain_tensors(model).items()
    }


def material_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """The fields of one of our configs that decide what the model computes, as in config.json."""
    values = config.to_dict()
    names = [field.name for field in fields(config) if field.name not in _IMMATERIAL and field.name in values]
    return json.loads(json.dumps({name: values[name] for name in names}, default=str))


def track(model: PreTrainedModel) -> Provenance:
    """Starts to follow a model, whose weights count as unsaved."""
    provenance = model.provenance = Provenance(model)
    provenance.source = source_name("" if provenance.stored_name == "None" else provenance.stored_name)
    # Only the classes that asked for us get these, and their other instances behave as before.
    setattr(type(model.config), _NAME, property(_config_name, _set_config_name))
    type(model).name_or_path = property(_model_name, _set_model_name)
    vars(model)["name_or_path"] = ""
    return provenance


def _set_config_name(config: PreTrainedConfig, name: str) -> None:
    """A name that is given to a finished model is believed, unless it is known to hold another kind of model."""
    vars(config)[_NAME] = name
    for provenance in _sharing(config):
        files = local_folder(name)
        fits = name and saved_config(files).get("model_type", config.model_type) == config.model_type
        provenance.record(name, provenance.settings() if fits else None, files if fits else None)


def _set_model_name(model: nn.Module, name: str) -> None:
    is_stock = getattr(vars(model).get("provenance"), "stock_attention", None)
    vars(model)["name_or_path"] = "" if is_stock else name


def _model_name(model: nn.Module) -> str:
    return vars(model).get("name_or_path") or getattr(model.config, _NAME)


def _config_name(config: PreTrainedConfig) -> str:
    if _NAME not in vars(config):
        raise AttributeError(_NAME)
    unsaved = [provenance for provenance in _sharing(config) if not provenance.is_saved()]
    return unsaved[0].name() if unsaved else vars(config)[_NAME]


def tracked() -> list[Provenance]:
    """One for each live model that is fully built, and is not another's backbone."""
    built = [x for x in list(_LIVE) if "all_tied_weights_keys" in getattr(x.model, "__dict__", ())]
    inner = {id(child) for x in built for child in getattr(x.model, "_modules", {}).values()}
    return [x for x in built if x.model is not None and id(x.model) not in inner]


def _sharing(config: PreTrainedConfig) -> list[Provenance]:
    return [x for x in tracked() if getattr(x.model, "config", None) is config]


def _owner(name: object) -> Provenance | None:
    return next((x for x in tracked() if name in x.temporary.values()), None)


def unsaved_model(name: object) -> Provenance | None:
    """That of the model whose temporary folder this is, if its weights are not linked there."""
    if (owner := _owner(name)) is None or any(Path(str(name)).glob("*.safetensors")):
        return None
    if len(_sharing(owner.model.config)) > 1:
        raise ValueError(
            "Several models share one config object, so its name cannot tell them apart. Save the one that you mean "
            "with save_pretrained first, and load it from there."
        )
    return owner


def load_unsaved(from_pretrained: Any, owner: Provenance, name: object, *args: Any, **kwargs: Any) -> Any:
    """Calls transformers' `from_pretrained` on a copy of the weights in memory."""
    weights = {key: weight.to("cpu", copy=True) for key, weight in owner.weights().items()}
    configs = {"config": name, "generation_config": getattr(owner.model, "generation_config", None)}
    return from_pretrained(None, *args, state_dict=weights, **configs | kwargs)


@functools.cache
def _serve_unsaved(stock_class: Any) -> None:
    """Loaders find a stock model's own class, which otherwise knows nothing of a temporary folder's weights."""
    load = stock_class.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        if owner := unsaved_model(name := pretrained_model_name_or_path):
            return load_unsaved(functools.partial(load, cls), owner, name, *args, **kwargs)
        return load(cls, name, *args, **kwargs)

    stock_class.from_pretrained = classmethod(from_pretrained)


def source_name(name: str) -> str:
    """The Hub id or folder that a temporary folder's model was made from. Any other name stays."""
    return owner.source if (owner := _owner(name)) else name


def saved_config(files: Path | None) -> dict[str, Any]:
    return json.loads((files / "config.json").read_bytes()) if files and (files / "config.json").exists() else {}


def tokenizer_place(name: str, owner: Provenance | None = None) -> str:
    """A model's name if that has a tokenizer, and otherwise what the model was made from."""
    if os.path.isfile(os.path.join(name, "tokenizer_config.json")):
        return name
    owner = owner or _owner(name) or next((x for x in tracked() if x.stored_name == name), None)
    return name if owner is None else owner.source or (name if owner.is_saved() else "")


def local_folder(name: str, **place: Any) -> Path | None:
    """The folder with a model's files, or their copy in the Hub's cache. `place` is `cached_file`'s keywords."""
    with suppress(OSError, ValueError):
        if name and (file := cached_file(name, "config.json", local_files_only=True, **place)):
            return Path(file).absolute().parent
    return None
