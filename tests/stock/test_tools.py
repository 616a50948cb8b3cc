"""A stock model under our names stays an ordinary model to the tools that copy, wrap, place and switch it."""

import copy
import pickle
import subprocess
import sys

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaForCausalLM

import fewkeys
from fewkeys.compat import CACHE_NAME
from tests.stock.families import (
    BUDGETS,
    LEFT_PADDED,
    MECHANISMS,
    TOKENS,
    assert_close,
    assert_differs,
    generated_logits,
    logits,
    sparse_model,
    tiny_config,
    tiny_model,
)

mechanisms = pytest.mark.parametrize("mechanism", MECHANISMS)


def cache_of(model):
    output = model.generate(input_ids=TOKENS[:1, :5], max_new_tokens=2, return_dict_in_generate=True)
    return type(output[CACHE_NAME]).__name__


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_sparse_and_independent(duplicate, tmp_path):
    sparse_model("olmo2", "nsa").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="nsa")
    other = duplicate(model)
    expected = generated_logits(model)
    model.set_attn_implementation("sdpa")
    assert_close(generated_logits(other), expected)
    assert (cache_of(model), cache_of(other)) == ("DynamicCache", "NSACache")


def test_names_are_switched_back_and_forth_under_an_offloading_device_map(tmp_path):
    source = tiny_model("llama")
    source.save_pretrained(tmp_path)
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="nsa", device_map=places | {"lm_head": "cpu"}, offload_folder=tmp_path / "disk"
    )
    for name, cache in [("memory_sparse", "IndexCache"), ("eager", "DynamicCache"), ("nsa", "NSACache")]:
        model.config.fewkeys = BUDGETS.get(name)
        model.set_attn_implementation(name)
        assert_close(
            generated_logits(model), generated_logits(source if name == "eager" else sparse_model("llama", name))
        )
        assert cache_of(model) == cache
        assert (type(model) is LlamaForCausalLM) == (name == "eager")


@pytest.mark.parametrize("first", ["eager", "nsa"])
def test_names_are_switched_under_lora(first):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama", first, fewkeys=BUDGETS["nsa"]), config).eval()
    merged = copy.deepcopy(model).merge_and_unload()
    for name, cache in [("nsa", "NSACache"), ("eager", "DynamicCache"), ("nsa", "NSACache")]:
        for either in (model, merged):
            either.set_attn_implementation(name)
        assert_close(generated_logits(model), generated_logits(merged, use_cache=False))
        assert cache_of(model) == cache


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_give_what_they_give_under_eager(config_class):
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=3)
    source, model = (peft.get_peft_model(tiny_model("llama", name), config).eval() for name in ("eager", "nsa"))
    assert_close(logits(model), logits(source))
    options = {"input_ids": TOKENS, "attention_mask": LEFT_PADDED.long(), "max_new_tokens": 3}
    ours, theirs = (x.generate(**options, output_logits=True, return_dict_in_generate=True) for x in (model, source))
    assert_close(ours.logits, theirs.logits)


def test_a_users_subclass_is_served():
    class Wrapper(LlamaForCausalLM):
        __module__ = "a notebook"

        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    source = sparse_model("llama", "nsa")
    model = Wrapper(copy.deepcopy(source.config)).eval()
    model.load_state_dict(source.state_dict())
    assert_close(logits(model), logits(source))
    assert_close(generated_logits(model), generated_logits(source))


def test_a_classifier_is_served():
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny_config("llama", initializer_range=0.2)).eval()
    dense = logits(model)
    model.set_attn_implementation("nsa")
    assert_close(logits(model), dense)
    model.config.fewkeys = BUDGETS["nsa"]
    assert_differs(logits(model), dense)


@mechanisms
def test_a_setting_on_the_config_itself_takes_effect(mechanism):
    model, expected = tiny_model("olmo2", mechanism), sparse_model("olmo2", mechanism)
    for name, value in BUDGETS[mechanism].items():
        setattr(model.config, name, value)
    assert_close(logits(model, use_cache=False), logits(expected))
    assert_close(generated_logits(model), generated_logits(expected))


@pytest.mark.parametrize("name", ["nsa_topk", "sparse_topk", "select_block_sizes"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_setting_that_would_be_ignored_raises(name, use_cache):
    model = tiny_model("llama", "nsa")
    setattr(model.config, name, 8)
    with pytest.raises(ValueError, match=f"config.{name} is no setting"):
        logits(model, use_cache=use_cache)


def test_our_cache_is_refused_once_the_model_is_dense_again():
    model = tiny_model("llama", "nsa")
    cache = fewkeys.NSACache(model.config)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="serves only models that attend by"):
        logits(model, **{CACHE_NAME: cache})


@pytest.mark.outside
def test_sliding_layers_work_across_two_devices(pytestconfig, tmp_path):
    command = [sys.executable, "-m", "tests.stock.on_two_devices", tmp_path / "cache"]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
