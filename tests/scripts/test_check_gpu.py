"""A rehearsal of `make test-gpu` on the CPU, with tiny models and with a thread in place of each process."""

import importlib
import math
import shlex
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest
import torch

from fewkeys.modeling import decode
from tests.generation.test_compiled import Graphs
from tests.scripts.test_compare import SCRIPTS

TINY = {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
SMALLER = {"llama": {"intermediate_size": 8}, "granitemoehybrid": {"layer_types": ["attention"], "mamba_n_heads": 2}}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(decode, "GPU_BREAK_EVEN", dict(decode.GPU_BREAK_EVEN))
    torch.compiler.reset()
    return importlib.import_module("check_gpu")


def tiny_plan(script, *points):
    models = script.pretrained_gpu
    shapes = {name: fields | TINY | SMALLER[fields["model_type"]] for name, fields in models.SHAPES.items()}
    compiled = Graphs().as_option()["compile_config"]
    return models.Plan(shapes, [models.Point(*x) for x in points], "cpu", torch.float32, 3, compiled)


def one_at_a_time(script, monkeypatch):
    pool = ThreadPool(1)
    monkeypatch.setattr(script.pretrained_gpu, "_RUNNERS", {})
    monkeypatch.setattr(script.pretrained_gpu, "gc", SimpleNamespace(collect=lambda: 0))  # slow beside tiny models
    return lambda: pool


def test_a_check_that_fails_or_hangs_leaves_the_rest_to_run(script, tmp_path, capsys, monkeypatch):
    checks = {"good": "-S -c pass", "bad": "-S -c 1/0"}
    plan, alone = tiny_plan(script, ("default", 2, 8)), {"last": "-S -c 'print(6 * 7)'"}
    assert script.run(plan, checks, alone, one_at_a_time(script, monkeypatch), 600, tmp_path) == ["bad"]
    out = capsys.readouterr().out
    assert "ZeroDivisionError" in out and "last: passed\n42" in out
    assert [line.count("x)") for line in out.splitlines() if "| 2 | 8 |" in line] == [4] * 4
    assert 'GPU_BREAK_EVEN = {"default": math.inf, "static": math.inf}' in out
    assert not script.Check("slow", "-S -c 'import time; time.sleep(600)'", tmp_path).passes(deadline=0)
    assert "slow: ran out of time" in capsys.readouterr().out


@pytest.mark.outside
@pytest.mark.parametrize("shape", ["Granite 4.0 350m", "Llama-3.2-1B"])
def test_stock_and_ours_each_compile_their_static_step_once(shape, script, tmp_path, capsys, monkeypatch):
    for side in "nsa, dense", "memory_sparse, dense", "memory_sparse, sparse":  # alike, at this length
        monkeypatch.delitem(script.SIDES, side)
    plan = tiny_plan(script, ("static", 2, 8))
    plan = plan._replace(shapes={shape: plan.shapes[shape]})
    assert script.run(plan, {}, {}, one_at_a_time(script, monkeypatch), 600, tmp_path) == []
    rows = [line for line in capsys.readouterr().out.splitlines() if "| 2 | 8 |" in line]
    assert [(row.count("x)"), row.count("*")) for row in rows] == [(1, 0)]
    assert len(plan.compile_config.backend) == 2


def test_the_break_even_lies_past_every_loss(script):
    points = [("static", 1, 2048 + n) for n in (100, 200, 300, 400)]
    plan, report = tiny_plan(script, *points), script.pretrained_report
    results = {
        (shape, point, side): script.pretrained_gpu.Times(1, step if "sparse" in side.split(", ") else 1, True)
        for shape in plan.shapes
        for point, step in zip(plan.points, (0.5, 0.99, 0.5, 0.5), strict=True)
        for side in script.SIDES
    }
    assert report.break_even(plan, results, "static") == 300 * 8
    assert '{"default": math.inf, "static": 2_400}' in "".join(report.advice(plan, results))
    del results["Llama-3.2-1B", plan.points[3], "nsa, sparse"]
    assert report.break_even(plan, results, "static") == math.inf


def test_the_checks_name_files_that_exist(script):
    for arguments in (script.CHECKS | script.ALONE).values():
        (path,) = (word for word in shlex.split(arguments) if word.endswith(".py"))
        assert (script.ROOT / path).is_file()
