"""A pre-norm decoder with Llama's weight names. A mechanism subclasses it and names its attention and cache."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from ..cache.base import FewKeysCache
from ..cache.layer import CacheLayer
from ..compat import CACHE_NAME, WholeAdapters
from ..configuration.base import FewKeysConfig
from ..integrations.hub.model import PortableModel
from ..ops.layout import Layout
from .attention import Step, WindowAttention
from .inputs import live_tokens
from .layers import MLP, RMSNorm, in_pieces
from .rope import Rope, Rotation


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: FewKeysConfig, layer_idx: int, attention: nn.Module, cache: type[CacheLayer]) -> None:
        super().__init__()
        self.config, self.layer_idx, self.cache_class = config, layer_idx, cache
        self.self_attn = attention
        self.mlp = MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self,
        hidden_states: Tensor,
        *shared: Any,
        layout: Layout,
        rotation: Rotation,
        store: CacheLayer | None,
        dense: bool = False,
    ) -> tuple[Any, ...]:
        # Without a cache, the same code runs on a store that keeps nothing.
        step = Step(layout, rotation, store or self.cache_class(self.config, self.layer_idx, kept=False), dense)
        normalized = in_pieces(self.input_layernorm, hidden_states)
        update, *passed_on = self.self_attn(normalized, hidden_states, step, *shared)
        return in_pieces(self._feed_forward, hidden_states + self._dropout(update)), *passed_on

    def _feed_forward(self, x: Tensor) -> Tensor:
        return x + self._dropout(self.mlp(self.post_attention_layernorm(x)))

    def _dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config.residual_dropout) if self.training else x


class FewKeysPreTrainedModel(WholeAdapters, PortableModel):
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
    attention_class: ClassVar[type[nn.Module]]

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
        self.post_init()

    def build_attention(self, layer_idx: int) -> nn.Module:
        return self.attention_class(self.config, layer_idx)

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
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds.")
        self.check_options(output_attentions, dense_prompt)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = self.cache_for(past_key_values if cache is None else cache, use_cache)
        mask, starts = live_tokens(x, attention_mask, position_ids, kwargs.get("cu_seq_lens_q"))
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        run = self._run
        if torch.compiler.is_compiling() and cache is not None and not cache.record.is_fixed_step(x.shape[1]):
            run = self._run_uncompiled  # storage that a replayed graph allocates would be overwritten
        return run(x, mask, starts, position_ids, cache, keep_states, dense_prompt)

    def check_options(self, output_attentions: bool | None, dense_prompt: bool | None) -> None:
        if dense_prompt and not self.config.has_dense_form:
            raise ValueError(
                'dense_prompt needs memory_sparse, or nsa with gate="mass": '
                "no other model becomes dense attention once its budget is lifted. Leave it out."
            )
        if output_attentions or (output_attentions is None and self.config.output_attentions):
            raise ValueError(
                "output_attentions is not supported: these mechanisms never form a length x length matrix of weights. "
                "IndexCache.get_indices and MoSRAHCache.get_heads_lengths show what was read."
            )

    def cache_for(self, cache: FewKeysCache | None, use_cache: bool | None) -> FewKeysCache | None:
        checkpointing = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is None:
            wanted = self.config.use_cache and not self.training if use_cache is None else use_cache
            return self.cache_class(self.config) if wanted and not checkpointing else None
        # By name: a checkpoint's copy of this code and the installed package may meet in one process.
        if getattr(cache, "mechanism", None) != self.config.mechanism:
            raise ValueError(
                f"A {self.config.mechanism} model cannot use a {type(cache).__name__}. "
                f"Pass {self.cache_class.__name__}(model.config), or no cache."
            )
        if checkpointing:
            raise ValueError("Gradient checkpointing would write to the cache twice. Pass no cache, or turn it off.")
        return cache

    def _run(
        self,
        x: Tensor,
        mask: Tensor,
        starts: Tensor | None,
        position_ids: Tensor | None,
        cache: FewKeysCache | None,
        keep_states: bool,
        dense: bool,
    ) -> BaseModelOutputWithPast:
        length = x.shape[1]
        if cache is not None:
            layout = cache.begin(self, mask, length, starts)
        elif mask.shape[1] == length:
            layout = Layout.without_past(mask, starts, self.config.alignment)
        else:
            raise ValueError(f"attention_mask covers {mask.shape[1]} tokens, but there are {length} and no cache.")
        rotation = self.rope.at(layout.index if position_ids is None else position_ids.to(x.device), x.dtype)
        states: list[Tensor] = []
        shared: list[Any] = []
        for n, layer in enumerate(self.layers):
            if keep_states:
                states.append(x)
            store = None if cache is None else cache.layers[n]
            x, *shared = layer(x, *shared, layout=layout, rotation=rotation, store=store, dense=dense)
        if cache is not None:
            cache.end()
        x = in_pieces(self.norm, x)
        hidden_states = (*states, x) if keep_states else None
        return self.build_output(shared, last_hidden_state=x, hidden_states=hidden_states, **{CACHE_NAME: cache})

    _run_uncompiled = torch.compiler.disable(_run)


class SparseModel(FewKeysModel):
    """The backbone of a mechanism whose config has `dense_windows`."""

    def build_attention(self, layer_idx: int) -> nn.Module:
        window = self.config.at_layer("dense_windows", layer_idx)
        return WindowAttention(self.config, layer_idx, window) if window else super().build_attention(layer_idx)
