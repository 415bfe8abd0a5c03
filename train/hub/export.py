"""Turns a run into a folder that transformers opens."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoint.storage import Checkpoint, list_checkpoints
from ..errors import UserError
from ..model import family_of
from ..run.directory import RunDirectory
from ..shards import local_shard
from .pretrained import INDEX_FILE, WEIGHTS_FILE
from .resolve import architecture_of


def export(
    run_dir: Path, out_dir: Path, step: int | None = None, dtype: str | None = None, file_bytes: int = 4 << 30
) -> int:
    """Holds about one output file in memory at a time. Returns the step exported."""
    run = RunDirectory(run_dir)
    available = list_checkpoints(run.checkpoints)
    if not available:
        raise UserError(f"{run_dir} has no checkpoint")
    step = max(available) if step is None else step
    if step not in available:
        raise UserError(f"{run_dir} has no checkpoint of step {step}. It has steps {list(available)}.")
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise UserError(f"{out_dir} exists and is not an empty folder. Choose another.")
    for path in (run.model_description, *run.model_description.rglob("*")):
        if path.is_symlink():
            raise UserError(f"{path} is a link. Export copies only the run's own files.")
    checkpoint = Checkpoint(available[step])
    out_dir = out_dir.resolve()
    out_dir.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out_dir.parent, prefix=f".{out_dir.name}-") as scratch:
        folder = Path(scratch, "model")
        shutil.copytree(run.model_description, folder)
        dtype = dtype or checkpoint.tensors["model.embedding.weight"].dtype
        _write_weights(folder, _weights(checkpoint, getattr(torch, dtype)), file_bytes)
        description = json.loads((folder / "config.json").read_text()) | {"torch_dtype": dtype}
        (folder / "config.json").write_text(json.dumps(description, indent=2))
        os.replace(folder, out_dir)
    return step


def _weights(checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    shape = architecture_of(checkpoint.run)
    for key, stored in checkpoint.tensors.items():
        if key.startswith("model."):
            values = torch.empty(stored.shape, dtype=dtype)
            checkpoint.load_into({key: local_shard(values)})
            for name, rows in (
                family_of(shape).source_rows(key.removeprefix("model."), len(values), shape).items()
            ):
                yield name, values[rows]


def _write_weights(folder: Path, weights: Iterator[tuple[str, Tensor]], file_bytes: int) -> None:
    written: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / str(len(written)), metadata={"format": "pt"})
        written.append(list(pending))
        pending.clear()

    for name, values in weights:
        if pending and sum(held.nbytes for held in pending.values()) + values.nbytes > file_bytes:
            flush()
        pending[name] = values
        total_bytes += values.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(written):
        file = (
            WEIGHTS_FILE if len(written) == 1 else f"model-{number + 1:05}-of-{len(written):05}.safetensors"
        )
        (folder / str(number)).rename(folder / file)
        shutil.copymode(folder / "config.json", folder / file)  # safetensors leaves it unreadable to others.
        weight_map |= dict.fromkeys(names, file)
    if len(written) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
