"""A local window, plus heads that see only the tokens routed to them."""

from dataclasses import replace

import torch

from tests.reference.backbone import attend, best, linear, rotate, under, windowed_attention


def route(config, logits):
    """The heads that each token goes to."""
    heads, count = set(range(config.num_mosrah_heads)), config.num_selected_heads
    routes, free = [], heads
    for scores in logits.tolist():
        routes.append(best(scores, free, count))
        if config.routing == "balanced":
            free = (free - set(routes[-1])) or heads
    return routes


def mean_regret(config, probabilities, routes):
    round_size = config.num_mosrah_heads // config.num_selected_heads
    regrets = [
        probabilities[start : start + round_size, head].max() - probabilities[i, head]
        for start in range(0, len(routes) - round_size + 1, round_size)
        for i in range(start, start + round_size)
        for head in routes[i]
    ]
    return torch.stack(regrets).mean() if regrets else probabilities.new_zeros(())


def load_balancing_loss(config, probabilities, routes):
    heads, assignments = range(config.num_mosrah_heads), len(routes) * config.num_selected_heads
    shares = [sum(head in chosen for chosen in routes) / assignments for head in heads]
    return len(heads) * sum(shares[head] * probabilities[:, head].mean() for head in heads)


def routed_head(config, weights, head, x, positions):
    """The outputs of one head for the tokens x (n, hidden) that it was given, in order."""
    q, k, v = (x @ weights[f"{which}_proj"][head] for which in "qkv")
    q, k = (rotate(part[:, None], positions, config.mosrah_rope_parameters, config)[:, 0] for part in (q, k))
    outputs = [attend(config.head_dim**-0.5 * k[: i + 1] @ q[i], v[: i + 1]) for i in range(len(x))]
    return [output @ weights["o_proj"][head] for output in outputs]


def global_heads(layer):
    """Plain causal attention, with one key head per query head. They are numbered after the local heads."""
    q, k, v = layer.rotate(layer.heads("q")), layer.rotate(layer.heads("k")), layer.heads("v")

    def output(i, h):
        layer.note("token", i, layer.config.num_attention_heads + h, range(i + 1))
        return attend(layer.scale * k[: i + 1, h] @ q[i, h], v[: i + 1, h])

    heads = [torch.cat([output(i, h) for h in range(layer.config.num_global_heads)]) for i in range(len(q))]
    return linear(torch.stack(heads), layer.weights, "o_proj")


def attention(layer):
    config, x = layer.config, layer.normalized
    local_layer = replace(layer, weights=under("local.", layer.weights))
    local = windowed_attention(local_layer, layer.setting("window_size"), config.n_sink)
    if config.num_global_heads:
        local = local + global_heads(replace(layer, weights=under("global_heads.", layer.weights)))

    logits = x @ layer.weights["router.weight"].T
    routes = route(config, logits)
    loss = mean_regret if config.routing == "balanced" else load_balancing_loss
    layer.shared.setdefault("aux_losses", []).append(loss(config, logits.softmax(-1), routes))

    outputs = {}
    for head in range(config.num_mosrah_heads):
        tokens = [i for i, chosen in enumerate(routes) if head in chosen]
        for i in tokens:
            layer.note("routed", i, head, [j for j in tokens if j <= i])
        positions = [layer.positions[i] for i in tokens]
        if config.rope_mode == "semantic_sequence":
            positions = list(range(len(tokens)))
        results = routed_head(config, under("ensemble.", layer.weights), head, x[tokens], positions)
        outputs[head] = dict(zip(tokens, results, strict=True))
    routed = [
        attend(logits[i, chosen], torch.stack([outputs[head][i] for head in chosen])) for i, chosen in enumerate(routes)
    ]
    return local + torch.stack(routed)
