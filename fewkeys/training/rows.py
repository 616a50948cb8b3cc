"""The rows to train on, and those held out."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from torch.utils.data import Subset
from transformers import PreTrainedTokenizerBase

from ..data.columns import Columns
from ..data.files import read_dataset
from ..data.packing import PackedRows
from ..data.passages import spread
from ..data.published import only_text

_HELD_OUT_SHARE, _HELD_OUT_ROWS = 50, 64  # one row in fifty, and at most this many
_DECODED_ROWS = 16  # consecutive ones, so that most passages are running text


def as_dataset(data: Any, columns: Columns, split: str | None) -> Dataset:
    """`data` is a dataset, a source for `read_texts`, or a list of sources."""
    if isinstance(data, str | os.PathLike | list | tuple):
        return read_dataset(data, columns, split)  # type: ignore[arg-type]
    if not isinstance(data, Dataset):
        raise ValueError(f"data must be paths, a Hub dataset's name or a Dataset, not a {type(data).__name__}.")
    if split:
        raise ValueError(
            "A Dataset is one split already. Leave out split and eval_split, and pass the part that you want."
        )
    if not len(data := only_text(data, columns, "The dataset")):
        raise ValueError(f"There is no text in the dataset's column {columns.names[0]!r}.")
    return data


def check_apart(data: Sequence[Any], eval_data: Sequence[Any], split: str | None, eval_split: str | None) -> None:
    """A folder brings every file below it, so evaluation data is easily trained on by mistake."""
    shorter, longer = sorted([split or "train", eval_split or "train"], key=len)
    same_split = shorter in (longer, longer.partition("[")[0])  # "train" holds "train[:1%]"

    def paths(sources: Sequence[Any]) -> set[Path]:
        named = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
        if not same_split:  # a Hub dataset or a saved DatasetDict may then be on both sides
            named = [path for path in named if os.path.exists(path) and not os.path.exists(path / "dataset_dict.json")]
        return {path.resolve() if os.path.exists(path) else path for path in named}

    trained, held_out = paths(data), paths(eval_data)
    for inner, outer in (held_out, trained), (trained, held_out):
        if shared := [path for path in inner if not outer.isdisjoint([path, *path.parents])]:
            raise ValueError(
                f"{min(shared)} is in both --data and --eval-data. Hold out other files, or another split."
            )


def split_rows(
    texts: Dataset,
    eval_texts: Dataset | None,
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    held_out: int | None,
    packs: bool,
) -> tuple[Any, Any, dict[str, Any]]:
    """Training rows, held-out rows or None, and what tells these rows from others."""
    rows = PackedRows(texts, tokenizer, length, packs)
    n_full, record = (
        rows.n_tokens // length if packs else len(rows),
        {"data": [rows.n_tokens, rows.checksum], "length": length},
    )
    n_taken = held_out if held_out is not None else min(_HELD_OUT_ROWS, max(1, n_full // _HELD_OUT_SHARE))
    n_taken = n_taken if eval_texts is None else 0
    if n_full <= n_taken:
        raise ValueError(
            f"The data has {rows.n_tokens:,} tokens, but {(n_taken + 1) * length:,} are needed: one row of {length:,} "
            f"to train on, and {n_taken:,} held out. Give more text, or a shorter --length."
        )
    taken = spread(n_taken, n_full)
    evaluation = Subset(rows, taken) if taken else None
    if eval_texts is not None:
        if len(own := PackedRows(eval_texts, tokenizer, length, packs)) < 1:
            raise ValueError("The evaluation data has too few tokens to predict one.")
        evaluation = Subset(own, spread(min(held_out or len(own), len(own)), len(own)))
    return Subset(rows, np.delete(np.arange(len(rows)), taken)), evaluation, record | {"held-out rows": n_taken}  # type: ignore[arg-type]


def decoded(rows: Subset, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """The text of these rows alone. It comes in shuffled stretches, since a fit reads only as much as it needs."""
    for first in np.random.default_rng(0).permutation(range(0, len(rows), _DECODED_ROWS)):
        stretch = (rows[n] for n in range(first, min(first + _DECODED_ROWS, len(rows))))
        tokens = [token for row in stretch for token in row["input_ids"][row["attention_mask"].bool()].tolist()]
        for _, document in itertools.groupby(tokens, lambda token: token == tokenizer.eos_token_id):
            yield tokenizer.decode(list(document), skip_special_tokens=True, clean_up_tokenization_spaces=False)
