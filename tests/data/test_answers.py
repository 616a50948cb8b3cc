"""Examples are read from files as people save them, and have labels on their answers and nowhere else."""

import csv
import json

import pytest
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import chat_template_utils

from fewkeys.training.rows import read_data, split_examples
from tests.data.chats import ASSISTANT, END, SYSTEM, TEMPLATES, USER, chat, chat_tokenizer
from tests.data.words import BOS, EOS, word_tokenizer

CHAT = chat([3, 4], [5], [6], [7, 8])
TOKENS = [BOS, USER, 3, 4, END, ASSISTANT, 5, END, USER, 6, END, ASSISTANT, 7, 8, END]
BOTH, LAST = [5, END, 7, 8, END], [7, 8, END]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(*records, name="data.jsonl"):
    with open(name, "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return name


def rows_of(data, tokenizer=None, column=None, prompt=None, completion=None, limit=99, skips=False, chat=False):
    """The tokens of each row, and those of them that have a label."""
    texts, columns = read_data(data, None, column, prompt, completion, chat)
    assert not columns.holds_text
    rows = split_examples(texts, None, tokenizer or chat_tokenizer(), limit, 0, skips)[0]
    assert all(row["labels"].equal(row["input_ids"].where(row["labels"] >= 0, -100)) for row in rows)
    return [(row["input_ids"].tolist(), row["labels"][row["labels"] >= 0].tolist()) for row in rows]


@pytest.mark.parametrize("template", ["plain", "marked", "endless"])
@pytest.mark.parametrize(
    ("record", "answers"),
    [
        ({"messages": CHAT}, BOTH),
        ({"messages": [*CHAT, CHAT[0]], "prompt": "w3 w4", "id": 7}, BOTH),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}, LAST),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, LAST),
        ({"prompt": CHAT[:3], "completion": "w7 w8"}, LAST),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, BOTH),
    ],
)
def test_the_answers_and_their_ends_have_labels(record, answers, template):
    assert rows_of(written(record), chat_tokenizer(template)) == [(TOKENS, answers)]


def test_nan_is_an_empty_cell_and_no_text_to_learn():
    nan, whole = float("nan"), {"prompt": "w3", "completion": "w5"}
    unsaid = {"messages": [CHAT[0], CHAT[1] | {"content": nan}]}
    for record in whole | {"completion": nan}, unsaid:
        with pytest.raises(ValueError, match="has no answer"):
            rows_of(written(record))
    assert rows_of(written(whole | {"system": nan})) == rows_of(written(whole), chat=True)


def test_texts_are_joined_without_a_template(capsys):
    records = [{"prompt": "w3 w4", "completion": " w5"}, {"prompt": "<s> w3 ", "completion": "w5 </s>"}]
    assert rows_of(written(*records)) == [([BOS, 3, 4, 5, EOS], [5, EOS]), ([BOS, 3, 5, EOS], [5, EOS])]
    assert "add --chat" in capsys.readouterr().err


def test_texts_are_a_conversation_on_request_or_beside_a_system_column(capsys):
    alpaca = [
        {"instruction": "w3", "input": "w4", "output": "w5"},
        {"instruction": "w3 w4", "input": "", "output": "w5"},
    ]
    rows = rows_of(written(*alpaca), prompt=["instruction", "input"], completion="output", chat=True)
    assert rows == [(TOKENS[:8], [5, END])] * 2
    rows = rows_of(written({"system": "w9", "prompt": "w3 w4", "completion": "w5"}))
    assert rows == [([BOS, SYSTEM, 9, END, *TOKENS[1:8]], [5, END])]
    assert "--chat" not in capsys.readouterr().err


def test_a_template_that_writes_the_date_does_not_make_the_data_another():
    def record(template, answer):
        texts, _ = read_data(written({"messages": chat([3], [answer])}))
        return split_examples(texts, None, chat_tokenizer(template + TEMPLATES["plain"]), 99, 0, False)[2]

    assert record("w10 ", 4) == record("w11 w12 ", 4) != record("w10 ", 5)


def test_turns_that_the_template_rewrites_are_learnt_as_they_are_generated():
    data, tokenizer = written(*[{"messages": CHAT}] * 3), chat_tokenizer("rewriting")
    assert rows_of(data, tokenizer)[:2] == [
        ([*TOKENS[:6], 95, 5, END], [95, 5, END]),
        ([*TOKENS[:12], 95, *LAST], [95, *LAST]),
    ]
    rows, held_out, _ = split_examples(read_data(data)[0], None, tokenizer, 99, 1, False)
    assert (list(rows.indices), held_out.indices) == ([0, 1, 4, 5], [2, 3])


def byte_tokenizer():
    backend = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    tokenizer.add_tokens(["<|im_end|>", "<|eot_id|>", "<end_of_turn>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, '{"city": "Oslo"}'], ids=["object", "openai"])
def test_a_tool_call_is_an_answer_and_its_result_is_not(arguments):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = chat_template_utils.qwen2_5_chat_template
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "rain"}]
    tools = [{"type": "function", "function": {"name": "weather", "description": "Looks outside."}}]
    record = {"messages": [CHAT[0], *turns, CHAT[1]], "tools": tools}
    [(text, answers)] = [map(tokenizer.decode, row) for row in rows_of(written(record), tokenizer, limit=9999)]
    assert "Looks outside." in text and "rain" in text
    expected = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>w5<|im_end|>'
    assert answers.replace("\n", "") == expected


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", "gemma"])
def test_real_templates_give_the_same_labels_with_trls_markers_as_without(name):
    tokenizer = byte_tokenizer()
    known, found = getattr(chat_template_utils, f"{name}_chat_template"), []
    for tokenizer.chat_template in known, known + "{# which TRL does not know #}":
        found += rows_of(written({"messages": CHAT}), tokenizer, limit=999)
    assert found[0] == found[1]
    assert tokenizer.decode(found[0][1], skip_special_tokens=True).replace("\n", "") == "w5w7 w8"


def test_every_format_gives_the_same_rows(tmp_path):
    records = [{"messages": CHAT, "id": 1}]
    (tmp_path / "windows.jsonl").write_text("\r\n" + json.dumps(records[0]) + "\r\n\r\n", encoding="utf-8-sig")
    (tmp_path / "list.json").write_text(json.dumps(records, indent=2), encoding="utf-16")
    for name, cell in ("json.csv", json.dumps(CHAT)), ("pandas.csv", repr(CHAT)):
        with open(name, "w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([["Exported today, by me"], [], ["id", "Messages"], [1, cell]])
    roles = {"user": "human", "assistant": "gpt"}
    shared = written({"conversations": [{"from": roles[x["role"]], "value": x["content"]} for x in CHAT]})
    parts = [{"role": x["role"].title(), "content": [{"type": "text", "text": x["content"]}]} for x in CHAT]
    dataset = Dataset.from_list([{"messages": [x | {"tool_calls": None} for x in CHAT]}])
    dataset.to_parquet("data.parquet"), dataset.save_to_disk("saved")
    (tmp_path / "clone").mkdir()
    (tmp_path / "clone" / "README.md").write_text("About this data")
    files = ["windows.jsonl", "list.json", "json.csv", "pandas.csv", shared, "data.parquet", "saved", "clone"]
    files.append(written({"messages": parts}, name="parts.jsonl"))
    written(*records, name="clone/train.jsonl")
    assert rows_of(files) == [(TOKENS, BOTH)] * len(files)
    for data, column in (dataset, None), ("json.csv", "messages"), (dataset.rename_column("messages", "x"), "x"):
        assert rows_of(data, column=column) == [(TOKENS, BOTH)]


def test_other_columns_are_named_and_a_system_column_is_read(tmp_path):
    (tmp_path / "faq.csv").write_text("text,Question,Answer\nw9,w3, w4\n,,\n")
    assert rows_of("faq.csv", prompt="question", completion="answer") == [([BOS, 3, 4, EOS], [4, EOS])]
    assert rows_of(written({"system": "w9", "messages": CHAT})) == [([BOS, SYSTEM, 9, END, *TOKENS[1:]], BOTH)]


def test_what_was_text_stays_text():
    data = written({"text": "a", "messages": CHAT, "prompt": "b", "completion": "c"})
    for column, expected in (None, "a"), (["prompt", "completion"], "b\nc"), ("prompt", "b"):
        texts, columns = read_data(data, column=column)
        assert columns.holds_text and list(texts["text"]) == [expected]
    assert read_data(written({"messages": "a"}), column="messages")[1].holds_text


BAD = {
    "line 2 of data.jsonl .'w3 w4'. has no answer": {"messages": CHAT[:1]},
    "has an answer to nothing": {"prompt": " ", "completion": "w4"},
    "line 2 .* has an answer to nothing": {"messages": [CHAT[0] | {"content": None}, CHAT[1]]},
    "has no answer to learn": {"prompt": "w3", "completion": None},
    "line 2 .* has 17 tokens, and --length or the model allows 15": {"messages": chat([3] * 9, [4] * 3)},
    "characters, and --length": {"prompt": "w3 " * 10**5, "completion": "w4"},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_example_is_refused_unless_it_is_to_be_skipped(message, capsys):
    data = written({"messages": CHAT}, BAD[message])
    with pytest.raises(ValueError, match=message):
        rows_of(data, limit=15)
    assert rows_of(data, limit=15, skips=True) == [(TOKENS, BOTH)]
    assert "Of 2 examples, left out 1 " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "tokenizer", "message"),
    [
        ({"messages": CHAT}, word_tokenizer(), "no chat template"),
        ({"messages": CHAT}, chat_tokenizer("moving"), "rewrites the question of line 2"),
        ({"messages": CHAT}, chat_tokenizer("{{ raise_exception('No.') }}"), "template refuses line 2.*: No."),
        ({"messages": [{"role": "bot", "content": "w3"}]}, None, "line 2 .* has the role 'bot'"),
        ({"messages": [{"role": "user", "text": "w3"}]}, None, 'has no "content". It has: role, text'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, None, "other than text"),
        ({"messages": [CHAT[0], {"role": "assistant", "tool_calls": [{"name": "f"}]}]}, None, "would leave out"),
        ({"messages": '[{"role": "user"'}, None, "not valid JSON"),
        ({"messages": "w3"}, None, "holds no conversation"),
        ({"prompt": "w3"}, None, "line 2 of data.jsonl has no column 'completion'"),
        ("w3 w4", None, "not on both"),
    ],
)
def test_what_would_be_misread_is_refused(record, tokenizer, message):
    with pytest.raises(ValueError, match=message):
        rows_of(written({"prompt": "w3", "completion": " w4"}, record), tokenizer)


def test_a_table_of_no_known_kind_is_told_the_kinds():
    with pytest.raises(ValueError, match=r"It has: 'q', 'a'.*--prompt-column"):
        rows_of(written({"q": "w3", "a": "w4"}))


def test_a_first_cell_without_a_conversation_is_named():
    with pytest.raises(ValueError, match=r"^Column 'messages' of line 1 of data.jsonl \('w3'\) holds no conversation"):
        rows_of(written({"messages": "w3"}, {"messages": CHAT}))
