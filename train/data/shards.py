"""The token format on disk: a manifest, and one stream of little-endian ids cut into equal files."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveInt

from ..files import sync
from .errors import DataError
from .tokenizer import Tokenizer

MANIFEST = "fp8dist-tokens.json"
FORMAT_VERSION = 1
TOKENS_PER_SHARD = 1 << 30


class Manifest(BaseModel):
    """Every later release must open this. A new field needs a default; a new meaning, a new version."""

    format_version: int
    dtype: Literal["<u2", "<u4"]
    tokens: PositiveInt
    tokens_per_shard: PositiveInt
    sha256: str
    source: str
    tokenizer: str
    vocabulary_digest: str
    largest_token: int
    largest_token_origin: str


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"{index:05d}.bin"


def write_shards(
    folder: Path, runs: Iterable[tuple[str, np.ndarray]], source: str, tokenizer: Tokenizer
) -> None:
    """Fills an empty folder from runs of ids, each with the name of the file that it came from."""
    dtype: Literal["<u2", "<u4"] = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    checksum, written, largest, largest_origin = hashlib.sha256(), 0, -1, ""
    for origin, ids in runs:
        if (top := int(ids.max(initial=0))) > largest:
            largest, largest_origin = top, origin
        if top >= tokenizer.vocab_size:
            raise DataError(f"{origin}: {tokenizer.name!r} gave token {top}, beyond its own vocabulary.")
        ids = ids.astype(dtype, copy=False)
        checksum.update(ids.data)
        while len(ids):
            index, offset = divmod(written, TOKENS_PER_SHARD)
            part, ids = np.split(ids, [TOKENS_PER_SHARD - offset])
            with _shard_path(folder, index).open("ab") as shard:
                shard.write(part.data)
            written += len(part)
    if not written:
        raise DataError(f"The corpus is empty: there is no text in {source}.")
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        dtype=dtype,
        tokens=written,
        tokens_per_shard=TOKENS_PER_SHARD,
        sha256=checksum.hexdigest(),
        source=source,
        tokenizer=tokenizer.name,
        vocabulary_digest=tokenizer.vocabulary_digest,
        largest_token=largest,
        largest_token_origin=largest_origin,
    )
    (folder / MANIFEST).write_text(json.dumps(manifest.model_dump(), indent=2))
    for path in (*folder.iterdir(), folder):
        sync(path)


class TokenShards:
    """A prepared folder, read as one long array."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise DataError(
                    f"{str(folder)!r} has shard format {fields['format_version']}, and this release reads "
                    f"up to {FORMAT_VERSION}. Upgrade fp8dist, or prepare the data again."
                )
            self.manifest = manifest = Manifest.model_validate(fields)
            width = np.dtype(manifest.dtype).itemsize
            for index, start in enumerate(range(0, manifest.tokens, manifest.tokens_per_shard)):
                path = _shard_path(folder, index)
                expected = width * min(manifest.tokens_per_shard, manifest.tokens - start)
                if (actual := path.stat().st_size) != expected:
                    raise self.damaged(f"{path.name} has {actual} bytes, not {expected}")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self.damaged(f"{type(error).__name__}: {error}") from error
        # Each map holds a file descriptor.
        self._map = lru_cache(maxsize=128)(
            lambda index: np.memmap(_shard_path(folder, index), manifest.dtype, mode="r").view(np.ndarray)
        )

    def damaged(self, cause: str) -> DataError:
        return DataError(
            f"The shards in {str(self.folder)!r} are damaged ({cause}). Delete the folder and prepare again."
        )

    def read_into(self, out: np.ndarray, start: int) -> None:
        while len(out):
            index, offset = divmod(start, self.manifest.tokens_per_shard)
            part = self._map(index)[offset : offset + len(out)]
            if not len(part):
                raise self.damaged(f"token {start} is missing")
            out[: len(part)] = part
            out, start = out[len(part) :], start + len(part)
