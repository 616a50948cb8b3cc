"""Dense attention and a plain window as models, to train and measure beside the mechanisms."""

from ..cache.baselines import DenseCache, WindowCache
from ..configuration.baselines import DenseConfig, WindowConfig
from .attention import DenseAttention, WindowAttention
from .backbone import FewKeysModel
from .causal_lm import FewKeysForCausalLM


class DenseModel(FewKeysModel):
    config_class, cache_class, attention_class = DenseConfig, DenseCache, DenseAttention


class DenseForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = DenseConfig, DenseCache, DenseModel


class WindowModel(FewKeysModel):
    config_class, cache_class, attention_class = WindowConfig, WindowCache, WindowAttention


class WindowForCausalLM(FewKeysForCausalLM):
    config_class, cache_class, model_class = WindowConfig, WindowCache, WindowModel
