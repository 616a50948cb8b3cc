"""`train` on conversations and with LoRA, and an adapter's folder as a model."""

import json
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, PrefixTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer

import fewkeys
from fewkeys.modeling.mechanisms import mechanism_of, settings_of
from fewkeys.utils.loading import config_of, load_tokenizer, load_whole
from tests.conversion.sources import source_of
from tests.data.chats import ASSISTANT, END, USER, chat, chat_tokenizer
from tests.data.conftest import own_cache  # noqa: F401
from tests.data.words import BOS
from tests.stock.families import BUDGETS, TOKENS, assert_close, assert_differs, logits, sparse_model, tiny_model
from tests.training.common import MECHANISMS, model_of
from tests.training.test_families import first_loss

# Together they are longer than the models' 128 positions.
PAIRS = [
    (TOKENS[n % 2, :a].remainder(50).add(3).tolist(), [5 + n] * b) for n, (a, b) in enumerate([(43, 9), (40, 1)] * 2)
]
PAIRS[3] = ([7], [9, 8])
CHATS = Dataset.from_list([{"messages": chat(*pair)} for pair in PAIRS])
USUAL = {"data": CHATS, "eval_data": CHATS, "use_cpu": True, "max_steps": 1, "save_strategy": "no"}
USUAL |= {"learning_rate": 1e-2, "tokenizer": chat_tokenizer()}
NSA = {"fields": BUDGETS["nsa"]}


def answer_loss(model):
    """Of each conversation on its own."""
    losses = []
    for question, answer in PAIRS:
        tokens = torch.tensor([[BOS, USER, *question, END, ASSISTANT, *answer, END]])
        n = len(answer) + 1
        losses.append(F.cross_entropy(logits(model, tokens)[0, -n - 1 : -1], tokens[0, -n:], reduction="none"))
    return float(torch.cat(losses).mean())


def llama(**fields):
    return tiny_model("llama", num_hidden_layers=2, **fields)


def ours(name):
    return model_of(MECHANISMS[name].but(vocab_size=97), torch.float32).eval()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    llama().save_pretrained(folder := tmp_path_factory.mktemp("dense"))
    return folder


@pytest.fixture
def adapter(dense, tmp_path):
    """Its folder, and its logits."""
    return tmp_path / "a", logits(fewkeys.train(dense, tmp_path / "a", lora=True, **NSA, **USUAL).model)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "lfm2"], ids=["flattened", "padded"])
def test_the_loss_is_that_of_the_answers(family, lora, tmp_path):
    source = llama() if family == "llama" else source_of(family)
    source.save_pretrained(tmp_path / "source")
    batches = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trained = fewkeys.train(tmp_path / "source", tmp_path / "out", lora=lora, **NSA, **USUAL, **batches)
    expected = answer_loss(fewkeys.convert(source, "nsa", **BUDGETS["nsa"]))
    assert (trained.loss_before, first_loss(tmp_path / "out")) == pytest.approx((expected, expected), rel=1e-4)
    reopened = load_whole(tmp_path / "out")
    assert answer_loss(reopened) == pytest.approx(trained.loss_after, rel=1e-4) and trained.loss_after < expected
    assert END in reopened.generation_config.eos_token_id
    assert str(END) not in (tmp_path / "source" / "generation_config.json").read_text()


@pytest.mark.parametrize("is_long", [False, True])
def test_only_long_examples_change_how_prompts_are_read_and_are_checkpointed(is_long, dense, tmp_path, monkeypatch):
    longest = len(PAIRS[0][0]) + len(PAIRS[0][1]) + 5
    monkeypatch.setattr("fewkeys.training.run.STRICT_UP_TO", longest - is_long)
    monkeypatch.setattr("fewkeys.training.arguments._BATCH_TOKENS", longest - is_long)
    options = USUAL | {"per_device_train_batch_size": 4, "learning_rate": 1e-3}
    trained = fewkeys.train(dense, tmp_path / "out", lora=True, **NSA, **options)
    assert trained.loss_after < trained.loss_before
    assert trained.model.get_base_model().model.layers[0].gradient_checkpointing == is_long
    assert settings_of(config_of(tmp_path / "out")).strict_budget == is_long


def outside(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.outside)


SOURCES = [
    pytest.param(lambda: ours("mosrah"), {}, id="mosrah"),
    pytest.param(lambda: ours("memory_sparse"), {}, id="ternary"),
    pytest.param(lambda: tiny_model("gpt2", num_hidden_layers=1), NSA, id="gpt2"),
    outside(lambda: ours("nsa"), {}, id="nsa"),
    outside(lambda: ours("growing_memory"), {}, id="growing_memory"),
    outside(llama, {"mechanism": "dense"}, id="dense"),
    outside(llama, {"mechanism": "memory_sparse", "fields": {"n_memory_tokens": 2, "sparse_topk": 3}}, id="backbone"),
    outside(lambda: sparse_model("qwen2", "memory_sparse"), {}, id="budgeted"),
    outside(lambda: fewkeys.convert(source_of("phi3"), "nsa", **BUDGETS["nsa"]), {}, id="converted"),
    *(outside(lambda x=x: source_of(x), NSA, id=x) for x in ("gemma3_text", "qwen3_moe", "llava", "falcon_h1")),
]


@pytest.mark.parametrize("is_saved", [True, outside(False, id="object")])
@pytest.mark.parametrize(("make", "options"), SOURCES)
def test_an_adapter_opens_and_merges_as_the_model_that_was_trained(make, options, is_saved, tmp_path):
    if (source := make()) and is_saved:
        source.save_pretrained(source := tmp_path / "source")
    trained = fewkeys.train(source, folder := tmp_path / "adapter", lora={"r": 2}, **options, **USUAL)
    assert trained.loss_after < trained.loss_before
    merged = fewkeys.convert(folder, mechanism_of(config_of(folder)))
    merged.save_pretrained(tmp_path / "merged")
    others = [] if hasattr(merged.config, "vision_config") else [AutoPeftModelForCausalLM.from_pretrained(folder)]
    for same in merged, load_whole(tmp_path / "merged"), *others:
        assert_close(logits(same, TOKENS % 90), logits(trained.model, TOKENS % 90))
    is_copied = not is_saved or "n_memory_tokens" in options.get("fields", ())
    assert (folder / "_base_model" / "model.safetensors").is_symlink() != is_copied


def test_an_adapter_survives_a_move_and_the_loss_of_its_links(adapter, dense, tmp_path):
    folder, expected = adapter
    assert_differs(expected, logits(AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa")))
    moved = folder.rename(tmp_path / "moved")
    assert_close(logits(load_whole(moved)), expected)
    (moved / "_base_model" / "model.safetensors").unlink()
    assert_close(logits(load_whole(moved)), expected)
    (moved / "_base_model" / "linked_from.txt").write_text("/gone")
    with pytest.raises(ValueError, match=r"Cannot open /gone, the base of the adapter .*linked_from.txt"):
        config_of(moved)


def test_an_adapter_is_trained_further_or_in_full_and_is_never_overwritten(adapter, tmp_path):
    folder, _ = adapter
    loss = answer_loss(load_whole(folder))
    for name, lora in ("further", True), ("full", False):
        trained = fewkeys.train(folder, tmp_path / name, lora=lora, **USUAL | {"learning_rate": 1e-3})
        assert trained.loss_before == pytest.approx(loss, rel=1e-4) and trained.loss_after < loss
        assert answer_loss(load_whole(tmp_path / name)) == pytest.approx(trained.loss_after, rel=1e-4)
    assert (tmp_path / "further" / "_base_model" / "model.safetensors").is_symlink()
    with pytest.raises(ValueError, match="has r=16, which training it further cannot change"):
        fewkeys.train(folder, tmp_path / "other", lora={"r": 4}, **USUAL)
    with pytest.raises(ValueError, match="already holds a model"):
        fewkeys.train(tmp_path / "full", folder, lora=True, **USUAL)


@pytest.mark.outside
def test_a_resumed_run_equals_an_unbroken_one_and_keeps_the_only_copy_of_its_base(tmp_path, monkeypatch):
    def stop_at_the_second(trainer, *args):
        if trainer.state.global_step == 1:
            raise InterruptedError
        return step(trainer, *args)

    def train(output, **more):
        options = {name: x for name, x in USUAL.items() if name != "save_strategy"} | {"max_steps": 2, "lora": True}
        return fewkeys.train(llama(), tmp_path / output, **NSA, **options | more).model

    expected, step = logits(train("whole")), Trainer.training_step
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Trainer, "training_step", stop_at_the_second)
        train("broken")
    with pytest.raises(ValueError, match="--lora has changed"):
        train("broken", resume_from_checkpoint=True, lora=False, learning_rate=1e-2)
    assert torch.equal(logits(train("broken", resume_from_checkpoint=True)), expected)
    assert not list(tmp_path.glob("broken/checkpoint-*"))
    fewkeys.train(tmp_path / "broken", tmp_path / "further", lora=True, **USUAL | {"learning_rate": 1e-9})
    shutil.rmtree(tmp_path / "broken")
    assert_close(logits(load_whole(tmp_path / "further")), expected)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.outside] * (x != "nsa")) for x in MECHANISMS])
def test_a_bfloat16_base_stays_so_and_small_steps_are_not_lost(name, tmp_path):
    ours(name).bfloat16().save_pretrained(tmp_path / "source")
    options = USUAL | {"bf16": True, "learning_rate": 1e-5, "gradient_checkpointing": True}
    model = fewkeys.train(tmp_path / "source", tmp_path / "out", lora=True, **options).model
    assert {(x.requires_grad, x.dtype) for x in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    stored = load_file(tmp_path / "source" / "model.safetensors")
    merged = load_whole(tmp_path / "out").state_dict()
    up_proj = "model.layers.0.mlp.up_proj.weight"
    assert (merged[up_proj] != stored[up_proj].float()).float().mean() > 0.9
    unmerged = load_whole(tmp_path / "out", dtype="bfloat16")
    assert unmerged.model.layers[0].mlp.up_proj.lora_B["default"].weight.any() and logits(unmerged).isfinite().all()


@pytest.mark.parametrize(
    ("make", "targets"),
    [
        (lambda: llama(tie_word_embeddings=True), ["q_proj", "lm_head"]),
        (lambda: ours("memory_sparse"), ["q_proj"]),  # beside ternary layers, so it cannot be merged
    ],
)
def test_adapters_from_plain_peft_open(make, targets, tmp_path):
    make().save_pretrained(tmp_path / "base"), chat_tokenizer().save_pretrained(tmp_path / "base")
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert_close(logits(load_whole(tmp_path / "adapter")), logits(model))
    assert load_tokenizer(tmp_path / "adapter").chat_template


@pytest.mark.outside
def test_an_adapter_that_had_stock_attention_is_trained_further_with_ours(dense, tmp_path):
    config = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(dense), config).save_pretrained(plain := tmp_path / "plain")
    expected = answer_loss(fewkeys.convert(plain, "nsa", **BUDGETS["nsa"]))
    trained = fewkeys.train(plain, tmp_path / "out", lora=True, **NSA, **USUAL | {"learning_rate": 1e-4})
    assert trained.loss_before == pytest.approx(expected, rel=1e-4) and trained.loss_after < trained.loss_before
    assert answer_loss(load_whole(tmp_path / "out")) == pytest.approx(trained.loss_after, rel=1e-4)


def test_a_setting_beside_lora_drops_no_trained_weight(tmp_path):
    config = fewkeys.NSAConfig(vocab_size=97, hidden_size=64, intermediate_size=64, num_hidden_layers=2)
    fewkeys.NSAForCausalLM(config).save_pretrained(source := tmp_path / "new")
    with pytest.raises(ValueError, match="Setting layer_types would change"):
        fewkeys.train(source, tmp_path / "a", lora=True, fields={"layer_types": ["nsa", "full_attention"]}, **USUAL)
    fewkeys.train(source, tmp_path / "a", lora=True, fields={"nsa_select_topk": 5}, **USUAL)
    assert config_of(tmp_path / "a").nsa_select_topk == 5


def test_adapters_that_would_open_as_another_model_are_refused(adapter, dense, tmp_path):
    folder, _ = adapter
    with pytest.raises(ValueError, match="was trained with nsa"):
        fewkeys.convert(folder, "memory_sparse")
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), tmp_path / "fewer"), os.replace(tmp_path / "fewer", file)
    with pytest.raises(ValueError, match="does not fit the base"):
        load_whole(folder)
    file.unlink()
    with pytest.raises(ValueError, match="not a finished adapter"):
        config_of(folder)
    PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM").save_pretrained(folder)
    with pytest.raises(ValueError, match="PREFIX_TUNING adapter"):
        config_of(folder)
    (folder / "adapter_config.json").write_text(json.dumps([1]))
    with pytest.raises(ValueError, match="is damaged"):
        config_of(folder)
