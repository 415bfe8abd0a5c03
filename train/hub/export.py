"""Turns a run into a folder that transformers opens."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoint.source import description_of
from ..checkpoint.storage import MANIFEST, Checkpoint, is_good, list_checkpoints
from ..errors import RunFailed, UserError
from ..model import family_of
from ..run.directory import DESCRIPTION, RunDirectory
from ..shards import local_shard
from .description import unsaved_generation_config
from .pretrained import GENERATION_FILE, INDEX_FILE, WEIGHTS_FILE
from .resolve import architecture_of


def export(
    run_dir: Path, out_dir: Path, step: int | None = None, dtype: str | None = None, file_bytes: int = 4 << 30
) -> int:
    """Holds about one output file in memory at a time. Returns the step exported."""
    run_dir = run_dir.expanduser()
    checkpoint = _choose(run_dir, step)
    description = description_of(checkpoint.folder, run_dir)
    if description is None:
        raise UserError(f"{checkpoint.folder} has no {DESCRIPTION}/config.json, and nor has its run")
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise UserError(f"{out_dir} exists and is not an empty folder. Choose another.")
    for path in (description, *description.rglob("*")):
        if path.is_symlink():
            raise UserError(f"{path} is a link. Export copies only the run's own files.")
    out_dir = out_dir.resolve()
    out_dir.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out_dir.parent, prefix=f".{out_dir.name}-") as scratch:
        folder = Path(scratch, "model")
        shutil.copytree(description, folder)
        dtype = dtype or checkpoint.tensors["model.embedding.weight"].dtype
        _write_weights(folder, _weights(checkpoint, getattr(torch, dtype)), file_bytes)
        config = json.loads((folder / "config.json").read_text()) | {"torch_dtype": dtype}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        if not (folder / GENERATION_FILE).exists() and (
            generation := unsaved_generation_config(checkpoint.run, config)
        ):
            (folder / GENERATION_FILE).write_text(json.dumps(generation, indent=2))
        os.replace(folder, out_dir)
    return checkpoint.step


def _choose(folder: Path, step: int | None) -> Checkpoint:
    """`folder` is that of a run, or of one checkpoint."""
    if (folder / MANIFEST).is_file():
        available = {Checkpoint(folder).step: folder}
        step = step or max(available)
    elif not (available := list_checkpoints(RunDirectory(folder).checkpoints)):
        raise UserError(f"{folder} has no checkpoint")
    if step is not None and step not in available:
        raise UserError(f"{folder} has no checkpoint of step {step}. It has steps {list(available)}.")
    checkpoint = Checkpoint(available[step or max(available)])
    watch = checkpoint.progress.watch
    if step is None and watch and watch.exploded_at and not is_good(checkpoint.folder):
        good = [number for number, path in available.items() if is_good(path)]
        raise UserError(
            f"The loss of {folder} exploded at step {watch.exploded_at}, "
            "and had not recovered by its latest checkpoint. "
            + (f"Pass --step {good[-1]} for the last good one, or " if good else "Pass ")
            + f"--step {checkpoint.step} to export it all the same."
        )
    return checkpoint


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
        try:
            save_file(pending, folder / str(len(written)), metadata={"format": "pt"})
        except SafetensorError as error:  # It stands for the system's error, such as a full disk.
            raise RunFailed(f"The weights could not be written: {error}") from None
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
