"""All of an export but the weights. It is written when a run starts, so that export needs no other source."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoint.source import Source
from ..config import Config
from ..data import Tokenizer
from ..errors import UserError
from ..model import family_of
from ..run.record import RunRecord
from .pretrained import GENERATION_FILE, local_folder, read_architecture, read_config, read_generation_config
from .resolve import architecture_of, same_place

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKEN_LISTS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")


class Description:
    def __init__(self, config: Config, tokenizer: Tokenizer | None, source: Source | None) -> None:
        """The description of `source`, the run that this one continues, stands for `model.init_from`.

        `tokenizer` is None if the run trains on ids of one that was never named.
        """
        self.tokenizer, init_from = tokenizer, config.model.init_from
        origin = str((source and source.description) or init_from)
        base = read_config(origin) if origin else {}
        generation = read_generation_config(origin) if origin else None
        if source and generation is None:
            generation = unsaved_generation_config(source.record, base, init_from)
        if tokenizer is None or any(
            same_place(config.data.tokenizer, place) for place in (init_from, origin)
        ):
            tokens = {key: base.get(key) for key in _TOKEN_KEYS}
        else:
            tokens = dict(zip(_TOKEN_KEYS, (tokenizer.bos_id, tokenizer.eos_id, None), strict=True))
            if generation is not None:
                generation = _with_tokens(generation, tokens)
        length = max(config.training.seq_len, base.get("max_position_embeddings", 0))
        model = family_of(config.model).export_config(config.model.architecture)
        self.files = {"config.json": model | {"max_position_embeddings": length} | tokens}
        if generation is not None:
            self.files[GENERATION_FILE] = generation

    def write(self, folder: Path) -> None:
        if self.tokenizer:
            self.tokenizer.save(folder)
        for name, contents in self.files.items():
            (folder / name).write_text(json.dumps(contents, indent=2))


def unsaved_generation_config(
    record: RunRecord, model_config: dict[str, Any], moved_to: str = ""
) -> dict[str, Any] | None:
    """A run that 0.1.0 began did not keep it, but its pretrained model may still be at hand."""
    init_from = record.config["model"]["init_from"]
    if record.pretrained_digest or not init_from or not (folder := local_folder(moved_to or init_from)):
        return None
    generation = None
    with suppress(UserError):  # By now the folder may hold anything.
        if read_architecture(str(folder)) == architecture_of(record):
            generation = read_generation_config(str(folder))
    if generation is None or same_place(record.config["data"]["tokenizer"], init_from):
        return generation
    return _with_tokens(generation, {key: model_config.get(key) for key in _TOKEN_KEYS})


def _with_tokens(generation: dict[str, Any], tokens: dict[str, Any]) -> dict[str, Any]:
    """For another tokenizer than the one that the ids in `generation` belong to."""
    return {key: generation[key] for key in generation if key not in _TOKEN_LISTS} | tokens
