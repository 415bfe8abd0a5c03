"""FP8 training for PyTorch's FSDP2 and tensor parallel."""

from . import ops
from .accumulate import accumulate_gradients
from .conversion import convert, describe
from .distributed.gradients import enable_fp8_reduce_scatter
from .distributed.plans import ColwiseParallel, PrepareModuleInput, RowwiseParallel
from .health import record_health
from .history_state import history_state_dict, load_history_state_dict
from .inference import freeze
from .linear import Float8Linear
from .optimizer import AdamW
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
