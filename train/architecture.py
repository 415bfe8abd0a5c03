"""The shape of a Llama. Plain dataclasses, so that the model imports with torch alone."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RopeScaling:
    kind: Literal["none", "linear", "llama3"] = "none"
    """How rotary frequencies are stretched for long sequences."""
    factor: float = 1.0
    """The stretch."""
    low_freq_factor: float = 1.0
    """llama3: waves longer than original_seq_len over this are stretched in full."""
    high_freq_factor: float = 4.0
    """llama3: waves shorter than original_seq_len over this are left alone."""
    original_seq_len: int = 8192
    """llama3: the sequence length before stretching."""

    def __post_init__(self) -> None:
        if self.factor <= 0 or self.original_seq_len <= 0:
            raise ValueError("factor and original_seq_len must be positive")
        if not 0 < self.low_freq_factor < self.high_freq_factor:
            raise ValueError("low_freq_factor must lie between 0 and high_freq_factor")
        if self.kind == "none" and self.factor != 1:
            raise ValueError("factor has no effect until kind is 'linear' or 'llama3'")


@dataclass(frozen=True)
class Architecture:
    dim: int = 128
    """Width of the residual stream."""
    n_layers: int = 2
    """Number of blocks."""
    n_heads: int = 4
    """Query heads."""
    n_kv_heads: int = 0
    """Key and value heads; 0 means n_heads."""
    head_dim: int = 0
    """Width of a head; 0 means dim / n_heads."""
    ffn_dim: int = 0
    """Width of the feed-forward layer; 0 means 8/3 of dim, rounded up to a multiple of 128."""
    vocab_size: int = 0
    """Rows of the embedding; 0 means as many as the tokenizer has tokens."""
    tie_embeddings: bool = False
    """Share one matrix between the embedding and the output head."""
    qkv_bias: bool = False
    """Add a bias to queries, keys and values, as Qwen2 does."""
    norm_eps: float = 1e-5
    """Epsilon of RMSNorm."""
    rope_theta: float = 500_000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling = RopeScaling()

    def __post_init__(self) -> None:
        for name in ("dim", "n_layers", "n_heads", "norm_eps", "rope_theta"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")
        for name in ("n_kv_heads", "head_dim", "ffn_dim", "vocab_size"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} cannot be negative, and is {getattr(self, name)}")
        if not self.head_dim and self.dim % self.n_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must divide dim ({self.dim}) unless head_dim is set")
        derived = {
            "n_kv_heads": self.n_heads,
            "head_dim": self.dim // self.n_heads,
            "ffn_dim": -(-8 * self.dim // (3 * 128)) * 128,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, getattr(self, name) or value)
        if self.n_heads % self.n_kv_heads:
            raise ValueError(f"n_kv_heads ({self.n_kv_heads}) must divide n_heads ({self.n_heads})")
        if self.head_dim % 2:
            raise ValueError(f"rotary embeddings need an even head_dim, not {self.head_dim}")

    @property
    def queries_per_kv_head(self) -> int:
        return self.n_heads // self.n_kv_heads

    @property
    def qkv_dim(self) -> int:
        return (self.n_heads + 2 * self.n_kv_heads) * self.head_dim

    @property
    def parameter_count(self) -> int:
        block = self._block_weights + 2 * self.dim + self.qkv_bias * self.qkv_dim
        tables = 1 if self.tie_embeddings else 2
        return self.n_layers * block + self.dim + tables * self.dim * self.vocab_size

    @property
    def _block_weights(self) -> int:
        return self.dim * (self.qkv_dim + self.n_heads * self.head_dim + 3 * self.ffn_dim)

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, by PaLM's convention: no recomputation, no discount for the causal mask."""
        weights = self.n_layers * self._block_weights + self.dim * self.vocab_size
        return 6 * weights + 12 * self.n_layers * self.n_heads * self.head_dim * seq_len
