"""The file of finished runs, and the table made from it."""

import json
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.cpu_report import Table

from .plan import BOOKS

Result = dict[str, Any]


def read(path: Path, settings: dict[str, Any]) -> list[Result]:
    results = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    if any(result.get("settings") != settings for result in results):
        raise ValueError(f"{path} holds runs with other settings or books. Choose another --results file.")
    return results


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")


def _cell(runs: list[Result], task: str) -> str:
    """The mean over the seeds, with the lowest and the highest."""
    figure, style = ("loss", ".3f") if task == BOOKS else ("accuracy", ".1%")
    figures = [run["end"][figure] for run in runs if run["task"] == task]
    return f"{mean(figures):{style}} ({min(figures):{style}} to {max(figures):{style}})"


def table(results: list[Result], models: list[str], tasks: list[str]) -> Table:
    rows = [["Model", *("Books, loss" if task == BOOKS else f"Recall, {task}" for task in tasks)]]
    for model in models:
        runs = [result for result in results if result["model"] == model]
        rows.append([model, *(_cell(runs, task) for task in tasks)])
    return rows
