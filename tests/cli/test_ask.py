import io
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoModelForCausalLM

import fewkeys
from fewkeys.cli.chat import chat_tokens, preamble
from fewkeys.cli.display import Display
from fewkeys.compat import CACHE_NAME
from fewkeys.evaluation import prompt_progress
from fewkeys.utils.loading import load_whole
from fewkeys_cli.inputs import Document
from tests.cli.conftest import chat_tokenizer
from tests.cli.test_options import files_of_at_most
from tests.data.words import BOS, EOS, words
from tests.stock.families import TOKENS, sparse_model, tiny_model
from tests.test_examples import run_examples

DOCUMENT, UNKNOWN, USER, ASSISTANT = TOKENS[0].tolist(), 0, 3, 4
START = [BOS, USER, *DOCUMENT, UNKNOWN]  # the last is "Question:"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
FAMILIES = {
    "llama": {"num_hidden_layers": 2},
    "gemma3_text": {},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "phi3": {"num_hidden_layers": 2, "rope_parameters": LONGROPE, "original_max_position_embeddings": 60},
}
ASK = "ask chat 'w5 w6' --max-new-tokens 4 --document doc.txt"
CACHED = f"{ASK} --cache doc.cache"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("chat")
    saved = {family: sparse_model(family, "nsa", **fields) for family, fields in FAMILIES.items()}
    saved["other"] = sparse_model("llama", "nsa", num_hidden_layers=2)
    saved["other"].model.norm.weight.data += 1
    saved["mosrah"] = fewkeys.MoSRAHForCausalLM(
        fewkeys.MoSRAHConfig(vocab_size=97, hidden_size=64, num_hidden_layers=1)
    )
    for name, model in saved.items():
        for part in model, chat_tokenizer():
            part.save_pretrained(root / name)
    return root, saved


@pytest.fixture(autouse=True)
def files(models, command):
    for path in models[0].iterdir():
        Path("chat" if path.name == "llama" else path.name).symlink_to(path)
    Path("doc.txt").write_text(words(DOCUMENT) + "\n")


@pytest.fixture
def answer(models):
    """What the library says to a prompt that it reads in one go."""

    def answer(question, start=START, name="llama"):
        prompt = torch.tensor([[*start, *question, EOS, ASSISTANT]])
        output = models[1][name].eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4)
        return chat_tokenizer().decode(output[0, prompt.shape[1] :], skip_special_tokens=True) + "\n"

    return answer


@pytest.fixture
def forwards():
    """The number of tokens in each."""
    lengths = []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            lengths.append(inputs[0].shape[1])

    with register_module_forward_pre_hook(count):
        yield lengths


@pytest.fixture
def stdin(monkeypatch):
    def feed(data, is_terminal=False):
        stream = io.TextIOWrapper(io.BytesIO(data))
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stdin", stream)

    return feed


@pytest.fixture
def at_second_token(monkeypatch):
    """Runs an action while the first answer is being shown."""

    def arrange(action):
        put, actions = Display.put, [action]

        def put_and_act(self, value):
            put(self, value)
            if len(self.tokens) == 2 and actions:
                actions.pop()()

        monkeypatch.setattr(Display, "put", put_and_act)

    return arrange


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2", "mosrah"])
def test_each_question_gets_its_own_answer_from_one_reading(command, answer, forwards, name):
    expected = answer([5, 6], name=name) + answer([5, 7, 8], name=name)
    line = CACHED.replace("chat", "chat" if name == "llama" else name) + " 'w5 w7 w8'"
    assert command(line).out == expected
    forwards.clear()
    assert command(line).out == expected
    assert sum(forwards) < len(DOCUMENT)


@pytest.mark.parametrize("mechanism", ["memory_sparse", "dense", "window"])
def test_other_mechanisms_answer_as_in_one_reading(command, mechanism):
    prompt = torch.tensor([[*START, 5, 6, EOS, ASSISTANT]])
    said = fewkeys.convert("chat", mechanism).generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4)
    expected = chat_tokenizer().decode(said[0, prompt.shape[1] :], skip_special_tokens=True) + "\n"
    for words_of_reading in "Read them", "Took all":
        out, err = command(f"{CACHED} --attention {mechanism}")
        assert out == expected and words_of_reading in err


def test_the_document_is_read_once_and_matters(command, answer, forwards):
    out, err = command(f"{ASK} --seed 0 w7")
    assert [n for n in forwards if n > 1] == [len(START), 4, 3]
    assert out == answer([5, 6]) + answer([7])
    assert "of the keys that full attention reads" in err and "Each read 21 of 50 keys (42%)" in err
    assert command("ask chat 'w5 w6' --max-new-tokens 4").out == answer([5, 6], [BOS, USER]) != answer([5, 6])


def test_keys_that_were_rotated_for_a_long_question_serve_no_short_one(command, answer):
    long = list(range(10, 30))
    out = command(f"ask phi3 '{words(long)}' w5 --max-new-tokens 4 --document doc.txt --cache doc.cache").out
    assert out == answer(long, name="phi3") + answer([5], name="phi3")


def test_a_cache_holds_the_documents_alone_and_is_written_once_after_the_answers(command, monkeypatch, capsys):
    save, shown = fewkeys.NSACache.save, []
    monkeypatch.setattr(fewkeys.NSACache, "save", lambda *x: shown.append(capsys.readouterr().out) or save(*x))
    command(CACHED)
    assert shown == [command(CACHED).out]
    model = fewkeys.convert("chat", "nsa")
    assert fewkeys.NSACache.load("doc.cache", model).metadata.tokens.ids.tolist() == [START]


@pytest.mark.parametrize(
    ("edited", "n_read"),
    [([*DOCUMENT[:30], 9, *DOCUMENT[31:]], 14), ([*DOCUMENT, 9, 9], 3), (DOCUMENT[:20], 1), ([9] * 5, 6)],
)
def test_an_edit_is_read_from_the_change(command, answer, forwards, edited, n_read):
    command(CACHED)
    Path("doc.txt").write_text(words(edited))
    expected = answer([5, 6], [BOS, USER, *edited, UNKNOWN])
    for first_forward in n_read, 4:  # the second time, only the question
        forwards.clear()
        assert (command(CACHED).out, forwards[0]) == (expected, first_forward)


@pytest.mark.parametrize("source", ["chat", "gemma3_text"])
def test_a_converted_model_takes_an_int8_cache(command, refusal, source):
    command(f"convert {source} --output converted")
    line = CACHED.replace("chat", "converted")
    command(f"{line} --set cache_dtype=int8")
    assert torch.int8 in {x.dtype for x in load_file("doc.cache").values()}
    assert "saved settings" in refusal(f"{line} --set nsa_select_topk=9")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (CACHED.replace("chat", "other"), "norm.weight"),
        (CACHED.replace("chat", "gemma3_text"), "another model"),
        (f"{CACHED} --attention memory_sparse", "another model"),
        (f"{CACHED} --set sliding_window_size=2", "sliding_window_size"),
        (f"{CACHED} --set prefill_threshold=0", "prefill_threshold"),
        (f"{CACHED} --set cache_dtype=int8", "cache_dtype"),
        (f"{CACHED} --dense-prompt", "dense_prompt"),
    ],
)
def test_a_cache_of_another_model_or_setting_is_replaced(command, line, cause):
    command(CACHED)
    out, err = command(line)
    assert out == command(line.replace("--cache doc.cache", "")).out
    assert cause in err and "will be replaced" in err
    assert "Took all" in command(line).err


def test_an_adapter_answers_and_does_not_take_the_cache_of_its_base(command, answer):
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=64, init_lora_weights=False)
    torch.manual_seed(0)
    tuned = get_peft_model(load_whole("chat", attn_implementation="nsa"), lora).eval()
    tuned.save_pretrained("adapter")
    prompt = torch.tensor([[*START, 5, 6, EOS, ASSISTANT]])
    said = tuned.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4)[0, prompt.shape[1] :]
    command(CACHED)
    out, err = command(CACHED.replace("chat", "adapter"))
    assert out == chat_tokenizer().decode(said, skip_special_tokens=True) + "\n" != answer([5, 6])
    assert "will be replaced" in err


@pytest.mark.parametrize("options", ["", "--set cache_dtype=int8"])
def test_an_adapter_from_plain_peft_needs_no_budget_of_its_own(command, options):
    base = AutoModelForCausalLM.from_pretrained("llama", attn_implementation="nsa")
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")).save_pretrained("untrained")
    asked = f"w5 --tokenizer chat --max-new-tokens 4 {options}"
    assert command(f"ask untrained {asked}").out == command(f"ask llama {asked}").out != ""


@pytest.mark.parametrize("line", ["ask chat w5", "generate chat --prompt w5"])
def test_a_template_that_refuses_the_message_gives_one_line(refusal, line):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('A system message comes first') }}"
    tokenizer.save_pretrained("strict")
    assert re.search("system message comes first.*--no-chat", refusal(f"{line} --tokenizer strict"))


def test_a_mechanism_that_needs_a_fit_is_sent_to_convert(refusal):
    assert "Run `fewkeys convert` with --data" in refusal("ask llama w5 --tokenizer chat --attention mosrah")


def test_a_damaged_cache_is_replaced(command, answer):
    command(CACHED)
    Path("doc.cache").write_bytes(Path("doc.cache").read_bytes()[:-64] + b"\1" * 64)
    out, err = command(CACHED)
    assert out == answer([5, 6]) and "damaged" in err


def test_a_cache_behind_a_link_is_written_there(command):
    Path("doc.cache").symlink_to("elsewhere/real.cache")
    command(CACHED)
    assert Path("doc.cache").is_symlink() and Path("elsewhere/real.cache").is_file()


def test_a_full_disk_costs_no_answer_and_keeps_the_old_cache(command, answer, capsys):
    command(CACHED)
    before, names = Path("doc.cache").read_bytes(), os.listdir()
    Path("doc.txt").write_text(words([*DOCUMENT, 9]))
    with files_of_at_most(1000), pytest.raises(SystemExit, match="2"):
        command(CACHED)
    out, err = capsys.readouterr()
    assert out == answer([5, 6], [*START[:-1], 9, UNKNOWN]) and "Cannot write to doc.cache" in err
    assert (Path("doc.cache").read_bytes(), os.listdir()) == (before, names)


def test_files_and_pipes_from_windows_are_the_same(command, answer, stdin):
    saved = b"\xef\xbb\xbf" + words(DOCUMENT).replace(" ", "\r\n").encode()
    Path("doc.txt").write_bytes(saved)
    assert command(ASK).out == answer([5, 6])
    stdin(saved)
    assert command(ASK.replace("doc.txt", "-")).out == answer([5, 6])
    stdin(b"\xef\xbb\xbfw5 w6\r\n")
    assert command(ASK.replace("'w5 w6'", "-")).out == answer([5, 6])


@pytest.mark.parametrize("is_pipe", [True, False])
def test_a_pipe_that_is_not_read_is_pointed_out(command, stdin, is_pipe):
    stdin(b"w7")
    sys.stdin.seekable = lambda: not is_pipe
    assert ("--document -" in command("ask chat w5 --max-new-tokens 1").err) == is_pipe


def test_several_documents_are_named_as_briefly_as_tells_them_apart(command, answer):
    assert preamble([Document("./a.txt", "x\n"), Document("/b/c.txt", "y")]) == (
        "Document a.txt:\nx\n\nDocument c.txt:\ny\n\nQuestion: "
    )
    assert "Document b/c:\n" in preamble([Document("/a/b/c", "x"), Document("/a/d/c", "y")])
    start = [BOS, USER, UNKNOWN, UNKNOWN, *DOCUMENT, UNKNOWN, UNKNOWN, 3, 4, 5, UNKNOWN]
    assert command(f"{ASK} --document short.txt").out == answer([5, 6], start)


@pytest.mark.skipif(not hasattr(chat_tokenizer(), "sanitize_control_tokens"), reason="newer than this transformers")
def test_a_quoted_control_token_does_not_end_the_turn():
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens("<|end|>", special_tokens=True)
    assert tokenizer.encode("w5 <|end|>") == [BOS, 5, len(tokenizer) - 1]
    assert chat_tokens(tokenizer, ["w5 <|end|>"]) == [BOS, USER, 5, UNKNOWN, EOS, ASSISTANT]


def test_a_conversation_remembers_its_turns_until_told_not_to(command, answer, stdin, forwards):
    stdin(b"w5 w6\n\nw7\n/new\nw7\n")
    out = command(CACHED.replace("'w5 w6'", "")).out
    assert sum(n > 10 for n in forwards) == 1 and Path("doc.cache").exists()
    said = chat_tokenizer().encode(first := answer([5, 6]), add_special_tokens=False)
    assert out == first + answer([7], [*START, 5, 6, EOS, ASSISTANT, *said, EOS, USER]) + answer([7])


def test_a_turn_that_does_not_fit_is_refused_and_the_conversation_goes_on(command, answer, stdin):
    stdin(words([5] * 90).encode() + b"\nw7\n", is_terminal=True)
    out, err = command(ASK.replace("'w5 w6'", ""))
    assert out == answer([7]) and "138 tokens, but only 124 fit" in err


def test_ctrl_c_ends_an_answer_and_keeps_the_reading(command, answer, at_second_token, capsys):
    at_second_token(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        command(f"{CACHED} w7")
    out = capsys.readouterr().out
    assert out.count("\n") == 1 and out.split() == answer([5, 6]).split()[: len(out.split())] and len(out.split()) < 4
    assert "Took all" in command(CACHED).err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_in_a_conversation_ends_only_the_answer(command, answer, stdin, at_second_token):
    at_second_token(lambda: signal.raise_signal(signal.SIGINT))
    stdin(b"w5 w6\n/new\nw7\n", is_terminal=True)
    first, second = command(ASK.replace("'w5 w6'", "")).out.splitlines(keepends=True)
    assert len(first.split()) < 4 and second == answer([7])


def test_an_answer_stops_at_the_last_position_and_says_so(command, monkeypatch):
    monkeypatch.setattr("fewkeys.cli.ask.end_tokens", lambda *_: None)
    out, err = command(f"ask chat '{words([5] * 48)}' --document doc.txt")
    assert len(out.split()) <= 32 and "cut after 32 tokens: the model has no more positions" in err


def test_the_comparison_answers_with_stock_attention(command, answer):
    out, err = command(f"{ASK} --compare")
    prompt = torch.tensor([[*START, 5, 6, EOS, ASSISTANT]])
    stock = tiny_model("llama", num_hidden_layers=2)
    said = stock.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4)[0, -4:]
    assert out == answer([5, 6]) and f"answers:\n{words(said.tolist())}\n" in err and "\nstock sdpa" in err


def test_the_bar_counts_only_what_is_not_cached(monkeypatch):
    bars, progress = [], prompt_progress.progress
    monkeypatch.setattr(prompt_progress, "_SHORTEST", 1)
    monkeypatch.setattr(prompt_progress, "progress", lambda *x, **y: bars.append(progress(*x, **y)) or bars[-1])
    model = load_whole("chat", attn_implementation="nsa")
    options = {CACHE_NAME: fewkeys.NSACache(model.config), "max_new_tokens": 1, "prefill_chunk_size": 8}
    for length in 30, 43:
        with prompt_progress.prompt_progress(model, length):
            model.generate(TOKENS[:1, :length], **options)
    assert [(bar.desc, bar.n, bar.total) for bar in bars] == [
        ("Reading 30 tokens", 60, 60),
        ("Reading 13 tokens", 26, 26),
    ]


BAD_FILES = {
    "blank.txt": b"\xef\xbb\xbf \r\n",
    "zeros.bin": b"w5\0\0",
    "late.bin": b"w5 " * 30_000 + b"\0",
    "photo.png": b"\x89PNG\r\n",
    "paper.pdf": b"%PDF-1.4\n",
    "long.txt": b"w5 " * 200,
    "huge.txt": b"w5 " * 2_000_000,
}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chat w5 --document empty.txt", "empty.txt is empty"),
        ("chat w5 --document doc.txt blank.txt", "blank.txt is empty"),
        *((f"chat w5 --document {name}", "is binary") for name in ("zeros.bin", "late.bin", "photo.png", "paper.pdf")),
        ("chat w5 --document missing.txt", "cannot read missing.txt"),
        ("chat w5 --document chat", "directory"),
        ("chat --document doc.txt 'Who is it?'", "put it before --document"),
        ("chat w5 --document long.txt", "206 tokens, but only 96 fit: the model has 128 positions"),
        ("chat w5 --document huge.txt", "fewer or shorter documents"),
        (f"chat w5 '{words([5] * 60)}' --document doc.txt", "lower --max-new-tokens"),
        ("chat --document long.txt", "only 96 fit"),
        ("chat w5 --max-new-tokens 128", "no room"),
        ("chat ' '", "question is empty"),
        ("chat '\udcff'", "encoding"),
        ("chat - --document -", "only once"),
        ("chat --document -", "Add a QUESTION"),
        ("chat w5 --cache new.cache", "Add --document"),
        ("chat --compare", "Add a QUESTION"),
        ("mosrah w5 --compare", "no stock attention"),
        ("llama w5", "no chat template"),
        *(
            (f"chat w5 --document doc.txt --cache {name}", "is not a saved cache")
            for name in ("doc.txt", "empty.txt", "weights.safetensors", "chat")
        ),
        ("chat w5 --document doc.txt --cache doc.txt/new.cache", "Cannot write"),
    ],
    ids=ascii,
)
def test_a_mistake_gives_one_line_before_the_model_is_loaded(refusal, monkeypatch, line, message):
    for name in BAD_FILES.keys() & set(line.split()):
        Path(name).write_bytes(BAD_FILES[name])
    save_file({"x": torch.ones(1)}, "weights.safetensors")
    monkeypatch.delattr("fewkeys.cli.loading.Checkpoint.sparse_model")
    assert message in refusal(f"ask {line}")


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ("--prompt 'w5 w6'", [BOS, USER, 5, 6, EOS, ASSISTANT]),
        ("--prompt 'w5 w6' --no-chat", [BOS, 5, 6]),
        ("--prompt 'w3 w5 </s> w4'", [BOS, USER, 5, EOS, ASSISTANT]),  # formatted by hand
        ("--prompt-file doc.txt", [BOS, *DOCUMENT]),
        ("--prompt-file doc.txt --chat --max-prompt-tokens 9", [BOS, USER, *DOCUMENT[:5], EOS, ASSISTANT]),
        ("--prompt-file doc.txt --chat --max-prompt-tokens 9 --keep last", [BOS, USER, *DOCUMENT[-5:], EOS, ASSISTANT]),
    ],
)
def test_generate_takes_a_typed_prompt_as_a_message(command, options, tokens):
    err = command(f"generate chat {options} --max-new-tokens 1 --no-compare").err
    assert f"{len(tokens)} prompt tokens" in err and f"ends: {chat_tokenizer().decode(tokens[-40:])!r}" in err


def test_the_manuals_python_gives_the_commands_answers_and_a_cache_that_it_takes(command, capsys):
    name = "ibm-granite/granite-4.0-350m"
    for part in sparse_model("olmo2", "nsa", num_hidden_layers=1), chat_tokenizer():
        part.save_pretrained(name)
    Path("doc.txt").rename("lease.txt")
    run_examples("docs/asking.md")
    printed = capsys.readouterr().out
    questions = "'When does the lease end?' 'Who pays for repairs?'"
    out, err = command(f"ask {name} {questions} --document lease.txt --cache lease.cache --max-new-tokens 50")
    assert out == printed and f"Keeping {len(START)} of them" in err
