"""Puts a pretrained model's weights into one of our classes."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..configuration.base import FewKeysConfig
from ..modeling.causal_lm import FewKeysForCausalLM
from ..modeling.mechanisms import MECHANISMS
from ..utils.loading import inherited_generation_config


def with_weights(
    config: FewKeysConfig, source: PreTrainedModel, device: torch.device, copy_weights: bool
) -> FewKeysForCausalLM:
    """Unless they are to be copied, weights that have the right type and device already are shared with the source."""
    with torch.device("meta"):
        model = MECHANISMS[config.mechanism](config)
    wanted = model.state_dict()
    weights = _placed(source.state_dict(), config)
    for name, weight in weights.items():
        if name not in wanted or wanted[name].shape != weight.shape:
            raise ValueError(
                f"The source's {name} has no place in the converted model. "
                "Pass a plain causal LM, with any adapters merged."
            )
        if weight.is_meta:
            raise ValueError(f"The source's {name} is offloaded. Pass the model's id or folder instead.")
    if lacking := [name for name in wanted.keys() - weights.keys() if not _is_ours(name)]:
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
    return model.to(device).eval()


def _placed(weights: dict[str, Tensor], config: FewKeysConfig) -> dict[str, Tensor]:
    """The source's weights under our names, without those that the mechanism does away with."""
    if config.mechanism == "mosrah":
        return {name.replace(".self_attn.", ".self_attn.local."): weight for name, weight in weights.items()}
    borrowers = [n for layers in getattr(config, "layer_sets", []) for n in layers[1:]]
    unused = tuple(f"model.layers.{n}.self_attn.{part}_" for n in borrowers for part in "kv")
    return {name: weight for name, weight in weights.items() if not name.startswith(unused)}


def _is_ours(name: str) -> bool:
    return any(part in name for part in (".compress_proj.", ".memory_", ".router.", ".ensemble."))
