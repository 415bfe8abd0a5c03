import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp8dist_train.data import DataError, cache, load_tokenizer, readers, shards, store

from .conftest import all_tokens, packed_bytes

TEXT = "The quick brown fox,\n\n    indented: é 日本 <|endoftext|> 12345 jumps.\n" * 20


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


def train_tokenizer(folder, vocab_size):
    from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    trainee = ByteLevelBPETokenizer()
    trainee.train_from_iterator([TEXT], vocab_size, special_tokens=["<s>", "<|endoftext|>"])
    backend = Tokenizer.from_str(trainee.to_str())
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(8)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_default_corpus_needs_no_heavy_library(tmp_path):
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['datasets', 'pyarrow', 'transformers', 'tokenizers']))\n"
        "from fp8dist_train.data import DataConfig, prepare\n"
        "corpus = prepare(DataConfig(standard_library=True, cache_dir=sys.argv[1]))\n"
        "assert corpus.tokens > 1e6 and corpus.has_validation"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)


def test_concurrent_callers_tokenise_once(prepared, text_file, monkeypatch):
    calls = []
    monkeypatch.setattr(store, "write_shards", lambda *args: calls.append(shards.write_shards(*args)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepared, [text_file] * 8))
    assert len(calls) == 1
    assert all(all_tokens(result.training[0]) == packed_bytes(TEXT) for result in results)


def test_an_edit_is_noticed_even_with_size_and_mtime_restored(prepared, text_file):
    before, stat = prepared(text_file), text_file.stat()
    text_file.write_text(TEXT.replace("fox", "cat"), encoding="utf-8")
    os.utime(text_file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepared(text_file).fingerprint != before.fingerprint


def test_fingerprint_survives_a_move(prepared, text_file):
    before = prepared(text_file).fingerprint
    assert prepared(text_file.rename(text_file.with_name("b.txt"))).fingerprint == before


def test_a_failed_write_leaves_nothing_and_the_next_try_works(prepared, text_file, tmp_path, monkeypatch):
    def full_disk(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(cache, "sync", full_disk)
        with pytest.raises(DataError, match="No space left"):
            prepared(text_file)
    assert not list(tmp_path.glob(".cache/*/*"))
    assert all_tokens(prepared(text_file).training[0]) == packed_bytes(TEXT)


def test_tokens_span_shards_and_a_cut_shard_is_refused(prepared, text_file, monkeypatch):
    monkeypatch.setattr(shards, "TOKENS_PER_SHARD", 100)
    result = prepared(text_file).training[0]
    assert all_tokens(result) == packed_bytes(TEXT)
    os.truncate(result.folder / "00003.bin", 10)
    with pytest.raises(DataError, match=r"00003\.bin has 10 bytes, not 200"):
        prepared(text_file)


def test_format_1_opens_and_a_later_format_is_refused(prepared, tmp_path):
    """These bytes are what the first release wrote. Never update them."""
    manifest = {
        "format_version": 1,
        "dtype": "<u2",
        "tokens": 3,
        "tokens_per_shard": 2,
        "sha256": "0",
        "source": "'a.txt'",
        "tokenizer": "bytes",
        "vocabulary_digest": "bytes",
        "largest_token": 256,
        "largest_token_origin": "'a.txt'",
    }
    (tmp_path / "00000.bin").write_bytes(b"h\0i\0")
    (tmp_path / "00001.bin").write_bytes(b"\0\1")
    (tmp_path / "fp8dist-tokens.json").write_text(json.dumps(manifest))
    assert all_tokens(prepared(tmp_path).training[0]) == packed_bytes("hi")
    (tmp_path / "fp8dist-tokens.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(DataError, match="format 99"):
        prepared(tmp_path)


def test_hugging_face_tokenizer(prepared, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "PASSAGE_CHARACTERS", 50)
    name = str(tmp_path / "tokenizer")
    for vocab_size in (270, 300):  # the second pass changes the tokenizer under the same name
        reference = train_tokenizer(name, vocab_size)
        result = prepared(text_file, tokenizer=name).training[0]
        expected = [*reference.encode(TEXT, split_special_tokens=True), reference.eos_token_id]
        assert all_tokens(result) == expected
        assert expected[0] == reference.bos_token_id

    moved = shutil.copytree(result.folder, tmp_path / "moved")
    load_tokenizer(name).save(tmp_path / "saved")
    assert all_tokens(prepared(moved, tokenizer=str(tmp_path / "saved")).training[0]) == expected
    with pytest.raises(DataError, match="vocabulary differs"):
        prepared(moved)


def test_a_model_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(DataError, match="tokenizer"):
        load_tokenizer(str(tmp_path))


def test_transformers_opens_the_byte_tokenizer(tmp_path):
    from transformers import AutoTokenizer, LlamaConfig

    LlamaConfig(vocab_size=257).save_pretrained(tmp_path)
    load_tokenizer("bytes").save(tmp_path)
    opened = AutoTokenizer.from_pretrained(tmp_path)
    text = TEXT + "".join(map(chr, range(0x900))) + "🙂 , ."
    assert opened.encode(text) == list(text.encode())
    assert opened.decode(list(text.encode())) == text
    assert (len(opened), opened.eos_token_id) == (257, 256)


@pytest.mark.hub
def test_smollm2_tokenizer(prepared, text_file, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr(readers, "PASSAGE_CHARACTERS", 50)
    name = "HuggingFaceTB/SmolLM2-135M"
    expected = AutoTokenizer.from_pretrained(name).encode(TEXT, split_special_tokens=True)
    assert all_tokens(prepared(text_file, tokenizer=name).training[0]) == [*expected, 0]
