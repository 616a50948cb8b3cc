"""Quality against speed for a pretrained model, over a range of budgets. Prints the table of docs/quality.md."""

import argparse
from pathlib import Path

from benchmarks.budgets import BUDGETS
from benchmarks.cpu_report import markdown
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

import fewkeys
from fewkeys.data.files import read_texts
from fewkeys.evaluation.figures import Row


def speed_ups(row: Row, dense: Row) -> tuple[float, float]:
    return dense.prefill_seconds / row.prefill_seconds, row.decode_tokens_per_second / dense.decode_tokens_per_second


def table(rows: dict[str, Row]) -> list[list[str]]:
    dense = rows["dense"]
    lines = [["", "Keys", *(f"{task.capitalize()} right" for task in dense.tasks), "Answer KL", "Retrieval kept"]]
    lines[0] += ["Perplexity", "Last quarter", "Deviation", "Cache", "Prefill", "Decode"]
    for name, row in rows.items():
        if row is dense:
            cells = [f"{task.right} of {task.n_facts}" for task in row.tasks.values()]
            cells += ["", "", f"{row.perplexity:.2f}", f"{row.late_perplexity:.2f}", ""]
            cells += [f"{row.cache_bytes / 2**20:.0f} MiB", f"{row.prefill_seconds:.1f} s"]
            cells += [f"{1e3 / row.decode_tokens_per_second:.0f} ms"]
        else:
            codes = row.retrieval
            cells = [*(str(task.right) for task in row.tasks.values()), f"{codes.answer_kl:.2f}"]
            cells += ["" if codes.kept is None else f"{codes.kept:.0%} ± {100 * codes.kept_error:.0f}"]
            cells += [f"{row.perplexity / dense.perplexity - 1:+.1%}"]
            cells += [f"{row.late_perplexity / dense.late_perplexity - 1:+.1%}", f"{row.deviation:.3f}"]
            cells += [f"{row.cache_bytes / dense.cache_bytes:.2f}", *(f"{x:.1f}x" for x in speed_ups(row, dense))]
        lines.append([name, f"{row.keys_read:,.0f}", *cells])
    return lines


def plot(rows: dict[str, Row], title: str) -> Figure:
    """Each mechanism's budgets, from the default down."""
    figure, dense = Figure(figsize=(9, 3.9), layout="constrained"), rows["dense"]
    panels = figure.subplots(1, 2, sharey=True)
    for n, (axes, label) in enumerate(zip(panels, ("Prefill", "Decoding"), strict=True)):
        for mechanism, colour in (("nsa", "C0"), ("memory_sparse", "C1")):
            curve = [rows[mechanism], *(rows[f"{mechanism}, {keys} keys"] for keys in ("1,024", "512"))]
            points = [(speed_ups(row, dense)[n], 100 * row.retrieval.kept) for row in curve]
            errors = [100 * row.retrieval.kept_error for row in curve]
            axes.errorbar(*zip(*points, strict=True), errors, fmt="o-", color=colour, capsize=2, label=mechanism)
            for row, point in zip(curve, points, strict=True):
                is_right = (mechanism == "nsa") == (label == "Decoding")  # away from the other curve
                place = {"xytext": (6, 2) if is_right else (-6, -8), "ha": "left" if is_right else "right"}
                text = f"{row.keys_read:,.0f}"
                axes.annotate(text, point, textcoords="offset points", color=colour, size="small", **place)
        window = rows[rows["nsa"].baseline]
        axes.plot(speed_ups(window, dense)[n], 0, "s", color="grey", label=window.name)
        axes.plot(1, 100, "D", color="black", label="dense attention")
        axes.set(xlabel=f"{label}: speed-up over dense attention", ylim=(-6, 114))
        axes.set_xlim(0.5, axes.get_xlim()[1] + 0.2)
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    panels[0].set_ylabel("Retrieval kept, % (bars: one standard error)")
    panels[0].legend(loc="lower left", title="Numbers are keys read")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converted", nargs="*", help="folders of further models, converted from --model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--facts", type=int, default=96)
    parser.add_argument("--passages", type=int, default=3)
    parser.add_argument("--output", type=Path, required=True, help="a folder for the report and speed-quality.png")
    args = parser.parse_args()
    source = AutoModelForCausalLM.from_pretrained(args.model)
    models = [fewkeys.convert(source, mechanism, **fields) for mechanism, fields in BUDGETS.values()]
    sizes = {"lengths": [args.length], "n_facts": args.facts, "n_passages": args.passages}
    report = fewkeys.evaluate(source, *models, *args.converted, data=read_texts(args.data), **sizes)
    report.save(args.output)
    names = ["dense", *BUDGETS, *(Path(folder).name for folder in args.converted)]
    rows = dict(zip([*names, *(row.name for row in report.rows[len(names) :])], report.rows, strict=True))
    print(f"{report.hardware}, {report.dtype}\n\n{markdown(table(rows))}")
    title = f"Quality against speed: {args.model} at {args.length:,} tokens"
    plot(rows, title).savefig(args.output / "speed-quality.png")


if __name__ == "__main__":
    main()
