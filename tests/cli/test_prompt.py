import random

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from fewkeys.cli import prompt

RNG = random.Random(0)
PROSE = "".join(RNG.choices(["the", "cat", "é", "12", " ", " ", "  ", "\n", ".", "漢"], k=3000))
TEXTS = {
    "prose": PROSE,
    "no spaces": "".join(PROSE.split()),
    "digits": PROSE + "1234567" * 143,
    "one letter": "a" * 1001 + PROSE + "a" * 1001,
    "blank ends": " " * 900 + PROSE + "\n" * 901,
}


@pytest.fixture(scope="module", params=["bytes", "unsplit"])
def tokenizer(request):
    backend = Tokenizer(models.BPE())
    by_bytes = [pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    unsplit = pre_tokenizers.Metaspace(split=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence(by_bytes) if request.param == "bytes" else unsplit
    backend.train_from_iterator(TEXTS.values(), trainers.BpeTrainer(vocab_size=70, special_tokens=["<s>", "</s>"]))
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(("keep", "side"), [("first", "right"), ("last", "left")])
def test_a_cut_prompt_has_the_tokens_of_the_whole(tokenizer, monkeypatch, keep, side):
    monkeypatch.setattr(prompt, "_FIRST_WINDOW", 16)
    tokenizer.truncation_side = side
    for name, text in TEXTS.items():
        for limit in (3, 4, 9, 20, 57, 200, 9000):
            expected = tokenizer(text, truncation=True, max_length=limit).input_ids
            assert prompt.tokenize_prompt(tokenizer, text, limit, keep).tokens == expected, (name, limit)


def test_a_window_may_begin_inside_a_word_that_is_too_long(tokenizer, monkeypatch):
    monkeypatch.setattr(prompt, "_FIRST_WINDOW", 16)
    monkeypatch.setattr(prompt, "_LONGEST_WORD", 8)
    tokenizer.truncation_side = "left"
    for text in TEXTS["no spaces"], TEXTS["one letter"]:
        expected = tokenizer(text, truncation=True, max_length=20).input_ids
        assert prompt.tokenize_prompt(tokenizer, text, 20, "last").tokens == expected


def test_little_of_a_large_file_is_tokenised(command, refusal, monkeypatch, tmp_path):
    (tmp_path / "large.txt").write_text("w3 w4 " * 2_000_000 + "w9")
    call, sizes = PreTrainedTokenizerFast.__call__, []
    monkeypatch.setattr(
        PreTrainedTokenizerFast, "__call__", lambda self, x, **y: sizes.append(len(x)) or call(self, x, **y)
    )
    line = "generate llama --prompt-file large.txt --max-new-tokens 1 --no-compare"
    assert "The prompt has about 4,000," in refusal(line)
    assert "w3 w4 w9'" in command(f"{line} --keep last").err
    assert 0 < sum(sizes) < 500_000
