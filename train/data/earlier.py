"""Finds the tokens that a run had, when its files now give others."""

import itertools
import json
import shlex
from contextlib import suppress
from pathlib import Path

from .cache import cache_of
from .config import DataConfig, SourceConfig
from .corpus import fingerprint
from .errors import DataError
from .index import MANIFEST
from .shards import read_manifest
from .sources import Files, HubDataset, find_source


def ways_to_earlier_tokens(config: DataConfig, wanted: str) -> list[str]:
    """Sentences that each name one setting, for a run whose fingerprint was `wanted`."""
    ways = []
    if any(map(_has_repeated_links, config.training_sources())):
        ways.append(
            "Several links lead to one file, which release 0.1.0 read once for each. "
            "To resume a run of that release, pass --data.repeat_links true"
        )
    if flag := _flag_for_cached_tokens(config, wanted):
        ways.append(f"The tokens that it had are still in the cache. To resume on them, pass {flag}")
    return ways


def _has_repeated_links(config: SourceConfig) -> bool:
    with suppress(DataError):
        once, each = (find_source(config.model_copy(update={"repeat_links": on})) for on in (False, True))
        if isinstance(once, Files) and isinstance(each, Files):
            return not config.repeat_links and once.files != each.files
    return False


def _flag_for_cached_tokens(config: DataConfig, wanted: str) -> str | None:
    """The flag for the cached tokens that `config` gave when its fingerprint was `wanted`."""
    sources = config.training_sources()
    if not (config.sources or config.path) or config.validation_split or config.dataset_split != "train":
        return None
    found: dict[str, dict[str, Path]] = {}
    for path in cache_of(config).glob(f"*/{MANIFEST}"):
        with suppress(DataError):
            if (manifest := read_manifest(path.parent)).tokens_per_shard:
                found.setdefault(manifest.source, {})[manifest.sha256] = path.parent.absolute()
    choices = []
    for source in sources:
        folder = Path(source.path or "").expanduser()
        if source.path and (folder / MANIFEST).exists():
            choices.append({read_manifest(folder).sha256: folder})
        else:
            choices.append(found.get(repr(source.path) if source.path else HubDataset(source).name, {}))
    weights = [source.weight for source in sources]
    for hashes in itertools.islice(itertools.product(*choices), 100_000):
        if fingerprint(hashes, weights) == wanted:
            folders = [str(choice[each]) for choice, each in zip(choices, hashes, strict=True)]
            if config.path:
                return f"--data.path {shlex.quote(folders[0])}"
            tables = (
                f"{{path = {json.dumps(folder, ensure_ascii=False)}, weight = {weight}}}"
                for folder, weight in zip(folders, weights, strict=True)
            )
            return "--data.sources " + shlex.quote(f"[{', '.join(tables)}]")
    return None
