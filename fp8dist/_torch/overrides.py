"""The private methods that PyTorch calls on our classes. Were one renamed, it would just not be called."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import parallel

# Each name, and the part of PyTorch that must use it.
CALLERS: list[tuple[str, Any, str]] = [
    ("_apply", parallel, "parallelize_module"),
    ("_prepare_input_fn", parallel.ColwiseParallel, "_apply"),
    ("_prepare_output_fn", parallel.RowwiseParallel, "_apply"),
    ("_prepare_input_arg", parallel.PrepareModuleInput, "_prepare_input_fn"),
    ("_save_to_state_dict", nn.Module, "state_dict"),
    ("_load_from_state_dict", nn.Module, "load_state_dict"),
    ("fsdp_pre_all_gather", FSDPParam, "all_gather_inputs"),
    ("fsdp_post_all_gather", FSDPParam, "init_unsharded_param"),
]


def check_overrides() -> None:
    for name, owner, caller in CALLERS:
        function = getattr(owner, caller, None)
        code = getattr(inspect.unwrap(getattr(function, "fget", function)), "__code__", None)  # type: ignore[arg-type]
        is_gone = isinstance(owner, type) and name.startswith("_") and not hasattr(owner, name)
        if is_gone or code is None or not _mentions(code, name):
            raise ImportError(
                f"fp8dist needs {owner.__name__}.{caller} to call {name}, and in torch {torch.__version__} "
                "it does not. Install a newer fp8dist or an older torch."
            )


def _mentions(code: Any, name: str) -> bool:
    inner = (constant for constant in code.co_consts if inspect.iscode(constant))
    return name in code.co_names or any(_mentions(each, name) for each in inner)


check_overrides()
