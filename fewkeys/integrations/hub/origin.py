"""What a converted model's card says about its source."""

from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.repocard import metadata_load

from .card import CARD_NAME


def source_metadata(name_or_path: str) -> dict[str, Any]:
    """The source's Hub id, unless it is a folder, and the licence that its own card states, if any."""
    if not name_or_path:
        return {}
    if Path(name_or_path).is_dir():
        return _licence(Path(name_or_path) / CARD_NAME)
    try:
        return {"base_model": name_or_path, **_licence(Path(hf_hub_download(name_or_path, CARD_NAME)))}
    except HFValidationError:  # a folder that has gone
        return {}
    except (EntryNotFoundError, HfHubHTTPError):
        # With no card to show for it, the name is a Hub id only if the model was downloaded under it.
        downloaded = isinstance(try_to_load_from_cache(name_or_path, "config.json"), str)
        return {"base_model": name_or_path} if downloaded else {}


def _licence(card: Path) -> dict[str, Any]:
    try:
        metadata = metadata_load(card) or {}
    except (FileNotFoundError, ValueError, yaml.YAMLError):
        return {}
    if not str(metadata.get("license_link")).startswith(("https://", "http://")):
        metadata.pop("license_link", None)  # it names a file of the source's
    return {name: metadata[name] for name in ("license", "license_name", "license_link") if metadata.get(name)}
