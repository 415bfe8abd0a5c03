"""Damage, overlap, and what the user is told."""

import json
import shutil

import numpy as np
import pytest

from fp8dist_train.cli import main
from fp8dist_train.config_files import shipped_configs
from fp8dist_train.data import DataError, overlap, shards

from ..runs import tiny_arguments
from .conftest import all_tokens


def write_rows(path, numbers):
    path.write_text("".join(json.dumps({"text": f"Document {number:011}"}) + "\n" for number in numbers))
    return path


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize("offset", [0, 8192])
def test_zeros_in_a_shard_are_refused_at_the_start(prepared, tmp_path, monkeypatch, offset):
    monkeypatch.setattr(shards, "TOKENS_PER_SHARD", 8192)
    path = write_rows(tmp_path / "a.jsonl", range(1000))
    overwrite(prepared(path).training[0].folder / "00001.bin", offset, bytes(2 * 8192 - offset))
    with pytest.raises(DataError, match=r"00001\.bin' is damaged"):
        prepared(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.bin"])
def test_one_changed_token_stops_the_read_that_meets_it(prepared, tmp_path, name):
    write_rows(tmp_path / "a.jsonl", range(1000))
    np.resize(np.arange(257, dtype="<u2"), 21_000).tofile(tmp_path / "a.bin")
    source = prepared(tmp_path / name).training[0]
    overwrite(source.files[0], 2 * 20_999, bytes(2))
    source.read_into(np.empty(20_000, np.int64), 0)
    with pytest.raises(DataError, match="is damaged"):
        source.read_into(np.empty(3, np.int64), 20_997)
    source.files[0].write_bytes(b"")
    with pytest.raises(DataError, match="is damaged"):
        source.read_into(np.empty(3, np.int64), 0)


def test_a_damaged_table_of_documents_is_noticed(prepared, tmp_path):
    source = prepared(write_rows(tmp_path / "a.jsonl", range(100))).training[0]
    assert source.document_starts(21, 64).tolist() == [42, 63]
    overwrite(source.folder / "documents.table", 16, bytes(64))
    with pytest.raises(DataError, match="damaged"):
        source.document_starts(21, 64)


def test_a_file_in_both_splits_is_refused_before_tokenising(prepared, tmp_path):
    (tmp_path / "corpus").mkdir()
    write_rows(tmp_path / "corpus/a.jsonl", range(9))
    (tmp_path / "link.jsonl").symlink_to(write_rows(tmp_path / "corpus/val.jsonl", [9]))
    with pytest.raises(DataError, match=r"overlap.*val\.jsonl' is in both"):
        prepared(tmp_path / "corpus", validation_path=str(tmp_path / "link.jsonl"))
    assert not (tmp_path / ".cache").exists()
    corpus = prepared(tmp_path / "corpus", validation_path=str(tmp_path / "corpus/val*"), exclude=["val*"])
    assert (corpus.training[0].manifest.documents, corpus.validation.manifest.documents) == (9, 1)


def test_one_split_of_a_dataset_cannot_be_both(prepared):
    with pytest.raises(DataError, match="overlap"):
        prepared(dataset="never/opened", validation_split="train")


def test_copied_documents_are_refused_in_any_form(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "_CHUNK", 7)
    training = write_rows(tmp_path / "a.jsonl", range(200))
    leaky = prepared(write_rows(tmp_path / "leaky.jsonl", range(175, 275))).training[0]
    np.save(tmp_path / "leaky.npy", all_tokens(leaky))
    copy = shutil.copy(training, tmp_path / "copy.jsonl")
    for held_out, share in [(copy, "100%"), (leaky.folder, "25%"), (tmp_path / "leaky.npy", "25%")]:
        with pytest.raises(DataError, match=f"overlap.* {share} of the tokens"):
            prepared(training, validation_path=str(held_out))
    corpus = prepared(training, validation_path=str(write_rows(tmp_path / "fair.jsonl", range(198, 298))))
    assert "2.00% of it is training data too" in corpus.describe([1])


@pytest.mark.parametrize("name", sorted(set(shipped_configs()) - {"debug"}))
def test_only_debug_falls_back_on_the_standard_library(name, tmp_path, capsys):
    assert main(["prepare", name, "--data.cache_dir", str(tmp_path)]) == 2
    assert "--data.standard_library true" in capsys.readouterr().err


def test_prepare_and_every_start_say_what_the_data_holds(tmp_path, capsys):
    (tmp_path / "corpus").mkdir()
    write_rows(tmp_path / "corpus/a.jsonl", range(13))
    (tmp_path / "corpus/b.jsonl").write_text('{"text": null}\n{"text": ""}\n')
    # 273 tokens make 17 samples of 16, and 2 steps take 16.
    line = "2 files, 13 documents, 2 skipped rows, 273 tokens; the run makes 0.941 epochs"
    arguments = tiny_arguments(tmp_path / "run", data__path=tmp_path / "corpus", training__steps=2)
    assert main(["prepare", *arguments]) == 0
    assert line in capsys.readouterr().out
    assert main(["train", *arguments]) == main(["train", *arguments]) == 0
    assert (tmp_path / "run/train.log").read_text().count(line) == 2
