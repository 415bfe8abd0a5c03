"""Tokens that other tools wrote. Each writer here follows the layout in its tool's source."""

import itertools
import json
import struct
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8dist_train.cli import main
from fp8dist_train.data import DataConfig, DataError, in_place, prepare, readers, token_files

from ..runs import losses, tiny_arguments
from .conftest import all_tokens

END = 50256
DOCUMENTS = [
    [*np.random.default_rng(size).integers(END, size=size).tolist(), END] for size in (3, 9000, 1, 52)
]
IDS = np.concatenate(DOCUMENTS)
TABLE = pa.table({"input_ids": pa.array(DOCUMENTS, pa.list_(pa.int32()))})


def opened(path, vocabulary=END + 1, **options):
    config = DataConfig(path=str(path), cache_dir=str(path.parent / ".cache"), **options)
    return prepare(config, vocabulary).training[0]


def documents_of(shards):
    tokens = all_tokens(shards)
    return [part.tolist() for part in np.split(np.array(tokens), shards.document_starts(0, len(tokens)))]


def write_llmc(path, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(
        struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0") + IDS.astype(dtype).tobytes()
    )


def write_megatron(path, documents=DOCUMENTS, dtype="<u2", sentence=40):
    cut = [[each[at : at + sentence] for at in range(0, len(each), sentence)] for each in documents]
    lengths = np.array([len(sequence) for each in cut for sequence in each], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, cut)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(bounds))
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + bounds.tobytes())
    np.array(list(itertools.chain(*documents)), dtype).tofile(path.with_suffix(".bin"))


def padded(documents):
    """On both sides, with an id that is no token."""
    return pa.table(
        {
            "input_ids": [[-1, *each, -1, -1] for each in documents],
            "attention_mask": [[0, *[1] * len(each), 0, 0] for each in documents],
        }
    )


def write_arrow(path, table=TABLE, compression="uncompressed"):
    pyarrow.feather.write_feather(table, path, compression=compression)


def write_parts(folder):
    folder.mkdir()
    for number, part in enumerate(np.split(IDS, [5000, 5000])):
        np.save(folder / f"{number}.npy", part.astype("<u2" if number else ">i8"))


IN_PLACE = {
    "nanogpt.bin": (IDS.astype("<u2").tofile, {}),
    "wide.bin": (IDS.astype("<u4").tofile, {"token_bits": 32}),
    "large vocabulary.bin": (IDS.astype("<u4").tofile, {"vocabulary": 128256}),
    "bare.npy": (IDS.astype("<u2").tofile, {"format": "bin"}),
    "gpt2.bin": (write_llmc, {"format": "llm.c"}),
    "llama3.bin": (lambda path: write_llmc(path, 20240801, 7, "<u4"), {"format": "llm.c"}),
    "megatron.bin": (write_megatron, {}),
    "megatron.idx": (write_megatron, {}),
    "prefix": (lambda path: write_megatron(path, dtype="<i4"), {}),
    "rows.npy": (lambda path: np.save(path, IDS.reshape(2, -1)), {}),
    "parts": (write_parts, {}),
    "a.arrow": (write_arrow, {}),
    "padded.arrow": (lambda path: write_arrow(path, padded(DOCUMENTS)), {}),
    "saved": (lambda path: datasets.Dataset(TABLE).save_to_disk(path, num_shards=2), {}),
}
COPIED = {
    "a.parquet": lambda path: pyarrow.parquet.write_table(padded(DOCUMENTS), path),
    "a.feather": lambda path: write_arrow(path, compression="zstd"),
    "a.jsonl": lambda path: path.write_text(
        "".join(json.dumps({"input_ids": each, "labels": each}) + "\n" for each in DOCUMENTS)
    ),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_tokens_are_read_in_place_with_their_documents(tmp_path, name):
    write, options = IN_PLACE[name]
    write(tmp_path / name)
    shards = opened(tmp_path / name, document_end_id=END, **options)
    assert documents_of(shards) == DOCUMENTS
    assert sum(path.stat().st_size for path in tmp_path.glob(".cache/*/*")) < 2000


@pytest.mark.parametrize("name", COPIED)
def test_ids_that_cannot_be_read_in_place(tmp_path, name):
    COPIED[name](tmp_path / name)
    assert documents_of(opened(tmp_path / name)) == DOCUMENTS


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.lists(st.integers(1, 256), max_size=9), max_size=9).filter(any), st.integers(1, 4))
def test_documents_survive_any_cut_into_chunks(documents, size):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as name:
        for module, constant in (
            (token_files, "_INDEX_CHUNK"),
            (in_place, "_CHUNK"),
            (readers, "_BATCH_ROWS"),
        ):
            patch.setattr(module, constant, size)
        write_megatron(Path(name, "a.bin"), documents, sentence=2)
        write_arrow(Path(name, "a.arrow"), padded(documents))
        for file in ("a.bin", "a.arrow"):
            assert documents_of(opened(Path(name, file))) == [each for each in documents if each]


def test_null_rows_that_keep_their_room_are_left_out(tmp_path):
    rows = pa.array([[1, 2], [3, 4], None, [5, 6]], pa.list_(pa.int32(), 2))
    write_arrow(tmp_path / "a.arrow", pa.table({"input_ids": rows.take([0] * 256 + [1, 2, 3])}))
    shards = opened(tmp_path / "a.arrow")
    assert documents_of(shards)[-3:] == [[1, 2], [3, 4], [5, 6]]
    assert shards.manifest.skipped_rows == 1


def test_a_setting_chooses_between_text_and_ids(tmp_path):
    write_arrow(tmp_path / "a.arrow", pa.table({"text": ["hi"], "input_ids": [[1, 2]]}))
    assert all_tokens(opened(tmp_path / "a.arrow", text_column="text")) == [*b"hi", 256]
    assert all_tokens(opened(tmp_path / "a.arrow", text_column="input_ids")) == [1, 2]


def cut_short(write):
    return lambda path: (write(path), path.write_bytes(path.read_bytes()[:-2]))


def json_row(**row):
    return lambda path: path.write_text(json.dumps(row))


@pytest.mark.parametrize(
    ("name", "write", "options", "cause"),
    [
        ("a.bin", IDS.astype("<u4").tofile, {}, "token_bits to 32"),
        ("a.bin", (IDS * 2).astype("<u4").tofile, {"token_bits": 16}, "token_bits to 32"),
        ("a.bin", IDS.astype("<i8").tofile, {"token_bits": 32}, "token_bits to 64"),
        ("a.bin", IDS.astype("<u2").tofile, {"vocabulary": 128256}, "outside the vocabulary.*token_bits"),
        ("a.bin", IDS.astype("<u2").tofile, {"vocabulary": END}, "token 50256, outside"),
        ("a.bin", IDS.astype("<u2").tofile, {"vocabulary": 0}, "data.tokenizer"),
        ("a.bin", IDS.astype("<u2").tofile, {"mask_documents": True}, "data.document_end_id"),
        ("a.bin", write_llmc, {}, "llm.c's header"),
        ("a.bin", IDS.astype("<u2").tofile, {"format": "llm.c"}, "does not start with the header"),
        ("a.bin", cut_short(write_llmc), {"format": "llm.c"}, "promises"),
        ("a.bin", cut_short(write_megatron), {}, "promises"),
        ("a.idx", cut_short(write_megatron), {}, "cut short"),
        ("a.bin", lambda path: path.write_bytes(b"abc"), {}, "no whole number"),
        ("a.bin", np.append(IDS, [0] * 9000).astype("<u2").tofile, {}, "zeros"),
        ("a.bin", np.zeros(100, "<u2").tofile, {}, "zeros"),
        ("a.bin.gz", Path.touch, {}, "compressed"),
        ("a.npy", IDS.tofile, {}, "lacks NumPy's header"),
        ("a.npy", lambda path: np.save(path, IDS), {"format": "bin"}, "NumPy's header"),
        ("a.npy", cut_short(lambda path: np.save(path, IDS)), {}, "Cannot read"),
        ("a.npy", lambda path: np.save(path, IDS / 1), {}, "float64"),
        ("a.npy", lambda path: np.save(path, np.array(DOCUMENTS, object)), {}, "Cannot read"),
        ("a.npy", lambda path: np.save(path, IDS.reshape(2, -1).T), {}, "by column"),
        ("a.npy", lambda path: np.save(path, [1, -100]), {}, "token -100"),
        ("a.jsonl", json_row(input_ids=[1, 2**32 + 1]), {}, "outside the vocabulary"),
        ("a.jsonl", json_row(input_ids=[1.5]), {}, "whole numbers"),
        ("a.jsonl", json_row(input_ids=[1, 2], labels=[-100, 2]), {}, "'labels' differs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(tmp_path, name, write, options, cause):
    write(tmp_path / name)
    with pytest.raises(DataError, match=cause) as error:
        opened(tmp_path / name, **options)
    assert name in str(error.value)


@pytest.mark.parametrize("letters", [4, 65])
def test_a_small_alphabet_is_not_taken_for_wide_ids(tmp_path, letters):
    (ids := (IDS % letters).astype("<u2")).tofile(tmp_path / "a.bin")
    assert all_tokens(opened(tmp_path / "a.bin", letters)) == ids.tolist()


def test_bytes_are_never_mixed_with_the_ids_of_an_unnamed_tokenizer(tmp_path):
    IDS.astype("<u2").tofile(tmp_path / "a.bin")
    (tmp_path / "held.txt").write_text("text")
    with pytest.raises(DataError, match=r"held\.txt' is read as bytes"):
        opened(tmp_path / "a.bin", validation_path=str(tmp_path / "held.txt"))


def test_a_run_trains_on_foreign_ids_and_exports_no_wrong_tokenizer(tmp_path):
    (IDS % 300).astype("<u2").tofile(tmp_path / "a.bin")
    options = {"data__path": tmp_path / "a.bin", "model__vocab_size": 300, "data__token_bits": 16}
    assert main(["train", *tiny_arguments(tmp_path / "run", training__steps=1, **options)]) == 0
    assert losses(tmp_path / "run") == pytest.approx([np.log(300)], rel=0.05)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert not list(tmp_path.glob("out/tokenizer*"))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"Plain text.\n" * 100, "holds text"), (b"LITPKDS" + bytes(range(93)), "lit-gpt")],
)
def test_other_things_called_bin_are_refused(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(DataError, match=message):
        prepare(DataConfig(path=str(tmp_path / "a.bin"), cache_dir=str(tmp_path / "cache")), 50304)


def test_masking_needs_an_end_id_that_occurs(tmp_path, prepared):
    np.array([5, 6, 9, 7, 9], "<u2").tofile(tmp_path / "a.bin")
    with pytest.raises(DataError, match=r"none ends with id 256\. Set data\.document_end_id"):
        prepared(tmp_path / "a.bin", mask_documents=True)
    assert (
        prepared(tmp_path / "a.bin", mask_documents=True, document_end_id=9).training[0].manifest.documents
        == 2
    )


def test_ids_in_a_csv_file_are_never_read_as_text(tmp_path, prepared):
    for column in ("input_ids", "tokens"):
        (tmp_path / f"{column}.csv").write_text(f'{column}\n"[5, 6, 7, 8]"\n""\n[9]\n')
    assert all_tokens(prepared(tmp_path / "input_ids.csv").training[0]) == [5, 6, 7, 8, 9]
    with pytest.raises(DataError, match="Rename it to input_ids"):
        prepared(tmp_path / "tokens.csv", text_column="tokens")
