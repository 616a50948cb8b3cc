"""DDP and FSDP2 as two processes on loopback. One launch serves every test, since most of its time goes on imports."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.contract.harness import logits_of
from tests.stock.families import tiny_model
from tests.training import test_run
from tests.training.common import (
    DOCUMENTS,
    EXACT,
    MECHANISMS,
    VARIANTS,
    adapted,
    assert_same_direction,
    assert_same_gradients,
    expected_step,
    gradients_of,
    model_of,
)
from tests.training.test_routing_log import expected_log, routing_in

RUNS = {name: (model_of, case) for name, case in VARIANTS.items()}
RUNS |= {f"lora-{name}": (adapted, case) for name, case in MECHANISMS.items()}
RUNS |= {f"checkpointing-{name}": (model_of, case) for name, case in MECHANISMS.items()}

pytestmark = pytest.mark.outside


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_processes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    group |= dict(GLOO_SOCKET_IFNAME=socket.if_indextoname(1), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.two_processes", folder],
            cwd=Path(__file__).parents[2],
            env=os.environ | group | dict(RANK=rank, LOCAL_RANK=rank),
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return lambda name: load_file(folder / f"{name}.safetensors")


def test_two_processes_give_the_gradients_of_one(results, subtests):
    for run, (build, case) in RUNS.items():
        model = build(case)
        loss, expected = expected_step(model)
        with subtests.test(f"DDP, {run}"):
            actual = results(f"ddp-{run}")
            assert_same_gradients({name: actual[name] for name in expected}, expected)
            log = {name: value.item() for name, value in actual.items() if name not in expected}
            assert log["loss"] == pytest.approx(loss, rel=1e-5)
            assert routing_in(log) == (expected_log(model, DOCUMENTS) if case.mechanism == "mosrah" else {})
        with subtests.test(f"FSDP2, {run}"):
            actual = results(f"fsdp-{run}")
            EXACT.assert_close(actual.pop("logits"), logits_of(model.eval(), torch.tensor(DOCUMENTS[:1])))
            assert_same_gradients(actual, expected)
        if run in MECHANISMS:
            with subtests.test(f"FSDP2 in bfloat16, {run}"):
                actual = results(f"fsdp-bfloat16-{run}")
                assert actual["logits"].dtype == torch.bfloat16
                assert_same_direction(actual, expected)


def test_trains_chunked_loss_is_the_same_in_two_processes(results):
    model, teacher = model_of(MECHANISMS["mosrah"], torch.float32), tiny_model("llama", vocab_size=test_run.SIZE)
    test_run.expected_loss(model.train(), teacher, 0.5, test_run.DOCUMENTS, smoothing=0.1).backward()
    assert_same_gradients(results("ddp-taught"), gradients_of(model), tolerance=1e-4)
