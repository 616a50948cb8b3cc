"""The state of a stock hybrid's recurrent or convolutional layer, with the methods of our own layers."""

from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import LinearAttentionCacheLayerMixin, LinearAttentionLayer


class RecurrentLayer(LinearAttentionLayer):
    """The model updates it through transformers' own methods."""

    record_past: bool

    @property
    def tensors(self) -> dict[str, Tensor]:
        kinds = {"conv": self.conv_states, "recurrent": self.recurrent_states}
        return {f"{kind}_{n}": x for kind, states in kinds.items() for n, x in states.items() if x is not None}

    def in_use(self, slots: Tensor) -> dict[str, Tensor]:
        return {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}

    def snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self.tensors.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            kind, n = name.split("_")
            (self.update_conv_state if kind == "conv" else self.update_recurrent_state)(tensor, int(n))

    def return_to(self, snapshot: dict[str, Tensor]) -> None:
        self.clear()
        self.restore(snapshot)

    def select_rows(self, rows: Tensor, batch_size: int) -> None:
        self.reorder_cache(rows)

    def clear(self) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=self.number_of_states)

    def stop_drafting(self) -> None:
        if self.record_past and self.tensors:
            self.crop(0)  # which drops the history
        self.record_past = False


def recurrent_layers(config: PreTrainedConfig) -> dict[int, RecurrentLayer]:
    """By index, for the layers to which transformers' own cache gives such a state."""
    return {
        n: RecurrentLayer(number_of_states=layer.number_of_states)
        for n, layer in enumerate(DynamicCache(config=config).layers)
        if isinstance(layer, LinearAttentionCacheLayerMixin)
    }
