import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache, LlavaConfig

import fewkeys
from tests.stock.families import (
    BUDGETS,
    LEFT_PADDED,
    MECHANISMS,
    SLIDING,
    TOKENS,
    assert_close,
    assert_differs,
    generated_logits,
    logits,
    sparse_model,
    tiny_config,
    tiny_model,
)

pytestmark = pytest.mark.parametrize("mechanism", MECHANISMS)
main_families = pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "gemma3_text", "mistral"])

LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 6}
OTHER_FAMILIES = {
    "gpt_neox": {},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 32},
    "olmo2": {},
    "phi3": {"sliding_window": 256},  # wider than any input, as in Phi-3-128k
    "deepseek_v3": {**LATENT, "num_key_value_heads": 4, "first_k_dense_replace": 4},
    "gemma4_text": {**SLIDING, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0, "global_head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


@main_families
def test_equals_the_source_while_the_budget_covers_the_context(mechanism, family):
    source, model = tiny_model(family), tiny_model(family, mechanism)
    assert_close(logits(model), logits(source))
    assert_close(generated_logits(model), generated_logits(source))


@main_families
def test_equals_the_source_up_to_where_a_small_budget_ends(mechanism, family):
    covered = {"nsa": 5 + 4 * 4, "memory_sparse": 5 + 3}[mechanism]
    dense, sparse = logits(tiny_model(family)), logits(sparse_model(family, mechanism))
    assert_close(sparse[:, :covered], dense[:, :covered])
    if family == "mistral":  # every layer keeps its own window
        assert_close(sparse, dense)
    else:
        assert_differs(sparse, dense)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_families(mechanism, family):
    source, model = (tiny_model(family, name, **OTHER_FAMILIES[family]) for name in ("eager", mechanism))
    dense = generated_logits(source)
    assert_close(generated_logits(model), dense)
    model.config.fewkeys = BUDGETS[mechanism]
    sparse = generated_logits(model)
    assert_differs(sparse, dense)
    assert_close(sparse, generated_logits(model, use_cache=False))
    assert_close(logits(model, logits_to_keep=3), logits(model)[:, -3:])


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen2"])
def test_equals_the_converted_model(mechanism, family):
    model, converted = (
        sparse_model(family, mechanism),
        fewkeys.convert(tiny_model(family), mechanism, **BUDGETS[mechanism]),
    )
    assert_close(logits(model), logits(converted))
    assert_close(generated_logits(model), generated_logits(converted))


def test_equals_the_converted_model_with_settings_per_layer(mechanism):
    settings = (
        BUDGETS[mechanism]
        | {
            "nsa": {"nsa_select_topk": [3, 5, 4, 6], "sliding_window_size": [9, 2, 5, 1]},
            "memory_sparse": {"sparse_topk": [3, 5, 4, 6], "index_topk_pattern": "SFSS", "index_scope": "head"},
        }[mechanism]
    )
    converted = fewkeys.convert(tiny_model("qwen2"), mechanism, **settings)
    assert_close(logits(tiny_model("qwen2", mechanism, fewkeys=settings)), logits(converted))


def test_both_routes_have_the_same_defaults(mechanism):
    length = {"nsa": 1700, "memory_sparse": 1100}[mechanism]
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": length}
    tokens, source = torch.randint(97, (1, length), generator=torch.manual_seed(0)), tiny_model("llama", **sizes)
    converted = fewkeys.convert(source, mechanism)
    assert converted.config.pretrained_defaults.items() <= vars(converted.config).items()
    assert_close(logits(tiny_model("llama", mechanism, **sizes), tokens), logits(converted, tokens))


@main_families
def test_padding_changes_nothing(mechanism, family):
    model = sparse_model(family, mechanism)
    columns = torch.arange(43)
    masks = [columns >= 7, columns < 36]
    if family not in ("gemma3_text", "mistral"):  # their own windows count the padding inside
        masks.append((columns < 10) | (columns >= 17))
    mask = torch.stack(masks)
    tokens = torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, TOKENS[0, :36].repeat(len(mask)))
    padded = logits(model, tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert_close(padded[mask].view(len(mask), 36, -1), logits(model, TOKENS[:1, :36]).expand(len(mask), -1, -1))


@pytest.mark.parametrize("family", ["gemma3_text", "mistral"])
def test_sliding_layers_count_padding_as_the_source_does(mechanism, family):
    mask = (torch.arange(43) % 9 < 6).expand(2, -1)
    ours, source = (logits(tiny_model(family, name), attention_mask=mask)[mask] for name in (mechanism, "eager"))
    assert_close(ours, source)


@main_families
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_documents_equal_separate_ones(mechanism, family, use_cache):
    model, lengths = sparse_model(family, mechanism), [13, 1, 29]
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    alone = torch.cat([logits(model, document) for document in TOKENS.split(lengths, 1)], 1)
    assert_close(logits(model, position_ids=positions, use_cache=use_cache), alone)


@main_families
def test_every_way_to_generate_gives_the_same_logits(mechanism, family):
    model = sparse_model(family, mechanism)
    expected = generated_logits(model, use_cache=False)
    assert_close(generated_logits(model), expected)
    assert_close(generated_logits(model, prefill_chunk_size=9), expected)
    assert_close(generated_logits(model, cache_implementation="static"), expected)
    assert_close(generated_logits(model, cache_implementation="static", prefill_chunk_size=9), expected)
    assert_close(generated_logits(model, num_beams=2), generated_logits(model, num_beams=2, use_cache=False))


@main_families
def test_chunks_continue_the_last_packed_document(mechanism, family):
    model = sparse_model(family, mechanism)
    positions, cache = torch.cat([torch.arange(13), torch.arange(30)])[None], DynamicCache(config=model.config)
    chunks = zip(TOKENS.split([5, 12, 1, 25], 1), positions.split([5, 12, 1, 25], 1), strict=True)
    pieces = [logits(model, tokens, position_ids=part, past_key_values=cache) for tokens, part in chunks]
    assert_close(torch.cat(pieces, 1), logits(model, position_ids=positions))


def gradients(model):
    model.train().zero_grad()
    torch.manual_seed(0)
    output = model(TOKENS, attention_mask=LEFT_PADDED, use_cache=False).logits
    output[LEFT_PADDED].logsumexp(-1).mean().backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if "compress_proj" not in name}


def test_gradients_equal_the_source_and_the_converted_model(mechanism):
    source = tiny_model("llama")
    assert_close(gradients(tiny_model("llama", mechanism)), gradients(source))
    converted = fewkeys.convert(source, mechanism, **BUDGETS[mechanism])
    assert_close(gradients(sparse_model("llama", mechanism)), gradients(converted))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(mechanism, family, reentrant):
    model = sparse_model(family, mechanism)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model), expected)


def test_autocast_is_as_close_to_float32_as_the_source(mechanism):
    source, model = tiny_model("llama"), tiny_model("llama", mechanism)
    exact = logits(source)
    with torch.autocast("cpu", torch.bfloat16):
        assert (logits(model) - exact).abs().mean() < 2 * (logits(source) - exact).abs().mean()


def test_the_budget_is_saved_and_the_name_can_be_switched(mechanism, tmp_path):
    model = sparse_model("llama", mechanism)
    model.save_pretrained(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=mechanism)), logits(model))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(logits(loaded), logits(tiny_model("llama")))
    loaded.set_attn_implementation(mechanism)
    assert_close(logits(loaded), logits(model))


def test_a_multimodal_model_takes_its_budget_on_the_outer_config(mechanism, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(text_config=tiny_config("llama"), vision_config=vision, tie_word_embeddings=False)
    name, decoder = {"attn_implementation": {"text_config": mechanism}}, sparse_model("llama", mechanism)
    model = AutoModelForImageTextToText.from_config(config, **name).eval()
    model.model.language_model.load_state_dict(decoder.model.state_dict())
    model.lm_head.load_state_dict(decoder.lm_head.state_dict())
    model.save_pretrained(tmp_path / "without")
    assert_differs(logits(model), logits(decoder))
    model.config.fewkeys = BUDGETS[mechanism]
    model.save_pretrained(tmp_path / "with")
    for same in (
        model,
        AutoModelForImageTextToText.from_pretrained(tmp_path / "with", **name),
        AutoModelForImageTextToText.from_pretrained(tmp_path / "without", fewkeys=BUDGETS[mechanism], **name),
    ):
        assert_close(logits(same), logits(decoder))
