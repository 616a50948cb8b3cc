"""Exact, fast sparse attention for Hugging Face causal language models.

Importing the package registers the `attn_implementation` names and the Auto classes.
"""

from .cache.baselines import DenseCache, WindowCache
from .cache.growing_memory import GrowingMemoryCache
from .cache.memory_sparse import IndexCache
from .cache.mosrah import MoSRAHCache
from .cache.nsa import NSACache
from .configuration.baselines import DenseConfig, WindowConfig
from .configuration.growing_memory import GrowingMemoryConfig
from .configuration.memory_sparse import MemorySparseConfig
from .configuration.mosrah import MoSRAHConfig
from .configuration.nsa import NSAConfig
from .conversion import convert
from .evaluation.api import evaluate
from .integrations.lora import lora_config
from .integrations.routing_log import log_routing
from .modeling.baselines import DenseForCausalLM, DenseModel, WindowForCausalLM, WindowModel
from .modeling.ensemble import BottleneckedEnsembleAttention
from .modeling.growing_memory import GrowingMemoryAttention, GrowingMemoryForCausalLM, GrowingMemoryModel
from .modeling.memory_sparse import MemorySparseAttention, MemorySparseForCausalLM, MemorySparseModel
from .modeling.mosrah import MoSRAHAttention, MoSRAHForCausalLM, MoSRAHModel
from .modeling.nsa import NSAAttention, NSAForCausalLM, NSAModel
from .registration import register_mechanism
from .tracing.api import trace_keys
lazy from .training.run import train  # Trainer and datasets take seconds to import

__all__ = [
    "BottleneckedEnsembleAttention",
    "DenseCache",
    "DenseConfig",
    "DenseForCausalLM",
    "DenseModel",
    "GrowingMemoryAttention",
    "GrowingMemoryCache",
    "GrowingMemoryConfig",
    "GrowingMemoryForCausalLM",
    "GrowingMemoryModel",
    "IndexCache",
    "MemorySparseAttention",
    "MemorySparseConfig",
    "MemorySparseForCausalLM",
    "MemorySparseModel",
    "MoSRAHAttention",
    "MoSRAHCache",
    "MoSRAHConfig",
    "MoSRAHForCausalLM",
    "MoSRAHModel",
    "NSAAttention",
    "NSACache",
    "NSAConfig",
    "NSAForCausalLM",
    "NSAModel",
    "WindowCache",
    "WindowConfig",
    "WindowForCausalLM",
    "WindowModel",
    "convert",
    "evaluate",
    "log_routing",
    "lora_config",
    "register_mechanism",
    "trace_keys",
    "train",
]


for _model in (
    NSAForCausalLM,
    MemorySparseForCausalLM,
    GrowingMemoryForCausalLM,
    MoSRAHForCausalLM,
    DenseForCausalLM,
    WindowForCausalLM,
):
    register_mechanism(_model)
