"""Datasets that live on disk, in files that no other user can open and that end with the process."""

import mmap
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress

import datasets
import pyarrow

from ..utils.progress import progress
from .columns import TEXT

_BATCH_CHARACTERS, _BATCH_ROWS = 2**21, 1000


def temporary_dataset(batches: Iterable[dict[str, list]], schema: pyarrow.Schema) -> datasets.Dataset:
    """Memory-mapped from a file without a name, whose space the system frees even if the process is killed."""
    cache = datasets.config.HF_DATASETS_CACHE  # meant for large files, while /tmp is often held in memory
    with suppress(OSError):
        os.makedirs(cache, exist_ok=True)
    folder = cache if os.access(cache, os.W_OK) else tempfile.gettempdir()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            with pyarrow.ipc.new_stream(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(pyarrow.record_batch(batch, schema))
            file.flush()
            contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        advice = "Make room, or set HF_DATASETS_CACHE to another folder"
        raise OSError(error.errno, f"Cannot write the data to {folder} ({error.strerror}). {advice}.") from error
    table = pyarrow.ipc.open_stream(pyarrow.py_buffer(contents)).read_all()
    return datasets.Dataset(table, fingerprint=uuid.uuid4().hex)  # or it would hash the whole table


def text_dataset(documents: Iterable[str]) -> datasets.Dataset:
    """The documents that are not blank, in one column called "text"."""
    batches = ({TEXT: batch} for batch in batched(filter(str.strip, documents), "Reading"))
    return temporary_dataset(batches, pyarrow.schema({TEXT: pyarrow.large_string()}))


def batched(texts: Iterable[str], description: str, n_characters: int | None = None) -> Iterator[list[str]]:
    """Lists of a bounded size, with a progress bar that counts characters."""
    batch, size = [], 0
    with progress(None, description, total=n_characters, unit="", unit_scale=True) as bar:
        for text in texts:
            batch.append(text)
            size += len(text)
            if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
                yield batch
                bar.update(size)
                batch, size = [], 0
        if batch:
            yield batch
            bar.update(size)
