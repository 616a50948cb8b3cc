"""Examples as rows of their own length. None is cut, since an answer without its question teaches nothing true."""

import json
import zlib
from collections import Counter
from typing import Any

import numpy as np
import pyarrow
import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .answers import Labelled, Labeller
from .examples import Example
from .packing import IGNORED
from .published import dataset_documents
from .running_text import text_lengths
from .storage import batched, temporary_dataset

_SCHEMA = pyarrow.schema({name: pyarrow.list_(pyarrow.int32()) for name in ("input_ids", "labels")})
_CHARACTERS_PER_TOKEN = 128  # more than any text has. Past it, an example is too long without being tokenised.


class ExampleRows(torch.utils.data.Dataset):
    """`texts` is what `ExampleColumns` made. Examples over `limit` tokens or lacking a side raise, unless `skips`."""

    def __init__(self, texts: Dataset, tokenizer: PreTrainedTokenizerBase, limit: int, skips: bool) -> None:
        self.labeller, self.limit, self.skips = Labeller(tokenizer), limit, skips
        self.skipped: Counter[str] = Counter()
        self.firsts = [0]  # each example's first row, and then the total
        self.n_tokens = self.n_targets = self.longest = self.checksum = self.highest_token = 0
        batches = batched(dataset_documents(texts), "Tokenising", int(text_lengths(texts).sum()))
        self.rows = temporary_dataset(map(self._tokenised, batches), _SCHEMA).with_format("arrow")

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        table = self.rows[int(row)]
        tokens, labels = (torch.tensor(table[name][0].values.to_numpy(), dtype=torch.int64) for name in _SCHEMA.names)
        layout = {"position_ids": torch.arange(len(tokens)), "attention_mask": torch.ones_like(tokens)}
        return {"input_ids": tokens, "labels": labels, **layout}

    @property
    def n_examples(self) -> int:
        return len(self.firsts) - 1

    @property
    def mean_length(self) -> int:
        return self.n_tokens // len(self)

    def rows_of(self, examples: Any) -> list[int]:
        return [row for n in examples for row in range(self.firsts[n], self.firsts[n + 1])]

    def _tokenised(self, lines: list[str]) -> dict[str, list[Any]]:
        rows = []
        for line in lines:
            if sequences := self._sequences(example := Example(*json.loads(line)), len(line)):
                rows += [np.array(sequence, np.int32) for sequence in sequences]  # (2, T): tokens and labels
                self.firsts.append(self.firsts[-1] + len(sequences))
                self.checksum = zlib.crc32(json.dumps(example[:-1]).encode(), self.checksum)
        for tokens, labels in rows:
            targets = labels[labels != IGNORED]
            self.n_tokens += len(tokens)
            self.n_targets += len(targets)
            self.longest = max(self.longest, len(tokens))
            self.highest_token = max(self.highest_token, int(tokens.max()))
            # Not of all tokens: some templates write today's date, and a run may be resumed tomorrow.
            self.checksum = zlib.crc32(targets, self.checksum)
        return {name: [row[n] for row in rows] for n, name in enumerate(_SCHEMA.names)}

    def _sequences(self, example: Example, n_characters: int) -> list[Labelled]:
        size = f"{n_characters:,} characters"
        if n_characters <= _CHARACTERS_PER_TOKEN * max(self.limit, 1024):
            sequences = [x for x in self.labeller(example) if any(label != IGNORED for label in x.labels)]
            if not sequences:
                return self._skip("without an answer", f"{example.place} has no answer to learn. Give it one")
            if not example.has_question:
                return self._skip("without a question", f"{example.place} has an answer to nothing. Give it a prompt")
            if (n_tokens := max(len(x.tokens) for x in sequences)) <= self.limit:
                return sequences
            size = f"{n_tokens:,} tokens"
        return self._skip(
            f"longer than {self.limit:,} tokens",
            f"{example.place} has {size}, and --length or the model allows {self.limit:,} tokens. Shorten it",
        )

    def _skip(self, kind: str, message: str) -> list[Labelled]:
        if not self.skips:
            raise ValueError(f"The example in {message}, or add --skip-bad-examples.")
        self.skipped[kind] += 1
        return []
