"""The rows to train on, and those held out."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset
from transformers import PreTrainedTokenizerBase

from ..data.columns import Columns, WrongColumns
from ..data.examples import CHAT_COLUMNS, ExampleColumns
from ..data.files import read_dataset
from ..data.packing import IGNORED, PackedRows
from ..data.passages import spread
from ..data.published import only_text
from ..utils.adapters import require

_HELD_OUT_SHARE, _HELD_OUT_ROWS = 50, 64  # one row in fifty, and at most this many
_OTHER_KINDS = (
    "For the loss on answers alone, all of the data has a column messages, or prompt and completion, or those that "
    "--prompt-column and --completion-column name."
)
_NOT_TEMPLATED = (
    "Each completion follows its prompt directly, without the chat template that `fewkeys ask` applies. If they are "
    "questions and answers, add --chat (chat=True in Python)."
)
_DECODED_ROWS = 16  # consecutive ones, so that most passages are running text


@dataclasses.dataclass
class Collator:
    """Trainer saves a collator's tokenizer in its checkpoints. A `processing_class` would also edit the config."""

    tokenizer: PreTrainedTokenizerBase
    flattens: bool = False  # a batch is then one row of examples, without padding

    def __call__(self, rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        if self.flattens:
            return {name: torch.cat(column)[None] for name, column in columns.items()}
        if len(set(map(len, columns["input_ids"]))) > 1:
            columns.pop("position_ids", None)  # padded with zeros, they would make a document of each pad
        return {name: pad_sequence(x, True, IGNORED if name == "labels" else 0) for name, x in columns.items()}

    def n_rows(self, batch: dict[str, Tensor]) -> int:
        return int((batch["position_ids"] == 0).sum()) if self.flattens else len(batch["labels"])


def read_data(
    data: Any,
    split: str | None = None,
    column: str | Sequence[str] | None = None,
    prompt: str | Sequence[str] | None = None,
    completion: str | None = None,
    chat: bool = False,
) -> tuple[Dataset, Columns]:
    """Text or, if the data has no column of it, examples. The columns that come with them tell which."""
    text = Columns(column)
    if column and (prompt or completion):
        raise ValueError("--column names text or conversations, and --prompt-column a prompt. Give one kind.")
    examples = ExampleColumns(text.names[0] if column else None, prompt, completion, chat)
    if examples.is_named or len(text.names) > 1:
        columns = examples if examples.is_named else text
        return as_dataset(data, columns, split), columns
    first, second = (examples, text) if chat or text.names[0].strip().lower() in CHAT_COLUMNS else (text, examples)
    try:
        return as_dataset(data, first, split), first
    except WrongColumns as error:
        if examples.is_found:
            raise
        try:
            return as_dataset(data, second, split), second
        except WrongColumns:
            if examples.is_found:
                raise
            raise ValueError(f"{error} {_OTHER_KINDS}") from None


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
    n_taken = _n_held_out(n_full, held_out, eval_texts)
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


def split_examples(
    texts: Dataset,
    eval_texts: Dataset | None,
    tokenizer: PreTrainedTokenizerBase,
    limit: int,
    held_out: int | None,
    skips: bool,
) -> tuple[Any, Any, dict[str, Any]]:
    """The same for examples. One that takes several rows is held out whole, as they repeat its answers."""
    require("trl", "Training on conversations or completions")
    from ..data.example_rows import ExampleRows

    def tokenised(part: Dataset) -> ExampleRows:
        found = ExampleRows(part, tokenizer, limit, skips)
        skipped = ", ".join(f"{n:,} {kind}" for kind, n in found.skipped.items())
        if not len(found):
            raise ValueError(f"No example is left: {skipped}.")
        if skipped:
            print(f"Of {len(part):,} examples, left out {skipped}.", file=sys.stderr)
        return found

    rows = tokenised(texts)
    if rows.labeller.has_plain and tokenizer.chat_template:
        print(_NOT_TEMPLATED, file=sys.stderr)
    if (n_taken := _n_held_out(rows.n_examples, held_out, eval_texts)) >= rows.n_examples:
        raise ValueError(
            f"Holding out {n_taken:,} of {rows.n_examples:,} examples leaves none to train on. Give more, or a smaller "
            "--held-out."
        )
    taken = rows.rows_of(spread(n_taken, rows.n_examples))
    evaluation = Subset(rows, taken) if taken else None
    if eval_texts is not None:
        n = (own := tokenised(eval_texts)).n_examples
        evaluation = Subset(own, own.rows_of(spread(min(held_out or n, n), n)))
    record = {"data": [len(rows), rows.checksum], "held-out rows": n_taken}
    return Subset(rows, np.delete(np.arange(len(rows)), taken)), evaluation, record  # type: ignore[arg-type]


def describe_examples(rows: Any) -> str:
    """Of those that `split_examples` gave to train on."""
    share = rows.dataset.n_targets / rows.dataset.n_tokens
    return (
        f"{len(rows):,} examples of {rows.dataset.mean_length:,} tokens on average, with the loss on the answers "
        f"({100 * share:.3g}% of the tokens)"
    )


def _n_held_out(n_rows: int, held_out: int | None, eval_texts: Dataset | None) -> int:
    if eval_texts is not None:
        return 0
    return held_out if held_out is not None else min(_HELD_OUT_ROWS, max(1, n_rows // _HELD_OUT_SHARE))


def decoded(rows: Subset, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """The text of these rows alone. It comes in shuffled stretches, since a fit reads only as much as it needs."""
    for first in np.random.default_rng(0).permutation(range(0, len(rows), _DECODED_ROWS)):
        stretch = (rows[n] for n in range(first, min(first + _DECODED_ROWS, len(rows))))
        tokens = [token for row in stretch for token in row["input_ids"][row["attention_mask"].bool()].tolist()]
        for _, document in itertools.groupby(tokens, lambda token: token == tokenizer.eos_token_id):
            yield tokenizer.decode(list(document), skip_special_tokens=True, clean_up_tokenization_spaces=False)
