"""A PEFT adapter's folder: where its base is, and putting the adapter on that base."""

import importlib.util
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.base import TrainingFreeConfig
from ..configuration.stock import converted_mechanism, is_stock, mark_converted
from ..integrations.hub.adapter import BASE_FOLDER

ADAPTER_CONFIG = "adapter_config.json"
LINKED_FROM = "linked_from.txt"  # in a base of links: the Hub id or folder that they lead into
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


class Base(NamedTuple):
    """Folders or Hub ids. They differ where the base's links have not survived a copy to another machine."""

    config: str
    weights: str


def require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ImportError(f'{purpose} needs {package}. Install it with: pip install "fewkeys[finetune]"')


def is_adapter(source: object) -> bool:
    """Whether this is a folder with an adapter, and no model of its own."""
    is_path = isinstance(source, str | os.PathLike)
    return is_path and os.path.isfile(Path(source, ADAPTER_CONFIG)) and not _has_weights(Path(source))  # type: ignore[arg-type]


def has_adapter(model: nn.Module) -> bool:
    return any(hasattr(module, "base_layer") for module in model.modules())


def adapter_settings(adapter: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(adapter, ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{Path(adapter, ADAPTER_CONFIG)} is damaged ({error}). Copy it again.") from error


def base_of(adapter: str | os.PathLike[str]) -> Base:
    require("peft", "Opening an adapter")
    folder, settings = Path(adapter).absolute(), adapter_settings(adapter)
    if settings.get("task_type") not in (None, "CAUSAL_LM") or settings.get("num_virtual_tokens"):
        raise ValueError(
            f"{adapter} is a {settings.get('peft_type')} adapter for {settings.get('task_type')}, and not one that "
            "changes a causal LM's weights, as LoRA does. Open it with PEFT."
        )
    if not any((folder / f"adapter_model.{kind}").is_file() for kind in ("safetensors", "bin")):
        raise ValueError(f"{adapter} holds no adapter_model.safetensors, so it is not a finished adapter.")
    if not (name := settings.get("base_model_name_or_path")):
        raise ValueError(f"{adapter} names no base. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
    if Path(name).name != BASE_FOLDER:
        if (revision := settings.get("revision")) and not os.path.isdir(name):
            name = snapshot_download(name, revision=revision, allow_patterns=_MODEL_FILES)
        return Base(name, name)
    # The name is an absolute path, and the folder may have moved since. A run's checkpoints share its base.
    places = [folder, *[folder.parent] * folder.name.startswith("checkpoint-")]
    base = next((place / BASE_FOLDER for place in places if (place / BASE_FOLDER).is_dir()), Path(name))
    if not _has_weights(base) and (base / LINKED_FROM).is_file():
        return Base(str(base), (base / LINKED_FROM).read_text(encoding="utf-8").strip())
    return Base(str(base), str(base))


def keep_attention(base: PreTrainedConfig) -> None:
    """An adapter was fitted to its stock base's `attn_implementation`. If that is ours, it is a choice no longer."""
    name = base.get_text_config(decoder=True)._attn_implementation
    if is_stock(base) and name in _mechanisms(TrainingFreeConfig):
        mark_converted(base, name)


def _mechanisms(config_class: type) -> set[str]:
    own = {name} if (name := vars(config_class).get("mechanism")) else set()
    return own.union(*map(_mechanisms, config_class.__subclasses__()))


def with_adapter(model: PreTrainedModel, adapter: str | os.PathLike[str], is_trainable: bool) -> Any:
    """The PeftModel. Weights that the adapter lacks, or that have no place, are an error instead of ignored."""
    from peft import PeftModel

    try:
        return PeftModel.from_pretrained(
            model, os.fspath(adapter), is_trainable=is_trainable, strict_adapter_check="error", torch_device="cpu"
        )
    except RuntimeError as error:
        raise ValueError(f"{adapter} does not fit the base that it names: {str(error)[:400]}") from error


def merged(adapted: Any) -> PreTrainedModel:
    """The plain model that computes what a PeftModel does. Where merging would change that, the adapter stays in it."""
    model = adapted.get_base_model()
    is_dense = is_stock(model.config) and not converted_mechanism(model.config)
    # Rounding would take much of the update. A dense model is merged all the same, so that it can be converted.
    if getattr(model, "is_quantized", False) or (model.dtype.itemsize < 4 and not is_dense):
        return model
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if (hasattr(head, "base_layer") or hasattr(embeddings, "base_layer")) and head.weight is embeddings.weight:
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())  # or both would get it
    with suppress(ValueError):  # an adapter beside ternary layers refuses, before anything is merged
        adapted.merge_and_unload().requires_grad_()
    return model


def _has_weights(folder: Path) -> bool:
    return any(file.is_file() for name in ("model*.safetensors", "pytorch_model*.bin") for file in folder.glob(name))
