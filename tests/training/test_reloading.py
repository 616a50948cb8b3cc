"""PEFT and TRL load a model again by its name, and must get that model."""

import copy
import math
import os

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer

import fewkeys
from fewkeys.utils.loading import tokenizer_for
from tests.contract.cases import BACKBONE
from tests.contract.harness import logits_of, random_tokens
from tests.training.common import SINGLE, arguments, first_step, tokenizer

TOKENS = random_tokens(SINGLE, rows=2)
BUDGET = {"sparse_topk": 2, "recent_window_size": 2}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dense")
    LlamaForCausalLM(LlamaConfig(**BACKBONE | {"initializer_range": 0.3})).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def converted(dense, folder):
    return fewkeys.convert(dense, "memory_sparse", **BUDGET)


def saved(dense, folder):
    (model := converted(dense, folder)).save_pretrained(folder)
    return model


def overridden(dense, folder):
    saved(dense, folder), tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, sparse_topk=9)


def edited(dense, folder):
    (model := saved(dense, folder)).config.sparse_topk = 9
    return model


def new(dense, folder):
    saved(dense, folder), tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()


def trained(dense, folder):
    model = saved(dense, folder)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def copied(dense, folder):
    model = copy.deepcopy(converted(dense, folder))
    model.lm_head.weight.data *= 2
    return model


def stock(dense, folder):
    return AutoModelForCausalLM.from_pretrained(dense, attn_implementation="memory_sparse", fewkeys=BUDGET)


def switched(dense, folder):
    model = AutoModelForCausalLM.from_pretrained(dense)
    model.set_attn_implementation("memory_sparse")
    model.config.fewkeys = BUDGET
    return model


UNSAVED = [converted, overridden, edited, new, trained, copied, stock, switched]


def with_adapter(model, **options):
    options = {"init_lora_weights": False, "task_type": "CAUSAL_LM", **options}
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], **options)).eval()


def assert_reopens(folder, model):
    for auto_class in AutoPeftModelForCausalLM, AutoModelForCausalLM:
        SINGLE.assert_close(logits_of(auto_class.from_pretrained(folder), TOKENS), logits_of(model, TOKENS))


@pytest.mark.parametrize("make", [*UNSAVED, saved])
def test_an_adapter_reopens_on_the_model_that_it_was_trained_on(make, dense, tmp_path):
    model = with_adapter(make(dense, tmp_path / "model"))
    model.save_pretrained(tmp_path / "adapter")
    assert_reopens(tmp_path / "adapter", model)
    assert (tmp_path / "adapter" / "_base_model" / "tokenizer.json").exists() == (make is not saved)


def test_so_does_one_that_transformers_added(dense, tmp_path):
    model = converted(dense, None)
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path)
    assert_reopens(tmp_path, model)


def test_so_does_one_that_was_taken_out_of_the_weights(dense, tmp_path):
    (model := with_adapter(converted(dense, None), init_lora_weights="pissa")).save_pretrained(tmp_path)
    assert_reopens(tmp_path, model)


def test_an_adapters_checkpoints_share_one_copy_of_the_base(dense, tmp_path):
    model = with_adapter(converted(dense, None))
    for name in "ab":
        model.save_pretrained(tmp_path / name)
    assert os.path.samefile(*(tmp_path / name / "_base_model" / "model.safetensors" for name in "ab"))


def test_a_base_that_cannot_be_read_back_costs_no_adapter(dense, tmp_path):
    (model := with_adapter(converted(dense, None))).merge_adapter()
    with pytest.warns(UserWarning, match="save_pretrained first"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()
    with pytest.raises(OSError, match="save-the-base-model-first"):
        AutoPeftModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("make", UNSAVED)
def test_trl_finds_the_tokenizer_and_the_model_itself_as_its_reference(make, dense, tmp_path):
    model = make(dense, tmp_path / "model")
    expected = logits_of(model, TOKENS)
    pairs = Dataset.from_dict({"prompt": ["t2"] * 4, "chosen": [""] * 4, "rejected": [""] * 4})
    trainer = DPOTrainer(model, args=arguments(tmp_path, DPOConfig), train_dataset=pairs)
    SINGLE.assert_close(logits_of(trainer.ref_model.eval(), TOKENS), expected)
    prompt, chosen, rejected = (x.tolist() for x in (TOKENS[0, :20], TOKENS[0, 20:], TOKENS[1, 20:]))
    trainer.train_dataset = Dataset.from_list([dict(prompt_ids=prompt, chosen_ids=chosen, rejected_ids=rejected)])
    assert first_step(trainer)[0] == pytest.approx(math.log(2), abs=1e-4)


def test_a_saved_model_names_its_folder_and_still_has_its_sources_tokenizer(dense, tmp_path):
    model = saved(dense, tmp_path)
    assert model.name_or_path == model.config.name_or_path == str(tmp_path)
    assert tokenizer_for(None, model.name_or_path).name_or_path == str(dense)
    assert AutoModelForCausalLM.from_pretrained(tmp_path, use_cache=False).config.name_or_path == str(tmp_path)
