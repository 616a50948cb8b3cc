"""Native Sparse Attention: compress, select and slide, mixed by a gate."""

import math

import torch

from tests.reference.backbone import attend, best, linear, window_keys


def block_means(x, size):
    """The mean of each finished run of `size` tokens."""
    count = len(x) // size
    return x[: count * size].reshape(count, size, *x.shape[1:]).mean(1)


def finished(size, last_token):
    """The runs of `size` tokens that end at or before `last_token`."""
    return [run for run in range(last_token + 1) if (run + 1) * size - 1 <= last_token]


def blocks_by_query(layer, group_queries, summary_keys, horizon):
    compress, select = layer.config.compress_block_size, layer.config.select_block_size
    candidates = [block for block in range(horizon + 1) if block * select <= horizon]
    summaries = finished(compress, horizon)
    scores = dict.fromkeys(candidates, 0.0)
    for query in group_queries:
        probabilities = (layer.scale * summary_keys[summaries] @ query).softmax(0).tolist()
        for summary in summaries:
            scores[summary * compress // select] += probabilities[summary]
    forced = set(candidates[:1] + candidates[-2:])
    return forced | set(best(scores, set(candidates) - forced, layer.setting("nsa_select_topk") - len(forced)))


def blocks_by_key(layer, keys, i):
    select = layer.config.select_block_size
    scores = (block_means(keys, select) @ layer.weights["block_scorer.weight"]).tolist()
    candidates = finished(select, i)
    unfinished = {i // select} - set(candidates)
    return unfinished | set(best(scores, candidates, layer.setting("nsa_select_topk")))


def gates(layer, i, h):
    if layer.config.gate == "softmax":
        return layer.weights["branch_gate.weight"].softmax(0)
    return linear(layer.normalized[i], layer.weights, "branch_gate").view(-1, 3)[h].sigmoid()


def attention(layer):
    config, window = layer.config, layer.setting("sliding_window_size")
    compress, select = config.compress_block_size, config.select_block_size
    q, k, v = layer.rotate(layer.heads("q")), layer.rotate(layer.heads("k")), layer.heads("v")
    summary_k = block_means(k, compress)
    if config.read_summaries:
        summary_k = summary_k @ layer.weights["compress_proj.weight"].T
    summary_v = block_means(v, compress)

    def output(i, h, g):
        horizon = i - window if config.gate == "mass" else i
        if config.select_by == "query":
            group = q[i, g * layer.group_size : (g + 1) * layer.group_size]
            blocks = blocks_by_query(layer, group.detach(), summary_k[:, g].detach(), horizon)
        else:
            blocks = blocks_by_key(layer, k[:, g], i)
        summaries = finished(compress, horizon) if config.read_summaries else []
        if config.gate == "mass":
            summaries = [summary for summary in summaries if summary * compress // select not in blocks]
        selected = [j for j in range(horizon + 1) if j // select in blocks]
        recent = window_keys(i, window)
        layer.note("token", i, h, selected + recent)
        layer.note("summary", i, h, [j for j in range(i + 1) if j // compress in summaries])

        query = layer.scale * q[i, h]
        logits = [summary_k[summaries, g] @ query, k[selected, g] @ query, k[recent, g] @ query]
        values = [summary_v[summaries, g], v[selected, g], v[recent, g]]
        if config.select_by == "key":
            logits[1] = logits[1] + k[selected, g] @ layer.weights["block_scorer.weight"]
        if config.gate == "mass":
            logits[0] = logits[0] + math.log(compress)
            return attend(torch.cat(logits), torch.cat(values))
        return gates(layer, i, h) @ torch.stack([attend(*branch) for branch in zip(logits, values, strict=True)])

    return linear(layer.per_token_and_head(output), layer.weights, "o_proj")
