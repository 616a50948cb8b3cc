"""Tables and the plot for docs/speed-cpu.md."""

import re
from pathlib import Path

Figures = dict[str, list[float]]  # by model
Table = list[list[str]]  # with its header first


def duration(time: float) -> str:
    return f"{time:.3g} s" if time >= 1 else f"{time * 1e3:.3g} ms"


def speed_ups(columns: list[str], times: Figures) -> Table:
    """Stock's times, then for each other model stock's time over its own."""
    table = [["", *columns]]
    for name, row in times.items():
        ratios = (stock / own for stock, own in zip(times["stock"], row, strict=True))
        table.append(
            [name, *(map(duration, row) if name == "stock" else (f"{x:.{2 if x < 2 else 1}f}x" for x in ratios))]
        )
    return table


def markdown(table: Table) -> str:
    width = len(table[0])
    rows = [table[0], ["---"] * width, *table[1:]]
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in rows)


def replace_table(page: Path, name: str, table: Table) -> None:
    """Rewrites the table under the page's <!-- name --> line."""
    marker = f"<!-- {name} -->\n"
    page.write_text(re.sub(rf"{marker}(\|.*\n)*", lambda _: f"{marker}{markdown(table)}\n", page.read_text()))


def plot(calls: list[str], figures: dict[int, Figures], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(calls), sharey=True)
    for n, (call, panel) in enumerate(zip(calls, panels, strict=True)):
        timed = {length: times for length, times in figures.items() if n < len(times["stock"])}
        for name in list(next(iter(timed.values())))[1:]:
            panel.loglog(list(timed), [x["stock"][n] / x[name][n] for x in timed.values()], ".-", label=name, base=2)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=call, xlabel="Tokens")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Stock's time over ours")
    panels[0].legend()
    figure.savefig(path, dpi=100)
