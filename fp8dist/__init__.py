"""FP8 training for PyTorch's FSDP2 and tensor parallel."""

from . import ops
from ._torch import overrides as _overrides  # noqa: F401
from .layers.linear import Float8Linear
from .model.accumulate import accumulate_gradients
from .model.conversion import convert, describe
from .model.freeze import freeze
from .model.health import record_health
from .model.history_state import history_state_dict, load_history_state_dict
from .optim.adamw import AdamW
from .parallel.plans import ColwiseParallel, PrepareModuleInput, RowwiseParallel
from .parallel.reduce_scatter import enable_fp8_reduce_scatter
from .recipe import RECIPES, Cast, History, Recipe
from .tensor import Float8Tensor, to_float8

__all__ = [
    "RECIPES",
    "AdamW",
    "Cast",
    "ColwiseParallel",
    "Float8Linear",
    "Float8Tensor",
    "History",
    "PrepareModuleInput",
    "Recipe",
    "RowwiseParallel",
    "accumulate_gradients",
    "convert",
    "describe",
    "enable_fp8_reduce_scatter",
    "freeze",
    "history_state_dict",
    "load_history_state_dict",
    "ops",
    "record_health",
    "to_float8",
]
