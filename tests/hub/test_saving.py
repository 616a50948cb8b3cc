"""A folder holds one whole model, or none."""

import itertools
import os
import shutil

import peft
import pytest
import torch
import transformers.modeling_utils
from transformers import AutoModelForCausalLM

from tests.hub.models import TOKENS, assert_same_state, contents, state_of, tiny


def assert_holds(folder, model, **options):
    assert_same_state(state_of(AutoModelForCausalLM.from_pretrained(folder, **options)), model)


@pytest.mark.parametrize("over_a_model", [False, True])
def test_a_full_disk_leaves_the_folder_as_it_was(over_a_model, tmp_path, monkeypatch):
    if over_a_model:
        tiny("nsa").save_pretrained(tmp_path, max_shard_size="20KB")
    before, write, calls = contents(tmp_path), transformers.modeling_utils.safe_save_file, itertools.count()

    def write_one_shard(*args, **kwargs):
        if next(calls):
            raise OSError("No space left on device")
        write(*args, **kwargs)

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", write_one_shard)
    with pytest.raises(OSError, match="No space"):
        tiny("mosrah").save_pretrained(tmp_path, max_shard_size="20KB")
    assert contents(tmp_path) == before


def moments_of_a_save(model, folder, monkeypatch, **options):
    """Copies of the folder as a killed process would leave it: after each rename, but only some of the code's."""
    replace, copies, calls = os.replace, [], itertools.count()

    def watched_replace(source, target):
        replace(source, target)
        if "fewkeys__" not in str(target) or not next(calls) % 40:
            copies.append(shutil.copytree(folder, folder.with_name(f"moment-{len(copies)}"), copy_function=os.link))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched_replace)
        model.save_pretrained(folder, **options)
    return copies


@pytest.mark.parametrize("sizes", [("1GB", "60KB"), ("60KB", "1GB")])
def test_a_killed_save_leaves_the_old_model_and_then_the_new(sizes, tmp_path, monkeypatch):
    models = {"nsa": tiny("nsa"), "mosrah": tiny("mosrah")}
    models["nsa"].save_pretrained(folder := tmp_path / "folder", max_shard_size=sizes[0])
    found = []
    for moment in moments_of_a_save(models["mosrah"], folder, monkeypatch, max_shard_size=sizes[1]):
        loaded = AutoModelForCausalLM.from_pretrained(moment)
        found.append(loaded.config.mechanism)
        torch.testing.assert_close(loaded.state_dict(), models[found[-1]].state_dict(), rtol=0, atol=0)
        assert found[-1] == "nsa" or contents(moment).items() >= contents(folder).items()
    assert found == sorted(found, reverse=True) and set(found) == models.keys()


def test_a_killed_save_opens_without_the_package_and_the_next_save_tidies_up(bare, tmp_path, monkeypatch):
    moments = moments_of_a_save(model := tiny("nsa"), folder := tmp_path / "folder", monkeypatch)
    first = next(moment for moment in moments if (moment / "config.json").exists())
    assert "transformers_weights" in (first / "config.json").read_text()
    with monkeypatch.context() as patch:  # as in a read-only folder
        patch.setattr(os, "replace", lambda *_: os.rename(tmp_path / "missing", tmp_path / "too"))
        assert_holds(first, model)
    assert_same_state(bare.state_of(first, TOKENS), model)
    model.save_pretrained(moments[0])
    assert contents(moments[0]) == contents(folder)


@pytest.mark.parametrize(("stop_at", "result"), [(0, "nsa"), (2, "nsa"), (30, "mosrah")])
def test_an_interrupt_among_the_renames_undoes_or_finishes_the_save(stop_at, result, tmp_path, monkeypatch):
    tiny(result).save_pretrained(tmp_path / "expected")
    tiny("nsa").save_pretrained(folder := tmp_path / "folder")
    replace, calls = os.replace, itertools.count()

    def interrupted_replace(source, target):
        replace(source, target)
        if next(calls) == stop_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted_replace)
    with pytest.raises(KeyboardInterrupt):
        tiny("mosrah").save_pretrained(folder)
    assert contents(folder) == contents(tmp_path / "expected")


@pytest.mark.parametrize("sizes", [("1GB", "20KB"), ("20KB", "1GB"), ("10KB", "20KB")])
def test_earlier_weights_go_and_other_files_stay(sizes, tmp_path):
    tiny("nsa").save_pretrained(folder := tmp_path / "folder", max_shard_size=sizes[0])
    others = {name: b"mine" for name in ("tokenizer.json", "compat.py", "model.fp16.safetensors")}
    for name, content in others.items():
        (folder / name).write_bytes(content)
    for target in (folder, tmp_path / "expected"):
        tiny("mosrah").save_pretrained(target, max_shard_size=sizes[1])
    assert contents(folder) == contents(tmp_path / "expected") | others
    assert_holds(folder, tiny("mosrah"))


def test_a_variant_is_saved_beside_the_main_weights(tmp_path):
    main, variant = tiny("nsa"), tiny("nsa")
    variant.lm_head.weight.data *= 2
    main.save_pretrained(tmp_path)
    variant.save_pretrained(tmp_path, variant="doubled")
    variant.lm_head.weight.data *= 2
    variant.save_pretrained(tmp_path, variant="doubled", max_shard_size="20KB")
    assert_holds(tmp_path, main)
    assert_holds(tmp_path, variant, variant="doubled")


def test_weights_that_would_not_load_are_not_saved(tmp_path):
    partial, resized, adapted = tiny("nsa"), tiny("nsa"), tiny("nsa")
    resized.config.vocab_size += 1
    peft.get_peft_model(adapted, peft.LoraConfig(target_modules=["q_proj"]))
    for model, weights in ((partial, {"lm_head.weight": partial.lm_head.weight}), (resized, None), (adapted, None)):
        with pytest.raises(ValueError, match="Nothing was saved"):
            model.save_pretrained(tmp_path, state_dict=weights)
    assert not contents(tmp_path)


def test_an_adapter_is_saved_alone(tmp_path, tmp_path_factory):
    (model := tiny("nsa")).save_pretrained(tmp_path_factory.mktemp("base"))
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert contents(tmp_path).keys() == {"adapter_config.json", "adapter_model.safetensors", "generation_config.json"}


def test_only_the_main_process_writes(tmp_path):
    tiny("nsa").save_pretrained(tmp_path, is_main_process=False)
    assert not contents(tmp_path)


def test_saving_to_a_file_raises(tmp_path):
    (file := tmp_path / "file").write_text("mine")
    with pytest.raises(FileExistsError):
        tiny("nsa").save_pretrained(file)
    assert file.read_text() == "mine"
