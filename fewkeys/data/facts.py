"""Plants the tasks' sentences in passages of the user's text, and turns their questions into tokens."""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .passages import passages
from .tasks import LEAD_IN, TASKS, Item

DEEPEST = 0.75  # facts stay out of a passage's last quarter, which a window would reach
FREE_TOKENS = 32  # at least these are left after a passage, for a question and its answer


class Question(NamedTuple):
    task: str
    depth: float  # where its first sentence stands, as a share of the length
    prompt: Tensor  # follows the passage
    answer: Tensor
    scored: Tensor  # marks the answer's tokens that the model has to find; the others connect them


class Probe(NamedTuple):
    tokens: Tensor  # (T,): the passage with its planted sentences
    text: Tensor  # the places of the passage's own tokens, but for the first
    questions: list[Question]


class AnsweredProbe(NamedTuple):
    tokens: Tensor  # (T,): a probe, and then each question with its right answer
    answers: list[Tensor]  # the places of each answer's tokens


class _Planted(NamedTuple):
    sentences: list[tuple[float, list[int]]]  # each with its place, from 0 to 1
    question: Question


def make_probes(
    data: Any,
    tokenizer: PreTrainedTokenizerBase,
    lengths: Sequence[int],
    counts: Mapping[str, int],
    n_passages: int = 1,
    seed: int = 0,
) -> dict[int, list[Probe]]:
    """By length, with `counts[task]` questions shared out over `n_passages`, or over as many more as they need.

    Shorter probes start like the longest, and hold the same facts. A short text serves several times.
    """
    shortest, n_questions = min(lengths), sum(counts.values())
    fewest = max(min(n_passages, n_questions), *(-(-count // TASKS[task].most) for task, count in counts.items()))
    asked = [task for task, count in counts.items() for _ in range(count)]
    for n in range(fewest, n_questions + 1):
        rng = random.Random(seed)
        shares = [_draw(asked[first::n], tokenizer, rng) for first in range(n)]
        if all(_room(shortest, share, tokenizer) >= shortest // 3 for share in shares):
            texts = passages(data, tokenizer, max(lengths), n)
            pairs = list(zip(itertools.cycle(texts), shares))
            return {length: [_plant(text[:length], share, tokenizer) for text, share in pairs] for length in lengths}
    raise ValueError(f"Passages of {shortest} tokens have no room for a question's facts. Choose a greater length.")


def answered_probes(texts: Tensor, tokenizer: PreTrainedTokenizerBase, count: int) -> list[AnsweredProbe]:
    """Passages (n, T) with about `count` codes in all, for one forward each. Short ones take fewer, or are left out."""
    rng, length, probes = random.Random(0), texts.shape[1], []
    end = torch.tensor(_encode(".\n", tokenizer), dtype=torch.long)

    def asked(planted: list[_Planted]) -> list[Tensor]:
        return [part for x in planted for part in (x.question.prompt, x.question.answer, end)]

    for text in texts:
        planted = _draw(["codes"] * -(-count // len(texts)), tokenizer, rng)
        while planted and _room(length - sum(map(len, asked(planted))), planted, tokenizer) < length // 2:
            planted.pop()
        if planted:
            questions = asked(planted)
            parts = [_plant(text[: length - sum(map(len, questions))], planted, tokenizer).tokens, *questions]
            places = torch.arange(sum(map(len, parts))).split(list(map(len, parts)))
            probes.append(AnsweredProbe(torch.cat(parts), list(places[2::3])))
    return probes


def _encode(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer(text, add_special_tokens=False).input_ids


def _draw(asked: list[str], tokenizer: PreTrainedTokenizerBase, rng: random.Random) -> list[_Planted]:
    """A task's sentences take one stretch each, so that a passage covers all depths. An item's lie far apart."""
    planted = []
    for name, task in TASKS.items():
        items = task.draw(asked.count(name), rng)
        stretches = [rng.sample(range(len(items)), len(items)) for _ in items[0].sentences] if items else []
        for n, item in enumerate(items):
            places = [(k + (own[n] + rng.random()) / len(items)) / len(stretches) for k, own in enumerate(stretches)]
            sentences = [_encode(f"\n{sentence}.\n", tokenizer) for sentence in item.sentences]
            planted.append(_Planted(list(zip(places, sentences, strict=True)), _question(name, item, tokenizer)))
    return planted


def _question(task: str, item: Item, tokenizer: PreTrainedTokenizerBase) -> Question:
    # Encoded from the lead-in on, since a tokenizer may treat the start of a text differently.
    texts = [_encode(text, tokenizer) for text in itertools.accumulate([LEAD_IN, *item.parts])]
    first, *ends = map(len, texts)
    scored = [n % 2 == 0 for n, (start, end) in enumerate(itertools.pairwise(ends)) for _ in range(start, end)]
    tokens = torch.tensor(texts[-1])
    return Question(task, 0.0, tokens[first : ends[0]], tokens[ends[0] :], torch.tensor(scored))


def _room(length: int, planted: list[_Planted], tokenizer: PreTrainedTokenizerBase) -> int:
    """The tokens that are left for the passage's own text."""
    free = max(FREE_TOKENS, *(len(x.question.prompt) + len(x.question.answer) for x in planted))
    sentences = sum(len(tokens) for x in planted for _, tokens in x.sentences)
    return length - free - sentences - len(_encode(LEAD_IN, tokenizer))


def _plant(passage: Tensor, planted: list[_Planted], tokenizer: PreTrainedTokenizerBase) -> Probe:
    """With any one question and its answer, the probe is no longer than the passage, which loses its end."""
    room = _room(len(passage), planted, tokenizer)
    sentences = sorted((place, n, tokens) for n, x in enumerate(planted) for place, tokens in x.sentences)
    pieces = passage[:room].tensor_split([1 + int(place * DEEPEST * room) for place, _, _ in sentences])
    tokens: list[int] = []
    text: list[int] = []
    depths: dict[int, float] = {}
    for piece, (_, n, sentence) in zip(pieces, [*sentences, (1, -1, _encode(LEAD_IN, tokenizer))], strict=True):
        text += range(len(tokens), len(tokens) + len(piece))
        tokens += piece.tolist()
        depths.setdefault(n, len(tokens) / len(passage))
        tokens += sentence
    questions = [x.question._replace(depth=depths[n]) for n, x in enumerate(planted)]
    return Probe(torch.tensor(tokens), torch.tensor(text[1:]), questions)
