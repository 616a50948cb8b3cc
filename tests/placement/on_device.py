"""What users run on an accelerator. Name this file to pytest, with `--device standin` or `--device cuda`."""

import json
from pathlib import Path

import pytest
import torch
from accelerate import dispatch_model
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fewkeys
from fewkeys.cli import main
from fewkeys.evaluation import measure
from fewkeys.training.models import load_teacher
from tests.data.conftest import own_cache  # noqa: F401
from tests.evaluation.support import TEXTS, character_tokenizer, long_model
from tests.placement.fitting import DATA
from tests.placement.stand_in import NAME, Memory
from tests.stock.families import TOKENS, assert_close, logits
from tests.training.common import MECHANISMS, model_of

BUDGET = "--attention memory_sparse --set sparse_topk=5 --set recent_window_size=3"


@pytest.fixture
def command(tmp_path, monkeypatch, device):
    """Runs a command line on the device, beside a bfloat16 model whose weights far outweigh its activations."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "_NEW_TOKENS", 2)
    source = long_model(hidden_size=512, intermediate_size=1024).bfloat16()
    source.save_pretrained("source")
    character_tokenizer().save_pretrained("source")
    Path("short.txt").write_text(DATA["data"][0])
    Path("long.txt").write_text(TEXTS[0][:300])

    def run(line):
        """The most that the device held meanwhile, in copies of the model."""
        Memory.peak = before = Memory.held
        main([*line.split(), "--device", device])
        return (Memory.peak - before) / source.get_memory_footprint()

    return run


def test_the_device_refuses_what_cuda_refuses(device):
    x = torch.arange(4.0).to(device)
    assert (x * torch.tensor(2.0))[torch.tensor([1, 3])].tolist() == [2, 6]
    for mistake in (
        lambda: x + torch.ones(4),
        lambda: torch.ones(4)[x.long()],
        lambda: x.gather(0, torch.tensor([0])),
        lambda: torch.zeros(()).add_(x.sum()),
        lambda: x.normal_(generator=torch.Generator()),
        x.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|generator"):
            mistake()


@pytest.mark.parametrize(
    ("line", "result"),
    [
        (f"generate source {BUDGET} --prompt abcdefghijk --max-new-tokens 2", None),
        (f"convert source {BUDGET} --data short.txt --length 16 --output out", "config.json"),
        (f"evaluate source {BUDGET} --data long.txt --length 200 --facts 1 --output out", "retrieval.png"),
    ],
    ids=["generate", "calibrate", "evaluate"],
)
def test_commands_that_change_no_weight_hold_the_weights_once(command, line, result, device):
    n_copies = command(line)
    assert result is None or Path("out", result).is_file()
    assert device != NAME or 1 <= n_copies < 2


def test_ask_goes_on_from_its_saved_reading(command, capsys):
    tokenizer = character_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained("source")
    said = []
    for _ in range(2):
        command(f"ask source abc {BUDGET} --document short.txt --cache short.cache --max-new-tokens 2")
        said.append(capsys.readouterr())
    assert said[0].out == said[1].out != "\n" and "Took all" in said[1].err


def test_a_taught_run_resumes_to_the_same_weights(command):
    line = "train --attention mosrah --tokenizer source --set vocab_size=97 --set hidden_size=16 --teacher source"
    line += " --set num_attention_heads=2 --set num_hidden_layers=1 --data short.txt --length 16"
    line += " --per-device-train-batch-size 1 --max-steps 2 --save-steps 1 --eval-steps 2 --output"
    command(f"{line} whole")
    command(f"{line} resumed --resume whole/checkpoint-1")
    assert_close(*(load_file(f"{folder}/model.safetensors") for folder in ("resumed", "whole")))
    assert json.loads(Path("resumed/trainer_state.json").read_text())["global_step"] == 2


def test_a_teacher_stays_where_its_device_map_put_it(device):
    teacher = long_model()
    expected = logits(teacher)
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], f"{device}:0")
    teacher = load_teacher(dispatch_model(teacher, places, main_device="cpu"), torch.device(device))
    assert_close(logits(teacher, TOKENS.to(device)).cpu(), expected)


@pytest.mark.parametrize("case", MECHANISMS.values(), ids=MECHANISMS)
def test_an_adapter_trains_under_autocast_and_it_and_a_cache_come_back_from_disk(case, device, tmp_path):
    model_of(case, torch.float32).to(device).save_pretrained(tmp_path / "base")
    base, again = (AutoModelForCausalLM.from_pretrained(tmp_path / "base").to(device) for _ in range(2))
    tokens = TOKENS[:1, :12].to(device) % base.config.vocab_size
    model = get_peft_model(base, fewkeys.lora_config(base, r=2)).train()
    with torch.autocast(device, torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "adapter")
    again = PeftModel.from_pretrained(again, tmp_path / "adapter", torch_device="cpu")
    cache = base.cache_class(base.config)
    logits(again, tokens[:, :-1], past_key_values=cache)
    cache.save(tmp_path / "cache")
    cache = type(cache).load(tmp_path / "cache", again)
    assert_close(logits(again, tokens[:, -1:], past_key_values=cache), logits(model.eval(), tokens)[:, -1:])
