"""Puts a pretrained model's weights into its conversion."""

import copy
import re

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.base import FewKeysConfig
from ..configuration.stock import converted_mechanism, mark_converted
from ..modeling.causal_lm import FewKeysForCausalLM
from ..modeling.mechanisms import MECHANISMS, set_budget
from ..utils.loading import cast_weights, inherited_generation_config
from .families import backbone_weights

_PLAIN = "Pass a plain causal LM, with any adapters merged."


def with_weights(
    config: PreTrainedConfig, source: PreTrainedModel, device: torch.device, copy_weights: bool
) -> PreTrainedModel:
    """Unless they are to be copied, weights that have the right type and device already are shared with the source."""
    if not source.can_generate():
        raise ValueError(f"The source has no language-model head. {_PLAIN}")
    for name, weight in source.named_parameters():
        if weight.is_meta:
            raise ValueError(f"The source's {name} is offloaded. Pass the model's id or folder instead.")
    fill = _in_backbone if isinstance(config, FewKeysConfig) else _in_own_class
    return fill(config, source, device, copy_weights).eval()


def _in_own_class(
    config: PreTrainedConfig, source: PreTrainedModel, device: torch.device, copy_weights: bool
) -> PreTrainedModel:
    if any(hasattr(module, "base_layer") for module in source.modules()):
        raise ValueError(f"The source has an adapter. {_PLAIN}")
    plain = [weight for weight in source.parameters() if type(weight) is nn.Parameter and weight.is_floating_point()]
    aliases = {id(x): nn.Parameter(x.detach().clone() if x.is_inference() else x.detach()) for x in plain}
    model = copy.deepcopy(source, dict(aliases))
    if vars(model).pop("hf_device_map", None):
        remove_hook_from_module(model, recurse=True)
    cast_weights(model, config.dtype)
    if any(weight.device != device for weight in model.parameters()):
        model.to(device)
    for weight in plain:
        if copy_weights and (alias := aliases[id(weight)]).data_ptr() == weight.data_ptr():
            alias.data = alias.data.clone()
    set_budget(model.config, config.fewkeys)
    model.config.card_metadata = config.card_metadata
    mark_converted(model.config, mechanism := str(converted_mechanism(config)))
    model.set_attn_implementation(mechanism)
    model.provenance.record(model.provenance.stored_name, None, None)  # the source may have changed since it was loaded
    return model


def _in_backbone(
    config: FewKeysConfig, source: PreTrainedModel, device: torch.device, copy_weights: bool
) -> FewKeysForCausalLM:
    with torch.device("meta"):
        model = MECHANISMS[config.mechanism](config)
    wanted = model.state_dict()
    weights = _placed(backbone_weights(source, config.dtype), config)
    for name, weight in weights.items():
        if name not in wanted or wanted[name].shape != weight.shape:
            raise ValueError(f"The source's {name} has no place in the converted model. {_PLAIN}")
    if lacking := [name for name in wanted.keys() - weights.keys() if not _is_new(name)]:
        raise ValueError(f"The source has no {min(lacking)}. Pass a whole causal LM.")
    tied = source.lm_head.weight is source.model.embed_tokens.weight
    config.tie_word_embeddings = config.tie_word_embeddings and tied
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    else:
        model.all_tied_weights_keys.clear()
    for name, weight in weights.items():
        is_untied = tied and name == "lm_head.weight"
        weights[name] = weight.to(device, config.dtype, copy=copy_weights or is_untied or weight.is_inference())
    model.load_state_dict(weights, strict=False, assign=True)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    with torch.random.fork_rng(devices=[]):  # new weights are drawn on the CPU, to be the same for every device
        for module in model.modules():
            if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
                model._init_weights(module.to_empty(device="cpu", recurse=False).to(config.dtype))
    model.generation_config = inherited_generation_config(source, config)
    return model.to(device)


def _placed(weights: dict[str, Tensor], config: FewKeysConfig) -> dict[str, Tensor]:
    """The source's weights under our names, without those that the mechanism does away with."""
    if config.mechanism == "mosrah":
        own = tuple(f"model.layers.{n}." for n in config.sparse_layers)
        return {
            name.replace(".self_attn.", ".self_attn.local.") if name.startswith(own) else name: weight
            for name, weight in weights.items()
        }
    sharing = [n for layers in getattr(config, "layer_sets", []) for n in layers[1:]]
    unused = tuple(f"model.layers.{n}.self_attn.{part}_" for n in sharing for part in "kv")
    return {name: weight for name, weight in weights.items() if not name.startswith(unused)}


def _is_new(name: str) -> bool:
    """Whether a mechanism adds this weight to a Llama's."""
    return ".self_attn." in name and not re.search(r"\.[qkvo]_(proj|norm)\.(weight|bias)$", name)
