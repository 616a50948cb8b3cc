"""An evaluation's result, as tables and as files."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..data.tasks import TASKS
from .figures import Figures, Row
lazy from .plots import plot_answers, plot_perplexity, plot_retrieval  # matplotlib is slow to import

_KEPT = 0.97  # of the reference's right answers
_FEWEST_RIGHT = 10  # with fewer, the reference is no measure for the others


@dataclass(frozen=True)
class Report:
    source: str
    hardware: str
    dtype: str
    lengths: list[int]
    n_facts: int  # codes at each length
    n_passages: int
    seed: int
    rows: list[Row]  # the dense source first

    def __str__(self) -> str:
        passages = f"{self.n_passages} passage{'s' * (self.n_passages > 1)} of each length"
        tables = [_answers_table(self.rows, n) for n in range(len(self.lengths))]
        if self.rows[0].perplexity is not None:
            tables.append(_losses_table(self.rows))
        title = f"{self.source}: {passages}, {self.dtype}, {self.hardware}"
        return "\n\n".join([title, *tables, _legend(self.rows), self.verdict])

    @property
    def verdict(self) -> str:
        """One line on the right answers of all tasks, at the greatest length."""
        dense, *others = self.rows
        n_asked = sum(task.n_facts for task in dense.tasks.values())
        line = f"Verdict at {dense.length:,} tokens, where {dense.name} has {_right(dense)} of {n_asked} right"
        if not (models := [row for row in others if row.name not in _windows(self.rows)]):
            return f"{line}: there is no other model to compare."
        if _right(dense) < _FEWEST_RIGHT:
            return f"{line}: that is too few to judge by. Go by the KL, or ask more questions."
        return f"{line}: {'; '.join(_judgement(row, dense) for row in models)}."

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes results.json, answers.png and retrieval.png, and perplexity.png if that was measured."""
        path = Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        results = json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None)  # JSON has no NaN or Infinity
        text = json.dumps({"verdict": self.verdict, **results}, indent=2)
        (path / "results.json").write_text(text + "\n", encoding="utf-8")
        plot_answers(self.rows, self.source).savefig(path / "answers.png")
        plot_retrieval(self.rows, self.source).savefig(path / "retrieval.png")
        if self.rows[0].perplexity is not None:
            plot_perplexity(self.rows, self.source).savefig(path / "perplexity.png")


def _right(row: Row) -> int:
    return sum(task.right for task in row.tasks.values())


def _windows(rows: Sequence[Row]) -> set[str | None]:
    return {row.baseline for row in rows} - {None}


def _judgement(row: Row, dense: Row) -> str:
    """McNemar's test, at two standard errors, tells a loss from the chance of which answers flip."""
    lost, net_loss = sum(task.lost for task in row.tasks.values()), _right(dense) - _right(row)
    is_clear = net_loss > 2 * (2 * lost - net_loss) ** 0.5
    word = "keeps the" if _right(row) >= _KEPT * _right(dense) else "loses" if is_clear else "may lose"
    speed = dense.prefill_seconds / row.prefill_seconds
    return f"{row.name} {word} answers ({_right(row)} right, first token {speed:.1f}x as fast)"


def _aligned(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True)]) for name, *rest in cells
    )


def _answers_table(rows: Sequence[Row], n: int) -> str:
    def cells(own: Figures) -> list[str]:
        answers = [x for task in own.tasks.values() for x in (f"{task.right}/{task.n_facts}", f"{task.answer_kl:.3f}")]
        step = f"{1e3 / rate:,.1f}" if (rate := own.decode_tokens_per_second) else "-"
        keys = f"{own.prompt_keys_read:,.0f}", f"{own.keys_read:,.0f}"
        return [*answers, *keys, f"{own.prefill_seconds:,.2f}", step, f"{own.cache_bytes / 2**20:,.1f}"]

    first = rows[0].by_length[n]
    header = [("", f"{first.length:,} tokens"), *((task, x) for task in first.tasks for x in ("right", "KL"))]
    header += [("keys read,", "prompt"), ("keys read,", "new token"), ("first", "token, s"), ("next", "token, ms")]
    lines = zip(*header, ("cache,", "MiB"), strict=True)
    return _aligned([*lines, *([row.name, *cells(row.by_length[n])] for row in rows)])


def _losses_table(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        pairs = (row.perplexity, rows[0].perplexity), (row.late_perplexity, rows[0].late_perplexity)
        beside = [f"{x:.2f}" + (f" ({x / y - 1:+.1%})" if x and y and row is not rows[0] else "") for x, y in pairs]
        codes = row.retrieval
        kept = "-" if codes.kept is None else f"{codes.kept:.0%} ± {100 * (codes.kept_error or 0):.0f}"
        return [row.name, *beside, f"{row.deviation:.3f}", f"{codes.answer_loss:.2f}", kept]

    header = f"{rows[0].length:,} tokens", "perplexity", "last quarter", "deviation", "answer loss", "retrieval kept"
    return _aligned([header, *map(cells, rows)])


def _legend(rows: Sequence[Row]) -> str:
    dense = rows[0].name
    terms = {"dense": "the source model reading every key, on fewkeys' kernels and cache"} if dense == "dense" else {}
    if _windows(rows):
        terms["window of N"] = "the source reading only its first and newest keys: what a sparse method has to beat"
    terms |= {task: TASKS[task].description for task in rows[0].tasks}
    terms |= {
        "right": "answers that greedy decoding gets exactly right, of those asked after the passage",
        "KL": f"how far an answer's probabilities are from those under {dense}, in nats; 0 is the same",
        "keys read": "by the average token of the prompt, and by a generated one, per head and layer",
    }
    if rows[0].perplexity is not None:
        terms |= {
            "perplexity": "on the passages' own text, and on their last quarter; lower is better",
            "deviation": f"how far a token's loss in the last quarter is from that under {dense}, in nats",
            "answer loss": "on a code, in nats; a guess costs 11.4",
            "retrieval kept": f"places that loss between the window's (0%) and that under {dense} (100%)",
        }
    width = max(map(len, terms))
    return "\n".join(f"{term:<{width}}  {meaning}" for term, meaning in terms.items())
