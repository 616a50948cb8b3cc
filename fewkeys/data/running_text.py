"""Many documents as one long text, which is never put together."""

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
lazy from pyarrow.compute import utf8_length

from .columns import TEXT, Columns
from .files import read_dataset
lazy from .published import only_text

_BETWEEN = "\n\n"


class RunningText:
    """`data` is a source, texts or a dataset. Of a stream, only the first `enough` characters are read."""

    def __init__(self, data: Any, enough: int) -> None:
        texts = _texts(data, enough)
        in_memory = isinstance(texts, list)
        self.document = lru_cache(1)(lambda n: (texts[n] if in_memory else texts[n][TEXT]) + _BETWEEN)
        lengths = np.array(list(map(len, texts)), np.int64) if in_memory else text_lengths(texts)
        self.ends = np.cumsum(lengths + len(_BETWEEN))
        self.size = int(self.ends[-1]) - len(_BETWEEN) if len(texts) else 0

    def read(self, start: int, stop: int) -> str:
        parts, stop = [], min(stop, self.size)
        index = int(np.searchsorted(self.ends, start, side="right"))
        while start < stop:
            offset = start - (int(self.ends[index - 1]) if index else 0)
            parts.append(self.document(index)[offset : offset + stop - start])
            start, index = start + len(parts[-1]), index + 1
        return "".join(parts)


def is_from_datasets(data: object, *names: str) -> bool:
    """Told by name, so that plain texts need no `datasets`."""
    return any(cls.__name__ in names and cls.__module__.startswith("datasets.") for cls in type(data).__mro__)


def are_paths(data: object) -> bool:
    """The names from `glob.glob` are strings, and must not be taken for the texts themselves."""
    items = data if isinstance(data, list | tuple) else ()
    return bool(items) and all(isinstance(x, os.PathLike) or (isinstance(x, str) and os.path.exists(x)) for x in items)


def _texts(data: Any, enough: int) -> Any:
    """A list of texts, or a dataset whose one column holds them."""
    if isinstance(data, str | os.PathLike):
        return read_dataset([data])
    if are_paths(data):
        return read_dataset(data)
    dataset, column = (data.source, data.column_name) if is_from_datasets(data, "Column") else (data, None)
    if is_from_datasets(dataset, "Dataset"):
        return only_text(dataset, column, "The dataset")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise ValueError(
            f"data must be a path, a Hub dataset's name, texts or one split of a dataset, not a {type(data).__name__}."
        )
    texts, size, is_stream = [], 0, not hasattr(data, "__len__")
    for item in data:
        text = Columns().record_document(dict(item), "A row of the data") if isinstance(item, Mapping) else item
        if not isinstance(text, str | None):
            raise ValueError(f"data must hold texts, but holds a {type(text).__name__}.")
        if text and text.strip():
            texts.append(text)
            size += len(text)
        if is_stream and size >= enough:
            break
    return texts


def text_lengths(dataset: Any) -> np.ndarray:
    """In characters."""
    batches = dataset.with_format("arrow").iter(batch_size=10_000)
    return np.concatenate([np.zeros(0, np.int64), *(utf8_length(batch[TEXT]).to_numpy() for batch in batches)])
