"""Replacing a folder's model so that, whenever the process dies, the folder opens as the old model or the new one.

The files are staged in a subfolder. One rename then commits the save: it installs a config.json whose
`transformers_weights` points at the staged weights. The files are linked into place, and the plain config comes last.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .code import ENTRY
from .flatten import PREFIX

UNFINISHED = "_unfinished-save-"  # Trainer uploads nothing that starts with an underscore
_CODE_FILES = rf"({ENTRY}|{PREFIX}\w*)\.py"
WEIGHTS_FIELD = "transformers_weights"
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PARTIAL, _COMPLETE = "partial", "complete"  # the staged files' folder, before and after all are written


def superseded(old: Iterable[str], new: Collection[str]) -> list[str]:
    """An earlier save's files that this one has no use for. Left there, model.safetensors would win over new shards."""
    if _CONFIG not in new:  # an adapter replaces no model
        return []
    shards = (re.fullmatch(r"model(\..+?)?(-\d+-of-\d+)?\.safetensors", name) for name in new)
    variant = re.escape(next((shard[1] or "" for shard in shards if shard), ""))
    weights = rf"model{variant}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{variant}\.json"
    return [name for name in old if name not in new and re.fullmatch(f"{weights}|{_CODE_FILES}", name)]


def destination(folder: str | os.PathLike[str]) -> Path:
    """The absolute path at which the files that are written to `folder` end up."""
    path = Path(folder).absolute()
    while path.parent.name.startswith(UNFINISHED):
        path = path.parents[1]
    return path


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write to. Its files enter `folder` only if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder) as is_alone:
        if is_alone:  # so whatever is staged here, its process has died
            for staged in list(folder.glob(f"{UNFINISHED}*/{_COMPLETE}")):
                _install(staged, folder)
            for staged in list(folder.glob(f"{UNFINISHED}*/{_PARTIAL}")):
                shutil.rmtree(staged.parent)
        before = set(os.listdir(folder))
        work = folder / Path(tempfile.mkdtemp(prefix=UNFINISHED, dir=folder)).name  # mkdtemp makes the path absolute
        partial, complete, is_committed = work / _PARTIAL, work / _COMPLETE, False
        try:
            partial.mkdir()
            yield partial
            for file in partial.glob("*.safetensors"):
                with file.open("rb+") as weights:
                    os.fsync(weights.fileno())
            os.replace(partial, complete)
            _commit(complete, folder)
            is_committed = True
            _finish(complete, folder)
        except BaseException:
            is_committed |= (folder / _CONFIG).is_file() and work.name.encode() in (folder / _CONFIG).read_bytes()
            if complete.exists() and is_committed:
                _finish(complete, folder)
            elif complete.exists():
                os.replace(complete, partial)
                for name in set(os.listdir(partial)) - before:
                    with suppress(OSError):
                        (folder / name).unlink()
            shutil.rmtree(work, ignore_errors=True)
            raise


def recover(folder: Path) -> bool:
    """Finishes a killed save, unless the folder still holds the old model whole. Returns whether it did."""
    for staged in list(folder.glob(f"{UNFINISHED}*/{_COMPLETE}")):
        with _locked(folder), suppress(OSError):  # a read-only folder opens as it is
            if staged.exists() and _settings(folder) in (None, _settings(staged)):
                _install(staged, folder)
                return True
    return False


def _settings(folder: Path) -> dict[str, object] | None:
    config = folder / _CONFIG
    return json.loads(config.read_bytes()) | {WEIGHTS_FIELD: None} if config.exists() else None


def _install(staged: Path, folder: Path) -> None:
    """Both steps can be stopped anywhere and run again."""
    _commit(staged, folder)
    _finish(staged, folder)


def _commit(staged: Path, folder: Path) -> None:
    """Adds the files that can disturb no model there, and then the interim config. An adapter or a variant has none."""
    names, holds_model = os.listdir(staged), (folder / _CONFIG).exists()
    if _CONFIG in names and (_WEIGHTS in names or _INDEX in names):
        for name in set(names) - {_CONFIG, *os.listdir(folder)}:
            if not holds_model or re.fullmatch(_CODE_FILES, name):
                _place(staged / name, folder, staged)
        _place(_interim_config(staged, folder), folder, staged)


def _finish(staged: Path, folder: Path) -> None:
    names = os.listdir(staged)
    for name in names:  # without these, an adapter or a variant cannot open while its files are of two saves
        if name == _ADAPTER_CONFIG or name.startswith("model.safetensors.index."):
            (folder / name).unlink(missing_ok=True)
    for name in sorted(names, key=lambda x: (x in (_CONFIG, _ADAPTER_CONFIG), ".index." in x, ENTRY not in x)):
        if name == _CONFIG:
            for old in superseded(os.listdir(folder), names):
                (folder / old).unlink()
        _place(staged / name, folder, staged)
    os.replace(staged, staged.with_name(_PARTIAL))  # half deleted, it must not pass for a whole save
    shutil.rmtree(staged.parent)


def _place(file: Path, folder: Path, staged: Path) -> None:
    """Gives `folder` a link to the file, in one rename."""
    if file.is_dir():  # a tokenizer's further chat templates
        shutil.copytree(file, folder / file.name, dirs_exist_ok=True)
        return
    (link := staged.with_name("link")).unlink(missing_ok=True)
    link_or_copy(file, link)
    os.replace(link, folder / file.name)


def _interim_config(staged: Path, folder: Path) -> Path:
    """Writes, beside the staged files, their config as it must read in `folder` while the weights are still staged."""

    def write(name: str, content: object) -> Path:
        (draft := staged.with_name("draft")).write_text(json.dumps(content))
        return draft.replace(staged.with_name(name))

    weights, prefix = staged / _WEIGHTS, staged.relative_to(folder).as_posix()
    if not weights.exists():
        index = json.loads((staged / _INDEX).read_bytes())
        index["weight_map"] = {name: f"{prefix}/{shard}" for name, shard in index["weight_map"].items()}
        weights = write(_INDEX, index)
    return write(_CONFIG, {**(_settings(staged) or {}), WEIGHTS_FIELD: weights.relative_to(folder).as_posix()})


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copy(source, target)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Waits for other processes' saves. Gives False where the system cannot lock a folder."""
    with ExitStack() as stack:
        is_locked = False
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may hold the descriptor too
            is_locked = True
        yield is_locked
