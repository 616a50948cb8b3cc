"""Runs what no GPU has run yet, times pretrained settings, and prints the break-evens to set. It downloads nothing."""

import argparse
import importlib.metadata
import importlib.util
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.pool import Pool
from pathlib import Path

import torch
from benchmarks import pretrained_gpu, pretrained_report
from benchmarks.pretrained_gpu import SIDES, Plan

from fewkeys.configuration.base import STRICT_UP_TO

ROOT = Path(__file__).parents[1]
PYTEST = "-m pytest -v --tb=short -p no:cacheprovider --device cuda"
LARGE = "offsets_past_2_to_the_31"
# Python's arguments. These run side by side while the models compile.
CHECKS = {
    "nsa by name": f"{PYTEST} tests/placement/decoding.py -k 'not memory_sparse'",
    "memory_sparse by name": f"{PYTEST} tests/placement/decoding.py -k memory_sparse",
    "fitting and evaluation": f"{PYTEST} tests/placement/fitting.py",
    "commands and adapters": f"{PYTEST} tests/placement/on_device.py",
    "long prompts": f"{PYTEST} tests/prefill/test_rule.py --runtime triton -k triton",
    "long prompts in 16 bits": f"{PYTEST} tests/prefill/test_on_gpu.py",
    "int8": f"{PYTEST} tests/cache/test_int8.py --runtime triton -k triton",
    "extreme values": f"{PYTEST} tests/ops/test_extreme_values.py --runtime triton -k triton",
    "selection": f"{PYTEST} tests/ops/test_selection.py -k 'triton and (threshold or too_wide or windowed)'",
    "new models": f"{PYTEST} tests/ops/test_on_gpu.py -k 'not {LARGE}'",
}
# These need the whole GPU, and come last.
ALONE = {
    "large offsets": f"{PYTEST} tests/ops/test_on_gpu.py -k {LARGE}",
    "sampled prompts": "scripts/benchmark.py --device cuda --only long_prompts",
    "cheaper budgets": "scripts/benchmark.py --device cuda --only pretrained_budgets",
}
NEEDS = ("pytest", "hypothesis", "triton", "accelerate", "peft", "datasets", "matplotlib")
CHECKS_END, TIMING_END = 0.47, 0.85  # shares of the time limit


class Check:
    """A Python process, whose output goes to a file."""

    def __init__(self, name: str, arguments: str, folder: Path) -> None:
        self.name, self.arguments, self.log = name, arguments, folder / f"{name.replace(' ', '_')}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *shlex.split(arguments)], cwd=ROOT, stdout=log, stderr=log, process_group=0
            )

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def passes(self, deadline: float) -> bool:
        try:
            code = self.process.wait(seconds_until(deadline))
        except subprocess.TimeoutExpired:
            self.stop()
            code = None
        lines = self.log.read_text(errors="replace").splitlines()
        if code == 0:
            print(f"\n{self.name}: passed", *(lines[-1:] if "pytest" in self.arguments else lines), sep="\n")
        else:
            verdict = "ran out of time" if code is None else "FAILED"
            print(f"\n{self.name}: {verdict}. Repeat it with: python {self.arguments}", *lines[-25:], sep="\n")
        return code == 0


def seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def time_models(plan: Plan, workers: dict[tuple[str, str], Pool], deadline: float) -> pretrained_report.Results:
    """One at a time, with the sides of a row next to each other. What fails or runs out of time is left out."""
    results = {}
    for point in sorted(plan.points, key=lambda point: point.batch * point.length):
        for (shape, side), worker in list(workers.items()):
            if not seconds_until(deadline):
                return results
            job = worker.apply_async(pretrained_gpu.run, (plan, shape, side, "time", point))
            try:
                results[shape, point, side] = job.get(min(seconds_until(deadline), 90))
            except multiprocessing.TimeoutError:
                print(f"\n{shape}, {side}, {point}: ran out of time, so this model is not timed further.")
                workers.pop((shape, side)).terminate()
            except Exception:
                print(f"\n{shape}, {side}, {point}: FAILED\n{traceback.format_exc()}")
    return results


def run(
    plan: Plan, checks: dict[str, str], alone: dict[str, str], new_worker: Callable[[], Pool], limit: float, logs: Path
) -> list[str]:
    """Returns the names of what failed or was cut off."""
    start = time.monotonic()
    with ExitStack() as stack:

        def started(name: str, arguments: str) -> Check:
            stack.callback((check := Check(name, arguments, logs)).stop)
            return check

        running = [started(*check) for check in checks.items()]
        workers = {(shape, side): stack.enter_context(new_worker()) for shape in plan.shapes for side in SIDES}
        static, jobs = [point for point in plan.points if point.cache == "static"], []
        sparse = [point for point in plan.points if point.cache == "default" and point.length > STRICT_UP_TO]
        for n, ((shape, side), worker) in enumerate(workers.items()):
            for m in range(len(static)):  # in different orders, so that few hold the largest cache at once
                point = static[(n + m) % len(static)]
                jobs.append(worker.apply_async(pretrained_gpu.run, (plan, shape, side, "compile", point)))
            if sparse:  # has Triton compile the default cache's kernels
                jobs.append(worker.apply_async(pretrained_gpu.run, (plan, shape, side, "time", sparse[0])))
        failed = [check.name for check in running if not check.passes(start + CHECKS_END * limit)]
        for job in jobs:  # timing needs an idle machine, and repeats a compilation that failed
            job.wait(seconds_until(start + TIMING_END * limit))
        print(f"\nChecked and compiled in {time.monotonic() - start:.0f} s.")

        n_cells = len(workers) * len(plan.points)
        results = time_models(plan, workers, start + TIMING_END * limit)
        print(*pretrained_report.tables(plan, results), *pretrained_report.advice(plan, results), sep="\n")
        if len(results) < n_cells:
            failed.append(f"{n_cells - len(results)} timings")
        for worker in workers.values():
            worker.terminate()
        failed += [name for name, arguments in alone.items() if not started(name, arguments).passes(start + limit)]
    print(f"\nDone in {time.monotonic() - start:.0f} s. The checks' output is in {logs}.")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=570, help="after which what is left is cut off")
    parser.add_argument("--only", choices=["checks", "tables"], help="run one half")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"{sys.executable} has no CUDA build of torch, or there is no GPU. Try: make test-gpu PYTHON=...")
    sys.stdout.reconfigure(line_buffering=True)
    versions = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in ("torch", "transformers"))
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {versions}")
    if missing := [name for name in NEEDS if importlib.util.find_spec(name) is None]:
        print(f"Not installed: {', '.join(missing)}. The checks that need them will fail, and the others will run.")
    # Every core has a process already.
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", TQDM_DISABLE="1")
    plan = Plan(shapes={}) if args.only == "checks" else Plan()
    checks = ({}, {}) if args.only == "tables" else (CHECKS, ALONE)
    logs, context = Path(tempfile.mkdtemp(prefix="fewkeys-gpu-")), multiprocessing.get_context("spawn")
    if failed := run(plan, *checks, lambda: context.Pool(1), args.seconds, logs):
        raise SystemExit(f"Failed or cut off: {', '.join(failed)}. For more time, pass --seconds.")


if __name__ == "__main__":
    main()
