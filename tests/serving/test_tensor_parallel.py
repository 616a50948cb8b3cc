"""`tp_plan="auto"` under torchrun, as two processes on loopback. A launch is slow, so there is one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.serving.in_parallel import LONG_RUNS, RUNS, load, long_results, results_of, save_models

pytestmark = pytest.mark.outside
# Every process attends with all heads. OLMo 2's own plan says so.
WHOLE_ATTENTION = ("memory_sparse-layer", "memory_sparse-ternary", "growing_memory", "mosrah", "nsa-odd", "olmo2")


def run_in_parallel(folder):
    """What each process found."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    subprocess.run(
        [sys.executable, *torchrun, "-m", "tests.serving.in_parallel", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)  # stock norms and generate's logits are float32


def test_two_processes_compute_what_one_does(tmp_path, subtests):
    save_models(tmp_path)
    ranks = run_in_parallel(tmp_path)
    for name in RUNS:
        with subtests.test(name):
            expected = results_of(load(tmp_path, name))
            n_bytes, n_parts = expected.pop("cache bytes"), 1 if name.startswith(WHOLE_ATTENTION) else 2
            for results in ranks:
                assert round(n_bytes / results[name].pop("cache bytes"), 1) == n_parts
                assert_close(results[name], expected)
    for run in LONG_RUNS:
        with subtests.test(f"past 2,048 tokens: {run}"):
            expected, keys_per_query = long_results(tmp_path, run)
            assert (keys_per_query < 1100) == ("sampled" in run)  # dense attention reads 1,154
            for results in ranks:
                assert_close(results[run], expected)
    with subtests.test("a sharded model saves whole"):
        torch.testing.assert_close(load(tmp_path, "saved again").state_dict(), load(tmp_path, "nsa").state_dict())
    with subtests.test("a user's plan for our attention is refused"):
        assert 'memory_sparse attention takes no tp_plan of your own. Pass "auto"' in ranks[0]["own plan"]
