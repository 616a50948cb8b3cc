"""Sets of layers share K and V, and each earlier set leaves one memory slot."""

from itertools import accumulate

import torch

from tests.reference.backbone import attend, is_plain, linear, window_keys


def first_layers(config):
    layers = [index for index in range(config.num_hidden_layers) if not is_plain(config, index)]
    if isinstance(config.kv_share_group, int):
        return layers[:: config.kv_share_group]
    return [layers[place] for place in [0, *accumulate(config.kv_share_group[:-1])]]


def start_set(layer):
    x = layer.normalized if layer.config.normalize_kv_input else layer.residual
    k, v = layer.rotate(layer.heads("k", x)), layer.heads("v", x)
    memory_values = torch.stack([v[: i + 1].mean(0) for i in range(len(v))])
    memory_keys = None
    if "memory_key_proj.weight" in layer.weights:
        memory_keys = (memory_values.flatten(1) @ layer.weights["memory_key_proj.weight"].T).view_as(v)
    return {"k": k, "v": v, "memory_keys": memory_keys, "memory_values": memory_values}


def read_memory(earlier_sets, query, i, g):
    values = torch.stack([earlier["memory_values"][i, g] for earlier in earlier_sets])
    if len(earlier_sets) == 1:  # A softmax over one slot is 1, whatever its key.
        return values[0]
    return attend(torch.stack([earlier["memory_keys"][i, g] for earlier in earlier_sets]) @ query, values)


def attention(layer):
    config = layer.config
    if layer.index in first_layers(config):
        layer.shared.setdefault("sets", []).append(start_set(layer))
    *earlier_sets, own = layer.shared["sets"]
    unrotated_q = layer.heads("q")
    q, window = layer.rotate(unrotated_q), layer.setting("sliding_window")
    if isinstance(config.sliding_window, int) and "sliding_attention" in (config.layer_types or []):
        window = None

    def output(i, h, g):
        keys = window_keys(i, window, config.n_sink)
        layer.note("token", i, h, keys)
        result = attend(layer.scale * own["k"][keys, g] @ q[i, h], own["v"][keys, g])
        if config.use_memory and earlier_sets:
            layer.note("memory", i, h, range(len(earlier_sets)))
            memory = read_memory(earlier_sets, layer.scale * unrotated_q[i, h], i, g)
            result = result + layer.weights["memory_gate.weight"] * memory
        return result

    return linear(layer.per_token_and_head(output), layer.weights, "o_proj")
