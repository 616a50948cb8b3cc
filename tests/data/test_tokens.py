import itertools
import pickle

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from fewkeys.data import passages as passages_module
from fewkeys.data import tokens
from fewkeys.data.packing import PackedRows
from fewkeys.data.passages import passages
from tests.data.words import BOS, EOS, word_tokenizer, words

PLAIN, WITH_BOS = word_tokenizer(3000, adds_bos=False), word_tokenizer(3000)


def counting(sizes):
    """Documents whose tokens count up from 1000, so that a token tells its place."""
    numbers = itertools.count(1000)
    return [list(itertools.islice(numbers, size)) for size in sizes]


@given(st.lists(st.integers(0, 200), min_size=1, max_size=9), st.integers(1, 40), st.integers(1, 9))
def test_passages_are_running_text_disjoint_in_order_and_as_many_as_fit(sizes, length, count):
    texts, n = [words(x) for x in counting(sizes)], min(count, sum(sizes) // length)
    if not n:
        with pytest.raises(ValueError, match=f"has {sum(sizes)} tokens"):
            passages(texts, PLAIN, length, count)
        return
    rows = passages(texts, PLAIN, length, count)
    assert rows.shape == (n, length)
    assert (rows.diff() == 1).all()
    assert (rows.flatten().diff() > 0).all()
    even = 1000 + torch.arange(n) * sum(sizes) / n
    assert (rows[:, 0] - even).abs().max() <= 3 + len(sizes) / 2


def test_every_kind_of_data_gives_the_same_passages(tmp_path):
    texts = [words(x) for x in counting([300, 5, 700])]
    for n, text in enumerate(texts):
        (tmp_path / f"{n}.txt").write_text(text)
    table = Dataset.from_dict({"id": range(4), "text": [None, *texts]})
    expected = passages(texts, WITH_BOS, 20, 4)
    assert expected[0].tolist() == [BOS, *range(1000, 1019)]
    files = sorted(tmp_path.iterdir())
    for data in (tmp_path, str(tmp_path), files, list(map(str, files)), iter(texts), table, table["text"], list(table)):
        assert torch.equal(passages(data, WITH_BOS, 20, 4), expected)


def test_a_datasets_transform_and_nested_columns_are_followed():
    table = Dataset.from_dict({"text": ["w5 w6"], "post": [{"body": "w7 w8"}]})
    transformed = table.with_transform(lambda rows: {"text": ["w9 " + x for x in rows["text"]]})
    assert passages(transformed, PLAIN, 3, 1).tolist() == [[9, 5, 6]]
    assert passages(table["post"]["body"], PLAIN, 2, 1).tolist() == [[7, 8]]


def test_a_few_passages_need_little_of_a_large_or_endless_corpus(monkeypatch):
    seen, text = [], words(range(1000, 2000))
    monkeypatch.setattr(passages_module, "plain_tokens", lambda *x: seen.append(x[1]) or tokens.plain_tokens(*x))
    for data in ([text] * 1000, itertools.repeat(text)):
        assert passages(data, PLAIN, 16, 3).shape == (3, 16)
    assert sum(map(len, seen)) < len(text)


def test_too_few_passages_are_refused():
    with pytest.raises(ValueError, match="has 50 tokens, but 60 are needed"):
        passages([words(range(3, 53))], PLAIN, 20, 9, at_least=3)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(2, 16))
def test_packed_rows_hold_each_token_once_and_restart_with_each_document(sizes, length):
    documents = counting(sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "_PIECE", 40)  # so that documents are tokenised in pieces
        rows = list(PackedRows(Dataset.from_dict({"text": list(map(words, documents))}), WITH_BOS, length))
    stream = [token for document in documents for token in (BOS, *document, EOS)]
    expected = [stream[n : n + length] for n in range(0, len(stream) - 1, length)]
    assert len(rows) == len(expected)
    for row, own in zip(rows, expected, strict=True):
        positions, padding = [0], length - len(own)
        for token in own[1:]:
            positions.append(0 if token == BOS else positions[-1] + 1)
        assert row["input_ids"][: len(own)].tolist() == own
        assert row["position_ids"].tolist() == [*positions, *range(padding)]
        assert row["attention_mask"].tolist() == [1] * len(own) + [0] * padding
        assert (
            row["labels"].tolist() == [x if p else -100 for x, p in zip(own, positions, strict=True)] + [-100] * padding
        )


def test_rows_can_be_sent_to_a_data_loaders_worker():
    rows = PackedRows(Dataset.from_dict({"text": ["w5 w6"]}), WITH_BOS, 3)
    assert pickle.loads(pickle.dumps(rows))[0]["input_ids"].tolist() == [BOS, 5, 6]
