"""An unfinished run's folder: which checkpoint to go on from, and whether the run is still the same."""

import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ..integrations.hub.adapter import BASE_FOLDER
from ..utils.adapters import ADAPTER_CONFIG

RECORD = "fewkeys_run.json"
STATE = "trainer_state.json"
# With another of these, Trainer would skip the wrong rows, or quietly keep the checkpoint's value.
_KEPT = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "seed", "data_seed"),
    *("learning_rate", "optim", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
)


def checkpoints(folder: Path) -> list[Path]:
    """Whole or not, the newest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def checkpoint_to_resume(folder: Path, resume: bool | str | Path) -> Path | None:
    if isinstance(resume, bool):
        return next(filter(_is_whole, checkpoints(folder)), None) if resume else None
    if not _is_whole(Path(resume)):
        raise ValueError(f"{resume} is not a whole checkpoint with its optimizer's state. --resume finds the latest.")
    return Path(resume)


def _is_whole(checkpoint: Path) -> bool:
    """The main process writes its state last. Each of the others writes only its random state."""
    try:
        json.loads((checkpoint / STATE).read_bytes())
    except OSError, ValueError:
        return False
    random_states = list(checkpoint.glob("rng_state*.pth"))
    return (
        len(random_states) >= _read(checkpoint.parent).get("world_size", 1)
        and all(map(zipfile.is_zipfile, [*random_states, *checkpoint.glob("*.pt")]))
        and any((checkpoint / name).is_file() for name in ("config.json", ADAPTER_CONFIG))
    )


def run_record(arguments: TrainingArguments, more: dict[str, Any]) -> dict[str, Any]:
    record = {"format": 1, **more, **{name: getattr(arguments, name) for name in _KEPT}}
    return json.loads(json.dumps(record, default=str))


def check_same_run(checkpoint: Path, record: dict[str, Any]) -> None:
    for name, before in _read(checkpoint.parent).items():
        if (now := record.get(name)) != before:
            change = (
                "The data or the tokenizer has changed"
                if name == "data"
                else f"{name} has changed from {before} to {now}"
            )
            raise ValueError(
                f"{change} since {checkpoint} was saved. Resume with the same settings, or start a new run with that "
                "checkpoint as MODEL."
            )


def write_record(folder: Path, record: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if _read(folder) != record:
        (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def remove_partial_files(folder: Path, step: int) -> None:
    """After a write has failed at `step`. Whole checkpoints stay, and so does their record."""
    if not _is_whole(latest := folder / f"checkpoint-{step}"):
        shutil.rmtree(latest, ignore_errors=True)
    (folder / STATE).unlink(missing_ok=True)
    if not checkpoints(folder):
        shutil.rmtree(folder / BASE_FOLDER, ignore_errors=True)
        (folder / RECORD).unlink(missing_ok=True)


def _read(folder: Path) -> dict[str, Any]:
    """Empty for a run that plain Trainer began, or one that was killed as it wrote this."""
    try:
        return json.loads((folder / RECORD).read_bytes())
    except FileNotFoundError, ValueError:
        return {}
