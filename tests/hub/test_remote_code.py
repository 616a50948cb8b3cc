"""A checkpoint works without this package."""

import json
import sys
from contextlib import closing

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.contract.cases import CLASSES
from tests.hub.models import RUNTIME, TOKENS, assert_same_state, code_block, contents, tiny
from tests.hub.processes import Process
from tests.ops.conftest import needs_llvm, needs_triton

every_mechanism = pytest.mark.parametrize("name", CLASSES)
# Between them: tied embeddings, scaled RoPE, biases, ternary layers and bare parameters.
OPTIONS = ["nsa-per-layer", "memory_sparse-ternary", "growing_memory-per-layer", "mosrah-per-layer"]


def test_the_bare_environment_has_no_optional_package(bare):
    code = "import importlib.util; result = [name for name in names if importlib.util.find_spec(name)]"
    assert bare.run(code, names=["torch", "fewkeys", "triton", "llvmlite", "accelerate", "peft", "datasets"]) == [
        "torch"
    ]


@pytest.mark.parametrize("name", [*CLASSES, *OPTIONS])
def test_loads_generates_trains_and_saves_again(name, tmp_path, bare, second_bare):
    model, first, again = tiny(name), tmp_path / "first", tmp_path / "again"
    model.save_pretrained(first)
    assert_same_state(bare.state_of(first, TOKENS), model)

    bare.run("model.save_pretrained(folder)", folder=again)
    assert contents(again) == contents(first)
    assert_same_state(second_bare.state_of(again, TOKENS), model)

    use = """
inputs = torch.tensor(tokens)
steps = model.generate(inputs, max_new_tokens=4, do_sample=False, return_dict_in_generate=True, output_logits=True)
model.train()(inputs, labels=inputs).loss.backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
model.eval().save_pretrained(folder)
result = torch.stack(steps.logits).tolist()
"""
    here = dict(torch=torch, model=model, tokens=TOKENS.tolist(), folder=tmp_path / "trained here")
    exec(use, here)
    torch.testing.assert_close(torch.tensor(second_bare.run(use, folder=again)), torch.tensor(here["result"]))
    trained = AutoModelForCausalLM.from_pretrained(again)
    torch.testing.assert_close(trained.state_dict(), model.state_dict())
    assert not torch.equal(trained.lm_head.weight, tiny(name).lm_head.weight)


@every_mechanism
def test_trainer_checkpoints_carry_the_code_and_card(name, tmp_path, bare):
    model = tiny(name)
    arguments = TrainingArguments(tmp_path, max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
    data = Dataset.from_dict({"input_ids": TOKENS.tolist(), "labels": TOKENS.tolist()})
    Trainer(model, arguments, train_dataset=data).train()
    assert_same_state(bare.state_of(tmp_path / "checkpoint-1", TOKENS), model.eval())
    assert "## Settings" in (tmp_path / "checkpoint-1" / "README.md").read_text()


@every_mechanism
@pytest.mark.parametrize("with_head", [True, False])
def test_the_cards_snippet_runs_in_the_folder(name, with_head, tmp_path, bare):
    model = tiny(name) if with_head else tiny(name).model
    model.save_pretrained(tmp_path)
    code = "import contextlib\nwith contextlib.chdir(folder): exec(snippet)\nresult = type(model).__name__"
    snippet = code_block((tmp_path / "README.md").read_text(), "python")
    assert bare.run(code, folder=tmp_path, snippet=snippet) == type(model).__name__


@pytest.mark.parametrize("folder", ["v1.5-final", "7b", "modèle"])
def test_the_folders_name_does_not_matter(folder, tmp_path, bare):
    (model := tiny("nsa")).save_pretrained(tmp_path / folder)
    assert_same_state(bare.state_of(tmp_path / folder, TOKENS), model)


def test_each_checkpoint_runs_and_saves_its_own_code(tmp_path, bare):
    for owner in ("one", "two"):
        tiny("nsa").save_pretrained(folder := tmp_path / owner / "model")
        with (folder / "fewkeys__modeling__nsa.py").open("a") as file:
            file.write(f"NSAForCausalLM.owner = {owner!r}\n")
        code = "model = load(source); model.save_pretrained(copy); result = model.owner"
        assert bare.run(code, source=folder, copy=tmp_path / "copy") == owner
        assert contents(tmp_path / "copy") == contents(folder)


def test_asking_for_triton_without_it_says_so(tmp_path, bare):
    tiny("nsa").save_pretrained(tmp_path)
    with pytest.raises(pytest.fail.Exception, match=r"ValueError.*Triton is not installed"):
        bare.run("state_of(load(source, attention_backend='triton'), tokens)", source=tmp_path, tokens=TOKENS.tolist())


@pytest.fixture(scope="module")
def both(tmp_path_factory, hub):
    """A process that loaded each mechanism from a checkpoint's code, and then imported the package."""
    home = tmp_path_factory.mktemp("home")
    for name in CLASSES:
        tiny(name).save_pretrained(home / name)
    with closing(Process([sys.executable], home, hub, TRITON_INTERPRET="1")) as process:
        process.run("copies = {name: load(name) for name in names}; import fewkeys", names=list(CLASSES))
        yield process


@every_mechanism
def test_a_checkpoints_copy_and_the_package_share_a_process(name, both, tmp_path):
    code = """
    copy, packaged = copies[name], load(name)
    copy.save_pretrained(f"{folder}/copy")
    packaged.save_pretrained(f"{folder}/packaged")
    inputs, cache = torch.tensor(tokens), packaged.cache_class(packaged.config)
    with torch.no_grad():
        packaged(inputs[:, :20], past_key_values=cache)
        logits = copy(inputs[:, 20:], past_key_values=cache).logits
    result = type(copy).__module__, type(packaged).__module__, logits.tolist()
    """
    copy, packaged, logits = both.run(code, name=name, folder=tmp_path, tokens=TOKENS.tolist())
    assert copy.startswith("transformers_modules.") and packaged.startswith("fewkeys.")
    assert contents(tmp_path / "copy") == contents(tmp_path / "packaged")
    RUNTIME.assert_close(torch.tensor(logits), tiny(name)(TOKENS).logits[:, 20:])


@every_mechanism
@pytest.mark.parametrize(
    ("backend", "folder"),
    [pytest.param("triton", "triton", marks=needs_triton), pytest.param("llvm", "cpu", marks=needs_llvm)],
)
def test_a_checkpoints_kernels_run(name, backend, folder, both):
    code = """
    import copy, sys
    model = copy.deepcopy(copies[name])
    model.config.attention_backend = backend
    logits = model(torch.tensor(tokens), use_cache=False).logits
    result = logits.tolist(), type(model).__module__.rpartition(".")[0] + kernels in sys.modules
    """
    kernels = f".fewkeys__ops__{folder}__launch"
    logits, ran = both.run(code, name=name, backend=backend, tokens=TOKENS[:1].tolist(), kernels=kernels)
    assert ran
    RUNTIME.assert_close(torch.tensor(logits), tiny(name)(TOKENS[:1]).logits)


def test_a_subclass_is_not_saved_with_code_that_computes_something_else(tmp_path):
    model = tiny("nsa")
    model.save_pretrained(tmp_path)
    type("Subclass", (type(model),), {"__module__": __name__}).from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert not json.loads((tmp_path / "config.json").read_text())["auto_map"]
    assert not list(tmp_path.glob("*.py"))
