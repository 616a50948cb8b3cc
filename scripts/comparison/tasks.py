"""Books and recall. Each gives rows of tokens, with the target that the model should predict at each position."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import ByteLevelBPETokenizer

from .plan import BOOKS, Plan

IGNORED = -100
BLANK, QUESTION = 0, 1


class Rows(NamedTuple):
    tokens: np.ndarray  # (rows, length, n): a position's input is the sum of its n tokens' embeddings
    targets: np.ndarray  # (rows, length)


class Books:
    """Next-token prediction, under a byte-level BPE learned from the training text."""

    name = BOOKS

    def __init__(self, plan: Plan, train: Path, held_out: Path) -> None:
        self.plan, self.vocabulary = plan, plan.book_vocabulary
        lines = {folder: _lines(folder) for folder in (train, held_out)}
        self.checksum = zlib.crc32(repr(list(lines.values())).encode())
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(lines[train], self.vocabulary, show_progress=False)
        tokens = {}
        for folder, text in lines.items():
            tokens[folder] = np.array([n for line in tokenizer.encode_batch(text) for n in line.ids], np.int32)
            if len(tokens[folder]) <= plan.length:
                raise ValueError(f"{folder} needs more than {plan.length} tokens of text in *.txt files.")
        self.train_tokens, self.held_out_tokens = tokens[train], tokens[held_out]

    def training(self, count: int, rng: np.random.Generator) -> Rows:
        return self._rows(self.train_tokens, rng.integers(len(self.train_tokens) - self.plan.length, size=count))

    def held_out(self) -> Rows:
        starts = np.arange(0, len(self.held_out_tokens) - self.plan.length, self.plan.length)
        return self._rows(self.held_out_tokens, starts[:: -(-len(starts) // self.plan.held_out_rows)])

    def _rows(self, tokens: np.ndarray, starts: np.ndarray) -> Rows:
        runs = tokens[starts[:, None] + np.arange(self.plan.length + 1)]
        return Rows(runs[:, :-1, None], runs[:, 1:])


def _lines(folder: Path) -> list[str]:
    return [line for file in sorted(folder.glob("*.txt")) for line in file.read_text("utf-8").splitlines(keepends=True)]


class Recall:
    """Multi-query associative recall (after Arora et al., arXiv 2312.04927), with a key and its value in one position.

    A row scatters one fact per key among blanks, leaves a gap that no stack of windows spans, then asks for keys.
    Values are drawn afresh for each row, and answers are never fed back.
    """

    def __init__(self, name: str, plan: Plan) -> None:
        self.name, self.plan = name, plan
        self.first_key = QUESTION + 1
        self.first_value = self.first_key + plan.facts
        self.first_fact = self.first_value + plan.values
        self.vocabulary = self.first_fact + plan.facts * plan.values * plan.fact_tokens
        self.n_questions = plan.length // 4
        # Not in the first block either, which nsa always reads.
        self.places = np.arange(plan.block, plan.length - self.n_questions - plan.reach)

    def training(self, count: int, rng: np.random.Generator) -> Rows:
        """Early rows repeat each fact, less and less often. Among blanks alone, attention is slow to find them."""
        progress = np.minimum(np.arange(1, count + 1) / max(self.plan.eased_share * count, 1), 1)
        return self._rows((len(self.places) / self.plan.facts) ** (1 - progress), rng)

    def held_out(self) -> Rows:
        return self._rows(np.ones(self.plan.held_out_rows), np.random.default_rng(2**32))  # no run has this seed

    def _rows(self, repeats: np.ndarray, rng: np.random.Generator) -> Rows:
        plan, count, questions = self.plan, len(repeats), slice(-self.n_questions, None)
        rows, turns = np.arange(count)[:, None], np.arange(len(self.places))
        places, keys = rng.permuted(np.tile(self.places, (count, 1)), axis=1), turns % plan.facts
        values = self.first_value + rng.integers(plan.values, size=(count, plan.facts))
        stated = turns < repeats[:, None] * plan.facts
        asked = rng.integers(plan.facts, size=(count, self.n_questions))
        tokens = np.full((count, plan.length, 2), BLANK, np.int32)
        tokens[rows, places, 0] = np.where(stated, self.first_key + keys, BLANK)
        tokens[rows, places, 1] = np.where(stated, values[:, keys], BLANK)
        tokens[:, questions, 0], tokens[:, questions, 1] = self.first_key + asked, QUESTION
        targets = np.full((count, plan.length), IGNORED, np.int32)
        targets[:, questions] = values[rows, asked]
        if plan.fact_tokens:
            key, value = tokens[..., :1], tokens[..., 1:]
            fact = self.first_fact + (key - self.first_key) * plan.values + value - self.first_value
            tokens = np.where(value >= self.first_value, fact, key)
        return Rows(tokens, targets)


Task = Books | Recall
