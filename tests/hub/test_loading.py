"""Format 1 always opens, and a damaged checkpoint never does."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fewkeys
from tests.contract.cases import CLASSES
from tests.hub.models import tiny, tiny_llama

# Saved once, with every parameter randomised. If these fail, so do users' checkpoints: never make them again.
FORMAT_1 = Path(__file__).parent / "format_1"
load = AutoModelForCausalLM.from_pretrained
every_mechanism = pytest.mark.parametrize("name", CLASSES)


@pytest.fixture
def folder(name, tmp_path):
    return shutil.copytree(FORMAT_1 / name, tmp_path / name)


@pytest.mark.parametrize(
    "saved", [*(f"format_1/{name}" for name in CLASSES), "format_2/nsa", "format_4/nsa", "format_4/mosrah"]
)
@pytest.mark.parametrize("implementation", [None, "eager"])
def test_a_stored_checkpoint_gives_its_logits(saved, implementation):
    model, report = load(FORMAT_1.parent / saved, attn_implementation=implementation, output_loading_info=True)
    assert model.config.format_version == 4 and not any(report.values())
    assert getattr(model.config, "strict_budget", True)  # the oldest predate the field
    expected = load_file(FORMAT_1.parent / f"{saved}.logits.safetensors")
    logits = model.double()(expected["input_ids"]).logits  # in float32, rounding would decide 8-bit activations
    torch.testing.assert_close(logits.float(), expected["logits"], rtol=0, atol=1e-4)


def test_a_stored_conversion_of_a_stock_family_gives_its_logits():
    model = load(saved := FORMAT_1.parent / "format_3/gemma3-nsa")
    expected = load_file(f"{saved}.logits.safetensors")
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], rtol=0, atol=1e-4)


@every_mechanism
def test_a_newer_format_is_refused(name, folder):
    config = json.loads((folder / "config.json").read_text()) | {"format_version": 5, "head_dim": "of a new kind"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="upgrade fewkeys"):
        load(folder)


@every_mechanism
@pytest.mark.parametrize("kept", [0, 100, -1])
def test_truncated_weights_are_refused(name, folder, kept):
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:kept])
    with pytest.raises(OSError, match=f"{name} is truncated or damaged"):
        load(folder)


@pytest.mark.parametrize("pattern", ["config.json", "generation_config.json", "*.index.json", "model-00002-*"])
def test_any_other_truncated_file_is_refused(pattern, tmp_path):
    tiny("nsa").save_pretrained(tmp_path, max_shard_size="20KB")
    (file := next(tmp_path.glob(pattern))).write_bytes(file.read_bytes()[:-10])
    with pytest.raises(OSError, match=r"truncated or damaged|not a valid JSON"):
        load(tmp_path)


@pytest.mark.parametrize(("size", "pattern"), [("1GB", "model.safetensors"), ("20KB", "model-00002-*")])
def test_a_missing_file_is_named(size, pattern, tmp_path):
    tiny("nsa").save_pretrained(tmp_path, max_shard_size=size)
    (file := next(tmp_path.glob(pattern))).unlink()
    with pytest.raises(OSError, match=file.name):
        load(tmp_path)


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    name = max(name for name in weights if "self_attn" in name)
    del weights[name]
    save_file(weights, folder / "model.safetensors")
    return name


@every_mechanism
def test_a_missing_weight_is_named(name, folder):
    with pytest.raises(OSError, match=f"lacks 1 .* {drop_a_weight(folder)}"):
        load(folder)


@every_mechanism
def test_a_checkpoints_own_code_refuses_it_too(name, tmp_path, bare):
    tiny(name).save_pretrained(tmp_path)
    with pytest.raises(pytest.fail.Exception, match=f"OSError.* lacks 1 .* {drop_a_weight(tmp_path)}"):
        bare.run("load(source)", source=tmp_path)


def test_a_stock_checkpoint_is_sent_to_convert(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    with pytest.raises(OSError, match=r"fewkeys\.convert"):
        fewkeys.NSAForCausalLM.from_pretrained(tmp_path)


def test_weights_can_be_added_on_request(tmp_path):
    (model := tiny("memory_sparse-pretrained")).save_pretrained(tmp_path)
    with pytest.raises(OSError, match="ignore_mismatched_sizes=True"):
        load(tmp_path, n_memory_tokens=2)
    weights = load(tmp_path, n_memory_tokens=2, ignore_mismatched_sizes=True).state_dict()
    assert len(weights) > len(model.state_dict()) and all(x.isfinite().all() for x in weights.values())
    torch.testing.assert_close({name: weights[name] for name in model.state_dict()}, model.state_dict())
