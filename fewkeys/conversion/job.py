"""What a mechanism is given to fit itself to data, and what it provides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..configuration.base import FewKeysConfig
from ..modeling.causal_lm import FewKeysForCausalLM
from .lessons import Lesson, make_lessons


@dataclass
class Job:
    teacher: FewKeysForCausalLM  # computes what the source does
    build: Callable[..., FewKeysForCausalLM]  # a new conversion, given config fields beyond the user's
    passages: Tensor  # (n, length), without the held-out ones
    steps: int
    n_borrowers: int  # growing_memory's layers to choose; 0 where the user gave the sets
    notes: list[str] = field(default_factory=list)  # sentences that the recipe adds to the report

    def lessons(self, passages: Tensor) -> list[Lesson]:
        config = self.teacher.config
        return make_lessons(passages, config.vocab_size, config.max_position_embeddings, self.teacher.device)


class Recipe(NamedTuple):
    length: Callable[[FewKeysConfig], int]  # the default, before it is cut to max_position_embeddings
    steps: int  # the default
    n_passages: Callable[[int, int], int]  # to fit on, given their length and the steps
    start: Callable[[Job], FewKeysForCausalLM]  # the model whose perplexity is reported as "before"
    improve: Callable[[FewKeysForCausalLM, Job], FewKeysForCausalLM]  # may change it, or build another
