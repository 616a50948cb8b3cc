"""A pre-norm decoder with Llama's weight names. A mechanism subclasses it and names its attention and cache."""

import copy
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from ..cache.base import FewKeysCache
from ..cache.layer import CacheLayer
from ..cache.prefill import Prefill
from ..cache.tokens import embedding_hashes
from ..compat import CACHE_NAME, WholeAdapters
from ..configuration.base import FewKeysConfig
from ..integrations.hub.model import PortableModel
from ..ops.layout import Layout
from .attention import DenseAttention, SharedIndices, Step, WindowAttention
from .inputs import check_dense_prompt, fast_prefill, live_tokens
from .layers import MLP, RMSNorm, in_chunks
from .parallel import HeadShard, TensorParallelModel
from .prefix import Prefix, learned_prefix, with_placeholders
from .rope import Rope, Rotation

# The fields that are read once, when the modules are built. The others are read at every forward.
_MODULE_FIELDS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act"),
    *("rms_norm_eps", "rope_parameters", "no_rope_layers", "attention_bias", "attention_output_bias", "mlp_bias"),
    *("qk_norm", "layer_types"),
)
_PLAIN_VALUES = (int, float, str, list, tuple, dict, type(None))


class DecoderLayer(GradientCheckpointingLayer):
    shard: HeadShard | None = None

    def __init__(self, config: FewKeysConfig, layer_idx: int, attention: nn.Module, cache: type[CacheLayer]) -> None:
        super().__init__()
        self.config, self.layer_idx, self.cache_class = config, layer_idx, cache
        self.self_attn = attention
        self.mlp = MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, *shared: Any, **context: Any) -> Any:
        """The new hidden states (B, T, d), as in a Llama. Tensors that the attention shares follow them in a tuple.

        Those are positional, because gradient checkpointing tracks no others.
        """
        x, *passed_on = self.attention_block(hidden_states, *shared, **context)
        x = in_chunks(self.mlp_block, x, self.post_attention_layernorm, self.mlp)
        return (x, *passed_on) if passed_on else x

    def attention_block(
        self,
        x: Tensor,
        *shared: Any,
        layout: Layout,
        rotation: Rotation,
        indices: SharedIndices,
        store: CacheLayer | None = None,
        dense: bool = False,
        prefill: Prefill | None = None,
        prefix: Prefix | None = None,
    ) -> tuple[Any, ...]:
        config, n = self.config, self.layer_idx
        store = store or self.cache_class(config, n, kept=False)
        dropout = config.attention_dropout if self.training else 0.0
        optional: dict[str, Any] = {"rotation": rotation, "prefill": prefill, "shard": self.shard, "prefix": prefix}
        step = Step(config, n, layout, store, indices, dense, dropout, **optional)
        update, *passed_on = self.self_attn(in_chunks(self.input_layernorm, x, self.input_layernorm), x, step, *shared)
        return x + self._dropout(update), *passed_on

    def mlp_block(self, x: Tensor) -> Tensor:
        return x + self._dropout(self.mlp(self.post_attention_layernorm(x)))

    def _dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config.residual_dropout) if self.training else x


class FewKeysPreTrainedModel(WholeAdapters, TensorParallelModel, PortableModel):
    cache_class: ClassVar[type[FewKeysCache]]

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["DecoderLayer"]
    _skip_keys_device_placement: ClassVar[list[str]] = ["cache", "past_key_values", "store"]
    _supports_sdpa = True
    _can_compile_fullgraph = True

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if initializer := getattr(module, "initializer", None):
            initializer(module.weight)
        if initialize := getattr(module, "initialize", None):
            initialize()

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return True  # transformers would guess from the source text

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *_: Any, **__: Any) -> str:
        mechanism = self.config.mechanism
        if attn_implementation not in (None, "sdpa", "eager", mechanism):
            raise ValueError(
                f'Specified `attn_implementation="{attn_implementation}"` is not supported. This is a {mechanism} '
                f'model, so it can be "{mechanism}", "sdpa" (both the fast path) or "eager". For another mechanism, '
                "convert the source model."
            )
        return attn_implementation or mechanism


class FewKeysModel(FewKeysPreTrainedModel):
    attention_class: ClassVar[Any]

    def __init__(self, config: FewKeysConfig) -> None:
        config.check_fields()
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(
            DecoderLayer(config, n, self.build_attention(n), self.cache_class.layer_class)
            for n in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rope = Rope(config, config.rope_parameters)
        self.gradient_checkpointing = False
        self._checked_fields = self._fields()
        self.post_init()

    @property
    def splits_by_head(self) -> bool:
        """Whether tensor parallelism may give each process some of the KV heads. If not, it splits only the rest."""
        return self.attention_class in (DenseAttention, WindowAttention)

    def build_attention(self, layer_idx: int) -> nn.Module:
        attention = DenseAttention if self.config.is_dense(layer_idx) else self.attention_class
        return attention(self.config, layer_idx)

    def build_output(self, shared: list[Any], **fields: Any) -> BaseModelOutputWithPast:
        """The result of a forward, given what the last layer shared."""
        return BaseModelOutputWithPast(**fields)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: FewKeysCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        cache: FewKeysCache | None = None,
        dense_prompt: bool = False,
        strict_budget: bool = True,
        cache_is_checked: bool = False,  # by generate, once for all its steps
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds.")
        self.check_options(output_attentions, dense_prompt)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache, cu_seq_lens = past_key_values if cache is None else cache, kwargs.get("cu_seq_lens_q")
        if prefix := learned_prefix(cache, self.config):
            x, position_ids = with_placeholders(prefix[0][0].shape[2], x, attention_mask, position_ids, cu_seq_lens)
            input_ids, cache, cache_is_checked = None, None, False
        cache = self.cache_class.for_forward(self, cache, use_cache)
        prefill = fast_prefill(cache, strict_budget)
        mask, starts = live_tokens(x, attention_mask, position_ids, cu_seq_lens)
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        run = self._run
        if torch.compiler.is_compiling() and cache is not None and not cache.metadata.is_fixed_step(x.shape[1]):
            run = self._run_uncompiled  # storage that a replayed graph allocates would be overwritten
        tokens = x, input_ids, mask, starts, position_ids
        return run(*tokens, cache, cache_is_checked, keep_states, dense_prompt, prefill, prefix)

    def check_options(self, output_attentions: bool | None, dense_prompt: bool | None) -> None:
        if not torch.compiler.is_compiling():
            self._check_edited_config()
        check_dense_prompt(self.config, dense_prompt)
        if output_attentions or (output_attentions is None and self.config.output_attentions):
            raise ValueError(
                "output_attentions is not supported: these mechanisms never form a length x length matrix of weights. "
                "fewkeys.trace_keys shows what was read."
            )

    def _fields(self) -> dict[str, Any]:
        return {name: copy.deepcopy(x) for name, x in vars(self.config).items() if isinstance(x, _PLAIN_VALUES)}

    def _check_edited_config(self) -> None:
        """A field that was set on a live model takes effect, or raises here."""
        config, before = self.config, self._checked_fields
        if before.items() <= vars(config).items():
            return
        for name in (*_MODULE_FIELDS, *config.module_fields):
            if getattr(config, name) != before[name]:
                raise ValueError(
                    f"config.{name} was changed from {before[name]!r} after the model was built, which has no effect. "
                    f"Set it back, and pass {name}= to from_pretrained, to convert or to the config of a new model."
                )
        if config.num_hidden_layers != len(self.layers):
            config.refuse("num_hidden_layers", f"the number of layers that the model has ({len(self.layers)})")
        config.check_fields()
        self._checked_fields = self._fields()

    def _run(
        self,
        x: Tensor,
        input_ids: Tensor | None,
        mask: Tensor,
        starts: Tensor | None,
        position_ids: Tensor | None,
        cache: FewKeysCache | None,
        cache_is_checked: bool,
        keep_states: bool,
        dense: bool,
        prefill: Prefill | None,
        prefix: list[Prefix] | None,
    ) -> BaseModelOutputWithPast:
        length = x.shape[1]
        if cache is not None:
            if not (cache_is_checked or torch.compiler.is_compiling()):
                cache.check_model(self, length * len(x))
            ids = embedding_hashes(x) if input_ids is None else input_ids
            layout = cache.begin(mask, ids, position_ids, starts, cache.is_next_step(length, cache_is_checked))
        elif mask.shape[1] == length:
            layout = Layout.without_past(mask, starts, self.config.alignment)
        else:
            raise ValueError(f"attention_mask covers {mask.shape[1]} tokens, but there are {length} and no cache.")
        rotation = self.rope.at(layout.index if position_ids is None else position_ids.to(x.device), x.dtype)
        states: list[Tensor] = []
        shared: list[Any] = []
        indices = SharedIndices(self.training)
        context = {"layout": layout, "rotation": rotation, "indices": indices, "dense": dense, "prefill": prefill}
        for n, layer in enumerate(self.layers):
            if keep_states:
                states.append(x)
            if prefix:
                context["prefix"] = prefix[n]
            output = layer(x, *shared, store=None if cache is None else cache.attention_layers[n], **context)
            x, *shared = output if isinstance(output, tuple) else (output,)
        if cache is not None:
            cache.end()
        x = in_chunks(self.norm, x, self.norm)
        if prefix:  # the placeholders have no output
            x, *states = (y[:, prefix[0][0].shape[2] :] for y in (x, *states))
        hidden_states = (*states, x) if keep_states else None
        return self.build_output(shared, last_hidden_state=x, hidden_states=hidden_states, **{CACHE_NAME: cache})

    _run_uncompiled = torch.compiler.disable(_run)
