"""Dense attention and a plain window, to compare the mechanisms with."""

from .base import LAYER_FIELDS, TrainingFreeConfig


class DenseConfig(TrainingFreeConfig):
    """Causal attention over every key, on our kernels and cache."""

    model_type = "fewkeys_dense"
    mechanism = "dense"
    cache_fields = module_fields = ("dense_windows",)

    def keys_read(self, layer_idx: int, length: int) -> float:
        return self.dense_keys_read(layer_idx, length)

    @property
    def has_dense_form(self) -> bool:
        return True


class WindowConfig(TrainingFreeConfig):
    """The newest keys and a document's first ones (Xiao et al., arXiv 2309.17453)."""

    model_type = "fewkeys_window"
    mechanism = "window"
    cache_fields = ("window_size", "n_sink", "dense_windows")
    module_fields = ("dense_windows",)
    budget_fields = ("window_size", "n_sink", *LAYER_FIELDS, "cache_dtype")

    window_size: int | list[int] = 2044
    n_sink: int = 4  # without its first tokens, a pretrained model under a window falls apart

    def check_fields(self) -> None:
        super().check_fields()
        self.require_per_layer(1, "window_size")
        self.require_counts(0, "n_sink")

    def keys_read(self, layer_idx: int, length: int) -> float:
        if self.is_dense(layer_idx):
            return self.dense_keys_read(layer_idx, length)
        return min(self.at_layer("window_size", layer_idx) + self.n_sink, length)
