"""How a conversion with data turned out."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..utils.losses import perplexity, token_losses
from ..utils.progress import progress


@dataclass(frozen=True)
class ConversionReport:
    """Perplexities on passages that were not fitted on."""

    source: float
    before: float
    after: float
    n_passages: int
    length: int
    note: str = ""

    def __str__(self) -> str:
        return (
            f"Held-out perplexity on {self.n_passages} x {self.length:,} tokens: source {self.source:,.2f}, "
            f"before fitting {self.before:,.2f}, after {self.after:,.2f} ({self.after / self.source - 1:+.1%}). "
            f"{self.note}"
        ).rstrip()


class PoorFitError(ValueError):
    """The fit ended far from the source. `model` keeps the work, for further training."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(
            f"The converted model is far worse than its source. {model.conversion_report} "
            "Give more data or steps, or ask for a smaller saving or a larger budget."
        )
        self.model = model


def held_out_perplexity(model: PreTrainedModel, passages: Tensor) -> float:
    losses = [token_losses(model, passage) for passage in progress(passages, "Held-out perplexity", leave=False)]
    return perplexity(torch.cat(losses))
