"""A corpus as rows of one length, in which documents follow each other."""

import itertools
import zlib
from typing import Any

import numpy as np
import pyarrow
import torch
from datasets import Dataset
from pyarrow import compute
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .published import dataset_documents
from .running_text import text_lengths
from .storage import batched, temporary_dataset
from .tokens import encode, opening, pieces

# A row is a piece of a document, and whether it is the first.
_SCHEMA = pyarrow.schema({"tokens": pyarrow.list_(pyarrow.int32()), "opens": pyarrow.bool_()})
_PIECES_AT_ONCE = 32
IGNORED = -100  # the label that torch's cross-entropy skips


class PackedRows(torch.utils.data.Dataset):
    """Every token once, read from a temporary file. A document that doesn't fit goes on in the next row.

    Without `packs`, each document starts a row, for a model that cannot keep two in one row apart.
    """

    def __init__(self, texts: Dataset, tokenizer: PreTrainedTokenizerBase, length: int, packs: bool = True) -> None:
        self.pieces, self.length = _tokenised(texts, tokenizer).with_format("arrow"), length
        sizes, opens, self.checksum = [np.zeros(1, np.int64)], [np.zeros(0, bool)], 0
        self.highest_token = 0
        for batch in self.pieces.iter(batch_size=1000):
            sizes.append(compute.list_value_length(batch["tokens"]).to_numpy())
            opens.append(batch["opens"].to_numpy())
            tokens = compute.list_flatten(batch["tokens"]).to_numpy()
            self.checksum, self.highest_token = (
                zlib.crc32(tokens, self.checksum),
                tokens.max(initial=self.highest_token),
            )
        self.starts = np.cumsum(np.concatenate(sizes))  # of each piece, and then the total
        self.n_tokens = int(self.starts[-1])
        edges = np.append([0] if packs else self.starts[:-1][np.concatenate(opens)], self.n_tokens)
        # A last row of one token would have nothing to predict.
        self.row_starts = np.concatenate([np.arange(a, b - 1, length) for a, b in itertools.pairwise(edges)])
        self.row_stops = np.minimum(self.row_starts + length, edges[np.searchsorted(edges, self.row_starts, "right")])

    def __len__(self) -> int:
        return len(self.row_starts)

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        if not 0 <= row < len(self):
            raise IndexError(row)
        start, stop = int(self.row_starts[row]), int(self.row_stops[row])
        first, last = int(np.searchsorted(self.starts, start, "right")) - 1, int(np.searchsorted(self.starts, stop))
        batch, places = self.pieces[first:last], self.starts[first:last] - start
        tokens = compute.list_flatten(batch["tokens"]).slice(-places[0], stop - start).to_numpy()
        # Padding is a document of its own, so that a model which is given no mask also keeps it apart.
        index, opens = np.arange(self.length), np.zeros(self.length + 1, bool)
        opens[[0, *places[batch["opens"].to_numpy()].clip(min=0), len(tokens)]] = True
        positions = index - np.maximum.accumulate(np.where(opens[:-1], index, 0))
        live, input_ids = index < len(tokens), np.pad(tokens, (0, self.length - len(tokens)))
        # Trainer divides by its count of labels, so those that nothing predicts are struck out here.
        labels = np.where(live & (positions > 0), input_ids, IGNORED)
        row_of = {"input_ids": input_ids, "position_ids": positions, "attention_mask": live, "labels": labels}
        return {name: torch.tensor(values, dtype=torch.int64) for name, values in row_of.items()}


def _tokenised(texts: Dataset, tokenizer: PreTrainedTokenizerBase) -> Dataset:
    start, end = opening(tokenizer), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def tokenise(documents: list[str]) -> dict[str, list[Any]]:
        split = [list(pieces(document)) for document in documents]
        flat = [(piece, n == 0, n == len(parts) - 1) for parts in split for n, piece in enumerate(parts)]
        tokens = []
        for n in range(0, len(flat), _PIECES_AT_ONCE):
            group = flat[n : n + _PIECES_AT_ONCE]
            for ids, (_, opens, closes) in zip(encode(tokenizer, [x[0] for x in group]), group, strict=True):
                tokens.append(np.array(start * opens + ids + end * closes, np.int32))
        return {"tokens": tokens, "opens": [opens for _, opens, _ in flat]}

    batches = batched(dataset_documents(texts), "Tokenising", int(text_lengths(texts).sum()))
    return temporary_dataset(map(tokenise, batches), _SCHEMA)
