"""Checks the fast path, then times it beside dense attention and peers. Prints the tables of docs/speed.md."""

import argparse

import torch
from benchmarks import gpu, whole_model
from benchmarks.check import check
from benchmarks.timing import print_header

CASES = {**gpu.CASES, "generate": whole_model.generate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda"], default="cuda")
    parser.add_argument("--length", type=int, nargs="+", default=[65536], help="tokens per row")
    parser.add_argument("--only", nargs="+", choices=["check", *CASES], default=["check", *CASES])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if "check" in args.only:
        check(args.device)
    for length in args.length:
        print_header(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {length} tokens")
        for name in args.only:
            if name in CASES:
                CASES[name](length)
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
