"""Checks the fast path, then times it beside dense attention and peers. Prints the tables of the speed pages."""

import argparse
import gc
import io
import itertools
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import torch
from benchmarks import cpu, gpu, peer_report, peers, whole_model
from benchmarks.check import check
from benchmarks.cpu_report import Table, markdown, replace_table
from benchmarks.timing import print_header

CASES = {**gpu.CASES, "generate": whole_model.generate}
REHEARSAL_BYTES = 12 * 2**30  # of GPU memory for each case
CPU_PAGE = Path(__file__).parents[1] / "docs" / "speed-cpu.md"
PEERS_PLOT = CPU_PAGE.parent / "images" / "peers.png"


def beside_peers(args: argparse.Namespace) -> Table:
    results = peers.run(args)
    peer_report.plot(results, PEERS_PLOT if args.write_docs else args.results.with_suffix(".png"))
    print(f"\n{peer_report.title(results)}")
    return peer_report.table(results)


def on_cpu(names: list[str], args: argparse.Namespace) -> None:
    if "check" in names:
        check("cpu")
    plan = cpu.QUICK if args.quick else cpu.Plan()
    plot_path = str(CPU_PAGE.with_suffix(".png")) if args.write_docs else None
    plan = plan._replace(sweep=args.length or plan.sweep, plot_path=plot_path)
    print(f"\n{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
    for name in [name for name in names if name != "check"]:
        table = beside_peers(args) if name == "peers" else cpu.CASES[name](plan)
        print(f"\n{name}\n\n{markdown(table)}\n", flush=True)
        if args.write_docs:
            replace_table(CPU_PAGE, name, table)


def attempt(case: Callable[[], None]) -> bool:
    """Runs a GPU case, and frees its memory. One that fails leaves the others to run."""
    try:
        case()
    except Exception:
        traceback.print_exc()
        return False
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return True


def rehearse(name: str, length: int) -> None:
    gpu.REPEATS = 1
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        attempt(partial(check, "cuda") if name == "check" else partial(CASES[name], length))


def compile_side_by_side(names: list[str], lengths: list[int]) -> None:
    """Rehearses the cases in several processes, which leaves their kernels on disk. Compiling takes the longest."""
    workers = min(os.cpu_count() or 1, torch.cuda.get_device_properties().total_memory // REHEARSAL_BYTES)
    with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:
        for length, name in itertools.product(lengths, names):
            if name != "generate":  # it needs most of the memory
                pool.submit(rehearse, name, length)


def on_gpu(names: list[str], args: argparse.Namespace) -> None:
    lengths, failed, start = args.length or [65536], [], time.perf_counter()
    if len(names) > 1:
        compile_side_by_side(names, lengths)
        print(f"Compiled in {time.perf_counter() - start:.0f} s.", flush=True)
    if "check" in names:
        check("cuda")
    for length in lengths:
        print_header(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {length} tokens")
        failed += [name for name in names if name != "check" and not attempt(partial(CASES[name], length))]
    print(f"\nDone in {time.perf_counter() - start:.0f} s.")
    if failed:
        raise SystemExit(f"These cases failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--length", type=int, nargs="+", help="tokens per row; on the CPU, for `lengths` and `peers`")
    parser.add_argument(
        "--only", nargs="+", help=f"check; cpu: {', '.join(cpu.CASES)}, peers; cuda: {', '.join(CASES)}"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="on the CPU, run every case on shorter inputs")
    mode.add_argument("--write-docs", action="store_true", help="put the CPU's tables and plot in docs/speed-cpu.md")
    peers.add_arguments(parser)
    args = parser.parse_args()
    cases, run = (cpu.CASES, on_cpu) if args.device == "cpu" else (CASES, on_gpu)
    names = args.only or ["check", *cases]
    known = ["check", *cases, *["peers"] * (args.device == "cpu")]  # the last runs only if it is named
    if unknown := set(names) - set(known):
        parser.error(f"--device {args.device} has no case {min(unknown)}. It has: {', '.join(known)}")
    if args.data and "peers" not in names:
        parser.error("--data is for --only peers")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    run(names, args)


if __name__ == "__main__":
    main()
