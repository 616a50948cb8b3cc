"""Quantisers take the plain projections, and leave ternary layers, gates, routers and small maps alone."""

import pytest
import torch
from peft import PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, QuantoConfig, TorchAoConfig

import fewkeys
from fewkeys.modeling.mechanisms import mechanism_of
from fewkeys.utils.loading import load_whole
from tests.contract.harness import logits_of, random_tokens
from tests.data.conftest import own_cache  # noqa: F401
from tests.stock.families import BUDGETS, tiny_model
from tests.training.common import (
    MECHANISMS,
    SINGLE,
    assert_same_gradients,
    each_mechanism,
    first_step,
    logged,
    model_of,
    trainer_of,
)
from tests.training.test_finetuning import USUAL, answer_loss

TOKENS = random_tokens(SINGLE, rows=2)
LEFT_ALONE = {
    "nsa": ("branch_gate", "compress_proj"),
    "memory_sparse": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "growing_memory": ("memory_key_proj",),
    "mosrah": ("router",),
}


def load(folder, config):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def quanto_at_load(folder):
    return load(folder, QuantoConfig(weights="int8"))


def quanto_directly(folder):
    from optimum import quanto

    quanto.quantize(model := load(folder, None), weights=quanto.qint8)
    quanto.freeze(model)
    return model


def bitsandbytes_4(folder):
    return load(folder, BitsAndBytesConfig(load_in_4bit=True))


def bitsandbytes_8(folder):
    return load(folder, BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["lm_head"]))


def torchao_at_load(folder):
    from torchao.quantization import Int8WeightOnlyConfig

    return load(folder, TorchAoConfig(Int8WeightOnlyConfig()))


def torchao_directly(folder):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := load(folder, None), Int8WeightOnlyConfig())
    return model


def dynamic(folder):
    return torch.ao.quantization.quantize_dynamic(load(folder, None), {torch.nn.Linear})


OUTSIDE = (quanto_at_load, quanto_directly, bitsandbytes_4, bitsandbytes_8, torchao_at_load, torchao_directly)


def is_plain(layer):
    return type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter


@each_mechanism
@pytest.mark.parametrize("quantized", [dynamic, *(pytest.param(x, marks=pytest.mark.outside) for x in OUTSIDE)])
@torch.no_grad()
def test_our_own_layers_compute_what_they_did(case, quantized, tmp_path):
    original = model_of(case.but(hidden_size=64, intermediate_size=64, head_dim=32), torch.float32)
    original.save_pretrained(tmp_path)
    model = quantized(tmp_path)
    assert not is_plain(model.model.layers[0].mlp.up_proj)
    layers = {name: x for name, x in original.named_modules() if name.endswith(LEFT_ALONE[case.mechanism])}
    assert layers
    for name, layer in layers.items():
        x = torch.randn(3, layer.in_features)
        assert torch.equal(model.get_submodule(name)(x), layer(x)), name
    assert logits_of(model, TOKENS).isfinite().all()


def test_those_layers_load_in_the_models_type(tmp_path):
    model_of(MECHANISMS["nsa"]).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


@pytest.mark.outside
@pytest.mark.parametrize("quantized", [bitsandbytes_4, bitsandbytes_8, torchao_at_load])
def test_a_quantised_source_converts_and_reopens(quantized, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}  # which bitsandbytes' CPU kernel takes
    tiny_model("llama", **sizes).save_pretrained(tmp_path / "dense")
    source = quantized(tmp_path / "dense")
    with pytest.raises(ValueError, match="quantised model cannot become"):
        fewkeys.convert(source, "memory_sparse", dtype="float16")
    model = fewkeys.convert(source, "memory_sparse", sparse_topk=2, recent_window_size=2)
    source.set_attn_implementation("memory_sparse")
    source.config.fewkeys = model.config.fewkeys
    model.save_pretrained(tmp_path / "sparse")
    for same in model, AutoModelForCausalLM.from_pretrained(tmp_path / "sparse", device_map="cpu"):
        SINGLE.assert_close(logits_of(same, TOKENS), logits_of(source, TOKENS))


WIDE = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 97}  # bitsandbytes' CPU kernel takes these sizes
QLORA = {name: (name, None) for name in MECHANISMS} | {f"stock-{name}": (None, name) for name in BUDGETS}


def in_four_bits(folder, ours, stock):
    if ours:
        model_of(MECHANISMS[ours].but(**WIDE, head_dim=32), torch.float32).save_pretrained(folder)
    else:
        tiny_model("llama", **WIDE, head_dim=16, num_hidden_layers=2).save_pretrained(folder)
    options = {"attn_implementation": stock, "fewkeys": BUDGETS[stock]} if stock else {}
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu", **options)


@pytest.mark.outside
@pytest.mark.parametrize(("ours", "stock"), QLORA.values(), ids=QLORA)
def test_qlora_has_the_gradients_of_lora_on_the_dequantised_weights(ours, stock, tmp_path):
    steps = []
    for is_quantized in True, False:
        model = in_four_bits(tmp_path / "model", ours, stock)
        model = prepare_model_for_kbit_training(model) if is_quantized else model.dequantize()
        torch.manual_seed(0)
        model = get_peft_model(model, fewkeys.lora_config(model, r=2, init_lora_weights=False))
        assert (type(model.base_model.model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit") == is_quantized
        steps.append(first_step(trainer := trainer_of(model, tmp_path, max_steps=3)))
        assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0]
    assert steps[0][0] == pytest.approx(steps[1][0], rel=1e-4)
    assert_same_gradients(steps[0][1], steps[1][1], tolerance=1e-3)  # in float32


@pytest.mark.outside
@pytest.mark.parametrize("is_saved", [False, True], ids=["object", "folder"])
@pytest.mark.parametrize(("ours", "stock"), QLORA.values(), ids=QLORA)
def test_train_adapts_a_quantised_model(ours, stock, is_saved, tmp_path):
    source = in_four_bits(tmp_path / "model", ours, stock)
    if is_saved:
        source.save_pretrained(source := tmp_path / "quantised")
    with pytest.raises(ValueError, match="Add --lora"):
        fewkeys.train(source, tmp_path / "out", **USUAL)
    trained = fewkeys.train(source, tmp_path / "out", lora=True, **USUAL | {"max_steps": 2, "learning_rate": 1e-3})
    assert trained.loss_after < trained.loss_before
    assert type(trained.model.get_base_model().model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    reopened = load_whole(tmp_path / "out")
    assert mechanism_of(reopened.config) == (ours or stock)
    if is_saved or stock:
        assert answer_loss(reopened) == pytest.approx(trained.loss_after, rel=1e-3)
        with pytest.raises(ValueError, match="Use it unmerged"):
            fewkeys.convert(tmp_path / "out", ours or stock)
    if stock:
        base = fewkeys.convert(tmp_path / "model", stock, **BUDGETS[stock])
        before = answer_loss(base)
        PeftModel.from_pretrained(base, tmp_path / "out").merge_and_unload().save_pretrained(tmp_path / "merged")
        assert answer_loss(load_whole(tmp_path / "merged")) < before
