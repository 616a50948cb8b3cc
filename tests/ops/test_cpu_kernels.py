"""What is particular to the CPU kernels: threads, instruction sets, raw memory, and when "auto" picks them."""

import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fewkeys.ops.primitives import Primitives
from fewkeys.ops.types import Blocks, ScoringHeads, Span, TopK

from .conftest import needs_llvm
from .problems import Shape, make_layout, make_tensors
from .test_attention import CALLS, listed, results

pytestmark = needs_llvm
LONG = Shape(queries=700, past=40, kv_heads=1, group=3, ragged=True)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def picks(backend, dtype, lists, count):
    layout = make_layout(LONG, "cpu")
    q, k, _ = (x.to(dtype) for x in make_tensors(LONG, layout.n_slots, "cpu"))
    topk = TopK(layout.span(skip=3), count, lists)
    return Primitives(backend, q).select([ScoringHeads(q, k, layout.span())], topk).sort().values


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("call", ["causal", "skip 3", "blocks of 16", "tokens by head"])
def test_many_tiles_match_eager_on_any_number_of_threads(call, n_threads, threads):
    expected = results("eager", CALLS[call], LONG, torch.float64, "cpu")
    threads(n_threads)
    first, second = (results("llvm", CALLS[call], LONG, torch.float32, "cpu") for _ in range(2))
    torch.testing.assert_close(first, expected, atol=5e-5, rtol=2e-5)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(("group", "head_size"), [(1, 72), (5, 16), (9, 16)])
@pytest.mark.parametrize("call", [CALLS["causal"], listed(1, 3100, "group")], ids=["span", "list"])
def test_a_step_splits_its_keys_among_more_threads_than_key_heads(call, group, head_size, threads):
    shape = Shape(queries=1, past=4000, kv_heads=1, group=group, head_size=head_size, ragged=True)
    expected = results("eager", call, shape, torch.float64, "cpu")
    threads(3)
    torch.testing.assert_close(results("llvm", call, shape, torch.float32, "cpu"), expected, atol=5e-5, rtol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("count", [1, 100])
def test_logits_are_ranked_in_float32_whatever_the_input(dtype, count, threads):
    threads(3)
    assert torch.equal(picks("llvm", dtype, None, count), picks("eager", torch.float64, None, count))


def test_logits_far_apart_keep_their_softmax():
    q, k, v = make_tensors(LONG, 740, "cpu")
    k, span = k * torch.linspace(1, 64, 740).round()[:, None], make_layout(LONG, "cpu").span()
    out = Primitives("llvm", q.float()).band(q.float(), k.float(), v.float(), span).out
    torch.testing.assert_close(out.double(), Primitives("eager", q).band(q, k, v, span).out, atol=2e-4, rtol=0)


@pytest.mark.parametrize("size", [1, 16])
def test_bounds_and_blocks_beyond_the_keys_are_cut(size):
    q, k, v = (x.float() for x in make_tensors(Shape(), 50, "cpu"))
    span = Span(torch.full((1, 70), -(10**6)), torch.full((1, 70), 10**6))
    ids = torch.tensor([2, 10**4, 3, -1], dtype=torch.int32).expand(2, 1, 70, -1)
    ours, eager = (Primitives(name, q).blocks(q, k, v, span, Blocks(ids, size)) for name in ("llvm", "eager"))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("lists", [None, 1])
@pytest.mark.parametrize("bad", [float("nan"), -float("nan"), float("inf")])
def test_a_broken_key_shows_in_the_output_and_picks_stay_in_range(lists, bad):
    shape = Shape(past=200)
    span, (q, k, v) = make_layout(shape, "cpu").span(), (x.float() for x in make_tensors(shape, 270, "cpu"))
    k[:, :, 100] = bad
    ops = Primitives("llvm", q)
    assert ops.band(q, k, v, span).out.isnan().all()
    assert span.covers(ops.select([ScoringHeads(q, k, span)], TopK(span, 9, lists))).all()


def test_any_strides_give_the_same_result():
    span, inputs = make_layout(Shape(), "cpu").span(), [x.float() for x in make_tensors(Shape(), 70, "cpu")]
    ops, found = Primitives("llvm", inputs[0]), []
    for q, k, v in (inputs, [x.mT.contiguous().mT for x in inputs]):
        found.append([*ops.band(q, k, v, span), ops.select([ScoringHeads(q, k, span)], TopK(span, 9, 1))])
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_threads_that_compile_one_kernel_at_once_keep_each_others_code(monkeypatch):
    from fewkeys.ops.cpu import launch

    barrier, engines, create = threading.Barrier(2), [], launch.llvm.create_mcjit_compiler

    def watched(*arguments):
        engines.append(weakref.ref(engine := create(*arguments)))
        barrier.wait(60)
        return engine

    def kernel(out):
        out[0] = 7.0

    monkeypatch.setattr(launch.llvm, "create_mcjit_compiler", watched)
    out = torch.zeros(2, 1)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda row: launch.launch(kernel, row), out))
    assert out.tolist() == [[7], [7]] and [engine() is not None for engine in engines] == [True, True]


def test_a_forked_worker_runs_and_compiles(threads):
    threads(2)
    expected = picks("llvm", torch.float32, None, 5)

    def work():
        torch.set_num_threads(1)  # as a DataLoader's workers do
        q = torch.ones(1, 1, 1, 7)
        out = Primitives("llvm", q).band(q, q, q, Span(torch.zeros(1, 1), torch.ones(1, 1))).out
        assert torch.equal(out, q) and torch.equal(picks("llvm", torch.float32, None, 5), expected)

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests use AVX2 here")
@pytest.mark.outside
def test_avx2():
    tests = "llvm and (continued or ragged or bfloat16 and 3-80 or underflow and prefill) and not test_cpu_kernels"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", tests, Path(__file__).parent],
        env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout


def test_auto_takes_the_kernels_where_they_run_and_pay():
    q = torch.zeros(1, 1, 1, 8)
    assert Primitives("auto", q, n_keys=256).backend == "llvm"
    assert Primitives("auto", q, n_keys=255).backend == "tiled"
    assert Primitives("auto", q, dropout=0.1).backend == Primitives("auto", q.double()).backend == "tiled"
    with pytest.raises(ValueError, match=r'"llvm" cannot run.*float64'):
        Primitives("llvm", q.double())
