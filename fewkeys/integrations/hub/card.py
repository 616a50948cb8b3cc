"""A saved model's README.md."""

import hashlib
import html
import json
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedConfig, PreTrainedModel

from .code import description

CARD_NAME = "README.md"
_SEAL = "<!-- Written by fewkeys, format 1, {}. Once edited, this card is never replaced. -->\n"
_UNLISTED = {"attention_backend", "card_metadata", *(field.name for field in fields(PreTrainedConfig))}
# What transformers fills the Hub's blank template with, when a tokenizer is pushed to an empty repository.
_PLACEHOLDER = (
    "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    "This model card has been automatically generated."
)

_TEXT = """
# {title}

A decoder with {mechanism} attention and {parameters:,} parameters, saved by fewkeys. {origin}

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
_FROM_TEXT = """from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained({location}, trust_remote_code=True){hint}
tokenizer = AutoTokenizer.from_pretrained({tokenizer})
inputs = tokenizer("Once upon a time", return_tensors="pt", return_token_type_ids=False)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"""
_FROM_IDS = """import torch
from transformers import {auto_class}

model = {auto_class}.from_pretrained({location}, trust_remote_code=True){hint}
input_ids = torch.randint(model.config.vocab_size, (1, 8))  # or your tokenizer's output
print({call})"""


def render_card(
    model: PreTrainedModel, repo_id: str | None = None, tags: Sequence[str] = (), has_tokenizer: bool = False
) -> str:
    config = model.config
    metadata = dict(config.card_metadata or {})
    all_tags = ["fewkeys", config.mechanism, *(model.model_tags or ()), *tags, *_listed(metadata.pop("tags", None))]
    task = "text-generation" if model.can_generate() else "feature-extraction"
    data = {"library_name": "transformers", "pipeline_tag": task, "tags": list(dict.fromkeys(all_tags)), **metadata}
    text = _TEXT.format(
        title=_as_text(repo_id) if repo_id else type(config).__name__.removesuffix("Config") + " model",
        mechanism=f"`{config.mechanism}`",
        parameters=model.num_parameters(),
        origin=_origin(metadata),
        snippet=_snippet(model, repo_id, metadata.get("base_model"), has_tokenizer),
        settings=_settings(config),
        description=re.sub(r"(?m)^#", "##", description(config.mechanism)),
    )
    card = f"---\n{ModelCardData(**data).to_yaml()}\n---\n{text}"
    return card + _seal(card)


def is_users_card(file: Path) -> bool:
    """Whether the file holds anything that a person wrote."""
    if not file.exists():
        return False
    card = file.read_text(encoding="utf-8", errors="replace")
    unsealed = card[: -len(_seal(""))]
    return card != unsealed + _seal(unsealed) and card != _blank_card()


def _seal(card: str) -> str:
    return _SEAL.format(hashlib.sha256(card.encode()).hexdigest()[:16])


def _blank_card() -> str:
    data = ModelCardData(tags=[], library_name="transformers")
    return str(ModelCard.from_template(data, model_description=_PLACEHOLDER))


def _origin(metadata: dict[str, Any]) -> str:
    base = ", ".join(map(_as_text, _listed(metadata.get("base_model"))))
    names = [metadata.get("license_name", x) if x == "other" else x for x in _listed(metadata.get("license"))]
    licence = ", ".join(map(_as_text, names))
    origin = f"Base model: {base}." if base else "No base model is recorded."
    return f"{origin} Licence: {licence}." if licence else f"{origin} No licence is recorded for the weights."


def _snippet(model: PreTrainedModel, repo_id: str | None, base_model: object, has_tokenizer: bool) -> str:
    place = {"location": json.dumps(repo_id or "."), "hint": "" if repo_id else "  # this folder, or its Hub id"}
    if not model.can_generate():
        return _FROM_IDS.format(auto_class="AutoModel", call="model(input_ids).last_hidden_state", **place)
    if has_tokenizer:
        return _FROM_TEXT.format(tokenizer=f"{place['location']}, trust_remote_code=True", **place)
    if isinstance(base_model, str):
        return _FROM_TEXT.format(tokenizer=json.dumps(base_model), **place)
    return _FROM_IDS.format(
        auto_class="AutoModelForCausalLM", call="model.generate(input_ids, max_new_tokens=20)", **place
    )


def _settings(config: PreTrainedConfig) -> str:
    """JSON with one field to a line. No value can then start a line, and so close the code block."""
    values = config.to_dict()
    names = [field.name for field in fields(config) if field.name not in _UNLISTED]
    return "{\n" + ",\n".join(f'  "{name}": {json.dumps(values[name], sort_keys=True)}' for name in names) + "\n}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_text(value: object) -> str:
    """Markdown that shows the value as it is, on one line."""
    return html.escape(re.sub(r"[\\`*_\[\]!#|~$]", r"\\\g<0>", " ".join(str(value).split())), quote=False)
