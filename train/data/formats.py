"""The kinds of file, and which one a name stands for. A file's content never decides."""

from pathlib import Path
from typing import Literal, NamedTuple, get_args

Format = Literal[
    "text",
    "jsonl",
    "csv",
    "semicolon-csv",
    "tsv",
    "raw-tsv",
    "parquet",
    "arrow",
    "bin",
    "llm.c",
    "megatron",
    "npy",
]
FORMATS: tuple[Format, ...] = get_args(Format)
FLAT_FORMATS = {"bin", "llm.c", "npy"}
TOKEN_FORMATS = {*FLAT_FORMATS, "megatron"}
COMPRESSIONS = {".gz", ".bz2", ".xz", ".zst", ".zstd"}
ARCHIVES = {".tar", ".tgz", ".zip"}

_TABLES: tuple[Format, ...] = ("csv", "semicolon-csv", "tsv", "raw-tsv")
# What a suffix means, then what else tools write under it.
_BY_SUFFIX: dict[str, tuple[Format, ...]] = {
    ".txt": ("text", "jsonl", *_TABLES),
    ".jsonl": ("jsonl",),
    ".ndjson": ("jsonl",),
    ".json": ("jsonl",),
    ".csv": ("csv", *_TABLES),
    ".tsv": ("tsv", *_TABLES),
    ".parquet": ("parquet",),
    ".pq": ("parquet",),
    ".arrow": ("arrow",),
    ".feather": ("arrow",),
    ".bin": ("bin", *FORMATS),
    ".npy": ("npy", "bin"),
}


class DataFile(NamedTuple):
    path: Path
    format: Format

    @property
    def origin(self) -> str:
        return repr(str(self.path))

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() in COMPRESSIONS


def format_suffix(path: Path) -> str:
    """The suffix that names the format: ".jsonl" for "a.jsonl.gz"."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix


def format_of(path: Path, setting: Format | None = None) -> Format | None:
    """The setting decides wherever the suffix leaves room for it, so one glob may hold several kinds."""
    suffix = format_suffix(path)
    if suffix in ARCHIVES:
        return None
    if suffix == ".bin" and path.with_suffix(".idx").exists():
        return "megatron"
    if suffix not in _BY_SUFFIX or setting in _BY_SUFFIX[suffix]:
        return setting
    return _BY_SUFFIX[suffix][0]
