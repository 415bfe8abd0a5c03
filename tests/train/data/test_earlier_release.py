"""Runs and shards of release 0.1.0 go on with the data that they had."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from fp8dist_train.cli import main
from fp8dist_train.data import DataConfig, DataError, prepare
from fp8dist_train.data.sources import find_source

from ..runs import losses
from .conftest import all_tokens, packed_bytes
from .earlier_corpora import PROSE, SETTINGS, write_corpora

FIXTURE = Path(__file__).parent / "fixtures" / "release-0.1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
SHARDS = Path("cache/05a19046c75dfb9a68565940")


@pytest.fixture(autouse=True)
def as_it_was_left(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    write_corpora(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_run_that_read_a_link_twice_resumes_with_the_flag_that_its_refusal_names(capsys, has_cache):
    if not has_cache:
        shutil.rmtree("cache")
    assert main(["train", "run.toml"]) == 2
    flag = re.findall("To resume .*, pass (.*)", capsys.readouterr().err)[-1]
    assert ("repeat_links" in flag) != has_cache
    assert main(["train", "run.toml", *shlex.split(flag)]) == 0
    assert "Resumed from step 2" in Path("run/train.log").read_text()
    assert losses("run") == pytest.approx(EXPECTED["losses"], rel=1e-5)


def test_the_flag_for_a_mixture_gives_its_fingerprint(capsys):
    record = json.loads(Path("run/run.json").read_text())
    wanted = record["data_fingerprint"] = EXPECTED["fingerprints"]["mixture"]
    Path("run/run.json").write_text(json.dumps(record))
    sources = 'sources = [{path = "links", weight = 3}, {path = "links/z.txt"}]'
    Path("run.toml").write_text(Path("run.toml").read_text().replace('path = "links"', sources))
    assert main(["train", "run.toml"]) == 2
    flag = re.search("To resume on them, pass (.*)", capsys.readouterr().err)[1]
    assert main(["prepare", "run.toml", *shlex.split(flag)]) == 0
    assert wanted in capsys.readouterr().out


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("no suffix", "format", "text"),
        ("UTF-16", "allow_nul", True),
        ("glob of two kinds", "format", "text"),
        ("folder with other files", "exclude", ["*.md", "*.tar.gz"]),
        ("folder with tokens", "exclude", ["*.bin", "*.idx"]),
        ("folder with a table", "exclude", ["*.csv"]),
        ("held out, of unknown kind", "validation_format", "text"),
        ("overlap", "allow_overlap", True),
    ],
)
def test_the_setting_that_a_refusal_names_gives_the_old_tokens(case, setting, value):
    with pytest.raises(DataError, match=f"data.{setting}") as refusal:
        prepare(DataConfig(cache_dir="cache", **SETTINGS[case]))
    assert (
        "--data.exclude" not in str(refusal.value)
        or setting == "format"
        or json.dumps(value) in str(refusal.value)
    )
    corpus = prepare(DataConfig(cache_dir="cache", **SETTINGS[case], **{setting: value}))
    assert corpus.fingerprint == EXPECTED["fingerprints"][case]


@pytest.mark.parametrize(
    ("case", "settings"),
    [*((case, SETTINGS[case]) for case in ("links", "mixture")), ("links", {"path": "links/**/*.txt"})],
)
def test_repeated_links_give_the_old_tokens(case, settings):
    Path("links/circle").symlink_to(".")
    corpus = prepare(DataConfig(cache_dir="new", repeat_links=True, **settings))
    assert corpus.fingerprint == EXPECTED["fingerprints"][case]


def test_old_shards_gain_documents_and_checksums_and_stay_untouched():
    before = {path: path.read_bytes() for path in SHARDS.iterdir()}
    shards = prepare(DataConfig(path=str(SHARDS), cache_dir="new")).training[0]
    assert all_tokens(shards) == packed_bytes(PROSE, PROSE, PROSE[::-1])
    assert shards.document_starts(0, shards.manifest.tokens).tolist() == [len(PROSE) + 1, 2 * len(PROSE) + 2]
    assert {path: path.read_bytes() for path in SHARDS.iterdir()} == before

    (SHARDS / "00000.bin").write_bytes(bytes(2 * shards.manifest.tokens))
    for cache in ("new", "never used"):
        with pytest.raises(DataError, match="damaged"):
            prepare(DataConfig(path=str(SHARDS), cache_dir=cache))


def test_the_keys_of_the_cache_are_those_of_the_old_release():
    """Or an upgrade would download and tokenise every corpus again."""
    path = Path("part-00000")
    stat = path.stat()
    source = find_source(DataConfig(path=path.name, format="text").training_sources()[0])
    stamps = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    assert source.identity() == ["text", [(path.name, str(path.resolve()), *stamps)]]
    pinned = {"dataset": "a/b", "dataset_revision": "0" * 40}
    rest = {"path": None, "dataset_config": None, "dataset_split": "train", "text_column": "text"}
    assert find_source(DataConfig(**pinned).training_sources()[0]).identity() == pinned | rest
