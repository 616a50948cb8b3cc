"""Draws a trace as a map, or over its text as HTML."""

import html
from typing import NamedTuple

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Patch

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = {
    "full": "#56B4E9",
    "window": "#0072B2",
    "selected": "#E69F00",
    "routed": "#D55E00",
    "summary": "#009E73",
    "memory": "#CC79A7",
}
_RGB = torch.tensor([list(bytes.fromhex(colour[1:])) for colour in COLOURS.values()]) / 255
_SUMMARY, _MEMORY = (list(COLOURS).index(part) for part in ("summary", "memory"))
_UNREAD = 0.94  # a grey
_FAINTEST = 0.3  # the opacity of a key that a single head of very many reads
_MOST_LABELS = 64
_MOST_COLUMNS = 512  # fewer than the pixels, so that no single key is lost


class Shares(NamedTuple):
    """The share of the heads that read each key."""

    tokens: Tensor  # (parts, rows, tokens), in the order of COLOURS
    memory: Tensor  # (1, rows, entries)

    @property
    def parts(self) -> list[str]:
        """Those that occur."""
        parts = [part for part, shares in zip(COLOURS, self.tokens, strict=True) if shares.any()]
        return parts + ["memory"] * bool(self.memory.any())


def _colours(shares: Tensor) -> tuple[Tensor, Tensor]:
    """(parts, ...) -> RGB (..., 3) and opacity (..., 1). A token's own key hides the summary that covers it."""
    own = shares.sum(0) - shares[_SUMMARY]
    shares = shares.clone()
    shares[_SUMMARY] *= own == 0
    total = shares.sum(0)[..., None]
    return shares.movedim(0, -1) @ _RGB / total.clamp(min=1e-9), torch.lerp(total.clamp(max=1), total.sign(), _FAINTEST)


def marked_text(tokens: list[str], query: int, shares: Shares) -> str:
    rgb, opacity = _colours(shares.tokens[:, 0])
    spans = []
    for n, (token, (r, g, b), (alpha,)) in enumerate(zip(tokens, (255 * rgb).tolist(), opacity.tolist(), strict=True)):
        style = f"background:rgba({r:.0f},{g:.0f},{b:.0f},{0.6 * alpha:.2f})" + ";outline:2px solid" * (n == query)
        spans.append(f'<span title="{n}" style="{style}">{html.escape(token)}</span>')
    names = {part: part for part in shares.parts}
    if "memory" in names:
        names["memory"] = f"and {int(shares.memory.count_nonzero())} in memory"
    legend = " ".join(f'<span style="background:{COLOURS[part]}99">{name}</span>' for part, name in names.items())
    return f'<div><p>Query {query} reads: {legend}</p><p style="white-space:pre-wrap">{"".join(spans)}</p></div>'


def _image(shares: Tensor) -> Tensor:
    """(rows, columns, 3). Where tokens outnumber the columns, each shows the most read of its tokens."""
    if shares.shape[2] > _MOST_COLUMNS:
        shares = torch.nn.functional.adaptive_max_pool1d(shares, _MOST_COLUMNS)
    rgb, opacity = _colours(shares)
    return (rgb * opacity + _UNREAD * (1 - opacity)).clamp(0, 1)


def draw_map(tokens: list[str], labels: list[str], shares: Shares, title: str) -> Figure:
    n_rows, has_memory = len(labels), "memory" in shares.parts
    # An opaque ground keeps the text legible on a dark page.
    figure = Figure((9, 1.6 + min(0.22 * n_rows, 7)), dpi=160, layout="constrained", facecolor="white")
    widths = [1, min(max(shares.memory.shape[2] / len(tokens), 0.03), 0.2)][: 1 + has_memory]
    panels = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
    memory = shares.memory * (torch.arange(len(COLOURS)) == _MEMORY)[:, None, None]
    for axes, part in zip(panels, (shares.tokens, memory), strict=False):
        n_columns = part.shape[2]
        extent = -0.5, n_columns - 0.5, n_rows - 0.5, -0.5
        axes.imshow(_image(part).numpy(), aspect="auto", interpolation="nearest", extent=extent)
        if n_columns <= _MOST_LABELS:
            axes.vlines([n + 0.5 for n in range(n_columns)], *extent[2:], color="white", linewidth=0.8)
        if n_rows <= _MOST_LABELS:
            axes.hlines([n + 0.5 for n in range(n_rows)], *extent[:2], color="white", linewidth=min(24 / n_rows, 3))
        axes.set(xlim=extent[:2], ylim=extent[2:], frame_on=False)
        axes.tick_params(length=0)
        if part is memory:
            axes.set_xticks([])
    every = -(-n_rows // 32)
    panels[0].set_yticks(range(0, n_rows, every), labels[::every])
    if len(tokens) <= _MOST_LABELS:
        names = [repr(token.strip(" "))[1:-1][:12] for token in tokens]  # line ends become \n
        panels[0].set_xticks(range(len(tokens)), names, rotation=90, size=8, parse_math=False, usetex=False)
    else:
        panels[0].set_xlabel("Position")
    panels[0].set_title(title, loc="left", size=10)
    handles = [Patch(facecolor=COLOURS[part], label=part) for part in shares.parts]
    handles.append(Patch(facecolor=str(_UNREAD), label="not read"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure
