"""Draws docs/images/reads-*.png: what one query reads in tiny random models, and in the example of docs/tracing.md."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

import fewkeys

DOCS = Path(__file__).resolve().parents[1] / "docs"
LENGTH = 48
SIZES = {"vocab_size": LENGTH, "hidden_size": 32, "num_attention_heads": 2}


def draw(config: PreTrainedConfig, rows: str, labels: list[str]) -> None:
    torch.manual_seed(0)
    figure = fewkeys.trace_keys(AutoModelForCausalLM.from_config(config), list(range(LENGTH))).plot(rows)
    figure.axes[0].set_yticklabels(labels)
    figure.savefig(DOCS / f"images/reads-{config.mechanism}.png")


def draw_mechanisms() -> None:
    blocks = {
        "compress_block_size": 2,
        "select_block_size": 4,
        "nsa_select_topk": 5,
        "gate": "sigmoid",
        "qk_norm": False,
    }
    nsa = fewkeys.NSAConfig(**SIZES, **blocks, num_hidden_layers=1, num_key_value_heads=1, sliding_window_size=10)
    draw(nsa, "parts", ["compress", "select", "slide"])

    budget = {"n_memory_tokens": 3, "sparse_topk": 5, "local_window_size": 12, "qk_norm": False}
    heads = [f"{layer} layer, {head} head" for layer in ("Full", "Shared") for head in ("local", "other")]
    draw(fewkeys.MemorySparseConfig(**SIZES, **budget, num_hidden_layers=2), "heads", heads)

    layers = [f"set {n // 2}, layer {n}" for n in range(6)]
    draw(fewkeys.GrowingMemoryConfig(**SIZES, num_hidden_layers=6), "layers", layers)

    routing: dict[str, int | str] = {"num_mosrah_heads": 6, "num_selected_heads": 2, "window_size": 10}
    routing |= {"routing": "balanced", "num_global_heads": 0}
    heads = [f"{path} head" for path in ("local", "local", "routed", "routed")]
    draw(fewkeys.MoSRAHConfig(**SIZES, **routing, num_hidden_layers=1), "heads", heads)


def draw_example() -> None:
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "tracing.md").read_text(encoding="utf-8"), re.DOTALL)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(example, {})
        shutil.copyfile("reads.png", DOCS / "images/reads-example.png")


if __name__ == "__main__":
    draw_mechanisms()
    draw_example()
