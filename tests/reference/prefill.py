"""The tiled prefill of one document, by loops over tiles, heads and queries."""

import math

import torch

TILE, WINDOW, SINKS, TAIL = 128, 128, 64, 32


def key_weights(q, k, tile, kv_head, threshold, seed):
    """For the keys before the tile's window. `q` (G, T, D) is the group's, already scaled, and `k` is (T, D)."""
    n_far = tile - WINDOW

    def squares(queries, place):
        row = torch.zeros(len(k), dtype=k.dtype)
        row[: tile + place + 1] = (k[: tile + place + 1] @ queries[tile + place]).softmax(0) ** 2
        return row

    mean_square = 0
    for n, queries in enumerate(q):
        own = queries[tile : tile + TILE]
        outliers = (own - own.mean(0)).norm(dim=1).argsort(descending=True)[:4].tolist()
        even = range((2 * n + 1) * 8 // len(q), TILE, 16)
        coarse = torch.stack([squares(queries, place) for place in [*even, *outliers]]).mean(0)
        mean_square = mean_square + coarse / len(q)
        if coarse[SINKS:n_far].sum() > 0.015:
            mean_square += torch.stack([squares(queries, place) for place in range(1, TILE, 2)]).mean(0) / len(q)
    scores, weights = mean_square.sqrt().tolist(), [1.0] * SINKS
    for j in range(SINKS, n_far):
        chance = min(max(scores[j], sum(scores[j - 13 : j + 14]) / 27) * math.sqrt(tile) / threshold, 1)
        uniform = (j + tile // TILE + 101 * kv_head + 1009 * seed) * (5**0.5 - 1) / 2 % 1
        weights.append(min(1 / chance, 8) if chance > uniform else 0)
    return torch.tensor(weights, dtype=k.dtype)


def tiled_prefill(q, k, v, threshold, first, seed):
    """(H, T, D) from (H, T, D) and twice (Hkv, T, D), and the share of the far keys that was drawn."""
    group, length, out, drawn = len(q) // len(k), q.shape[1], torch.empty_like(q), []
    q = q * q.shape[2] ** -0.5
    for kv_head in range(len(k)):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        for tile in range(0, length, TILE):
            weights = torch.ones(length, dtype=k.dtype)
            if first <= tile and tile + TILE + TAIL <= length:
                weights[: tile - WINDOW] = key_weights(q[heads], k[kv_head], tile, kv_head, threshold, seed)
                drawn.append(weights[: tile - WINDOW] > 0)
            for i in range(tile, min(tile + TILE, length)):
                logits = q[heads, i] @ k[kv_head, : i + 1].T + weights[: i + 1].log()
                out[heads, i] = logits.softmax(1) @ v[kv_head, : i + 1]
    return out, float(torch.cat(drawn).float().mean())
