import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fewkeys
from tests.stock.families import (
    BUDGETS,
    MECHANISMS,
    TOKENS,
    assert_close,
    assert_differs,
    generated_logits,
    logits,
    sparse_model,
    tiny_model,
)

mechanisms = pytest.mark.parametrize("mechanism", MECHANISMS)

SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", **SCALED}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
SOURCES = {
    "llama3 rope, tied": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1}),
    "llama linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "mistral sliding": ("mistral", {}),
    "mistral full": ("mistral", {"sliding_window": None, "head_dim": 12}),
    "mistral window wider than any input": ("mistral", {"sliding_window": 128}),
    "qwen2 yarn, some sliding": ("qwen2", {"rope_parameters": YARN}),
    "qwen2 unused window": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "qwen3 tied": ("qwen3", {"tie_word_embeddings": True, "head_dim": 12}),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3 sliding": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 11}),
}


def is_tied(model):
    return model.lm_head.weight is model.model.embed_tokens.weight


def storages(model):
    return {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}


@mechanisms
@pytest.mark.parametrize("name", SOURCES)
def test_equals_the_source_while_the_budget_covers_the_context(mechanism, name, tmp_path):
    family, fields = SOURCES[name]
    source = tiny_model(family, **fields)
    source.save_pretrained(tmp_path)
    expected = generated_logits(source)
    for model in (fewkeys.convert(source, mechanism), fewkeys.convert(tmp_path, mechanism)):
        assert model.config.mechanism == mechanism
        assert is_tied(model) == is_tied(source)
        assert_close(logits(model), logits(source))
        assert_close(generated_logits(model), expected)
    if name != "mistral sliding":
        assert_differs(logits(fewkeys.convert(source, mechanism, **BUDGETS[mechanism])), logits(source))


@mechanisms
@pytest.mark.parametrize("tied", [False, True])
def test_the_source_is_unchanged_and_shares_nothing(mechanism, tied):
    source = tiny_model("llama", rope_parameters=YARN, tie_word_embeddings=tied, eos_token_id=[2, 3]).train()
    weights, config, generation = copy.deepcopy((source.state_dict(), source.config, source.generation_config))
    model = fewkeys.convert(source, mechanism, **BUDGETS[mechanism])
    assert not storages(model) & storages(source)
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.config.rope_parameters["factor"] = 2.0
    model.config.eos_token_id.append(4)
    model.generation_config.eos_token_id.append(4)
    torch.testing.assert_close(source.state_dict(), weights, rtol=0, atol=0)
    assert (source.config, source.generation_config, source.training) == (config, generation, True)


@mechanisms
@pytest.mark.parametrize("tied", [False, True])
def test_saving_keeps_logits_ties_and_the_generation_config(mechanism, tied, tmp_path):
    source = tiny_model("qwen2", tie_word_embeddings=tied, bos_token_id=None)
    source.generation_config.update(do_sample=True, temperature=0.3, eos_token_id=[2, 5])
    source.save_pretrained(tmp_path / "source")
    model = fewkeys.convert(str(tmp_path / "source"), mechanism, **BUDGETS[mechanism])
    model.save_pretrained(tmp_path / "converted")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "converted")
    assert_close(logits(loaded), logits(model))
    assert (is_tied(loaded), loaded.config.bos_token_id) == (tied, None)
    assert (loaded.generation_config.temperature, loaded.generation_config.eos_token_id) == (0.3, [2, 5])


def test_a_head_that_was_untied_by_hand_is_kept(tmp_path):
    source = tiny_model("llama", tie_word_embeddings=True)
    source.lm_head.weight = torch.nn.Parameter(source.lm_head.weight.detach().flip(0))
    fewkeys.convert(source, "nsa").save_pretrained(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(source))


@pytest.mark.parametrize(("dtype", "expected"), [(None, torch.bfloat16), ("float32", torch.float32)])
def test_dtype(dtype, expected, tmp_path):
    source = tiny_model("llama").bfloat16()
    source.save_pretrained(tmp_path)
    for given in (source, tmp_path):
        model = fewkeys.convert(given, "nsa", dtype=dtype)
        assert {weight.dtype for weight in model.parameters()} == {model.config.dtype} == {expected}


def test_added_memory_tokens_start_unnoticed():
    source = tiny_model("llama")
    model = fewkeys.convert(source, "memory_sparse", n_memory_tokens=4)
    assert 0.01 < model.model.layers[0].self_attn.memory_keys.weight.std() < 0.03
    assert (logits(model) - logits(source)).abs().max() < 1e-2


def test_rope_scaling_can_be_added_and_keeps_the_base():
    source = tiny_model("llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    model = fewkeys.convert(source, "nsa", rope_parameters={name: YARN[name] for name in YARN.keys() - {"rope_theta"}})
    assert_close(logits(model), logits(tiny_model("llama", rope_parameters=YARN)))


@pytest.mark.parametrize(
    ("mechanism", "fields", "message"),
    [
        ("nsa", {"gate": "sigmoid"}, "gate='sigmoid' would break"),
        ("nsa", {"select_by": "key"}, "select_by must be"),
        ("nsa", {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4}, "would break"),
        ("nsa", {"hidden_act": "relu"}, "would break"),
        ("nsa", {"dense_windows": 8}, "would break"),
        ("nsa", {"sparse_topk": 8}, "nsa has no setting sparse_topk"),
        ("nsa", {"dtype": torch.int8}, "dtype must be"),
        ("memory_sparse", {"ternary_projections": True}, "would break"),
        ("memory_sparse", {"num_local_heads": 1}, "would break"),
        ("memory_sparse", {"n_memory_tokens": 4, "memory_bias_init": 0.0}, "would break"),
        ("sdpa", {}, "mechanism must be one of"),
    ],
)
def test_bad_settings_are_refused(mechanism, fields, message):
    with pytest.raises(ValueError, match=message):
        fewkeys.convert(tiny_model("llama"), mechanism, **fields)


@pytest.mark.parametrize("mechanism", ["growing_memory", "mosrah"])
def test_mechanisms_with_new_weights_are_refused_without_data(mechanism):
    with pytest.raises(ValueError, match="Pass data"):
        fewkeys.convert(tiny_model("llama"), mechanism)


@pytest.mark.parametrize(
    ("family", "fields", "obstacle"),
    [
        ("gpt2", {}, "not gpt2"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "total length"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "unquantised"),
    ],
)
def test_what_our_backbone_cannot_express_keeps_its_class_and_takes_only_a_budget(family, fields, obstacle):
    source = tiny_model(family, **fields)
    model = fewkeys.convert(source, "nsa", **BUDGETS["nsa"])
    assert isinstance(model, type(source))
    assert_close(logits(model), logits(sparse_model(family, "nsa", **fields)))
    with pytest.raises(ValueError, match=f"n_memory_tokens needs our backbone.*{obstacle}"):
        fewkeys.convert(source, "memory_sparse", n_memory_tokens=4)


def test_a_model_that_is_not_causal_is_refused():
    with pytest.raises(ValueError, match="not a causal decoder"):
        fewkeys.convert(tiny_model("llama", is_causal=False), "nsa")


def test_a_model_without_a_head_is_refused():
    with pytest.raises(ValueError, match="plain causal LM"):
        fewkeys.convert(tiny_model("llama").model, "nsa")


@pytest.mark.parametrize("replacement", [{}, {"model.norm.weight": torch.ones(3)}])
def test_a_checkpoint_that_lacks_a_weight_is_refused(replacement, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights | replacement, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks weights.*model\.norm\.weight"):
        fewkeys.convert(tmp_path, "nsa")


@mechanisms
def test_the_sources_budget_carries_over_unless_a_keyword_replaces_it(mechanism):
    source, wider = sparse_model("llama", mechanism), {min(BUDGETS[mechanism]): 4}
    assert_close(logits(fewkeys.convert(source, mechanism)), logits(source))
    other = next(name for name in MECHANISMS if name != mechanism)
    assert_close(logits(fewkeys.convert(source, other)), logits(tiny_model("llama")))
    converted = fewkeys.convert(source, mechanism, **wider)
    source.config.fewkeys |= wider
    assert_close(logits(converted), logits(source))
