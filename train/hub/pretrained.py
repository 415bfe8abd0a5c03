"""Reading a Hugging Face model: its config, and the part of its weights that a rank holds."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic
import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..architecture import Architecture
from ..errors import UserError
from ..model import LanguageModel, Unsupported, family_importing
from ..shards import LocalShard, local_shard

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"

_JSON_OBJECT = pydantic.TypeAdapter(dict[str, Any])


def _folder(source: str, *files: str) -> Path:
    if (local := Path(source).expanduser()).is_dir():
        return local
    try:
        return Path(snapshot_download(source, allow_patterns=list(files)))
    except Exception as error:  # The hub's client raises many kinds, from several HTTP libraries.
        raise UserError(
            f"model.init_from: {source} is not a folder, and the Hugging Face hub did not give it: {error}"
        ) from None


def local_folder(source: str) -> Path | None:
    """Where the model is on this machine, if it is. The network is not asked."""
    if (local := Path(source).expanduser()).is_dir():
        return local
    with suppress(ValueError):  # No name on the hub.
        if isinstance(cached := try_to_load_from_cache(source, "config.json"), str):
            return Path(cached).parent
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return _JSON_OBJECT.validate_python(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise UserError(f"model.init_from: cannot read {path}: {error}") from None


def read_config(source: str) -> dict[str, Any]:
    return _read_json(_folder(source, "config.json") / "config.json")


def read_generation_config(source: str) -> dict[str, Any] | None:
    path = _folder(source, "config.json", GENERATION_FILE) / GENERATION_FILE
    return _read_json(path) if path.exists() else None


def read_architecture(source: str) -> Architecture:
    config = read_config(source)
    try:
        return family_importing(config.get("model_type")).import_config(config)
    except Unsupported as error:
        raise UserError(f"model.init_from: {source} has {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"model.init_from: the config.json of {source} cannot be used: {error!r}") from None


def weight_files(source: str) -> list[Path]:
    """Downloads them if need be. Only safetensors will do: the older .bin files are pickles."""
    folder = _folder(source, WEIGHTS_FILE, INDEX_FILE, "model-*.safetensors")
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).exists():
        raise UserError(f"model.init_from: {source} has neither {WEIGHTS_FILE} nor {INDEX_FILE}")
    return [folder / name for name in sorted(set(_read_json(folder / INDEX_FILE)["weight_map"].values()))]


@contextmanager
def _open_weights(source: str) -> Iterator[dict[str, Any]]:
    """Each tensor by name, read only as far as it is indexed."""
    with ExitStack() as open_files:
        stored: dict[str, Any] = {}
        for path in weight_files(source):
            try:
                file = open_files.enter_context(safe_open(path, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise UserError(f"model.init_from: cannot read {path}: {error}") from None
            stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        yield stored


def weights_digest(source: str) -> str:
    """Tells one model from another by the first row of each matrix, however its files are split."""
    digest = hashlib.sha256()
    with _open_weights(source) as stored:
        for key in sorted(stored):
            if len(stored[key].get_shape()) > 1:
                digest.update(stored[key][:1].float().numpy().tobytes())
    return digest.hexdigest()


@torch.no_grad()
def load_pretrained(model: LanguageModel, source: str) -> None:
    """Each rank reads only the rows and columns that it holds."""
    with _open_weights(source) as stored:
        if model.shape.tie_embeddings:
            _drop_copy_of_embedding(stored, model)
        for name, parameter in model.named_parameters():
            for key, rows in model.source_rows(name, len(parameter), model.shape).items():
                expected = [len(rows), *parameter.shape[1:]]
                found = stored[key].get_shape() if key in stored else "no such tensor"
                if found != expected:
                    raise UserError(
                        f"model.init_from: expected {key} of shape {expected} in {source}: {found}"
                    )
                _copy_rows(stored.pop(key), rows, local_shard(parameter))
    if unused := [key for key in stored if not key.endswith("rotary_emb.inv_freq")]:
        raise UserError(
            f"model.init_from: {source} has weights that its config has no place for: {unused[:3]}"
        )


def _drop_copy_of_embedding(stored: dict[str, Any], model: LanguageModel) -> None:
    """Some tied models store the head all the same. One that is not a copy stays, to be refused."""
    (head_key,), (embedding_key,) = (
        model.source_rows(name, model.shape.vocab_size, model.shape)
        for name in ("head.weight", "embedding.weight")
    )
    head, embedding = stored.get(head_key), stored.get(embedding_key)
    if head is not None and embedding is not None and torch.equal(head[:], embedding[:]):
        del stored[head_key]


def _copy_rows(stored: Any, rows: Tensor, shard: LocalShard) -> None:
    mine, *columns = shard.slices
    start, stop = int((rows < mine.start).sum()), int((rows < mine.stop).sum())
    if start < stop:
        shard.values[rows[start:stop] - mine.start] = stored[(slice(start, stop), *columns)].to(shard.values)
