"""Timing several things side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(work: Callable[[], object]) -> float:
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def medians(sides: Mapping[str, Callable[[], float]], repeats: int = 5) -> dict[str, float]:
    """Each side measures itself. They take turns, after one round of warm-up."""
    rounds = [{name: measure() for name, measure in sides.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in sides}


def replayed(work: Callable[[], object], replays: int = 20) -> Callable[[], float]:
    """Captures `work` as a CUDA graph, and returns what measures one replay."""
    for _ in range(3):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return lambda: seconds(lambda: [graph.replay() for _ in range(replays)]) / replays


def print_row(case: str, ours: float, peer_name: str, peer: float) -> None:
    print(f"| {case} | {ours * 1e3:.3g} | {peer * 1e3:.3g} ({peer_name}) | {peer / ours:.2f}x |", flush=True)


def print_header(title: str) -> None:
    print(f"\n{title}\n\n| Case | Ours, ms | Peer, ms | Speed-up |\n|---|---|---|---|", flush=True)
