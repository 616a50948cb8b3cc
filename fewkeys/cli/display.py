"""What `ask` and `generate` show: the new text, and what it took."""

from typing import TextIO

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from ..configuration.stock import is_stock
from ..evaluation.timing import Timing
from ..modeling.mechanisms import mechanism_of
from .loading import Checkpoint


class Display(TextStreamer):
    """Streams to `file`, or to standard output, and keeps the tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, file: TextIO | None = None) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self.file = file
        self.tokens: list[int] = []

    @property
    def text(self) -> str:
        return self.tokenizer.decode(self.tokens, skip_special_tokens=True)

    def put(self, value: Tensor) -> None:
        self.tokens += value.flatten().tolist()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(text, end="\n" * stream_end, file=self.file, flush=True)


def describe(model: PreTrainedModel) -> str:
    return f"{mechanism_of(model.config)} ({type(model).__name__}, {model.dtype}, {model.device})"


def longer_context(checkpoint: Checkpoint, config: PreTrainedConfig) -> str:
    """One more way out for a prompt that doesn't fit, where the model offers it. `config` is the sparse one."""
    can_grow = checkpoint.is_dense and not is_stock(config)
    return " --set max_position_embeddings=N raises the model's limit." * can_grow


def timing_table(timings: dict[str, Timing]) -> str:
    rows = [("", "prefill s", "decode tokens/s", "cache MiB")]
    for name, (_, prefill, rate, cache_bytes) in timings.items():
        rows.append((name, f"{prefill:.3f}", f"{rate:.1f}" if rate else "-", f"{cache_bytes / 2**20:.2f}"))
    return "\n".join("{:<15}{:>10}{:>18}{:>12}".format(*row) for row in rows)
