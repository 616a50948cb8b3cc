"""Replacing a folder's model all at once."""

import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .code import ENTRY
from .flatten import PREFIX

UNFINISHED = "_unfinished-save-"
# A folder is a model, or an adapter, only while it has one of these.
_CONFIGS = ("config.json", "adapter_config.json")


def superseded(old: Iterable[str], new: Collection[str], variant: str | None) -> list[str]:
    """An earlier save's files that this one has no use for. Left there, model.safetensors would win over new shards."""
    if "config.json" not in new:  # an adapter replaces no model
        return []
    tag = re.escape(f".{variant}") if variant else ""
    weights = rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json"
    code = rf"({ENTRY}|{PREFIX}\w*)\.py"
    return [name for name in old if name not in new and re.fullmatch(f"{weights}|{code}", name)]


@contextmanager
def replacing(folder: Path, variant: str | None) -> Iterator[Path]:
    """Gives an empty folder to write to. Its files move into `folder` only if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, so that moves are renames. Trainer uploads nothing that starts with an underscore.
    with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=folder) as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        old.mkdir()
        yield new
        for file in new.glob("*.safetensors"):
            with file.open("rb+") as weights:
                os.fsync(weights.fileno())
        # The config leaves first and arrives last, so that a mixture of two saves never loads.
        arriving = sorted(os.listdir(new), key=lambda name: name in _CONFIGS)
        present = [file.name for file in folder.iterdir() if not file.is_dir()]
        leaving = [name for name in reversed(arriving) if name in present] + superseded(present, arriving, variant)
        _move_all([(folder / x, old / x) for x in leaving] + [(new / x, folder / x) for x in arriving])


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    started = 0
    try:
        for source, target in moves:
            started += 1
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves[:started]):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
