"""An evaluation's plots. A window-only row is dashed, in the colour of the first model that it serves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..data.facts import DEEPEST
from .figures import N_DEPTH_BINS, N_POSITION_BINS, Retrieval, Row

Point = tuple[float | None, float | None]  # a value and its standard error


def plot_answers(rows: Sequence[Row], source: str) -> Figure:
    def share(x: Retrieval) -> Point:
        smoothed = (x.right + 1) / (x.n_facts + 2)  # so that none or all right still has an error
        return 100 * x.right / x.n_facts, 100 * math.sqrt(smoothed * (1 - smoothed) / x.n_facts)

    tasks, lengths = rows[0].tasks, [f"{x.length:,}" for x in rows[0].by_length]
    figure = Figure(figsize=(3.5 + 2.8 * len(tasks), 6), layout="constrained")
    panels = figure.subplots(2, len(tasks), sharex=True, sharey="row", squeeze=False)
    for task, (top, bottom) in zip(tasks, panels.T, strict=True):
        results = {row.name: [x.tasks[task] for x in row.by_length] for row in rows}
        _draw(top, rows, range(len(lengths)), {name: [*map(share, xs)] for name, xs in results.items()})
        divergences = {name: [(x.answer_kl, x.answer_kl_error) for x in xs] for name, xs in results.items()}
        _draw(bottom, rows, range(len(lengths)), divergences)
        top.set(title=f"{task.capitalize()}: {tasks[task].n_facts} asked", ylim=(-4, 104))
        bottom.set_xticks(range(len(lengths)), lengths)
        bottom.set(xlabel="Tokens", xlim=(-0.5, len(lengths) - 0.5))
        bottom.set_yscale("symlog", linthresh=0.1)  # a window's is a hundred times a good model's
    panels[0, 0].set_ylabel("Exactly right, %")
    panels[1, 0].set_ylabel(f"Answer KL from {rows[0].name}, nats", parse_math=False)
    panels[1, 0].set_ylim(-0.01, max(0.1, 1.5 * panels[1, 0].get_ylim()[1]))
    panels[1, 0].yaxis.set_major_formatter("{x:g}")
    return _finished(figure, rows, "Answers after one reading of a passage", source)


def plot_perplexity(rows: Sequence[Row], source: str) -> Figure:
    def excess(row: Row) -> list[Point]:
        bins = zip(row.perplexity_by_position, rows[0].perplexity_by_position, row.loss_error_by_position, strict=True)
        return [(100 * (x / y - 1), 100 * x / y * (error or 0)) if x and y else (None, None) for x, y, error in bins]

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    _draw(axes, rows, _centres(rows[0].length, N_POSITION_BINS), {row.name: excess(row) for row in rows})
    axes.set(xlabel="Position in the passage, tokens", xlim=(0, rows[0].length))
    axes.set_ylabel(f"Perplexity above {rows[0].name}, %", parse_math=False)
    return _finished(figure, rows, "Perplexity along the passage", source)


def plot_retrieval(rows: Sequence[Row], source: str) -> Figure:
    def losses(parts: Callable[[Row], list[Retrieval]]) -> dict[str, list[Point]]:
        return {row.name: [(x.answer_loss, x.answer_loss_error) for x in parts(row)] for row in rows}

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    lengths = [f"{x.length:,}" for x in rows[0].by_length]
    _draw(left, rows, _centres(100 * DEEPEST, N_DEPTH_BINS), losses(lambda row: row.retrieval_by_depth))
    _draw(right, rows, range(len(lengths)), losses(lambda row: row.retrieval_by_length))
    left.set(title=f"By depth, in {lengths[-1]} tokens", xlabel="Place of the code in the passage, %")
    left.set(ylabel="Loss on the answer, nats", xlim=(0, 100 * DEEPEST))
    left.set_ylim(bottom=0)
    right.set(title="By length", xlabel="Tokens", xlim=(-0.5, len(lengths) - 0.5))
    right.set_xticks(range(len(lengths)), lengths)
    return _finished(figure, rows, "Recalling a planted code (lower is better)", source)


def _centres(stop: float, n_bins: int) -> list[float]:
    return [(n + 0.5) * stop / n_bins for n in range(n_bins)]


def _draw(axes: Axes, rows: Sequence[Row], x: Sequence[float], points: dict[str, list[Point]]) -> None:
    """`x` is evenly spaced. The models stand a little apart, so that their error bars don't overlap."""
    colours = {rows[0].name: "black"}
    windows = {row.baseline for row in rows}
    spread = 0.25 * (x[1] - x[0] if len(x) > 1 else 1) / len(rows)
    for n, row in enumerate(rows):
        colour = colours.setdefault(row.name, f"C{n - 1}")
        colours.setdefault(row.baseline or row.name, colour)
        y, errors = ([_finite(value) for value in part] for part in zip(*points[row.name], strict=True))
        shifted = [place + (n - (len(rows) - 1) / 2) * spread for place in x]
        axes.errorbar(shifted, y, errors, fmt="x--" if row.name in windows else "o-", color=colour, capsize=2, ms=5)
    axes.grid(alpha=0.3)


def _finite(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.nan


def _finished(figure: Figure, rows: Sequence[Row], title: str, source: str) -> Figure:
    figure.suptitle(f"{title}: {source}" if source else title, parse_math=False)  # a name may hold dollar signs
    handles: Any = figure.axes[0].containers
    names = [row.name for row in rows]
    legend = figure.legend(handles, names, loc="outside right center", title="Bars: one standard error")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
