import numpy as np
import pytest

from fp8dist_train.data import DataConfig, prepare


def all_tokens(shards):
    tokens = np.empty(shards.manifest.tokens, dtype=np.int64)
    shards.read_into(tokens, 0)
    return tokens.tolist()


def packed_bytes(*documents):
    return [token for document in documents for token in (*document.encode(), 256)]


@pytest.fixture
def prepared(tmp_path):
    def run(path=None, **settings):
        return prepare(DataConfig(path=path and str(path), cache_dir=str(tmp_path / ".cache"), **settings))

    return run
