"""Trains dense attention and each mechanism from scratch, at one size. Prints the table of docs/comparison.md."""

import argparse
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch
from benchmarks.cpu_report import markdown
from comparison import results
from comparison.models import variants
from comparison.plan import BOOKS, FULL, QUICK, SMALL, Plan
from comparison.tasks import Books, Recall
from comparison.training import Run, train


def finished(runs: list[Run], device: torch.device, jobs: int) -> Iterator[results.Result]:
    if jobs == 1:
        yield from (train(run, device) for run in runs)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    try:
        yield from (future.result() for future in as_completed([pool.submit(train, run, device) for run in runs]))
    finally:
        pool.shutdown(cancel_futures=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    names = list(variants(Plan()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="a folder of *.txt files to train on")
    parser.add_argument("--eval", type=Path, required=True, help="a folder of held-out *.txt files")
    parser.add_argument("--results", type=Path, required=True, help="a JSON Lines file; runs already in it are kept")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seeds", type=positive, default=3, help="runs per model and task")
    parser.add_argument("--jobs", type=positive, default=1, help="processes that train side by side")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="MODEL", help="; ".join(names))
    parser.add_argument("--tasks", nargs="+", choices=list(FULL), default=list(FULL))
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--small", action="store_true", help="smaller models and shorter rows, for a CPU")
    size.add_argument("--quick", action="store_true", help="a few steps on short rows, to see that everything runs")
    args = parser.parse_args(arguments)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    plans = QUICK if args.quick else SMALL if args.small else FULL
    models = [name for name in names if name in args.only]
    try:
        books = Books(plans[BOOKS], args.train, args.eval)
        settings = {name: plan._asdict() for name, plan in plans.items()} | {"books_crc32": books.checksum}
        done = results.read(args.results, settings)
        args.results.touch()
    except (OSError, ValueError) as error:
        parser.error(str(error))

    tasks = [books if name == BOOKS else Recall(name, plan) for name, plan in plans.items() if name in args.tasks]
    runs = [Run(task, name, seed) for seed in range(args.seeds) for task in tasks for name in models]
    kept = {(result["task"], result["model"], result["seed"]) for result in done}
    runs = [run for run in runs if (run.task.name, run.model, run.seed) not in kept]
    if args.device == "cuda":  # mosrah waits for the device in every layer, so it takes longest
        runs.sort(key=lambda run: "mosrah" not in run.model)
    print(f"{len(books.train_tokens):,} tokens to train on, {books.held_out().targets.size:,} held out", flush=True)
    for n, result in enumerate(finished(runs, torch.device(args.device), args.jobs), 1):
        results.append(args.results, result | {"settings": settings})
        done.append(result)
        print(f"{n}/{len(runs)}", *(f"{name}={result[name]}" for name in ("model", "task", "seed", "end")), flush=True)
    done = [result for result in done if result["seed"] < args.seeds]
    print(f"\n{markdown(results.table(done, models, [task.name for task in tasks]))}")


if __name__ == "__main__":
    main()
