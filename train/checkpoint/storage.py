"""One checkpoint on disk: torch.distributed.checkpoint's files, and a manifest that indexes them.

DCP's own index, `.metadata`, is a pickle. It is written for other tools and never read here. The manifest
says the same in JSON, and adds a checksum for each chunk and one for itself.
"""

import io
import json
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from ..errors import UserError
from ..files import write_atomically
from ..run.continuation import Progress
from ..run.job import Team
from ..run.record import RunRecord
from ..shards import LocalShard

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
GOOD = "good"
"""An empty file in each checkpoint whose weights were seen to be sound."""


class DamagedCheckpoint(UserError):
    pass


class Chunk(pydantic.BaseModel):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str = pydantic.Field(pattern=r"^\w+\.distcp$")
    start: pydantic.NonNegativeInt
    length: pydantic.NonNegativeInt
    crc32: int


class StoredTensor(pydantic.BaseModel):
    shape: tuple[int, ...]
    dtype: str
    chunks: list[Chunk]


class Header(pydantic.BaseModel):
    step: int
    run: RunRecord
    progress: Progress = Progress()


class Contents(Header):
    tensors: dict[str, StoredTensor]


def checkpoint_name(step: int) -> str:
    return f"step-{step:08}"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """The finished ones, oldest first."""
    matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def is_good(folder: Path) -> bool:
    return (folder / GOOD).exists()


def _values_checksum(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().view(-1).view(torch.uint8).numpy().data)


def _json_checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


class _ShardPlanner(dcp.DefaultSavePlanner):
    """Places each chunk by its `LocalShard`."""

    def __init__(self, shards: Mapping[str, LocalShard]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.shards = shards

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, shard in self.shards.items():
            chunk = dcp.ChunkStorageMetadata(torch.Size(shard.offsets), shard.values.shape)
            data = TensorWriteData(chunk, TensorProperties(shard.values.dtype), shard.full_shape)
            items.append(
                dcp.WriteItem(MetadataIndex(name, shard.offsets), WriteItemType.SHARD, tensor_data=data)
            )
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self.shards[write_item.index.fqn].values


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save hides the system's error behind an "unexpected pos".
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError):
                cause = cause.__context__
            raise cause or error from None

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        super().finish(metadata, results)
        # torch 2.11 notes where each chunk went in a copy, and returns the original.
        metadata.storage_data = {
            result.index: result.storage_data for of_rank in results for result in of_rank
        }


def write_checkpoint(folder: Path, shards: Mapping[str, LocalShard], header: Header, team: Team) -> None:
    """Collective. `shards` are on the CPU, and no two ranks pass the same one."""
    # Without copy-ahead the writer leaves CUDA alone, and this is not the thread that chose the device.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    try:
        metadata = dcp.save(
            {}, storage_writer=writer, planner=_ShardPlanner(shards), process_group=team.group
        )
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        free = shutil.disk_usage(next(parent for parent in folder.parents if parent.exists())).free / 2**30
        raise UserError(f"Rank {rank} could not write to {folder} ({free:.1f} GiB free): {cause}") from None
    checksums = team.gather(
        {name: (shard.offsets, _values_checksum(shard.values)) for name, shard in shards.items()}
    )
    team.first(lambda: _write_manifest(folder, metadata, checksums, header))


def _write_manifest(folder: Path, metadata: Any, checksums: list[dict], header: Header) -> None:
    crc_of = {(name, offsets): crc for of_rank in checksums for name, (offsets, crc) in of_rank.items()}
    tensors, file_sizes = {}, {path.name: path.stat().st_size for path in folder.iterdir()}
    for name, entry in metadata.state_dict_metadata.items():
        chunks = []
        for part in entry.chunks:
            place = metadata.storage_data[MetadataIndex(name, part.offsets)]
            if file_sizes.get(place.relative_path, 0) < place.offset + place.length:
                raise UserError(
                    f"{folder / place.relative_path} is missing or short just after it was written"
                )
            chunks.append(
                Chunk(
                    offsets=part.offsets,
                    sizes=part.sizes,
                    file=place.relative_path,
                    start=place.offset,
                    length=place.length,
                    crc32=crc_of[name, tuple(part.offsets)],
                )
            )
        dtype = str(entry.properties.dtype).removeprefix("torch.")
        tensors[name] = StoredTensor(shape=entry.size, dtype=dtype, chunks=chunks)
    contents = Contents(**dict(header), tensors=tensors).model_dump(mode="json")
    manifest = {"format_version": FORMAT_VERSION, "crc32": _json_checksum(contents), "contents": contents}
    write_atomically(folder / MANIFEST, json.dumps(manifest).encode())


class Checkpoint:
    """Reads any part of any tensor, whatever layout wrote it. It needs no process group."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{folder} has format version {manifest['format_version']}, and this release "
                    f"reads up to {FORMAT_VERSION}. Upgrade fp8dist."
                )
            if manifest["crc32"] != _json_checksum(manifest["contents"]):
                raise ValueError("wrong checksum")
            contents = Contents.model_validate(manifest["contents"])
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise self._damaged(f"{MANIFEST}: {error}") from None
        self.step, self.run, self.tensors = contents.step, contents.run, contents.tensors
        self.progress = contents.progress

    def progress_of(self, record: RunRecord, is_new_run: bool) -> Progress:
        """That of the run which goes on from here."""
        return self.progress.continued(self.step, self.run, record, is_new_run)

    def _damaged(self, reason: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"The checkpoint {self.folder} is damaged ({reason})")

    def load_into(self, shards: Mapping[str, LocalShard]) -> None:
        for name, shard in shards.items():
            stored = self.tensors.get(name)
            if stored is None or stored.shape != shard.full_shape:
                found = stored.shape if stored else "no such tensor"
                raise UserError(
                    f"Expected {name} of shape {tuple(shard.full_shape)} in {self.folder}: {found}"
                )
            if shard.values.numel():
                self._fill(name, shard, stored.chunks)

    def _fill(self, name: str, shard: LocalShard, chunks: list[Chunk]) -> None:
        filled = 0
        for chunk in chunks:
            overlap = [
                (max(wanted.start, at), min(wanted.stop, at + size))
                for wanted, at, size in zip(shard.slices, chunk.offsets, chunk.sizes, strict=True)
            ]
            if all(start < stop for start, stop in overlap):
                target = _part(shard.values, shard.offsets, overlap)
                target.copy_(_part(self._read(name, chunk), chunk.offsets, overlap))
                filled += target.numel()
        if filled != shard.values.numel():
            raise self._damaged(f"its chunks do not cover {name}")

    def _read(self, name: str, chunk: Chunk) -> Tensor:
        try:
            with (self.folder / chunk.file).open("rb") as file:
                file.seek(chunk.start)
                stored = io.BytesIO(file.read(chunk.length))
        except FileNotFoundError:
            raise self._damaged(f"{chunk.file} is missing") from None
        try:
            values = torch.load(stored, map_location="cpu", weights_only=True)
            intact = values.shape == chunk.sizes and _values_checksum(values) == chunk.crc32
        except MemoryError:
            raise
        except Exception:  # Damaged bytes can fail anywhere in the zip reader or the restricted unpickler.
            intact = False
        if not intact:
            raise self._damaged(f"{name} in {chunk.file} is not what was saved")
        return values


def _part(values: Tensor, origin: tuple[int, ...], bounds: list[tuple[int, int]]) -> Tensor:
    return values[
        tuple(slice(start - at, stop - at) for at, (start, stop) in zip(origin, bounds, strict=True))
    ]
