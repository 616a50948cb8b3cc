import csv
import gzip
import io
import json
import lzma
import os
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from fewkeys.data.files import read_texts

TEXTS = ["Hello, café; world", "NA", "null", "007", 'two\nlines with "quotes"', "    indented"]
LINES = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(TEXTS))
NOISE = random.Random(0).randbytes(500)


def table(separator=",", header=("id", "text"), texts=TEXTS):
    writer = csv.writer(file := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerows([header, *([str(n), text][-len(header) :] for n, text in enumerate(texts))])
    return file.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


FORMS = {
    "plain.csv": table(),
    "UPPER.CSV": table(header=("ID", " Text ")),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "plain.tsv": table("\t"),
    "one-column.csv": table(header=["text"]),
    "windows.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.csv": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "titled.csv": "sep=;\nText\nExported today, by me\n\n" + table(";"),
    "blank-rows.csv": table().replace("1,NA\n", "\n,\n1,NA\n  \n") + "\n\n",
    "joined.csv": table(texts=TEXTS[:2]) + table(texts=TEXTS[2:]),
    "padded-title.csv": "Sales,\nExported today, by me\n,\n" + table(),
    "preamble.csv": "Author,Me\n" + table(";"),
    "long-title.csv": "A line of the title\n" * 20 + table(),
    "titled-column.csv": "My title\n\n" + table(header=["text"]),
    "joined-marks.csv": table(texts=TEXTS[:2]) + "\ufeff" + table(texts=TEXTS[2:]),
    "[a]*?.csv": table(),
    "plain.jsonlines": LINES,
    "part-00000": LINES,
    "part-00001": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "train.csv.1": table(),
    "PACKED.CSV.GZ": gzip.compress(table().encode()),
    "plain.jsonl": LINES,
    "windows.JSONL": ("\n" + LINES + '{"text": null}\n\n').replace("\n", "\r\n").encode("utf-8-sig"),
    "lines.json": LINES,
    "list.json": json.dumps([{"TEXT": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "plain.parquet": parquet(id=range(8), text=[None, *TEXTS, " "]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_the_same_texts(write, name):
    assert list(read_texts([write(name, FORMS[name])])) == TEXTS


@given(
    texts=st.lists(st.text(',;\t|" \nab', min_size=1).filter(str.strip), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    header=st.sampled_from([("text",), ("id", "text")]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, separator, header):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text(table(separator, header, texts))
    assert list(read_texts([path])) == texts


def test_a_typed_table_may_have_spaces_after_its_commas_or_no_quotes_in_its_one_column(write):
    names = [write("a.csv", 'id, text\n1, "a, b"\n2, c'), write("b.csv", "text\nd, e\n")]
    assert list(read_texts(names)) == ["a, b", "c", "d, e"]


@pytest.mark.parametrize("cell", ["We take images, text, and audio", "a|text|b", "a;text;b;c", "text", "```"])
@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_no_cell_is_taken_for_the_header(write, name, separator, cell):
    texts = [f"Row {n}, with a comma" for n in range(40)]
    texts[15] = cell
    assert list(read_texts([write(name, table(separator, texts=texts))])) == texts
    with pytest.raises(ValueError, match="'id', 'body'"):
        read_texts([write(name, table(separator, ("id", "body"), texts))])


def test_a_single_column_keeps_every_row(write):
    texts = ["We take images, text, and audio", "image|text", "text", "```"]
    assert list(read_texts([write("a.csv", "\n".join(["text", *texts]))])) == texts


def test_a_cell_may_hold_a_table(write):
    texts = ["A table:\n\nid,text\n1,a", "b"]
    for header in ["text"], ["id", "text"]:
        assert list(read_texts([write("a.csv", table(header=header, texts=texts))])) == texts


def test_several_columns_add_up_in_the_order_given(write):
    columns = {"completion": ["b", None, "d"], "id": ["1", "2", "3"], "prompt": ["a", None, "c"]}
    (dataset := Dataset.from_dict(columns)).save_to_disk("saved")
    sources = [
        write("a.csv", "completion,id,prompt\nb,1,a\n,2,\nd,3,c"),
        write("a.json", json.dumps(list(dataset))),
        write("a.parquet", parquet(**columns)),
        "saved",
    ]
    for source in sources:
        assert list(read_texts([source], ["prompt", "completion"])) == ["a\nb", "c\nd"]
        assert list(read_texts([source], ["prompt"])) == list(read_texts([source], "prompt")) == ["a", "c"]
        with pytest.raises(ValueError, match="no column 'answer'"):
            read_texts([source], ["prompt", "answer"])


TEXT_TYPES = ["large_string", "string_view", "binary", "large_binary", "binary_view", "dictionary"]


@pytest.mark.parametrize("kind", TEXT_TYPES)
def test_text_is_read_from_every_arrow_type_that_holds_it(write, kind):
    cells = pyarrow.array([None, *TEXTS, " "])
    cells = cells.dictionary_encode() if kind == "dictionary" else cells.cast(getattr(pyarrow, kind)())
    Dataset(pyarrow.table({"text": cells})).save_to_disk("saved")
    assert list(read_texts([write("a.parquet", parquet(text=cells))])) == list(read_texts(["saved"])) == TEXTS
    assert list(read_texts(["saved", "a.parquet"])) == TEXTS * 2


@pytest.mark.parametrize("cells", [[["a"]], [1], [0.5], [{"a": "b"}], [b"\xff"], [None]], ids=str)
def test_a_column_of_something_else_says_so(write, cells):
    Dataset.from_dict({"text": cells}).save_to_disk("saved")
    for source in "saved", write("a.parquet", parquet(text=cells)):
        with pytest.raises(ValueError, match="no text in" if cells == [None] else "Column 'text' of .* not text"):
            read_texts([source])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.json", json.dumps([{"text": "a"}] * 2)[:-5], r"b\.json as JSON"),
        ("b.json", json.dumps({"data": [{"text": "a"}]}, indent=1), "It has: 'data'"),
        ("b.jsonl.xz", lzma.compress(LINES.encode()), "binary file"),
        ("b.csv", NOISE, "binary file"),
    ],
    ids=["truncated", "nested", "xz", "noise"],
)
def test_a_bad_table_in_a_folder_is_neither_text_nor_left_out(write, name, content, message):
    write("in/a.txt", "a"), write(f"in/{name}", content)
    with pytest.raises(ValueError, match=message):
        read_texts(["in"])


def test_a_text_file_is_one_document_and_sources_keep_their_order(write):
    book = "First line.\n\nSecond, é.\n"
    names = [write("z.txt", book.replace("\n", "\r\n").encode("utf-8-sig")), write("y", book.encode("utf-16"))]
    assert list(read_texts([*names, write("empty.py", ""), write("x.csv", "body\nrow")], "body")) == [book, book, "row"]


def test_a_folder_gives_its_source_code_and_tables_but_nothing_hidden_or_binary(write):
    files = {"a.py": "a = 1\n", "package.json": '{\n"name": 1}', "sub/b.c": "int b;", "sub/c.csv": "text\nrow"}
    for name, content in (files | {".env": "secret", ".git/HEAD": "ref", "logo.png": NOISE}).items():
        write(f"code [1]/{name}", content)
    os.symlink("..", "code [1]/sub/loop")
    assert list(read_texts([Path("code [1]")])) == ["a = 1\n", '{\n"name": 1}', "int b;", "row"]


def test_an_edit_is_seen_even_if_size_and_modification_time_stay(write):
    assert list(read_texts([write("in/a.txt", "old")])) == list(read_texts(["in"])) == ["old"]
    before = os.stat("in/a.txt")
    os.utime(write("in/a.txt", "new"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(read_texts(["in/a.txt"])) == list(read_texts(["in"])) == ["new"]


def test_a_saved_dataset_is_read_as_one(write):
    parts = {"train": ["a", None, "", "b"], "test": ["c"]}
    DatasetDict({name: Dataset.from_dict({"Text": x}) for name, x in parts.items()}).save_to_disk("saved")
    assert list(read_texts(["saved", write("d.txt", "d")])) == ["a", "b", "d"]
    assert list(read_texts(["saved"], split="test")) == ["c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "no text in a.txt"),
        ("a.csv", "id,text\n", "no text in a.csv"),
        ("a.csv", "My title\nid;body\n1;a", "no column 'text'. It has: 'id', 'body'"),
        ("a.csv", "text,text\na,b", "2 columns"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", r"Line 3 .*3 cells under a header of 2"),
        ("a.csv", "id,text\n1,a\nb\n", r"Line 3 .*1 cells under a header of 2"),
        ("a.csv", "text,label\na,1\nb\nc,2", "Line 3 of a.csv is ambiguous"),
        ("a.csv", "id,text,note\n1,a,\n2,b, c,\n", "Line 3 of a.csv is ambiguous"),
        ("a.csv", "id,type,message\n1,image,a\n2,text,b\n3,text,c", "line 1, which has: 'id', 'type', 'message'"),
        ("a.csv", "type, message\ntext, a\nimage, b", "line 1, which has: 'type', 'message'"),
        ("a.csv", "type, message\ntext,a\nimage,b", "line 1, which has: 'type', 'message'"),
        ("a.csv", "type,message\n1,text,a\n2,image,b", "line 1, which has: 'type', 'message'"),
        ("a.csv", ",type\n0,text\n1,image", "line 1, which has: '', 'type'"),
        ("a.csv", "body\nWe take images, text, and audio", "line 1, which has: 'body'"),
        ("a.csv", "type\ntext\nimage", "line 1, which has: 'type'"),
        ("a.csv", 'id,body\n1,"a\n\ntext\nb"', "line 1, which has: 'id', 'body'"),
        ("a.csv", "text\nimage|text\na|b", "header of a.csv is ambiguous"),
        ("part-0", '{"body": "a"}\n{"body": "b"}', "It has: 'body'"),
        ("in/a.json", '{"body": "a"}', "It has: 'body'"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "Line 2 of a.csv is ambiguous"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2 of a.jsonl has no column 'text'. It has: 'body'"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 of a.jsonl as JSON"),
        ("a.jsonl", '{"text": ["a"]}', "list values, not text"),
        ("a.json", '{"data": [{"text": "a"}]}', "It has: 'data'"),
        ("a.json", '[{"text": "a"},]', "line 1 column"),
        ("a.parquet", parquet(body=["a"]), "It has: 'body'"),
        ("a.parquet", parquet(text=[1]), "int values"),
        ("a.parquet", parquet(text=["a"])[:-9], "Cannot read a.parquet"),
        ("a.txt", "Жили-были".encode("cp1251"), "Save it as UTF-8"),
        ("in/a.txt", "café au lait".encode("cp1252"), "a.txt is not UTF-8"),
        ("a.txt", NOISE, "binary"),
        ("in/a.png", NOISE, "in holds no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_says_why(write, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_texts([write(name, content).partition("/")[0]])


@pytest.mark.parametrize(
    "name", ["bok.txt", "boks", "books/trian", "boks/train.csv", "./a/b", pytest.param("A text. " * 999, id="text")]
)
def test_a_misspelt_path_is_not_taken_to_the_hub(write, monkeypatch, name):
    write("books/train/a.txt", "a")
    monkeypatch.delattr("datasets.load_dataset_builder")
    with pytest.raises(ValueError, match=r"^There is no file or folder .{3,400}$"):
        read_texts([name])


def test_an_option_that_would_have_no_effect_is_refused(write):
    Dataset.from_dict({"text": ["a"]}).save_to_disk("saved")
    for source in write("a.txt", "a"), "saved":
        with pytest.raises(ValueError, match="--split"):
            read_texts([source], split="test")
    with pytest.raises(ValueError, match="--column body would have no effect"):
        read_texts([write("table.txt", "id,body\n1,a")], "body")
