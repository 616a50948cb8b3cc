"""How a conversion with data turned out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.facts import AnsweredProbe
from ..utils.losses import is_likeliest_at, perplexity, token_losses
from ..utils.progress import progress

_KEPT = 0.9  # of the source's right answers
_FEWEST_RIGHT = 10  # for the source, to judge by


class Retrieval(NamedTuple):
    """Of the codes that were planted in the held-out passages, how many each model gives exactly."""

    asked: int
    source: int
    after: int

    @property
    def is_lost(self) -> bool:
        return self.source >= _FEWEST_RIGHT and self.after < _KEPT * self.source

    def __str__(self) -> str:
        if not self.asked:
            return "The passages are too short to test retrieval."
        counts = f"Right answers, of {self.asked} planted codes: source {self.source}, after {self.after}."
        if self.source < _FEWEST_RIGHT:
            return f"{counts} The source has too few to judge retrieval by."
        return f"{counts} The converted model has lost retrieval." if self.is_lost else counts


@dataclass(frozen=True)
class ConversionReport:
    """Perplexities and retrieval on passages that were not fitted on."""

    source: float
    before: float
    after: float
    n_passages: int
    length: int
    retrieval: Retrieval
    note: str = ""
    kinds: Mapping[str, ConversionReport] = field(default_factory=dict)  # if there were several

    def __str__(self) -> str:
        whole = (
            f"Held-out perplexity on {self.n_passages} x {self.length:,} tokens: source {self.source:,.2f}, "
            f"before fitting {self.before:,.2f}, after {self.after:,.2f} ({self.after / self.source - 1:+.1%}). "
            f"{self.retrieval} {self.note}"
        )
        return "\n".join([whole.rstrip(), *(f"  {name}: {report}" for name, report in self.kinds.items())])


class PoorFitError(ValueError):
    """The fit ended far from the source. `model` keeps the work, for further training."""

    def __init__(self, model: PreTrainedModel) -> None:
        report = " ".join(str(model.conversion_report).split())
        super().__init__(
            f"The converted model is far worse than its source. {report} "
            "Give more data or steps, or ask for a smaller saving or a larger budget."
        )
        self.model = model


class HeldOut(NamedTuple):
    """Of one kind of text."""

    passages: Tensor
    probes: list[AnsweredProbe]


class Scores(NamedTuple):
    """Of one model on one kind of text."""

    losses: Tensor  # of its tokens
    n_right: int


def score(model: PreTrainedModel, held_out: Mapping[str, HeldOut], with_answers: bool = True) -> dict[str, Scores]:
    scores = {}
    for kind, (passages, probes) in held_out.items():
        losses = [token_losses(model, passage) for passage in progress(passages, "Held-out perplexity", leave=False)]
        asked = progress(probes, "Held-out retrieval", leave=False) if with_answers else []
        scores[kind] = Scores(torch.cat(losses), sum(n_right_answers(model, probe) for probe in asked))
    return scores


def n_right_answers(model: PreTrainedModel, probe: AnsweredProbe) -> int:
    is_right = is_likeliest_at(model, probe.tokens, torch.cat(probe.answers))
    return sum(bool(answer.all()) for answer in is_right.split(list(map(len, probe.answers))))


def make_report(held_out: Mapping[str, HeldOut], models: list[dict[str, Scores]], note: str) -> ConversionReport:
    """`models` has the scores of the source, and those before and after fitting."""

    def over(kinds: list[str], note: str = "") -> ConversionReport:
        source, before, after = (perplexity(torch.cat([x[kind].losses for kind in kinds])) for x in models)
        n_right = [sum(x[kind].n_right for kind in kinds) for x in models]
        asked = sum(len(probe.answers) for kind in kinds for probe in held_out[kind].probes)
        n_passages, length = torch.cat([held_out[kind].passages for kind in kinds]).shape
        each = {kind: over([kind]) for kind in kinds} if len(kinds) > 1 else {}
        retrieval = Retrieval(asked, n_right[0], n_right[2])
        return ConversionReport(source, before, after, n_passages, length, retrieval, note, each)

    return over(list(held_out), note)
