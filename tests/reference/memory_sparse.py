"""Memory Sparse Attention with IndexCache: one softmax over memory slots and chosen keys."""

import torch
import torch.nn.functional as F

from tests.reference.backbone import attend, best, is_plain, linear, window_keys


def straight_through(x, quantized):
    return quantized.detach() + (x - x.detach())


def ternary_linear(x, weights, name):
    weight = weights[f"{name}.weight"]
    magnitude = weight.abs().mean().clamp(min=1e-5)
    weight = straight_through(weight, (weight / magnitude).round().clamp(-1, 1) * magnitude)
    steps = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
    x = straight_through(x, (x * steps).round().clamp(-128, 127) / steps)
    return F.linear(x, weight, weights.get(f"{name}.bias"))


def is_full(layer):
    config = layer.config
    if config.index_topk_pattern is not None:
        return config.index_topk_pattern[layer.index] == "F"
    dense_before = sum(is_plain(config, index) for index in range(layer.index))
    return (layer.index - dense_before) % config.index_topk_freq == 0


def visible_keys(layer, i, h):
    local_heads = layer.config.num_local_heads
    if local_heads is None:
        local_heads = layer.config.num_key_value_heads // 2
    return window_keys(i, layer.setting("local_window_size") if h // layer.group_size < local_heads else None)


def pick(layer, q, k, i):
    """The list of keys that each query head of token i is given."""
    heads = range(layer.config.num_attention_heads)
    budget, recent = layer.setting("sparse_topk"), layer.setting("recent_window_size")
    lists, summed = [], {}
    for h in heads:
        keys = visible_keys(layer, i, h)
        logits = layer.scale * k[keys, h // layer.group_size] @ q[i, h]
        lists.append(best(dict(zip(keys, logits.tolist(), strict=True)), [j for j in keys if i - j >= recent], budget))
        for j, probability in zip(keys, logits.softmax(0).tolist(), strict=True):
            summed[j] = summed.get(j, 0.0) + probability
    if layer.config.index_scope == "head":
        return lists
    return [best(summed, [j for j in summed if i - j >= recent], budget)] * len(heads)


def attention(layer):
    config, weights, recent = layer.config, layer.weights, layer.setting("recent_window_size")
    project = ternary_linear if config.ternary_projections else linear
    unrotated_q, k, v = (layer.heads(which, project=project) for which in "qkv")
    q, k = layer.rotate(unrotated_q), layer.rotate(k)
    if is_full(layer):
        layer.shared["lists"] = [pick(layer, q.detach(), k.detach(), i) for i in range(len(q))]

    def output(i, h, g):
        keys = [j for j in visible_keys(layer, i, h) if i - j < recent or j in layer.shared["lists"][i][h]]
        layer.note("token", i, h, keys)
        layer.note("memory", i, h, range(config.n_memory_tokens))
        logits, values = layer.scale * k[keys, g] @ q[i, h], v[keys, g]
        if config.n_memory_tokens:
            slots = layer.scale * weights["memory_keys.weight"][g] @ unrotated_q[i, h]
            logits = torch.cat([slots + weights["memory_bias.weight"][h], logits])
            values = torch.cat([weights["memory_values.weight"][g], values])
        return attend(logits, values)

    return project(layer.per_token_and_head(output), weights, "o_proj")
