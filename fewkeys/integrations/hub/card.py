"""A saved model's README.md."""

import hashlib
import html
import json
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.repocard import metadata_load
from transformers import PreTrainedConfig, PreTrainedModel

from .code import description, head_of
from .naming import source_name

CARD_NAME = "README.md"
_CHECKSUM_LINE = "<!-- Written by fewkeys, format 1, {}. Once edited, this card is never replaced. -->\n"
_UNLISTED = {"attention_backend", "card_metadata", *(field.name for field in fields(PreTrainedConfig))}
# What transformers fills the Hub's blank template with, when a tokenizer is pushed to an empty repository.
_PLACEHOLDER = (
    "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    "This model card has been automatically generated."
)
_CLASSIFIER_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
}

_TEXT = """
# {title}

A decoder with {mechanism} attention and {parameters:,} parameters, saved by fewkeys. {base_and_licence}

## Use

This needs only torch and transformers 5.17 or later, since the model's code is stored beside its weights.

```python
{snippet}
```

## Settings

```json
{settings}
```

{description}
"""
_FROM_TEXT = """from transformers import {auto_class}, AutoTokenizer

model = {auto_class}.from_pretrained({location}, trust_remote_code=True){hint}
tokenizer = AutoTokenizer.from_pretrained({tokenizer})
inputs = tokenizer("Once upon a time", return_tensors="pt", return_token_type_ids=False)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"""
_FROM_IDS = """import torch
from transformers import {auto_class}

model = {auto_class}.from_pretrained({location}, trust_remote_code=True){hint}
input_ids = torch.randint(model.config.get_text_config().vocab_size, (1, 8))  # or your tokenizer's output
print({call})"""


def render_card(
    model: PreTrainedModel, repo_id: str | None = None, tags: Sequence[str] = (), has_tokenizer: bool = False
) -> str:
    config, (mechanism, settings) = model.config, model.attention_settings
    metadata = checked_metadata(config.card_metadata) or {}
    all_tags = ["fewkeys", mechanism, *(model.model_tags or ()), *tags, *_listed(metadata.pop("tags", None))]
    task = "text-generation" if model.can_generate() else "feature-extraction"
    task = _CLASSIFIER_TASKS.get(head_of(type(model)), task)
    distinct_tags = list(dict.fromkeys(map(str, all_tags)))
    data = {"library_name": "transformers", "pipeline_tag": task, "tags": distinct_tags, **metadata}
    text = _TEXT.format(
        title=_as_text(repo_id) if repo_id else type(config).__name__.removesuffix("Config") + " model",
        mechanism=f"`{mechanism}`",
        parameters=model.num_parameters(),
        base_and_licence=_base_and_licence(metadata),
        snippet=_snippet(model, repo_id, metadata.get("base_model"), has_tokenizer),
        settings=_as_json(settings),
        description=re.sub(r"(?m)^#", "##", description(mechanism)),
    )
    data = {name: value for name, value in data.items() if value is not None}
    card = _front_matter(data) + text
    return card + _checksum_line(card)


def is_users_card(file: Path) -> bool:
    """Whether the file holds anything that a person wrote."""
    if not file.exists():
        return False
    card = file.read_text(encoding="utf-8", errors="replace")
    body = card[: -len(_checksum_line(""))]
    return card != body + _checksum_line(body) and card != _blank_card()


def source_metadata(name_or_path: str) -> dict[str, Any]:
    """The source's Hub id, unless it is a folder, and the licence that its own card states, if any."""
    if not (name := source_name(name_or_path)):
        return {}
    if Path(name).is_dir():
        return _licence(Path(name) / CARD_NAME)
    with tempfile.TemporaryDirectory() as writable:
        for cache in None, writable:  # the user's cache may be read-only
            try:
                return {"base_model": name, **_licence(Path(hf_hub_download(name, CARD_NAME, cache_dir=cache)))}
            except HFValidationError:  # a folder that has gone
                return {}
            except EntryNotFoundError, HfHubHTTPError:
                break
            except OSError:
                continue
    # With no card to show for it, the name is a Hub id only if the model was downloaded under it.
    return {"base_model": name} if isinstance(try_to_load_from_cache(name, "config.json"), str) else {}


def _licence(card: Path) -> dict[str, Any]:
    try:
        metadata = metadata_load(card) or {}
    except OSError, ValueError, yaml.YAMLError:
        return {}
    if not str(metadata.get("license_link")).startswith(("https://", "http://")):
        metadata.pop("license_link", None)  # it names a file of the source's
    return {name: metadata[name] for name in ("license", "license_name", "license_link") if metadata.get(name)}


def checked_metadata(metadata: dict[str, Any] | None) -> dict[str, Any] | None:
    """A copy of `card_metadata` that both config.json and a card can hold."""
    if plain := _plain(metadata):
        try:
            ModelCard(_front_matter(plain))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"card_metadata does not make a valid model card: {error}") from error
    return plain


def _front_matter(metadata: dict[str, Any]) -> str:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n"


def _plain(value: Any) -> Any:
    """The value in the types that JSON and YAML share: tuples and sets become lists, paths and dates text."""
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, Enum):
        return _plain(value.value)
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and scalars
        return _plain(value.tolist())
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Collection) and not isinstance(value, str | bytes):
        return [_plain(item) for item in (sorted(value, key=str) if isinstance(value, Set) else value)]
    return str(value)


def _checksum_line(card: str) -> str:
    return _CHECKSUM_LINE.format(hashlib.sha256(card.encode()).hexdigest()[:16])


def _blank_card() -> str:
    data = ModelCardData(tags=[], library_name="transformers")
    return str(ModelCard.from_template(data, model_description=_PLACEHOLDER))


def _base_and_licence(metadata: dict[str, Any]) -> str:
    base = ", ".join(map(_as_text, _listed(metadata.get("base_model"))))
    names = [metadata.get("license_name", x) if x == "other" else x for x in _listed(metadata.get("license"))]
    licence = ", ".join(map(_as_text, names))
    origin = f"Base model: {base}." if base else "No base model is recorded."
    return f"{origin} Licence: {licence}." if licence else f"{origin} No licence is recorded for the weights."


def _snippet(model: PreTrainedModel, repo_id: str | None, base_model: object, has_tokenizer: bool) -> str:
    place = {"location": json.dumps(repo_id or "."), "hint": "" if repo_id else "  # this folder, or its Hub id"}
    if (head := head_of(type(model))) in _CLASSIFIER_TASKS:
        return _FROM_IDS.format(auto_class=f"AutoModel{head}", call="model(input_ids).logits", **place)
    if not model.can_generate():
        return _FROM_IDS.format(auto_class="AutoModel", call="model(input_ids).last_hidden_state", **place)
    place["auto_class"] = (
        "AutoModelForImageTextToText" if hasattr(model.config, "vision_config") else "AutoModelForCausalLM"
    )
    if has_tokenizer:
        return _FROM_TEXT.format(tokenizer=f"{place['location']}, trust_remote_code=True", **place)
    if isinstance(base_model, str):
        return _FROM_TEXT.format(tokenizer=json.dumps(base_model), **place)
    return _FROM_IDS.format(call="model.generate(input_ids, max_new_tokens=20)", **place)


def listed_settings(config: PreTrainedConfig) -> dict[str, Any]:
    values = config.to_dict()
    return {field.name: values[field.name] for field in fields(config) if field.name not in _UNLISTED}


def _as_json(settings: dict[str, Any]) -> str:
    """With one field to a line. No value can then start a line, and so close the code block."""
    return "{\n" + ",\n".join(f'  "{name}": {json.dumps(x, sort_keys=True)}' for name, x in settings.items()) + "\n}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_text(value: object) -> str:
    """Markdown that shows the value as it is, on one line."""
    return html.escape(re.sub(r"[\\`*_\[\]!#|~$]", r"\\\g<0>", " ".join(str(value).split())), quote=False)
