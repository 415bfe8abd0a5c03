"""All of an export but the weights. It is written when a run starts, so that export needs no other source."""

import json
from pathlib import Path

from ..config import Config
from ..data import Tokenizer
from ..model import family_of
from .pretrained import GENERATION_FILE, read_config, read_generation_config
from .resolve import same_place

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKEN_LISTS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")


class Description:
    def __init__(self, config: Config, tokenizer: Tokenizer | None, earlier: Path | None) -> None:
        """`earlier` is that of the run that this one continues. It stands for `model.init_from`.

        `tokenizer` is None if the run trains on ids of one that was never named.
        """
        self.tokenizer, init_from = tokenizer, config.model.init_from
        origin = str(earlier or init_from)
        base = read_config(origin) if origin else {}
        generation = read_generation_config(origin) if origin else None
        if tokenizer is None or any(
            same_place(config.data.tokenizer, place) for place in (init_from, origin)
        ):
            tokens = {key: base.get(key) for key in _TOKEN_KEYS}
        else:
            tokens = dict(zip(_TOKEN_KEYS, (tokenizer.bos_id, tokenizer.eos_id, None), strict=True))
            if generation is not None:  # Its ids are those of another tokenizer.
                generation = {key: generation[key] for key in generation if key not in _TOKEN_LISTS} | tokens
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
