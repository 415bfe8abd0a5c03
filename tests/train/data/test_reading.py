import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from fp8dist_train.data import DataConfig, DataError, documents
from fp8dist_train.data.readers import Row

from .conftest import all_tokens, packed_bytes

DOCUMENTS = ["Première ligne\nsecond line", "日本語 \u2028 🙂", "x"]
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize(
    ("suffix", "content", "documents"),
    [
        (".txt", DOCUMENTS[0].encode(), DOCUMENTS[:1]),
        (".jsonl", JSON_LINES.encode(), DOCUMENTS),
        (".parquet", parquet(text=[None, *DOCUMENTS, " "], id=range(5)), DOCUMENTS),
    ],
    ids=["text", "jsonl", "parquet"],
)
def test_formats(prepared, tmp_path, suffix, content, documents, compression):
    path = tmp_path / f"a [1]{suffix}{compression}"
    path.write_bytes(COMPRESSORS[compression](content))
    assert all_tokens(prepared(path).training[0]) == packed_bytes(*documents)


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.TXT", "\ufeffone\r\n\r\ntwo\r\n", ["one\n\ntwo\n"]),
        ("a.jsonl", "\ufeff\r\n" + JSON_LINES.replace("\n", "\r\n \r\n"), DOCUMENTS),
        ("a.json", '{"text": ""}\n{"text": null}\n' + JSON_LINES.rstrip(), DOCUMENTS),
    ],
)
def test_files_as_people_save_them(prepared, tmp_path, name, content, documents):
    (tmp_path / name).write_bytes(content.encode())
    assert all_tokens(prepared(tmp_path / name).training[0]) == packed_bytes(*documents)


def test_folders_and_globs(prepared, tmp_path):
    for name in ["b.txt", "a.txt", "deep/c.txt", "README.md", ".git/d.txt", "._a.txt"]:
        path = tmp_path / "corpus" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(name)
    assert all_tokens(prepared(tmp_path / "corpus").training[0]) == packed_bytes(
        "a.txt", "b.txt", "deep/c.txt"
    )
    assert all_tokens(prepared(tmp_path / "corpus/**/*.md", format="text").training[0]) == packed_bytes(
        "README.md"
    )
    assert all_tokens(prepared(tmp_path / "corpus/d*").training[0]) == packed_bytes("deep/c.txt")
    assert all_tokens(prepared(tmp_path / "corpus/[ad]*").training[0]) == packed_bytes("a.txt", "deep/c.txt")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', r"line 2: no column 'text', only \['body'\]"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: broken JSON"),
        ("a.jsonl", b'{"text": 3}\n', "line 1: column 'text' holds int"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1: .* surrogate"),
        ("a.json", b'[{"text": "a"}]', "line 1: expected a JSON object"),
        ("a.jsonl", b'{"text": " "}\n', "empty"),
        ("a.txt", b"", "empty"),
        ("a.txt", b"\n \n", "empty"),
        ("a.txt", "café au lait".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(bytes(range(128)) * 9)[:-12], "Cannot read"),
        ("a.txt.zst", COMPRESSORS[".zst"](bytes(range(128)) * 9)[:-12], "Cannot read"),
        ("a.txt.xz", b"plain text, with a wrong name", "Cannot read"),
        ("a.parquet", parquet(body=["a"]), r"no column 'text', only \['body'\]"),
        ("a.parquet", parquet(text=["a"])[:-5], "as Parquet"),
        ("a.zip", b"PK", "not read"),
        ("absent.txt", None, "no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(prepared, tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause) as error:
        prepared(tmp_path / name)
    assert name in str(error.value)
    assert not [path for path in tmp_path.glob(".cache/*") if path.is_dir()]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("ab \n", max_size=80), st.integers(1, 9))
def test_passages_add_up_to_the_document(text, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PASSAGE_CHARACTERS", size)
        passages = list(documents.passages(Row({"text": "a" + text}, "origin", "row 1")))
    assert "".join(passage.content for passage in passages) == "a" + text
    only_the_first = [True] + [False] * (len(passages) - 1)
    assert [passage.starts_document for passage in passages] == only_the_first
    assert [passage.ends_document for passage in passages] == only_the_first[::-1]
    assert max(len(passage.content) for passage in passages) <= 2 * size


def test_hugging_face_dataset(prepared, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    folder = tmp_path / "dataset"
    folder.mkdir()
    (folder / "train.parquet").write_bytes(parquet(text=DOCUMENTS))
    (folder / "test.parquet").write_bytes(parquet(text=["held out"]))
    corpus = prepared(dataset=str(folder), validation_split="test")
    assert all_tokens(corpus.training[0]) == packed_bytes(*DOCUMENTS)
    assert all_tokens(corpus.validation) == packed_bytes("held out")

    (folder / "train.parquet").write_bytes(parquet(text=["new"]))
    assert all_tokens(prepared(dataset=str(folder)).training[0]) == packed_bytes("new")
    with pytest.raises(DataError, match="no column 'body'"):
        prepared(dataset=str(folder), text_column="body")
    with pytest.raises(DataError, match="its splits are"):
        prepared(dataset=str(folder), dataset_split="dev")


@pytest.mark.parametrize(
    "fields",
    [
        {"paht": "a"},
        {"path": ""},
        {"path": "a", "dataset": "b"},
        {"path": "a", "sources": [{"path": "b"}]},
        {"validation_split": "test"},
        {"dataset_split": "test"},
        {"path": "a", "token_bits": 12},
        {"sources": [{"weight": 1}]},
        {"sources": [{"path": "a", "weight": 0}]},
    ],
)
def test_ambiguous_settings_are_refused(fields):
    with pytest.raises(ValidationError):
        DataConfig(**fields)


def test_sources_inherit_the_column_through_a_dump():
    config = DataConfig(text_column="body", sources=[{"path": "a"}, {"path": "b", "text_column": "text"}])
    for each in (config, DataConfig(**config.model_dump())):
        assert [source.text_column for source in each.training_sources()] == ["body", "text"]
