"""The decoder around the attention, and the pieces that the mechanisms have in common."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def linear(x, weights, name):
    return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def rms_norm(x, weight, config):
    return weight * x / (x.pow(2).mean(-1, keepdim=True) + config.rms_norm_eps).sqrt()


def under(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def rotate(x, positions, rope_parameters, config):
    """Apply RoPE to x (T, heads, D)."""
    size = config.head_dim
    if rope_parameters.get("rope_type", "default") == "default":
        frequencies = 1 / rope_parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        factor = 1.0
    else:
        llama = LlamaConfig(
            head_dim=size, max_position_embeddings=config.max_position_embeddings, rope_parameters=dict(rope_parameters)
        )
        frequencies, factor = ROPE_INIT_FUNCTIONS[rope_parameters["rope_type"]](llama)
    angles = torch.tensor(positions, dtype=torch.float64)[:, None, None] * frequencies.double()
    cos, sin = factor * angles.cos(), factor * angles.sin()
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attend(logits, values):
    """One softmax over the rows of `values`. With no rows the result is zero."""
    return logits.softmax(0) @ values


def best(scores, candidates, count):
    """The `count` candidates with the highest scores. Ties go to the lower index."""
    return sorted(candidates, key=lambda index: (-scores[index], index))[:count]


def window_keys(i, window, sinks=0):
    return [j for j in range(i + 1) if window is None or i - j < window or j < sinks]


@dataclass
class Layer:
    """What one attention layer is given. `shared` lasts for one forward and reaches every layer."""

    config: PreTrainedConfig
    index: int
    weights: dict
    residual: torch.Tensor
    normalized: torch.Tensor
    positions: list
    shared: dict = field(repr=False)

    @property
    def scale(self):
        return self.config.head_dim**-0.5

    @property
    def group_size(self):
        return self.config.num_attention_heads // self.config.num_key_value_heads

    def setting(self, name):
        """A config field that may hold one value per layer."""
        value = getattr(self.config, name)
        return value[self.index] if isinstance(value, list | tuple) else value

    def note(self, kind, i, h, keys):
        """Token i's head h reads these keys, of the kind "token", "summary", "memory" or "routed"."""
        self.shared["reads"][self.index, kind, i, h] = set(keys)

    def heads(self, which, x=None, project=linear):
        """Project to "q", "k" or "v" heads (T, heads, D), with QK-norm and before RoPE."""
        x = project(self.normalized if x is None else x, self.weights, f"{which}_proj")
        x = x.unflatten(-1, (-1, self.config.head_dim))
        if self.config.qk_norm and which != "v":
            x = rms_norm(x, self.weights[f"{which}_norm.weight"], self.config)
        return x

    def rotate(self, x):
        if self.setting("no_rope_layers") == 0:
            return x
        return rotate(x, self.positions, self.config.rope_parameters, self.config)

    def per_token_and_head(self, output):
        """Lay out `output(i, head, kv_head)` as (T, heads * D)."""
        heads = range(self.config.num_attention_heads)
        tokens = range(len(self.positions))
        return torch.stack([torch.cat([output(i, h, h // self.group_size) for h in heads]) for i in tokens])


def windowed_attention(layer, window, sinks=0):
    q, k, v = layer.rotate(layer.heads("q")), layer.rotate(layer.heads("k")), layer.heads("v")

    def output(i, h, g):
        keys = window_keys(i, window, sinks)
        layer.note("token", i, h, keys)
        return attend(layer.scale * k[keys, g] @ q[i, h], v[keys, g])

    return linear(layer.per_token_and_head(output), layer.weights, "o_proj")


def is_plain(config, index):
    """Whether the layer is ordinary attention, full or sliding, in place of the mechanism."""
    kind = config.layer_types and config.layer_types[index]
    return kind in ("full_attention", "sliding_attention") or own_window(config, index) is not None


def own_window(config, index):
    windows = getattr(config, "dense_windows", None)
    return windows and windows[index]


def plain_attention(layer):
    slides = layer.config.layer_types and layer.config.layer_types[layer.index] == "sliding_attention"
    window = layer.setting("sliding_window") if slides else None
    return windowed_attention(layer, own_window(layer.config, layer.index) or window)


def causal_lm(attention, config, parameters, tokens, positions=None, reads=None):
    positions = list(range(len(tokens))) if positions is None else positions
    shared = {"reads": {} if reads is None else reads}
    x = parameters["model.embed_tokens.weight"][tokens]
    for index in range(config.num_hidden_layers):
        weights = under(f"model.layers.{index}.", parameters)
        normalized = rms_norm(x, weights["input_layernorm.weight"], config)
        layer = Layer(config, index, under("self_attn.", weights), x, normalized, positions, shared)
        x = x + (plain_attention if is_plain(config, index) else attention)(layer)
        normalized = rms_norm(x, weights["post_attention_layernorm.weight"], config)
        hidden = F.silu(linear(normalized, weights, "mlp.gate_proj")) * linear(normalized, weights, "mlp.up_proj")
        x = x + linear(hidden, weights, "mlp.down_proj")
    head = parameters["model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"]
    logits = rms_norm(x, parameters["model.norm.weight"], config) @ head.T
    return logits, torch.stack(shared["aux_losses"]).mean() if "aux_losses" in shared else None
