"""Bytes, or any Hugging Face tokenizer, behind one small interface."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from .errors import DataError


def digest(value: object) -> str:
    """A SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Vocabulary(NamedTuple):
    """The ids that a source may hold."""

    size: int
    tokenizer: str
    digest: str
    end_id: int | None = None
    remedy: str = ""

    @property
    def dtype(self) -> Literal["<u2", "<u4"]:
        return "<u2" if self.size <= 1 << 16 else "<u4"

    def refusal(self, origin: str, token: int) -> DataError:
        return DataError(
            f"{origin} holds token {token}, outside the vocabulary of {self.size:,}. Set data.tokenizer, now "
            f"{self.tokenizer!r}, to the tokenizer that made it.{self.remedy}"
        )


class Tokenizer(ABC):
    name: str
    vocab_size: int
    bos_id: int | None
    """Starts each document, where the tokenizer has that habit."""
    eos_id: int
    """Ends each document."""
    vocabulary_digest: str
    """Identifies what each id means. It is stored in shards, so its definition must never change."""
    rules_digest: str
    """Identifies everything that decides how text is split."""
    pretrained: Any = None
    """transformers' own tokenizer, if this is one."""
    chat_template: str | dict[str, str] | None = None

    def vocabulary(self, model_vocab_size: int = 0) -> Vocabulary:
        """For ids that were made elsewhere. Without the model's size, for the tokenizer's own."""
        return Vocabulary(self.vocab_size, self.name, self.vocabulary_digest, self.eos_id)

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text. No special token is added, and text that spells one stays text."""

    @abstractmethod
    def save(self, folder: str | Path) -> None:
        """Writes files that transformers' AutoTokenizer opens."""


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes are ids 0 to 255."""

    name = vocabulary_digest = rules_digest = "bytes"
    vocab_size = 257
    bos_id = None
    eos_id = 256

    def vocabulary(self, model_vocab_size: int = 0) -> Vocabulary:
        """Bytes are also the default. In a larger model, ids may be of a tokenizer that was never named."""
        if model_vocab_size > self.vocab_size:
            return Vocabulary(model_vocab_size, self.name, self.vocabulary_digest)
        return super().vocabulary()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]

    def save(self, folder: str | Path) -> None:
        import tokenizers

        # Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on.
        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
        vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        end_of_text = "<|endoftext|>"
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([end_of_text])
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": end_of_text,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        backend.save(str(Path(folder, "tokenizer.json")))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, pretrained: Any) -> None:
        self.name = name
        self.pretrained, self.chat_template = pretrained, pretrained.chat_template
        vocabulary = pretrained.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1

        eos_id = pretrained.sep_token_id if pretrained.eos_token_id is None else pretrained.eos_token_id
        if eos_id is None:
            raise DataError(f"The tokenizer {name!r} has no eos_token with which to end a document.")
        self.eos_id = eos_id
        adds_bos = pretrained.encode("a")[:1] == [pretrained.bos_token_id]
        self.bos_id = pretrained.bos_token_id if adds_bos else None

        self._backend = None
        rules = type(pretrained).__name__
        if pretrained.is_fast:
            import tokenizers

            # A copy, so that save() writes the tokenizer as it came.
            self._backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = True
            rules = self._backend.to_str()
        self.vocabulary_digest = digest(vocabulary)
        self.rules_digest = digest([self.vocabulary_digest, rules, self.bos_id, self.eos_id])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._backend is not None:  # runs on every core
            encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
            return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]
        encoded = self.pretrained(
            list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return [np.array(ids, dtype=np.uint32) for ids in encoded["input_ids"]]

    def save(self, folder: str | Path) -> None:
        self.pretrained.save_pretrained(folder)


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is "bytes", or the name or folder of a Hugging Face tokenizer."""
    if name == "bytes":
        return ByteTokenizer()
    from transformers import AutoTokenizer

    try:
        pretrained = AutoTokenizer.from_pretrained(str(Path(name).expanduser()), trust_remote_code=False)
    except Exception as error:  # the hub client and the Rust parser raise many kinds, plain Exception too
        raise DataError(f"Cannot load the tokenizer {name!r}: {error}") from error
    # Given a model's config and no tokenizer files, transformers makes up a tokenizer with no words.
    if len(pretrained) <= len(pretrained.all_special_ids) + 1:
        raise DataError(f"{name!r} holds no tokenizer files. Set data.tokenizer to a place that does.")
    return HuggingFaceTokenizer(name, pretrained)
