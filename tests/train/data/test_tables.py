"""CSV, TSV, Arrow and saved datasets, as their usual writers write them."""

import gzip

import datasets
import pyarrow as pa
import pyarrow.feather
import pytest

from fp8dist_train.data import DataError

from .conftest import all_tokens, packed_bytes

DOCUMENTS = ['Première, "ligne"\nsecond\tline', "007", "NA", "x" * 200_000]
TABLE = pa.table({"id": range(6), "text": [None, *DOCUMENTS, " "]})


def write_stream(path):
    with pa.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=2)


WRITERS = {
    "a.csv": lambda path: TABLE.to_pandas().to_csv(path),
    "excel.csv": lambda path: TABLE.to_pandas().to_csv(path, encoding="utf-8-sig", lineterminator="\r\n"),
    "a.csv.gz": lambda path: TABLE.to_pandas().to_csv(path),
    "a.tsv": lambda path: TABLE.to_pandas().to_csv(path, sep="\t", index=False),
    "stream.arrow": write_stream,
    "file.arrow": lambda path: pyarrow.feather.write_feather(TABLE, path, compression="uncompressed"),
    "a.feather": lambda path: pyarrow.feather.write_feather(TABLE, path, compression="zstd"),
    "saved": lambda path: datasets.Dataset(TABLE).save_to_disk(path, num_shards=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_tables(prepared, tmp_path, name):
    WRITERS[name](str(tmp_path / name))
    shards = prepared(tmp_path / name).training[0]
    assert all_tokens(shards) == packed_bytes(*DOCUMENTS)
    assert (shards.manifest.documents, shards.manifest.skipped_rows) == (4, 2)


def test_semicolons(prepared, tmp_path):
    TABLE.to_pandas().to_csv(tmp_path / "a.csv", sep=";")
    assert all_tokens(prepared(tmp_path / "a.csv", format="semicolon-csv").training[0]) == packed_bytes(
        *DOCUMENTS
    )


def test_quotes_as_plain_text(prepared, tmp_path):
    (tmp_path / "a.tsv").write_text('text\tid\n"No," he said.\t1\n')
    with pytest.raises(DataError, match=r"line 2: broken quoting.*raw-tsv"):
        prepared(tmp_path / "a.tsv")
    assert all_tokens(prepared(tmp_path / "a.tsv", format="raw-tsv").training[0]) == packed_bytes(
        '"No," he said.'
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"text\none\ntwo, three\n", "line 3: 2 cells under a header of 1"),
        ("a.csv", b'text\none\n"two\nthree\n', "line 3: broken quoting"),
        ("a.csv", b"id;text\n1;one\n", r"semicolon-csv.*no column 'text', only \['id;text'\]"),
        ("a.csv", b"text,text\n1,2\n", "two columns"),
        ("a.csv", b"input_ids\n[1 2 ... 8 9]\n", "not a flat list"),
        ("a.csv", "text\none\n".encode("utf-16-le"), "UTF-16"),
        ("a.txt", "Привет, мир".encode("utf-16-be"), "UTF-16"),
        ("a.jsonl.gz", gzip.compress('{"text": "a"}\n'.encode("utf-16-le")), "UTF-16"),
        ("a.txt", b"word " * 30_000 + bytes(99), "NUL"),
        ("a.arrow", b"", "as Arrow"),
        ("a.arrow", b"plain text, with a wrong name", "as Arrow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(prepared, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause) as error:
        prepared(tmp_path / name)
    assert name in str(error.value)


def test_a_saved_dataset_gives_one_split_and_not_what_map_left_behind(prepared, tmp_path):
    folder = tmp_path / "saved"
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(folder)
    datasets.load_from_disk(folder).map(lambda row: {"text": "mapped"})
    assert list(folder.glob("train/cache-*.arrow"))
    for place in ({"path": folder}, {"dataset": str(folder)}):
        corpus = prepared(**place, validation_split="test")
        assert all_tokens(corpus.training[0]) == packed_bytes("train")
        assert all_tokens(corpus.validation) == packed_bytes("test")
    with pytest.raises(DataError, match=r"has the splits \['train', 'test'\]"):
        prepared(folder, dataset_split="dev")
    with pytest.raises(DataError, match="has no splits"):
        prepared(folder / "train", validation_split="test")
