"""Takes the tensors out of nested named tuples, and puts them back."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Slot(int):
    """Where a tensor stood, as its index among the tensors taken out."""


_HOLDERS, _OUTLINES = (tuple, Tensor), (tuple, Slot)


def take_tensors(record: Any, tensors: list[Tensor]) -> Any:
    """The outline of `record`. Its tensors are appended to `tensors`."""
    if isinstance(record, Tensor):
        tensors.append(record)
        return Slot(len(tensors) - 1)
    if isinstance(record, tuple):
        items = [take_tensors(item, tensors) if isinstance(item, _HOLDERS) else item for item in record]
        return tuple.__new__(tuple if type(record) is torch.Size else type(record), items)
    return record


def put_tensors(outline: Any, tensors: Sequence[Tensor]) -> Any:
    if type(outline) is Slot:
        return tensors[outline]
    if isinstance(outline, tuple):
        items = [put_tensors(item, tensors) if isinstance(item, _OUTLINES) else item for item in outline]
        return tuple.__new__(type(outline), items)
    return outline


def to_json(outline: Any) -> Any:
    if type(outline) is Slot:
        return {"tensor": int(outline)}
    if isinstance(outline, torch.dtype):
        return {"dtype": str(outline).removeprefix("torch.")}
    if isinstance(outline, tuple):
        return {name_of(type(outline)): [to_json(item) for item in outline]}
    # A compiler that made a setting symbolic specialises on it here.
    return {torch.SymFloat: float, torch.SymInt: int}.get(type(outline), lambda same: same)(outline)


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return Slot(content)
    if kind == "dtype":
        return getattr(torch, content)
    return tuple.__new__(named(kind), [from_json(item) for item in content])


def name_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__name__}"


def named(name: str) -> Any:
    module, _, member = name.rpartition(".")
    __import__(module)
    return getattr(sys.modules[module], member)
