"""The tables of `make test-gpu`, and the break-evens that follow from them."""

import math
from collections.abc import Iterator

from fewkeys.configuration.base import STRICT_UP_TO
from fewkeys.modeling.decode import GPU_BREAK_EVEN, skipped_elements

from .pretrained_gpu import SIDES, STOCK, Plan, Point, Times

Results = dict[tuple[str, Point, str], Times]  # by shape, point and side
MECHANISMS = ("nsa", "memory_sparse")
_MARGIN = 1.05  # by which a sparse step must win, to be told from noise
_FLOOR = 0.95  # of stock's speed
_TABLES = {
    "Prefill, default cache": ("default", "prefill"),
    "A decode step, default cache": ("default", "step"),
    "A decode step, static cache, compiled on every side (*: not replayed as one CUDA graph)": ("static", "step"),
}


def skipped(plan: Plan, shape: str, point: Point) -> int:
    """The default budgets are STRICT_UP_TO keys."""
    fields = plan.shapes[shape]
    head_size = fields["hidden_size"] // fields["num_attention_heads"]
    return skipped_elements(point.batch, fields["num_key_value_heads"], point.length, head_size, STRICT_UP_TO)


def rows(plan: Plan, cache: str) -> list[tuple[str, Point]]:
    return [(shape, point) for shape in plan.shapes for point in plan.points if point.cache == cache]


def tables(plan: Plan, results: Results) -> Iterator[str]:
    for title, (cache, field) in _TABLES.items():
        yield f"\n{title}. In ms, with the speed-up over stock.\n"
        yield f"| Shape | Rows | Tokens | Skipped elements | {' | '.join(SIDES)} |\n{'|---' * (4 + len(SIDES))}|"
        for shape, point in rows(plan, cache):
            stock, cells = results.get((shape, point, STOCK)), []
            for side in SIDES:
                if (times := results.get((shape, point, side))) is None:
                    cells.append("")
                    continue
                time = getattr(times, field)
                ratio = f" ({getattr(stock, field) / time:.2f}x)" if stock and side != STOCK else ""
                cells.append(f"{time * 1e3:.4g}{ratio}{'*' * (cache == 'static' and not times.is_replayed)}")
            size = max(skipped(plan, shape, point), 0)
            yield f"| {shape} | {point.batch} | {point.length} | {size:,} | {' | '.join(cells)} |"


def break_even(plan: Plan, results: Results, cache: str) -> float:
    """The smallest size measured from which sparse steps win, in every shape and for both mechanisms."""
    wins, losses = [], [0]
    for shape, point in rows(plan, cache):
        for name in MECHANISMS:
            dense, sparse = (results.get((shape, point, f"{name}, {way}")) for way in ("dense", "sparse"))
            has_won = dense and sparse and dense.step >= _MARGIN * sparse.step  # what was not measured has not
            (wins if has_won else losses).append(skipped(plan, shape, point))
    return min((size for size in wins if size > max(losses)), default=math.inf)


def advice(plan: Plan, results: Results) -> Iterator[str]:
    values = {cache: break_even(plan, results, cache) for cache in GPU_BREAK_EVEN}
    literals = {cache: "math.inf" if x == math.inf else f"{x:_}" for cache, x in values.items()}
    entries = ", ".join(f'"{cache}": {literal}' for cache, literal in literals.items())
    yield f"\nIn fewkeys/modeling/decode.py, set:\n\n    GPU_BREAK_EVEN = {{{entries}}}\n"
    ratios = {}
    for cache, value in values.items():
        for shape, point in rows(plan, cache):
            way = "sparse" if skipped(plan, shape, point) >= value else "dense"
            for name in MECHANISMS:
                stock, ours = (results.get((shape, point, side)) for side in (STOCK, f"{name}, {way}"))
                if stock and ours:
                    ratios[f"{name}, {shape}, {point.batch} x {point.length}, {cache} cache"] = stock.step / ours.step
    slow = {case: ratio for case, ratio in ratios.items() if ratio < _FLOOR}
    yield f"With that, {len(slow)} of the {len(ratios)} decode steps measured are below {_FLOOR}x stock."
    yield from (f"  {case}: {ratio:.2f}x" for case, ratio in slow.items())
