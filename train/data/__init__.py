"""Text in, batches of tokens out: `prepare` tokenises once, and `Batches` serves any step."""

from .batches import Batches
from .config import DataConfig, SourceConfig
from .corpus import Corpus, prepare
from .earlier import flag_for_earlier_tokens
from .errors import DataError
from .tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Batches",
    "Corpus",
    "DataConfig",
    "DataError",
    "SourceConfig",
    "Tokenizer",
    "flag_for_earlier_tokens",
    "load_tokenizer",
    "prepare",
]
