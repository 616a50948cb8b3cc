"""Checks the fast path, then times it beside dense attention and peers. Prints the tables of the speed pages."""

import argparse
from pathlib import Path

import torch
from benchmarks import cpu, gpu, whole_model
from benchmarks.check import check
from benchmarks.cpu_report import markdown, replace_table
from benchmarks.timing import print_header

CASES = {**gpu.CASES, "generate": whole_model.generate}
CPU_PAGE = Path(__file__).parents[1] / "docs" / "speed-cpu.md"


def on_cpu(names: list[str], args: argparse.Namespace) -> None:
    plan = cpu.QUICK if args.quick else cpu.Plan()
    plot_path = str(CPU_PAGE.with_suffix(".png")) if args.write_docs else None
    plan = plan._replace(sweep=args.length or plan.sweep, plot_path=plot_path)
    print(f"\n{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
    for name in names:
        table = cpu.CASES[name](plan)
        print(f"\n{name}\n\n{markdown(table)}\n", flush=True)
        if args.write_docs:
            replace_table(CPU_PAGE, name, table)


def on_gpu(names: list[str], args: argparse.Namespace) -> None:
    for length in args.length or [65536]:
        print_header(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {length} tokens")
        for name in names:
            CASES[name](length)
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--length", type=int, nargs="+", help="tokens per row; on the CPU, for the case `lengths`")
    parser.add_argument("--only", nargs="+", help=f"check; cpu: {', '.join(cpu.CASES)}; cuda: {', '.join(CASES)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="on the CPU, run every case on shorter inputs")
    mode.add_argument("--write-docs", action="store_true", help="put the CPU's tables and plot in docs/speed-cpu.md")
    args = parser.parse_args()
    cases, run = (cpu.CASES, on_cpu) if args.device == "cpu" else (CASES, on_gpu)
    names = args.only or ["check", *cases]
    if unknown := set(names) - {"check", *cases}:
        parser.error(f"--device {args.device} has no case {min(unknown)}. It has: check, {', '.join(cases)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if "check" in names:
        check(args.device)
    run([name for name in names if name != "check"], args)


if __name__ == "__main__":
    main()
