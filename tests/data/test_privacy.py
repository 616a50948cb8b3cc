"""No copy of a user's text or tokens has a name that another user could open, or that could outlast the process."""

import errno
import os
import tempfile
from pathlib import Path

import datasets
import pyarrow
import pytest

from fewkeys.data.files import read_dataset, read_texts
from fewkeys.data.packing import PackedRows
from tests.data.words import word_tokenizer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds the data, the cache and the temporary files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("a.txt").write_text("w5 w6")
    Path("broken.jsonl").write_text('{"text": "w5"}\n' * 2000 + "{")
    datasets.Dataset.from_dict({"text": ["w5 w6", ""]}).save_to_disk("saved")
    return tmp_path


def files(folder):
    return {path for path in folder.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize("sources", [["a.txt"], ["saved"], ["saved", "a.txt"]], ids="+".join)
def test_reading_and_tokenising_leave_no_file(folder, sources):
    before = files(folder)
    rows = PackedRows(read_dataset(sources), word_tokenizer(adds_bos=False), 2)
    assert rows[0]["input_ids"].tolist() == [5, 6]
    assert files(folder) == before


def test_nor_does_a_failure(folder):
    before = files(folder)
    with pytest.raises(ValueError, match="line 2001"):
        read_texts(["broken.jsonl"])
    assert files(folder) == before


def test_the_documents_are_not_held_in_memory(folder):
    Path("big.txt").write_text("a" * 2**22)
    before = pyarrow.total_allocated_bytes()
    texts = read_texts(["big.txt"] * 3)
    assert pyarrow.total_allocated_bytes() - before < 2**20
    assert list(map(len, texts)) == [2**22] * 3


def test_a_cache_that_cannot_be_written_is_done_without(folder, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "a.txt" / "cache")
    assert list(read_texts(["a.txt"])) == ["w5 w6"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_names_the_folder_and_the_way_out(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "w+b"))  # noqa: SIM115
    with pytest.raises(OSError, match=r"cache \(No space.*HF_DATASETS_CACHE") as raised:
        read_texts(["a.txt"])
    assert raised.value.errno == errno.ENOSPC
