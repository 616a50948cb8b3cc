import contextlib
import io
import itertools
import os
import re
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import fewkeys
from fewkeys.cli import main
from fewkeys.evaluation import timing
from fewkeys.utils.loading import load_whole
from fewkeys_cli.inputs import read_text
from tests.stock.families import BUDGETS, TOKENS, sparse_model, tiny_model

BOS = 1
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


PROMPT_TOKENS = TOKENS[0].tolist()
PROMPT = words(PROMPT_TOKENS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(97)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    backend.post_processor = processors.TemplateProcessing(single="w1 $A", special_tokens=[("w1", BOS)])
    saved = {name: tiny_model(name) for name in ("llama", "gpt2", "olmo2", "gemma2")}
    saved["dynamic"] = tiny_model("llama", **DYNAMIC)
    saved["ours"] = fewkeys.convert(saved["llama"], "memory_sparse", **BUDGETS["memory_sparse"])
    saved["budgeted"] = sparse_model("olmo2", "nsa")
    saved["indexed"] = sparse_model("llama", "memory_sparse")
    saved["stops"] = tiny_model("llama")
    saved["stops"].generation_config.eos_token_id = int(continuation(saved["llama"]).split()[2][1:])
    for name, model in saved.items():
        model.save_pretrained(root / name)
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(root / name)
    for name in ("llama", "gpt2", "ours"):
        saved[name].save_pretrained(root / f"bare-{name}")
    (root / "utf16.txt").write_text(PROMPT, encoding="utf-16")
    return root


@pytest.fixture
def generate(folders, capsys, monkeypatch, device):
    monkeypatch.chdir(folders)

    def run(line, *more):
        capsys.readouterr()
        usual = {"--device": device, "--max-new-tokens": 6, "--temperature": 0}
        given = [f"{name}={value}" for name, value in usual.items() if name not in line]
        main(["generate", *given, *line.split(), *map(str, more)])
        return capsys.readouterr()

    return run


def continuation(model, tokens=PROMPT_TOKENS):
    prompt = torch.tensor([[BOS, *tokens]])
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6)
    return words(output[0, prompt.shape[1] :].tolist()) + "\n"


@pytest.mark.parametrize("mechanism", BUDGETS)
@pytest.mark.parametrize(
    ("folder", "family", "fields"), [("llama", "llama", {}), ("olmo2", "olmo2", {}), ("dynamic", "llama", DYNAMIC)]
)
def test_prints_what_the_library_generates(generate, mechanism, folder, family, fields):
    settings = " ".join(f"--set {name}={value}" for name, value in BUDGETS[mechanism].items())
    out, err = generate(f"{folder} --attention {mechanism} {settings} --prompt", PROMPT)
    assert out == continuation(sparse_model(family, mechanism, **fields)) != continuation(tiny_model(family, **fields))
    assert bool(re.search("(NSA|MemorySparse)ForCausalLM", err)) == (folder == "llama")
    assert re.search(rf"44 prompt tokens, 6 new\n.*\n{mechanism} .*\nstock sdpa .*\n$", err)


def test_a_dense_prompt_starts_as_the_source_does(generate, folders):
    out = generate("ours --dense-prompt --prompt", PROMPT).out
    prompt, model = torch.tensor([[BOS, *PROMPT_TOKENS]]), load_whole(folders / "ours")
    assert out.split() == words(model.generate(prompt, dense_prompt=True, max_new_tokens=6)[0, -6:].tolist()).split()
    assert out.split()[0] == continuation(tiny_model("llama")).split()[0]
    assert out != continuation(model)
    out = generate("budgeted --dense-prompt --no-compare --prompt", PROMPT).out
    assert out.split()[0] == continuation(tiny_model("olmo2")).split()[0]


def test_a_setting_changes_only_its_part_of_a_saved_budget(generate):
    model = sparse_model("olmo2", "nsa")
    model.config.fewkeys["sliding_window_size"] = 2
    assert continuation(model) != continuation(tiny_model("olmo2"))
    assert generate("budgeted --no-compare --set sliding_window_size=2 --prompt", PROMPT).out == continuation(model)


def test_a_saved_model_runs_as_it_is(generate):
    out, err = generate("bare-ours --tokenizer llama --prompt", PROMPT)
    assert out == continuation(sparse_model("llama", "memory_sparse"))
    assert "stock" not in err


def test_stock_attention_makes_as_many_tokens_or_is_left_out(generate, monkeypatch):
    timings = []
    monkeypatch.setattr(
        "fewkeys.cli.generate.time_generation",
        lambda *args, **options: timings.append(timing.time_generation(*args, **options)) or timings[-1],
    )
    generate("stops --prompt", PROMPT)
    assert timings[0].new_tokens == timings[1].new_tokens <= 3
    assert "stock" not in generate("llama --no-compare --max-new-tokens 1 --prompt", PROMPT).err
    assert [(each.new_tokens, each.tokens_per_second) for each in timings[2:]] == [(1, None)]


def test_figures_count_the_forwards_and_the_cache(monkeypatch):
    """On a clock that only forwards and the display move."""
    clock = [0]

    def advance(seconds):
        clock[0] += seconds

    class Display:
        put, end = staticmethod(lambda _: advance(1000)), staticmethod(lambda: None)

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    source = tiny_model("llama")
    keys_and_values = 4 * 2 * 2 * 8 * 4 * (43 + 4)  # layers, K and V, heads, head size, bytes, tokens read
    for model, display in itertools.product((source, fewkeys.convert(source, "memory_sparse")), (None, Display)):
        with model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: advance(2 * inputs[0].shape[1])):
            result = timing.time_generation(model, TOKENS[:1], display, min_new_tokens=5, max_new_tokens=5)
        assert result[:3] == (5, 86, 0.5)
        assert keys_and_values <= result.cache_bytes < 1.05 * keys_and_values


@pytest.mark.parametrize(
    ("options", "kept", "said"),
    [
        ("--keep first", slice(121), "only the first 122 of 173 tokens (the model has 128 positions"),
        ("--keep last", slice(-121, None), "only the last 122 of 173 tokens"),
        ("--max-prompt-tokens 20", slice(19), "only the first 20 of 173 tokens (--max-prompt-tokens)"),
    ],
)
def test_a_long_prompt_is_cut_openly(generate, options, kept, said):
    out, err = generate(f"llama --no-compare {options} --prompt", words(PROMPT_TOKENS * 4))
    assert said in err
    assert out == continuation(tiny_model("llama"), (PROMPT_TOKENS * 4)[kept])


def test_a_prompt_that_does_not_fit_is_refused_until_the_limit_is_raised(generate, capsys):
    for options, n_copies, room in ("", 4, 122), ("--set max_position_embeddings=40", 1, 34):
        with pytest.raises(SystemExit, match="2"):
            generate(f"llama {options} --prompt", words(PROMPT_TOKENS * n_copies))
        assert re.search(f"has {43 * n_copies + 1} tokens, but only {room} fit.*--keep last", capsys.readouterr().err)
    out, err = generate("llama --set max_position_embeddings=256 --prompt", words(PROMPT_TOKENS * 4))
    assert "all 173 tokens" in err and out == continuation(tiny_model("llama"), PROMPT_TOKENS * 4)


def test_a_saved_budget_chooses_its_mechanism(generate):
    assert generate("indexed --no-compare --prompt", PROMPT).out == continuation(sparse_model("llama", "memory_sparse"))


def test_a_file_from_windows_is_the_same_prompt(generate, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfw5 w6")
    assert "The prompt ends: 'w1 w5 w6'" in generate("llama --prompt-file", tmp_path / "prompt.txt").err
    (tmp_path / "lines.txt").write_bytes("caf\u00e9\r\nnoir\r\n".encode())
    assert read_text(str(tmp_path / "lines.txt")) == "caf\u00e9\nnoir\n"


def test_sampling_follows_the_seed(generate):
    first, again, other = (generate(f"llama --temperature 2 --seed {n} --prompt", PROMPT).out for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("llama", "--prompt"),
        ("llama --prompt=", "empty"),
        ("llama --prompt-file missing.txt", "cannot read missing.txt"),
        ("llama --prompt-file utf16.txt", "Save it as UTF-8"),
        ("./missing --prompt w5", "not a folder"),
        (". --prompt w5", "config.json"),
        ("bare-llama --prompt w5", "--tokenizer"),
        ("bare-gpt2 --prompt w5", "--tokenizer"),
        ("bare-ours --prompt w5", "--tokenizer"),
        ("gemma2 --prompt w5", "soft-caps"),
        ("llama --prompt w5 --attention mosrah", "mosrah"),
        ("ours --prompt w5 --attention nsa", "memory_sparse model"),
        ("ours --prompt w5 --set sparse_topk=9", "saved settings"),
        ("olmo2 --prompt w5 --set max_position_embeddings=999", "needs our backbone"),
        ("llama --prompt w5 --set topk", "NAME=VALUE"),
        ("llama --prompt w5 --set topk=3", "no setting topk"),
        ("llama --prompt w5 --set dtype=float16", "--dtype"),
        ("llama --prompt w5 --set nsa_select_topk=many", "nsa_select_topk must be"),
        ("llama --prompt w5 --max-new-tokens 0", "at least 1"),
        ("llama --prompt w5 --max-new-tokens 128", "128 positions"),
        ("llama --prompt w5 --max-prompt-tokens 125", "128 positions"),
        ("llama --prompt w5 --temperature -1", "--temperature"),
        ("llama --prompt w5 --device cuda:99", "this machine has"),
    ],
)
def test_a_mistake_gives_one_line(generate, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        generate(line)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("fewkeys generate: error: ")
    assert message in err


def test_text_that_the_locale_lacks_is_escaped(generate, monkeypatch):
    monkeypatch.setattr("fewkeys.cli.generate.run", lambda _: print("caf\u00e9", flush=True))
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as out:
        generate("llama --prompt w5")
    assert out.buffer.getvalue().strip() == rb"caf\xe9"


@pytest.mark.outside
def test_runs_as_a_program(folders):
    command = [sys.executable, "-m", "fewkeys", "generate", folders / "llama", "--prompt", PROMPT]
    command += ["--max-new-tokens", "6", "--temperature", "0", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stdout) == (0, continuation(tiny_model("llama"))), result.stderr
