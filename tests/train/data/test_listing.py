"""Which files a path stands for, and what kind each is."""

import json

import pytest

from fp8dist_train.data import DataError

from .conftest import all_tokens, packed_bytes


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


@pytest.mark.parametrize("path", ["part-00000", "part-*", ""])
def test_a_file_of_unknown_kind_needs_its_format(prepared, root, path):
    write(root, "README.md", "_SUCCESS")
    (root / "part-00000").write_text(json.dumps({"text": "one"}))
    with pytest.raises(DataError, match=r"part-00000' is of unknown kind.*data\.format"):
        prepared(root / path)
    assert all_tokens(prepared(root / path, format="text").training[0]) == packed_bytes('{"text": "one"}')
    assert all_tokens(prepared(root / path, format="jsonl").training[0]) == packed_bytes("one")


def test_a_folder_never_trains_on_its_few_known_files_alone(prepared, root):
    write(root, "notes.txt", "part-00000", "old/a.txt")
    with pytest.raises(DataError, match=r"""--data.exclude '\["part-00000"\]'"""):
        prepared(root)
    assert all_tokens(prepared(root, exclude=["part-*", "old"]).training[0]) == packed_bytes("notes.txt")


def test_a_format_that_no_file_takes_is_refused(prepared, root):
    write(root, "a.jsonl")
    with pytest.raises(DataError, match="is jsonl by its name"):
        prepared(root, format="csv")


@pytest.mark.parametrize("path", ["", "*", "**", "**/*.txt", "*/*.txt"])
def test_each_real_file_counts_once_and_keeps_its_place(prepared, root, path):
    write(root, "v1/a.txt", "v2/b.txt")
    (root / "latest").symlink_to("v2")
    (root / "v1/0.txt").symlink_to("../v2/b.txt")
    (root / "v2/hard.txt").hardlink_to(root / "v1/a.txt")
    for circle in ("v1/up", "v2/up", "v2/again"):
        (root / circle).symlink_to("..")
    assert all_tokens(prepared(root / path).training[0]) == packed_bytes("v1/a.txt", "v2/b.txt")


def test_a_link_out_of_the_folder_is_followed_and_a_broken_one_reported(prepared, root, tmp_path):
    write(root, "a.txt")
    write(tmp_path, "elsewhere/b.txt")
    (root / "more").symlink_to(tmp_path / "elsewhere")
    assert all_tokens(prepared(root).training[0]) == packed_bytes("a.txt", "elsewhere/b.txt")
    (root / "gone.txt").symlink_to("nothing")
    with pytest.raises(DataError, match=r"Cannot read .*gone\.txt"):
        prepared(root)


@pytest.mark.parametrize("path", ["set[1]", "set[1]/a[1].txt", "set[1]/*.txt", "set[1]/**"])
def test_what_exists_is_not_a_glob(prepared, root, path):
    write(root, "set[1]/a[1].txt", "set1/a1.txt")
    assert all_tokens(prepared(root / path).training[0]) == packed_bytes("set[1]/a[1].txt")


def test_a_wrong_file_is_found_before_any_is_tokenised(prepared, root, monkeypatch):
    write(root, "a.txt", "z.jsonl")
    monkeypatch.setattr("fp8dist_train.data.store.encode", None)
    with pytest.raises(DataError, match=r"z\.jsonl', line 1"):
        prepared(root)
