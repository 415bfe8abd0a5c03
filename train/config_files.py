"""Config files as TOML, with the ones that they extend."""

import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from .errors import UserError


class ConfigFile(NamedTuple):
    path: Path
    tree: dict[str, Any]


def shipped_configs() -> dict[str, Path]:
    """By name. A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_with_bases(source: str | Path) -> list[ConfigFile]:
    """Each file comes before the one that extends it, and `source` last."""
    files = [file := _read(source, folder=Path())]
    while (name := file.tree.pop("extends", None)) is not None:
        if not isinstance(name, str) or not name:
            raise UserError(f"{file.path}: extends takes the name of one config, not {name!r}")
        try:
            file = _read(name, folder=file.path.resolve().parent)
        except UserError as error:
            raise UserError(f"{file.path} extends {name}. {error}") from None
        if any(file.path.samefile(earlier.path) for earlier in files):
            circle = " -> ".join(str(each.path) for each in [*files, file])
            raise UserError(f"Configs extend each other in a circle: {circle}")
        files.append(file)
    return files[::-1]


def _read(source: str | Path, folder: Path) -> ConfigFile:
    shipped, path = shipped_configs(), folder / os.path.expanduser(source)
    if not os.path.isfile(path):
        path = shipped.get(str(source), path)
    try:
        return ConfigFile(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UserError(
            f"Cannot read the config {path}: {error.strerror}. "
            f"Give a TOML file, or the name of a shipped config: {', '.join(shipped)}."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from None


def merged(base: Any, changes: Any) -> Any:
    """Tables merge key by key. Any other value, a list too, is replaced whole."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}
