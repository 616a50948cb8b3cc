"""What a mechanism is given to fit itself to data, and what it provides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from .samples import Sample, make_samples


@dataclass
class Job:
    teacher: PreTrainedModel  # the source, as a "dense" model
    build: Callable[..., PreTrainedModel]  # a new conversion, given fields beyond the user's, and `copy_weights`
    passages: Tensor  # (n, length), without the held-out ones
    steps: int
    n_sharing: int  # growing_memory's KV-sharing layers to choose; 0 where the user gave the sets
    notes: list[str] = field(default_factory=list)  # sentences that the recipe adds to the report

    @property
    def vocab_size(self) -> int:
        return self.teacher.config.get_text_config().vocab_size

    def samples(self, passages: Tensor) -> list[Sample]:
        return make_samples(passages, self.vocab_size, self.teacher.config.max_position_embeddings, self.teacher.device)


class Recipe(NamedTuple):
    """How `convert` fits one mechanism to data."""

    length: Callable[[Any], int]  # the default, before it is cut to max_position_embeddings
    steps: int  # the default
    n_passages: Callable[[int, int], int]  # to fit on, given their length and the steps
    start: Callable[[Job], PreTrainedModel]  # the model whose perplexity is reported as "before"
    improve: Callable[[PreTrainedModel, Job], PreTrainedModel]  # may change it, or build another
    check: Callable[[Any, int], None] = lambda config, length: None  # raises before any work
