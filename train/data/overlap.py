"""Refuses validation data that the run would also train on."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .cache import cached
from .errors import DataError
from .index import DOCUMENT, DOCUMENTS
from .listing import file_identity
from .shards import TokenShards
from .sources import Files, HubDataset, Source

TOLERATED_SHARE = 0.05
"""Of validation tokens. Honest splits have headings and boilerplate in common."""
_SAMPLED_DOCUMENTS = 1 << 16
_CHUNK = 1 << 18


def refuse_shared_files(training: Sequence[Source], validation: Source) -> None:
    """What can be seen before anything is tokenised."""
    if isinstance(validation, Files):
        held_out = {file_identity(file.path) for file in validation.files}
        for file in (file for source in training if isinstance(source, Files) for file in source.files):
            if file_identity(file.path) in held_out:
                raise _refusal(f"{file.origin} is in both", "Leave it out of training with data.exclude")
    elif isinstance(validation, HubDataset) and any(
        isinstance(source, HubDataset) and source.settings == validation.settings for source in training
    ):
        raise _refusal(f"{validation.name} is in both", "Choose another data.validation_split")


def shared_share(training: Sequence[TokenShards], validation: TokenShards, cache: Path) -> float:
    """The share of validation tokens that lie in documents which training has too."""

    def measure(folder: Path) -> None:
        # A sample bounds the memory. Stepping through tokens weighs each document by its length.
        tokens = validation.manifest.tokens
        marks = np.linspace(0, tokens - 1, min(tokens, _SAMPLED_DOCUMENTS)).astype(np.uint64)
        sampled, done = [], 0
        for rows in _documents(validation):
            upto = int(np.searchsorted(marks, rows["end"][-1]))
            sampled.append(rows["key"][np.searchsorted(rows["end"], marks[done:upto], "right")])
            done = upto
        keys, weights = np.unique(np.concatenate(sampled), return_counts=True)
        found = np.zeros(len(keys), bool)
        for rows in (rows for shards in training for rows in _documents(shards)):
            places = np.searchsorted(keys, rows["key"]) % len(keys)
            found[places[keys[places] == rows["key"]]] = True
        (folder / "share.json").write_text(json.dumps(int(weights[found].sum()) / len(marks)))

    if any(shards.manifest.sha256 == validation.manifest.sha256 for shards in training):
        return 1.0
    key = ["overlap", [(each.manifest.sha256, len(each.documents)) for each in (*training, validation)]]
    return json.loads((cached(cache, key, measure) / "share.json").read_bytes())


def refuse_shared_documents(share: float, validation: TokenShards) -> None:
    if share > TOLERATED_SHARE:
        raise _refusal(
            f"{share:.0%} of the tokens in {validation.manifest.source} are in documents that training has",
            "Hold other documents out",
        )


def _documents(shards: TokenShards) -> Iterator[np.ndarray]:
    """Read and not mapped, so that they do not stay in memory."""
    for start in range(0, len(shards.documents), _CHUNK):
        yield np.fromfile(shards.folder / DOCUMENTS, DOCUMENT, _CHUNK, offset=start * DOCUMENT.itemsize)


def _refusal(finding: str, remedy: str) -> DataError:
    return DataError(
        f"Training and validation data overlap, so the validation loss would be too low: {finding}. "
        f"{remedy}, or pass --data.allow_overlap true."
    )
