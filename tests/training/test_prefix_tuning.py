"""PEFT's prefix tuning on our classes. The stock route's is in tests/stock/test_tools.py."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache

import fewkeys
from fewkeys.modeling.attention import Attention
from tests.contract.cases import CASES, cases
from tests.contract.harness import noise, random_tokens
from tests.stock import families
from tests.training.common import EXACT, each_mechanism, logged, model_of, trainer_of

LENGTH = 7  # of the prefix, which ends inside a block and outgrows the windows
TOKENS = random_tokens(EXACT, rows=2, length=22)
LEFT_PADDED = (torch.arange(22) >= torch.tensor([[5], [0]])).long()


def tuned(model, **options):
    dtype, config = model.dtype, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=LENGTH, **options)
    model = get_peft_model(model, config).to(dtype).eval()
    prefix_of(model).data.copy_(noise("prefix", *prefix_of(model).shape))
    return model


def prefix_of(model):
    return model.prompt_encoder["default"].embedding.weight


def generated(model, tokens=TOKENS, mask=LEFT_PADDED, **options):
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(input_ids=tokens, attention_mask=mask, **options)


@pytest.mark.parametrize("mechanism", families.MECHANISMS)
def test_under_a_budget_that_covers_the_text_it_is_llamas(mechanism):
    source = families.tiny_model("llama", vocab_size=61, num_hidden_layers=2)
    ours, llama = tuned(fewkeys.convert(source, mechanism)), tuned(source)
    for model in ours, llama:
        model(
            TOKENS, attention_mask=LEFT_PADDED.flip(1), labels=TOKENS.where(LEFT_PADDED.flip(1) > 0, -100)
        ).loss.backward()
    families.assert_close(prefix_of(ours).grad, prefix_of(llama).grad)
    families.assert_close(generated(ours).logits, generated(llama).logits)


@pytest.mark.parametrize("mechanism", families.MECHANISMS)
def test_a_long_prompt_is_read_by_the_fast_prefill_after_the_prefix(mechanism):
    source = families.tiny_model("llama", vocab_size=61, num_hidden_layers=2, max_position_embeddings=4096)
    fields = {"prefill_threshold": 0, "attention_backend": "tiled"} | families.BUDGETS[mechanism]
    ours, llama = tuned(fewkeys.convert(source, mechanism, **fields)), tuned(source)
    tokens = TOKENS[:1].repeat(1, 100)
    fast, dense = (generated(x, tokens, torch.ones_like(tokens)).logits for x in (ours, llama))
    families.assert_close(fast[0], dense[0])
    assert not torch.allclose(fast[1], dense[1], atol=1e-2)  # new tokens keep the budget


@cases("nsa", "nsa-per-layer", "memory_sparse", "memory_sparse-per-layer", "growing_memory", "growing_memory-off")
def test_the_keys_and_values_of_a_text_stand_for_that_text(case, monkeypatch):
    model, project = model_of(case), Attention.keys_and_values
    stored = torch.zeros(LENGTH, model.config.num_hidden_layers, 2, 2, 16, dtype=torch.float64)

    def record(self, x, step):
        k, v = project(self, x, step)
        stored[:, step.layer_idx] = torch.cat([k, v])[:, :, :LENGTH].permute(2, 0, 1, 3).detach()
        return k, v

    with monkeypatch.context() as patch:
        patch.setattr(Attention, "keys_and_values", record)
        expected = model(TOKENS[:1]).logits[:, LENGTH:]
    prefix_of(model := tuned(model)).data.copy_(stored.flatten(1))
    EXACT.assert_close(model(TOKENS[:1, LENGTH:]).logits, expected)


@each_mechanism
def test_generating_gives_the_logits_of_one_pass_without_padding(case):
    model = tuned(model_of(case))
    for options in {}, {"use_cache": False}, {"cache_implementation": "static"}:
        output = generated(model, **options)
        expected = model(output.sequences[:1, 5:-1]).logits[0, -3:]
        EXACT.assert_close(torch.stack(output.logits)[:, 0], expected, str(options), torch.float32)
    assert torch.equal(*(generated(model, num_beams=2, use_cache=x).sequences for x in (True, False)))


@each_mechanism
def test_trainer_lowers_the_loss_and_the_adapter_opens_again(case, tmp_path):
    trainer = trainer_of(model := tuned(model_of(case, torch.float32)), tmp_path, max_steps=3, learning_rate=0.1)
    trainer.train()
    assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0]
    model.save_pretrained(tmp_path)
    reloaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    families.assert_close(reloaded(TOKENS).logits, model.eval()(TOKENS).logits)


@pytest.mark.parametrize("config_class", [PrefixTuningConfig, PromptTuningConfig])
def test_virtual_tokens_of_a_stock_model_open_on_its_sparse_attention(config_class, tmp_path):
    families.tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "source")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "source", attn_implementation="nsa")
    model.config.fewkeys = families.BUDGETS["nsa"]
    model = get_peft_model(model, config_class(task_type="CAUSAL_LM", num_virtual_tokens=LENGTH)).eval()
    model.save_pretrained(tmp_path / "adapter")
    reloaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    families.assert_close(families.logits(reloaded), families.logits(model))


def test_what_would_lose_the_prefix_is_refused():
    model, restarting = tuned(model_of(CASES["nsa"])), (torch.arange(22) % 11)[None]
    for packed in {"position_ids": restarting}, {"cu_seq_lens_q": torch.tensor([0, 11, 22])}:
        with pytest.raises(ValueError, match="only one document"):
            model(TOKENS[:1], **packed)
    with pytest.raises(ValueError, match="virtual tokens"):
        generated(model, TOKENS[:1], None, prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="Leave num_layers"):
        tuned(model_of(CASES["nsa"]), num_layers=1)(TOKENS)


def test_a_filled_stock_cache_is_no_prefix_outside_peft():
    """The forward would not write to it, and the caller's next step would miss these tokens."""
    model = tuned(model_of(CASES["nsa"]))
    cache = model.get_prompt(2)
    assert isinstance(cache, DynamicCache)
    with pytest.raises(ValueError, match="cannot use a DynamicCache"):
        model.get_base_model()(TOKENS, past_key_values=cache)
