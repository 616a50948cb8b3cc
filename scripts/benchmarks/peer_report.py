"""The table and the README's plot, from the results file of peers.py."""

import math
from pathlib import Path
from typing import Any

from .cpu_report import Table, duration

Results = dict[str, Any]  # "setting", checksums of the "passages", and "cells" by "rows x length" and engine
ENGINES = {
    "stock": "stock transformers",
    "llama.cpp": "llama.cpp",
    "openvino": "OpenVINO GenAI",
    "dense": "fewkeys, dense",
    "nsa": "fewkeys, nsa",
    "memory_sparse": "fewkeys, memory_sparse",
}
_COLOURS = {"dense": "#9ECAE1", "nsa": "#0072B2", "memory_sparse": "#0072B2"}


def _by_shape(results: Results) -> dict[tuple[int, ...], dict[str, Any]]:
    measured = sorted((tuple(map(int, shape.split(" x "))), cells) for shape, cells in results["cells"].items())
    return {shape: {name: cells[name] for name in ENGINES if name in cells} for shape, cells in measured}


def title(results: Results) -> str:
    return "{model} in bfloat16, {threads} threads, {processor}".format(**results["setting"])


def table(results: Results) -> Table:
    """A ratio is OpenVINO's time over the engine's."""
    lines = [["Tokens", "Engine", "First token", "Next token", "Compiled", "Peak memory", "Right"]]
    for (rows, length), cells in _by_shape(results).items():
        for name, cell in cells.items():
            peer = {} if name == "openvino" else cells.get("openvino", {})
            line = [f"{rows} rows of {length:,}" if rows > 1 else f"{length:,}", ENGINES[name]]
            line += [_time(cell[key], peer.get(key)) for key in ("first_token_seconds", "next_token_seconds")]
            line += [""]
            if "compiled_seconds" in cell:
                step = _time(cell["compiled_seconds"], peer.get("next_token_seconds"))
                line[-1] = f"{step}, after {duration(cell['compile_seconds'])}"
            line += [f"{cell['peak_bytes'] / 1e9:.1f} GB" if cell["peak_bytes"] else ""]
            lines.append([*line, f"{cell['right']} of {cell['asked']}" if cell["asked"] else ""])
    return lines


def _time(seconds: float, peer: float | None) -> str:
    return f"{duration(seconds)} ({peer / seconds:.2f}x)" if peer else duration(seconds)


def plot(results: Results, path: Path) -> None:
    """The two greatest lengths of a single row."""
    from matplotlib.figure import Figure

    shown = [(length, cells) for (rows, length), cells in _by_shape(results).items() if rows == 1][-2:]
    if not shown:
        return
    heights = [len(cells) + 1 for _, cells in shown]
    figure = Figure(figsize=(11, 1 + 0.32 * sum(heights)), layout="constrained", facecolor="white")
    panels = figure.subplots(len(shown), 3, sharey="row", squeeze=False, height_ratios=heights)
    for (length, cells), (first, later, answers) in zip(shown, panels, strict=True):
        names, colours = [ENGINES[name] for name in cells], [_COLOURS.get(name, "#999999") for name in cells]
        for axes, key in (first, "first_token_seconds"), (later, "next_token_seconds"):
            times = [cell[key] for cell in cells.values()]
            axes.bar_label(axes.barh(names, times, color=colours), [*map(duration, times)], padding=3)
            axes.set_xlim(0, 1.25 * max(times))
        counts = [(cell["right"], cell["asked"]) for cell in cells.values()]
        shares = [right / max(asked, 1) for right, asked in counts]
        errors = [math.sqrt(x * (1 - x) / max(asked, 1)) for x, (_, asked) in zip(shares, counts, strict=True)]
        labels = [f"{right} of {asked}" if asked else "not asked" for right, asked in counts]
        answers.bar_label(answers.barh(names, shares, xerr=errors, capsize=2, color=colours), labels, padding=3)
        answers.set_xlim(0, 1.3)
        headings = f"{length:,} tokens: time to the first token", "Time per further token", "Right answers, ± 1 s.e."
        for axes, heading in zip((first, later, answers), headings, strict=True):
            axes.set_title(heading, loc="left", size="medium", weight="bold")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.set_xticks([])
            axes.tick_params(left=False)
        first.invert_yaxis()
    figure.suptitle(title(results), parse_math=False)
    figure.savefig(path, dpi=130)
