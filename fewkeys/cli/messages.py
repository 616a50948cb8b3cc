"""What commands say beside their result."""

import sys
from pathlib import Path

from transformers import PreTrainedModel

from ..modeling.mechanisms import mechanism_of


def note(text: str) -> None:
    """Standard output carries the result alone."""
    print(text, file=sys.stderr, flush=True)


def say_saved(model: PreTrainedModel, folder: Path, commit_url: str | None) -> None:
    note(f"Saved a {mechanism_of(model.config)} model in {folder} ({str(model.dtype).removeprefix('torch.')}).")
    if commit_url:
        note(f"Pushed it: {commit_url}")
