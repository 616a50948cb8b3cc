"""A LoRA run: its settings, the base that it keeps beside the adapter, and the saved adapter."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.base import is_count
from ..integrations.hub.adapter import BASE_FOLDER
from ..integrations.hub.card import CARD_NAME, is_users_card
from ..integrations.hub.folder import link_or_copy, replacing
from ..integrations.hub.output import Output
from ..integrations.lora import lora_config
from ..modeling.mechanisms import mechanism_of
from ..utils.adapters import LINKED_FROM, adapter_settings, is_adapter, require

_DEFAULTS = {"r": 16, "lora_alpha": 32}  # with a fixed alpha, one learning rate suits every rank
_GENERATION_CONFIG = "generation_config.json"
_CARD = """---
{metadata}
---
# LoRA adapter

Trained with `{mechanism}` attention by fewkeys. `{base}` holds its base, or links to it, with those settings.

```sh
fewkeys generate . --prompt "Once upon a time"
fewkeys convert . --output ../merged  # one model, which opens without fewkeys or PEFT
```
"""


def checked_options(lora: bool | Mapping[str, Any], source: Any, destination: Output) -> dict[str, Any] | None:
    """Those of `LoraConfig` that were given, or None for a run that trains every weight."""
    if lora is False or lora is None:
        return None
    if lora is not True and not isinstance(lora, Mapping):
        raise ValueError(f"lora must be True, or a dict of LoraConfig's options such as {{'r': 8}}, not {lora!r:.60}.")
    require("peft", "LoRA")
    from peft import LoraConfig

    options = {} if lora is True else dict(lora)
    if unknown := options.keys() - LoraConfig.__dataclass_fields__.keys():
        raise ValueError(f"lora holds {min(unknown)}, which is no option of PEFT's LoraConfig.")
    if not is_count(options.get("r", 1), 1):
        raise ValueError(f"LoRA's rank must be an integer of at least 1, but is {options['r']!r}.")
    if source is None:
        raise ValueError("LoRA adapts a trained model. Give a MODEL, or leave out --lora to train a new one.")
    if options and is_adapter(source):
        own = adapter_settings(source)
        if changed := [name for name, x in options.items() if own.get(name) != x]:
            raise ValueError(
                f"{source} has {changed[0]}={own.get(changed[0])}, which training it further cannot change. Leave that "
                "option out, or merge the adapter with `fewkeys convert` first."
            )
    if destination.push_to_hub:
        raise ValueError(
            "An adapter is not pushed, since on the Hub it would open without its attention. Leave out --push-to-hub, "
            "then merge and push it with `fewkeys convert ADAPTER --output FOLDER --push-to-hub`."
        )
    return options


def keep_base(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Writes the model that is adapted, with its attention, once for a whole run. Stored weights are only linked."""
    base, provenance = folder.absolute() / BASE_FOLDER, model.provenance
    provenance.is_saved()  # which forgets files that the weights have moved on from
    if (files := provenance.files) is not None and base.exists() and files.samefile(base):
        return
    shutil.rmtree(base, ignore_errors=True)
    base.mkdir(parents=True)
    if files is None or not provenance.link(base):
        model.save_pretrained(base)
    else:
        for link in [x for x in base.iterdir() if x.is_symlink() and x.resolve().parent.name == BASE_FOLDER]:
            target = link.resolve()
            link.unlink()
            link_or_copy(target, link)  # another adapter's, which its owner may well delete
        if (files / LINKED_FROM).is_file():
            shutil.copy(files / LINKED_FROM, base)
        elif files.name != BASE_FOLDER:
            name = str(files) if os.path.isdir(provenance.stored_name) else provenance.stored_name
            (base / LINKED_FROM).write_text(name + "\n", encoding="utf-8")
        config = json.loads((base / "config.json").read_bytes())
        config["card_metadata"] = getattr(model.config, "card_metadata", None)
        (base / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        (base / _GENERATION_CONFIG).unlink(missing_ok=True)  # or the source's own would be written to
        model.generation_config.to_json_file(base / _GENERATION_CONFIG)
    tokenizer.save_pretrained(base)  # `pipeline` looks for it here
    provenance.record(str(base), provenance.settings(), base)


def adapted(model: Any, options: Mapping[str, Any], folder: Path) -> Any:
    """A PeftModel that names the base in `folder`. One that has an adapter already goes on with it."""
    from peft import PeftModel, get_peft_model, prepare_model_for_kbit_training

    if not isinstance(model, PeftModel):
        if getattr(model, "is_quantized", False):
            prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        model = get_peft_model(model, lora_config(model, **_DEFAULTS | dict(options)))
    for weight in model.parameters():
        if weight.requires_grad:  # PEFT leaves the parts that are trained in full in the base's type
            weight.data = weight.data.float()
    model.active_peft_config.base_model_name_or_path = str(folder.absolute() / BASE_FOLDER)
    return model


def save_adapter(
    model: Any, tokenizer: PreTrainedTokenizerBase, destination: Output, weights: dict[str, torch.Tensor]
) -> None:
    """adapter_config.json arrives last."""
    known = getattr(model.config, "card_metadata", None) or {}
    metadata = ModelCardData(**known | {"library_name": "peft", "tags": ["fewkeys", "lora"]}).to_yaml()
    with replacing(destination.folder) as new:
        tokenizer.save_pretrained(new)
        model.save_pretrained(new, state_dict=weights)
        (new / CARD_NAME).unlink(missing_ok=True)  # PEFT's blank one
        if not is_users_card(destination.folder / CARD_NAME):
            card = _CARD.format(metadata=metadata, mechanism=mechanism_of(model.config), base=BASE_FOLDER)
            (new / CARD_NAME).write_text(card, encoding="utf-8")
        destination.check_no_model()  # another job may have finished here meanwhile
