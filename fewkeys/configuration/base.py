"""The backbone's fields, which are Llama's, and the checks that every config uses."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, ClassVar, Self

from transformers import PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.utils import logging

from .names import looks_like_a_setting

# 2 added read_summaries. 3 added strict_budget, prefill_threshold and converted stock architectures. 4 added
# cache_dtype, layer_types with its sliding_window, and num_global_heads. Older checkpoints leave the new fields at
# their defaults, but for the last, which is 0.
FORMAT_VERSION = 4
STRICT_UP_TO = 2048  # tokens of context, which are read by the per-query rule whatever `strict_budget` says
FULL, SLIDING = "full_attention", "sliding_attention"  # in `layer_types`, beside the mechanism's name
LAYER_FIELDS = ("layer_types", "sliding_window")
# "dynamic" and "longrope" are missing: they change every token's rotation with the total length.
_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
_ROPE_NEEDS = {"linear": ["factor"], "yarn": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}


def is_count(value: object, minimum: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= minimum


def pretrained_windows(backbone: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[int | None] | None:
    """Each layer's window: the source's own or, in a layer that `layer_types` makes slide, the user's."""
    own, depth = backbone.get("dense_windows"), backbone["num_hidden_layers"]
    kinds, window = (overrides.get(name) for name in LAYER_FIELDS)
    given = window if isinstance(window, list | tuple) else [window] * depth
    if not (isinstance(kinds, list | tuple) and len(kinds) == len(given) == depth):
        return window or own  # check_fields says what is wrong, if anything
    _check_full_layers(kinds, own)
    layers = zip(own or [None] * depth, kinds, given, strict=True)
    windows = [kept or (new if kind == SLIDING else None) for kept, kind, new in layers]
    return windows if any(x is not None for x in windows) else None


def _check_full_layers(kinds: Any, own_windows: Any) -> None:
    for n, kind in enumerate(kinds or ()):
        if kind == FULL and (own_windows[n] if isinstance(own_windows, list | tuple) else own_windows):
            raise ValueError(
                f'layer_types cannot make layer {n} "{FULL}": it has a window of its own, or no attention, and stays '
                "so. Give it the mechanism's name."
            )


class FewKeysConfig(PreTrainedConfig):
    """A pre-norm decoder with RMSNorm, SwiGLU and RoPE. docs/api.md describes the fields."""

    mechanism: ClassVar[str]  # its attn_implementation name
    cache_fields: ClassVar[tuple[str, ...]] = ()  # those of the mechanism's fields that shape its cache
    module_fields: ClassVar[tuple[str, ...]] = ()  # those that are read once, when its modules are built
    pretrained_defaults: ClassVar[dict[str, Any]] = {}  # where a new model's would not suit pretrained weights
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values", "aux_loss", "head_load"]

    vocab_size: int = 32000
    hidden_size: int = 1024
    intermediate_size: int | None = None
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    num_key_value_heads: int = None  # type: ignore[assignment]  # filled in below, like head_dim
    head_dim: int = None  # type: ignore[assignment]
    hidden_act: str = "silu"
    max_position_embeddings: int = 32768
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    rope_parameters: dict[str, Any] | None = None
    no_rope_layers: list[int] | None = None
    layer_types: list[str] | None = None
    sliding_window: int | list[int | None] | None = None
    attention_bias: bool = False
    attention_output_bias: bool | None = None
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    tie_word_embeddings: bool = False
    use_cache: bool = True
    cache_dtype: str | None = None
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    attention_backend: str = "auto"
    card_metadata: dict[str, Any] | None = None  # for the saved card: base_model, license, ...
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if not is_count(self.format_version, 1) or self.format_version > FORMAT_VERSION:
            self.refuse("format_version", f"at most {FORMAT_VERSION} (upgrade fewkeys to open a newer checkpoint)")
        self.format_version = FORMAT_VERSION
        self.require_counts(1, "hidden_size", "num_attention_heads")
        if self.intermediate_size is None:
            self.intermediate_size = -(-self.hidden_size * 8 // (3 * 64)) * 64
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.head_dim is None:
            if self.hidden_size % self.num_attention_heads:
                self.refuse("hidden_size", "a multiple of num_attention_heads, unless head_dim is given")
            self.head_dim = self.hidden_size // self.num_attention_heads
        if not isinstance(self.rope_parameters, dict | None):
            self.refuse("rope_parameters", "a dict")
        self.rope_parameters = dict(self.rope_parameters or {})  # transformers fills it in place
        super().__post_init__(**kwargs)
        self.check_fields()

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name):
            self._refuse_misspelt([name])
        super().__setattr__(name, value)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if not kwargs.get("return_unused_kwargs"):  # otherwise the model's constructor refuses them
            cls._refuse_misspelt(kwargs)
        # 0.3.0 saved such keys along with the rest, and its checkpoints must open.
        stray = [name for name in config_dict if looks_like_a_setting(name, cls)]  # type: ignore[arg-type]
        if config_dict.get("format_version") in (1, 2, 3):
            stray += [name for name in LAYER_FIELDS if name in config_dict and name not in cls.cache_fields]
        if stray:
            logging.get_logger("transformers").warning(
                f"config.json holds {', '.join(stray)}, which {cls.mechanism} does not have and has never read."
            )
        return super().from_dict({name: x for name, x in config_dict.items() if name not in stray}, **kwargs)

    @property
    def fewkeys(self) -> None:
        """A stock model keeps its budget in this dict. Here, assigning one sets the fields."""

    @fewkeys.setter
    def fewkeys(self, budget: Mapping[str, Any] | None) -> None:
        self.refuse_unknown(budget or {})
        self.update(dict(budget or {}))

    @classmethod
    def for_pretrained(cls, backbone: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """For pretrained weights. `backbone` has the source's fields, and its own windows as `dense_windows`."""
        cls.refuse_unknown(overrides)
        fields = {"qk_norm": False, **backbone, **cls.pretrained_defaults, **overrides}
        if not hasattr(cls, "dense_windows") and fields.pop("dense_windows", None):
            raise ValueError(f"{cls.mechanism} has no place for the source's sliding layers. Convert another model.")
        return cls(**fields)

    def check_fields(self) -> None:
        """Raises ValueError for the first bad field. Models call it again, since fields can be set later."""
        if self.is_heterogeneous:
            raise ValueError("per_layer_config is not supported. Budgets and windows take one value per layer.")
        self.require_counts(1, "vocab_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads")
        self.require_counts(1, "max_position_embeddings")
        if self.num_attention_heads % self.num_key_value_heads:
            self.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({self.num_attention_heads})")
        if not is_count(self.head_dim, 2) or self.head_dim % 2:
            self.refuse("head_dim", "an even integer of at least 2")
        for name in ("attention_dropout", "residual_dropout", "initializer_range"):
            if not isinstance(getattr(self, name), int | float) or not 0 <= getattr(self, name) < 1:
                self.refuse(name, "a number from 0 up to, but not including, 1")
        if not isinstance(self.rms_norm_eps, int | float) or not self.rms_norm_eps >= 0:
            self.refuse("rms_norm_eps", "a number of at least 0")
        self.require_flags("attention_bias", "mlp_bias", "qk_norm", "tie_word_embeddings")
        self.require_choice("attention_output_bias", None, True, False)
        self.require_choice("attention_backend", "auto", "tiled", "llvm", "triton")
        self.require_choice("cache_dtype", None, "int8")
        if self.cache_dtype and self.attention_backend == "triton":
            self.refuse(
                "attention_backend", "'auto' or 'tiled' with an int8 cache, which the Triton kernels cannot read"
            )
        self.require_choice("hidden_act", *ACT2FN)
        self.require_per_layer(0, "no_rope_layers", optional=True)
        self.require_rope("rope_parameters")
        if not isinstance(self.card_metadata, dict | None):
            self.refuse("card_metadata", "None or a dict")
        self._check_layer_types()

    def _check_layer_types(self) -> None:
        kinds, depth, valid = self.layer_types, self.num_hidden_layers, (self.mechanism, FULL, SLIDING)
        if kinds is not None and not (
            isinstance(kinds, list | tuple) and len(kinds) == depth and all(kind in valid for kind in kinds)
        ):
            self.refuse("layer_types", f"None, or a list of {depth} names, one per layer, among {valid}")
        self.require_per_layer(1, "sliding_window", optional=True)
        if any(kind == SLIDING and not self.dense_window(n) for n, kind in enumerate(kinds or ())):
            self.refuse("sliding_window", f'the window of the "{SLIDING}" layers')
        is_read = SLIDING in (kinds or ()) or "sliding_window" in self.cache_fields  # by the mechanism's layers too
        if self.sliding_window is not None and not is_read:
            self.refuse("sliding_window", f'None unless layer_types has a "{SLIDING}" layer, whose window it is')

    def validate(self) -> None:
        """transformers calls this on saving, and would refuse a mechanism's name as a layer type."""
        plain = copy.copy(self)
        plain.layer_types = None
        super(FewKeysConfig, plain).validate()

    def at_layer(self, name: str, layer_idx: int) -> Any:
        """The value of a field that is given once or per layer."""
        value = getattr(self, name)
        return value[layer_idx] if isinstance(value, list | tuple) else value

    def is_dense(self, layer_idx: int) -> bool:
        """Whether the layer is plain attention, full or sliding, in place of the mechanism."""
        kinds = self.layer_types
        return kinds is not None and kinds[layer_idx] != self.mechanism

    def dense_window(self, layer_idx: int) -> int | None:
        """The window of such a layer, if it slides."""
        kinds = self.layer_types
        return self.at_layer("sliding_window", layer_idx) if kinds and kinds[layer_idx] == SLIDING else None

    def dense_keys_read(self, layer_idx: int, length: int) -> int:
        return min(self.dense_window(layer_idx) or length, length)

    @property
    def sparse_layers(self) -> list[int]:
        """The layers that attend by the mechanism."""
        return [n for n in range(self.num_hidden_layers) if not self.is_dense(n)]

    @property
    def alignment(self) -> int:
        """Documents start at multiples of this many slots, so that blocks and rounds never straddle two."""
        return 1

    def keys_read(self, layer_idx: int, length: int) -> float:
        """The most keys and summaries that a layer's average head attends to, for the last of `length` tokens."""
        raise NotImplementedError

    @property
    def has_dense_form(self) -> bool:
        """Whether lifting a budget leaves one softmax over all that a head may see."""
        return False

    # transformers' own serves attribute_map and per_layer_config, and took a tenth of a short decode step.
    __getattribute__ = object.__getattribute__

    @property
    def backend(self) -> str:
        return "eager" if self._attn_implementation == "eager" else self.attention_backend

    def to_diff_dict(self) -> dict[str, Any]:
        # The back end belongs to the machine, not to the checkpoint.
        return {name: value for name, value in super().to_diff_dict().items() if name != "attention_backend"}

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        if not cls.model_type.startswith("fewkeys_"):  # our models save their code, and this would redirect auto_map
            super().register_for_auto_class(auto_class)

    @classmethod
    def refuse_unknown(cls, names: Iterable[str]) -> None:
        """For keywords that can only be meant as fields."""
        if unknown := set(names) - {field.name for field in fields(cls)}:
            common = {field.name for field in fields(FewKeysConfig)}
            own = ", ".join(field.name for field in fields(cls) if field.name not in common)
            raise ValueError(f"{cls.mechanism} has no setting {', '.join(sorted(unknown))}. Its own are: {own}.")

    @classmethod
    def _refuse_misspelt(cls, names: Iterable[str]) -> None:
        cls.refuse_unknown([name for name in names if looks_like_a_setting(name, cls)])  # type: ignore[arg-type]

    def refuse(self, name: str, valid: str) -> None:
        raise ValueError(f"{name} must be {valid}, but is {getattr(self, name)!r}.")

    def require_counts(self, minimum: int, *names: str) -> None:
        for name in names:
            if not is_count(getattr(self, name), minimum):
                self.refuse(name, f"an integer of at least {minimum}")

    def require_flags(self, *names: str) -> None:
        for name in names:
            self.require_choice(name, True, False)

    def require_choice(self, name: str, *choices: object) -> None:
        if getattr(self, name) not in choices:
            self.refuse(name, f"one of {', '.join(map(repr, choices))}")

    def require_per_layer(self, minimum: int, name: str, optional: bool = False) -> None:
        value, depth = getattr(self, name), self.num_hidden_layers
        values = value if isinstance(value, list | tuple) else [value] * depth
        if len(values) != depth or not all(is_count(x, minimum) or (optional and x is None) for x in values):
            one = f"{'None or ' * optional}an integer of at least {minimum}"
            self.refuse(name, f"{one}, or a list of {depth} of them, one per layer")

    def require_rope(self, name: str) -> None:
        rope = getattr(self, name)
        kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
        if kind not in _ROPE_TYPES:
            self.refuse(name, f"a dict whose rope_type does not depend on the total length: one of {_ROPE_TYPES}")
        for key in _ROPE_NEEDS.get(str(kind), []):
            if key not in rope:
                self.refuse(name, f"a dict with {key!r} when its rope_type is {kind!r}")
        if rope.get("partial_rotary_factor", 1) != 1:
            self.refuse(name, "a dict that rotates the whole head (partial_rotary_factor 1)")


class TrainingFreeConfig(FewKeysConfig):
    """A mechanism that pretrained weights can use as they are, so it runs on stock models too."""

    # Those that need no new weights, which `config.fewkeys` takes.
    budget_fields: ClassVar[tuple[str, ...]] = ("cache_dtype", *LAYER_FIELDS)

    dense_windows: list[int | None] | None = None

    def check_fields(self) -> None:
        self.require_counts(1, "num_hidden_layers")
        self.require_per_layer(1, "dense_windows", optional=True)
        super().check_fields()
        _check_full_layers(self.layer_types, self.dense_windows)

    # A decode step calls the next three in every layer, and each read of a config's attribute is slow.

    def is_dense(self, layer_idx: int) -> bool:
        own: Any = self.dense_windows
        own = own[layer_idx] if isinstance(own, (list, tuple)) else own
        return own is not None or (self.layer_types is not None and super().is_dense(layer_idx))

    def dense_window(self, layer_idx: int) -> int | None:
        own: Any = self.dense_windows
        own = own[layer_idx] if isinstance(own, (list, tuple)) else own
        return own if own or self.layer_types is None else super().dense_window(layer_idx)

    @property
    def sparse_layers(self) -> list[int]:
        windows, kinds = self.dense_windows, self.layer_types
        if not isinstance(windows, (list, tuple)):
            windows = [windows] * self.num_hidden_layers
        layers = [n for n, window in enumerate(windows) if window is None]
        return layers if kinds is None else [n for n in layers if kinds[n] not in (FULL, SLIDING)]


class TopKConfig(TrainingFreeConfig):
    """A mechanism whose queries pick their keys, and which becomes dense attention once its budget is lifted."""

    # A top-k has no gradient, so a key learns only once it is picked. Without the norm, a narrow model's logits start
    # near zero and grow too slowly for that.
    qk_norm: bool = True
    strict_budget: bool = True
    prefill_threshold: float | list[float] = 0.02  # 0.06 lost half of Granite's answers on 32K of source code

    def budget(self, layer_idx: int) -> int:
        """Up to this many tokens, the layer's queries read every key."""
        raise NotImplementedError

    def check_fields(self) -> None:
        super().check_fields()
        self.require_flags("strict_budget")
        if not (self.strict_budget or self.has_dense_form):
            self.refuse("strict_budget", "True for a model that never becomes dense attention")
        value, depth = self.prefill_threshold, self.num_hidden_layers
        values = value if isinstance(value, list | tuple) else [value] * depth
        if len(values) != depth or not all(type(x) in (int, float) and 0 <= x <= 1 for x in values):
            self.refuse("prefill_threshold", f"a number from 0 to 1, or a list of {depth} of them, one per layer")
