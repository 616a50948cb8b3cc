"""PEFT, with our settings and with those that people bring from Llama."""

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, LlamaConfig

import fewkeys
from tests.contract.harness import cached_logits, logits_of, new_cache, random_tokens
from tests.training.common import (
    EXACT,
    MECHANISMS,
    SINGLE,
    adapted,
    assert_same_gradients,
    each_mechanism,
    each_variant,
    expected_step,
    first_step,
    logged,
    model_of,
    trainer_of,
)

TOKENS = random_tokens(EXACT, rows=2)
plain_targets = pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]], ids=["all-linear", "llama"])


@each_variant
def test_an_adapter_starts_as_the_base_model(case):
    model = model_of(case)
    expected = logits_of(model, TOKENS)
    EXACT.assert_close(logits_of(get_peft_model(model, fewkeys.lora_config(model)), TOKENS), expected)


@each_variant
def test_merging_keeps_the_logits_and_changes_every_projection_gate_and_slot(case):
    model, base = adapted(case), model_of(case).state_dict()
    expected = logits_of(model, TOKENS)
    merged = model.merge_and_unload()
    EXACT.assert_close(logits_of(merged, TOKENS), expected)
    assert merged.state_dict().keys() == base.keys()
    for name, weight in merged.state_dict().items():
        frozen = ".layers." not in name or "norm" in name or name.endswith("proj.bias")
        assert torch.equal(weight, base[name]) == frozen, name


@each_variant
def test_an_adapter_reloads_and_decodes(case, tmp_path):
    model = adapted(case)
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(model_of(case), tmp_path)
    logits = cached_logits(loaded, TOKENS, new_cache(loaded), [0, 28, 29, 30, 31])
    EXACT.assert_close(logits, logits_of(model, TOKENS))
    with loaded.disable_adapter():
        EXACT.assert_close(logits_of(loaded, TOKENS), logits_of(model_of(case), TOKENS))


@each_mechanism
def test_an_adapters_folder_loads_by_the_auto_classes(case, tmp_path):
    model = adapted(case)
    model.save_pretrained(tmp_path / "adapter")
    expected = logits_of(model, TOKENS)
    EXACT.assert_close(
        logits_of(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float64), TOKENS), expected
    )
    if transformers.__version__.startswith("5.17."):
        with pytest.raises(ValueError, match="AutoPeftModelForCausalLM"):
            AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    else:
        EXACT.assert_close(
            logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float64), TOKENS), expected
        )


@each_mechanism
@pytest.mark.parametrize("reentrant", [False, True])
def test_every_part_of_an_adapter_gets_its_gradient_under_checkpointing(case, reentrant, tmp_path):
    model = adapted(case)
    _, expected = expected_step(model)
    assert all(gradient.norm() > 1e-8 for gradient in expected.values())
    options = dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_same_gradients(first_step(trainer_of(model, tmp_path, **options))[1], expected)


@each_mechanism
def test_a_new_adapter_learns_on_bfloat16_weights(case, tmp_path):
    model = model_of(case, torch.bfloat16)
    model = get_peft_model(model, fewkeys.lora_config(model))
    trainer = trainer_of(model, tmp_path, DataCollatorWithFlattening(), bf16=True, max_steps=6)
    trainer.train()
    assert logged(trainer, "loss")[-1] < 0.95 * logged(trainer, "loss")[0]


@each_mechanism
@plain_targets
def test_plain_settings_learn_reload_and_merge(case, targets, tmp_path):
    if case.mechanism == "memory_sparse":
        case = case.but(ternary_projections=False)
    model = adapted(case, LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM"))
    assert all(gradient.norm() > 1e-8 for gradient in expected_step(model)[1].values())
    model.eval().save_pretrained(tmp_path)
    merged = PeftModel.from_pretrained(model_of(case), tmp_path).merge_and_unload()
    EXACT.assert_close(logits_of(merged, TOKENS), logits_of(model, TOKENS))


@plain_targets
@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
def test_plain_settings_refuse_to_merge_into_ternary_layers(targets, merge, tmp_path):
    case = MECHANISMS["memory_sparse"]
    model = adapted(case, LoraConfig(r=2, target_modules=targets))
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(model_of(case), tmp_path)
    with pytest.raises(ValueError, match="lora_config"):
        getattr(loaded, merge)()
    EXACT.assert_close(logits_of(loaded, TOKENS), logits_of(model, TOKENS))
    EXACT.assert_close(logits_of(loaded.unload(), TOKENS), logits_of(model_of(case), TOKENS))


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_adapter_taken_out_of_ternary_weights_keeps_the_logits_or_is_refused(init):
    case = MECHANISMS["memory_sparse"]

    def start(model, config):
        expected = logits_of(model, TOKENS)
        SINGLE.assert_close(logits_of(get_peft_model(model, config), TOKENS), expected)

    options = dict(r=2, init_lora_weights=init)
    with pytest.raises(ValueError, match=f"{init}.*Load the model again"):
        start(model_of(case, torch.float32), LoraConfig(target_modules=["q_proj"], **options))
    start(plain := model_of(case.but(ternary_projections=False), torch.float32), fewkeys.lora_config(plain, **options))
    start(model := model_of(case, torch.float32), fewkeys.lora_config(model, **options))


@pytest.mark.parametrize("target", ["q_proj", "k_proj"], ids=["adapted already", "not yet"])
def test_a_second_adapter_is_not_taken_out_of_ternary_weights_either(target):
    model = get_peft_model(model_of(MECHANISMS["memory_sparse"], torch.float32), LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="pissa"):
        model.add_adapter("second", LoraConfig(target_modules=[target], init_lora_weights="pissa"))


def test_a_refused_merge_has_merged_nothing():
    case = MECHANISMS["memory_sparse"]
    model = adapted(case, LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"]))
    with pytest.raises(ValueError, match="lora_config"):
        model.merge_and_unload()
    EXACT.assert_close(logits_of(model.unload(), TOKENS), logits_of(model_of(case), TOKENS))


def test_further_targets_are_added_to_ours():
    config = fewkeys.lora_config(model_of(MECHANISMS["mosrah"]), r=3, modules_to_save=["lm_head"])
    assert (config.r, config.modules_to_save) == (3, ["lm_head", "self_attn.router"])
    with pytest.raises(ValueError, match="target_modules must be a list"):
        fewkeys.lora_config(model_of(MECHANISMS["mosrah"]), target_modules="all-linear")


def test_a_model_that_has_an_adapter_is_refused():
    with pytest.raises(ValueError, match="already has an adapter"):
        fewkeys.lora_config(adapted(MECHANISMS["nsa"]))


def test_a_stock_model_gets_its_seven_projections():
    config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="nsa")
    assert len(get_peft_model(model, fewkeys.lora_config(model)).targeted_module_names) == 7
