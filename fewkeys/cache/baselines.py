from ..configuration.baselines import DenseConfig, WindowConfig
from .base import FewKeysCache
from .layer import CacheLayer
from .window import Window


class DenseCache(FewKeysCache):
    """All keys and values."""

    config_class = DenseConfig


class WindowLayer(CacheLayer):
    def configure(self, config: WindowConfig, layer_idx: int) -> None:
        self.window = Window(self, config.at_layer("window_size", layer_idx), config.n_sink)


class WindowCache(FewKeysCache):
    """The keys and values of the window and the sinks."""

    config_class, layer_class = WindowConfig, WindowLayer
