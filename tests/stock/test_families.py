"""Families with a peculiarity, and under the `outside` marker all the others."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache, StaticCache

import fewkeys
from fewkeys.compat import CACHE_NAME
from tests.stock import sweep, tiny
from tests.stock.families import BUDGETS, LEFT_PADDED, MECHANISMS, TOKENS, assert_close, assert_differs, logits

mechanisms = pytest.mark.parametrize("mechanism", MECHANISMS)


def pair(family, name, **changes):
    config = tiny.tiny_config(family, **changes)
    return (tiny.build(AutoModelForCausalLM, config, x) for x in (name, "sdpa"))


@pytest.mark.outside
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_every_family_is_right_or_refused_as_the_manual_says(family):
    outcome = sweep.outcome(family)
    if f"transformers {transformers.__version__} " in sweep.PAGE.read_text():
        assert outcome == sweep.listed().get(family), "run python -m tests.stock.sweep --write"


@mechanisms
@pytest.mark.parametrize("kept", [(12, 16, 24, 32), (32, 24, 16, 12), (16, 16, 16, 16)])
def test_a_pruned_cache_gives_what_sdpa_gives_or_raises(mechanism, kept):
    def continued(model):
        cache = DynamicCache(config=model.config)
        logits(model, TOKENS[:, :42], **{CACHE_NAME: cache})
        for layer, n in zip(cache.layers, kept, strict=True):
            layer.keys, layer.values = layer.keys[:, :, -n:], layer.values[:, :, -n:]
        return logits(model, TOKENS[:, 42:], position_ids=torch.tensor([[42]]), **{CACHE_NAME: cache})

    model, source = pair("llama", mechanism)
    if len(set(kept)) == 1:
        assert_close(continued(model), continued(source))
    else:
        with pytest.raises(ValueError, match="pruning a cache"):
            continued(model)


@mechanisms
def test_recurrent_gemma_on_padded_input(mechanism):
    model, source = pair("recurrent_gemma", mechanism)
    mask = torch.stack([LEFT_PADDED[0], torch.arange(43) % 9 < 6])
    assert_close(*(logits(x, attention_mask=mask.long())[mask] for x in (model, source)))
    with pytest.raises(ValueError, match="cannot use a"):
        logits(model, cache=sweep.CACHES[mechanism](model.config))


@mechanisms
@pytest.mark.parametrize("use_cache", [False, True])
def test_bart_on_packed_input(mechanism, use_cache):
    inputs = {"position_ids": torch.cat([torch.arange(13), torch.arange(30)])[None], "use_cache": use_cache}
    assert_close(*(logits(x, **inputs) for x in pair("bart", mechanism)))


@pytest.mark.parametrize("family", ["qwen2_moe", "zamba2"])  # a mask that no layer takes; layers that share a module
def test_odd_families_are_served(family):
    model, source = pair(family, "memory_sparse")
    assert_close(logits(model), logits(source))
    model.config.fewkeys = BUDGETS["memory_sparse"]
    assert_differs(logits(model), logits(source))
    assert_close(logits(model), logits(model, use_cache=False))


def test_a_hybrid_that_forgets_its_state_is_not_continued(monkeypatch):
    model, _ = pair("lfm2", "nsa")
    monkeypatch.setattr("fewkeys.stock.recurrent._KNOWN", {})
    conv = type(model.model.layers[0].conv)
    forward = conv.forward

    def forgetful(self, hidden_states, **kwargs):
        if hidden_states.shape[1] > 1:
            kwargs[CACHE_NAME].layers[self.layer_idx].clear()
        return forward(self, hidden_states, **kwargs)

    monkeypatch.setattr(conv, "forward", forgetful)
    cache = fewkeys.NSACache(model.config)
    logits(model, sweep.TOKENS[:, :20], cache=cache)
    with pytest.raises(ValueError, match="forget their state"):
        logits(model, sweep.TOKENS[:, 20:], cache=cache)
    mask = torch.ones_like(sweep.TOKENS)
    assert_close(*(sweep.generate(model, mask=mask, **x).logits for x in ({"cache": cache}, {})))


def test_a_model_that_would_stay_dense_is_refused():
    """xLSTM has no attention, though its config does not tell."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config := tiny.tiny_config("xlstm"))
        before = model.config._attn_implementation
        with pytest.raises(ValueError, match="no numbered attention layers"):
            model.set_attn_implementation("nsa")
        assert model.config._attn_implementation == before
        with pytest.raises(ValueError, match="no numbered attention layers"):
            AutoModelForCausalLM.from_config(config, attn_implementation="nsa")


@mechanisms
def test_the_plain_name_means_gemma_3ns_decoder(mechanism, monkeypatch):
    """Its vision tower needs timm, and is not run here."""
    build = transformers.AutoModel.from_config
    monkeypatch.setattr(
        transformers.AutoModel,
        "from_config",
        lambda config, **x: torch.nn.Identity() if config.model_type == "gemma3n_vision" else build(config, **x),
    )
    config = tiny.tiny_config("gemma3n")
    model, source = (tiny.build(AutoModelForImageTextToText, config, x) for x in (mechanism, "eager"))
    assert model.config.audio_config._attn_implementation != mechanism
    dense = sweep.generate(source).logits
    assert_close(sweep.generate(model).logits, dense)
    source.set_attn_implementation(mechanism)
    model.config.fewkeys = source.config.fewkeys = BUDGETS[mechanism]
    sparse = sweep.generate(model)
    assert type(sparse[CACHE_NAME]) is sweep.CACHES[mechanism]
    assert_differs(sparse.logits[0], dense[0])
    assert_close(sparse.logits, sweep.generate(source, use_cache=False).logits)


@pytest.mark.parametrize(("family", "name"), [("gemma3", "token_type_ids"), ("gemma4", "mm_token_type_ids")])
def test_gemma_takes_its_processors_text_and_refuses_its_images(family, name):
    config, marks = tiny.tiny_config(family), torch.zeros_like(sweep.TOKENS)
    if family == "gemma4":
        config.text_config.use_bidirectional_attention = "vision"
    model, source = (tiny.build(AutoModelForImageTextToText, config, x) for x in ("nsa", "eager"))
    expected = sweep.generate(source, **{name: marks}).logits
    for options in [{}, {"use_cache": False}, {CACHE_NAME: StaticCache(config, 64)}]:
        assert_close(sweep.generate(model, **{name: marks}, **options).logits, expected)
    with pytest.raises(ValueError, match="an image see each other"):
        sweep.generate(model, **{name: marks.index_fill(1, torch.tensor([8, 9]), 1)})


def test_a_multimodal_model_keeps_its_encoders_attention_and_takes_no_setting_that_its_decoder_would_miss():
    names = {"": "nsa", "text_config": "nsa", "vision_config": "eager"}
    model = tiny.build(AutoModelForImageTextToText, tiny.tiny_config("llava"), names)
    assert model.config.vision_config._attn_implementation == "eager"
    model.config.nsa_select_topk = 8
    for use_cache in (False, True):
        with pytest.raises(ValueError, match=r"set config\.fewkeys"):
            logits(model, use_cache=use_cache)
