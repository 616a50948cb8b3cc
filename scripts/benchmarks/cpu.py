"""Whole models on the CPU, beside stock transformers with SDPA. Each case returns one table of docs/speed-cpu.md."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fewkeys
from fewkeys.compat import CACHE_NAME
from fewkeys.modeling.attention import SharedIndices, Step
from fewkeys.ops.layout import Layout

from .cpu_memory import time_and_peak
from .cpu_models import MECHANISMS, SMOLLM2, build, build_all, compare, time_training, tokens
from .cpu_report import Figures, Table, plot, speed_ups
from .timing import medians, seconds
from .whole_model import time_generate

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
NEW_TOKENS = 24
_ALL = ("stock", *MECHANISMS)


class Plan(NamedTuple):
    """The lengths of the cases."""

    sweep: Sequence[int] = (64, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
    medium: int = 8192
    long: int = 32768
    longest: int = 131072
    plot_path: str | None = None


QUICK = Plan((64, 512, 2048), medium=2048, long=4096, longest=16384)


def _label(length: int) -> str:
    return str(length) if length % 1024 else f"{length // 1024}K"


def _generation(title: str, models: dict[str, Any], prompt: Tensor, repeats: int = 1, **options: Any) -> Figures:
    """Seconds for the prefill and for a decode step. A shorter run first compiles the kernels."""
    for model in models.values():
        time_generate(model, prompt[:1, :2048], 2)
    return compare(title, models, lambda model: time_generate(model, prompt, NEW_TOKENS, **options), repeats)


def _training(title: str, models: dict[str, Any], text: Tensor, repeats: int = 1, **inputs: Any) -> Figures:
    for model in models.values():
        time_training(model, text[:1, :300])
    return compare(title, models, lambda model: [time_training(model, text, **inputs)], repeats)


def _joined(*parts: Figures) -> Figures:
    return {name: [x for part in parts for x in part[name]] for name in parts[0]}


def _cache_bytes(model: Any, text: Tensor) -> list[float]:
    """In use, and allocated."""
    with torch.no_grad():
        cache = model(text, logits_to_keep=1)[CACHE_NAME]
    return [cache.nbytes, sum(x.nbytes for layer in cache.layers for x in layer.tensors.values())]


def pretrained(plan: Plan) -> Table:
    """The real SmolLM2-135M, reading Python's language reference."""
    text = AutoTokenizer.from_pretrained(PRETRAINED)("\n".join(topics.values()), return_tensors="pt", verbose=False)
    models = {"stock": AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16)}
    for name in ("nsa", "memory_sparse"):
        models[f"{name}, converted"] = fewkeys.convert(models["stock"], name)
        models[f"{name}, converted, with `dense_prompt`"] = dense = fewkeys.convert(models["stock"], name)
        dense.generate = partial(dense.generate, dense_prompt=True)
        models[f"{name}, by `attn_implementation`"] = AutoModelForCausalLM.from_pretrained(
            PRETRAINED, dtype=torch.bfloat16, attn_implementation=name
        )
    lengths = {plan.medium: 1, 512: 3}
    parts = [_generation(f"pretrained, {n}", models, text.input_ids[:, :n], repeats) for n, repeats in lengths.items()]
    return speed_ups([f"{call}, {_label(n)}" for n in lengths for call in ("Prefill", "Decode")], _joined(*parts))


def long(plan: Plan) -> Table:
    models, text = build_all(layers=6), tokens(1, plan.long)
    times = _joined(_generation("long", models, text), _training("training", models, text[:, : plan.long // 2]))
    label = _label(plan.long)
    table = speed_ups([f"Prefill, {label}", f"Decode, {label}", f"Training step, {_label(plan.long // 2)}"], times)
    stock = 6 * 2 * plan.long * SMOLLM2["num_key_value_heads"] * SMOLLM2["head_dim"] * torch.bfloat16.itemsize
    table[0] += ["Cache bytes over stock's", "Spare capacity"]
    table[1] += [f"{stock / 1e6:.0f} MB", ""]
    del models["stock"]
    for row, (used, held) in zip(
        table[2:], compare("caches", models, lambda m: _cache_bytes(m, text)).values(), strict=True
    ):
        row += [f"{used / stock:.3f}", f"{held / used - 1:.0%}"]
    return table


def lengths(plan: Plan) -> Table:
    models, figures = build_all(layers=2), {}
    for length in plan.sweep:
        text, repeats = tokens(1, length), 9 if length <= 1024 else 3 if length <= 4096 else 1
        parts = [_generation(f"{length} tokens", models, text, repeats)]
        if length <= plan.medium:
            parts.append(_training("training", models, text, repeats))
        figures[length] = _joined(*parts)
    calls = ["Prefill", "Decode", "Training step"]
    if plan.plot_path:
        plot(calls, figures, plan.plot_path)
    table = [["", *map(_label, figures)]]
    for n, call in enumerate(calls):
        times = {name: [x[name][n] for x in figures.values() if n < len(x[name])] for name in models}
        table += [[f"**{call}**"], *speed_ups([], times)[1:]]
    return table


def shapes(plan: Plan) -> Table:
    table = [["Heads, key heads, head size", "Stock", *MECHANISMS]]
    cases = [(9, 3, 64, torch.float32), (8, 8, 64, torch.bfloat16), (8, 1, 64, torch.bfloat16)]
    cases += [(4, 4, 128, torch.bfloat16), (9, 3, 128, torch.bfloat16), (8, 1, 128, torch.bfloat16)]
    for heads, kv_heads, size, dtype in cases:
        shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
        title = f"{heads}, {kv_heads}, {size}, {str(dtype).removeprefix('torch.')}"
        times = _generation(title, build_all(2, _ALL, dtype=dtype, **shape), tokens(1, plan.medium))
        table.append([title, *(" / ".join(row[1:]) for row in speed_ups([], times)[1:])])
    return table


def batches(plan: Plan) -> Table:
    """Padding, packing, beams, and a few hundred more tokens for a long cache."""
    models, length = build_all(2, _ALL), plan.medium
    ragged = torch.arange(length // 2) >= torch.arange(8)[:, None] * (length // 16)
    positions = torch.cat([torch.arange(n) for n in (length // 2 + 5, length // 4, length // 4 - 5)])[None]

    @torch.no_grad()
    def continued(model: Any) -> list[float]:
        cache, more = model(tokens(1, 2 * length), logits_to_keep=1)[CACHE_NAME], tokens(1, 300)
        return [sorted(seconds(lambda: model(more, logits_to_keep=1, **{CACHE_NAME: cache})) for _ in range(3))[1]]

    beams = _generation("beams", models, tokens(1, length), num_beams=4)
    times = _joined(
        _generation("ragged", models, tokens(*ragged.shape), attention_mask=ragged),
        _training("packed", models, tokens(1, length), position_ids=positions),
        {name: figures[1:] for name, figures in beams.items()},
        compare("continued", models, continued),
    )
    columns = [f"8 rows of {_label(length // 16)} to {_label(length // 2)}: prefill", "and decode"]
    columns += [f"Training on 3 documents in {_label(length)}", f"Decode, 4 beams, {_label(length)}"]
    return speed_ups([*columns, f"300 tokens after {_label(2 * length)}"], times)


def memory(plan: Plan) -> Table:
    runs = [(plan.long // 2, False), (plan.long, False), (plan.medium // 2, True), (plan.medium, True)]
    peaks = compare("memory", {x: x for x in _ALL}, lambda name: [time_and_peak(name, 4, *run)[1] for run in runs])
    table = [["", *(f"{'Training step' if training else 'Prefill'}, {_label(n)}" for n, training in runs)]]
    for name, row in peaks.items():
        table.append([name, *(f"{x / 1e6:.0f} MB ({x / y:.2f})" for x, y in zip(row, peaks["stock"], strict=True))])
    return table


def int8(plan: Plan) -> Table:
    """A stock Llama on our attention throughout, so that only the caches differ."""
    quantized = {"cache_implementation": "quantized", "prefill_chunk_size": 1024}
    runs = {
        "ours, 16 bits": ({}, {}),
        "ours, `int8`": ({"fewkeys": {"cache_dtype": "int8"}}, {}),
        "`QuantizedCache`, 4 bits by quanto": ({}, quantized),
    }
    table = [["Cache", f"Peak memory, {_label(plan.long)}"]]
    for name, (fields, options) in runs.items():
        _, peak = time_and_peak("stock", 4, plan.long, False, {"attn_implementation": "dense", **fields}, **options)
        table.append([name, f"{peak / 1e6:.0f} MB"])
    return table


def longest(plan: Plan) -> Table:
    figures = compare("longest", {x: x for x in MECHANISMS}, lambda name: time_and_peak(name, 2, plan.longest, False))
    rows = [[name, f"{time:.3g} s", f"{peak / 1e9:.2f} GB"] for name, (time, peak) in figures.items()]
    return [["", f"Prefill, {_label(plan.longest)}", "Peak memory"], *rows]


@torch.no_grad()
def peer(plan: Plan) -> Table:
    """One attention layer with its projections, under our default block sizes, budget and window."""
    if importlib.util.find_spec("native_sparse_attention_pytorch") is None:
        raise SystemExit("The peer is missing. Run `pip install -e '.[benchmark]'`, or leave it out with --only.")
    from native_sparse_attention_pytorch import SparseAttention

    length = plan.medium // 2
    table = [[f"One layer, {_label(length)}", "native-sparse-attention-pytorch", "nsa", "Speed-up"]]
    for dtype in (torch.bfloat16, torch.float32):
        model = build("nsa", 1, dtype).model
        config, layer = model.config, model.layers[0]
        theirs = SparseAttention(
            dim=config.hidden_size,
            dim_head=config.head_dim,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            sliding_window_size=config.sliding_window_size,
            compress_block_size=config.compress_block_size,
            compress_block_sliding_stride=config.compress_block_size,
            selection_block_size=config.select_block_size,
            num_selected_blocks=config.nsa_select_topk - 1,  # it adds the query's own block
            causal=True,
            norm=False,
        ).to(dtype)
        x = torch.randn(1, length, config.hidden_size, dtype=dtype)

        def ours(model: Any = model, layer: Any = layer, x: Tensor = x) -> object:
            layout = Layout.without_past(x.new_ones(x.shape[:2], dtype=torch.bool), None, model.config.alignment)
            store = layer.cache_class(model.config, 0, kept=False)
            rotation = model.rope.at(layout.index, x.dtype)
            return layer.self_attn(x, x, Step(model.config, 0, layout, store, SharedIndices(), rotation=rotation))

        sides = {"theirs": partial(seconds, partial(theirs.eval(), x)), "ours": partial(seconds, ours)}
        slow, fast = medians(sides, repeats=3).values()
        table.append(
            [str(dtype).removeprefix("torch."), f"{slow:.3g} s", f"{fast * 1e3:.3g} ms", f"{slow / fast:.0f}x"]
        )
    return table


CASES: dict[str, Callable[[Plan], Table]] = {
    case.__name__: case for case in (pretrained, long, lengths, shapes, batches, memory, int8, longest, peer)
}
