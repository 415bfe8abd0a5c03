"""Text in, batches of tokens out: `prepare` tokenises once, and `Batches` serves any step."""

from .batches import Batches
from .config import DataConfig, SourceConfig
from .corpus import Corpus, prepare
from .earlier import ways_to_earlier_tokens
from .errors import DataError
from .tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Batches",
    "Corpus",
    "DataConfig",
    "DataError",
    "SourceConfig",
    "Tokenizer",
    "load_tokenizer",
    "prepare",
    "ways_to_earlier_tokens",
]
