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


def to_json(record: Any, tensors: list[Tensor]) -> Any:
    """As `take_tensors`, with an outline of dicts and lists, and in a way that Dynamo can trace."""
    if isinstance(record, Tensor):
        tensors.append(record)
        return {"tensor": len(tensors) - 1}
    if isinstance(record, torch.dtype):
        return {"dtype": str(record).removeprefix("torch.")}
    if fields := getattr(type(record), "__match_args__", None):
        return {name_of(type(record)): [to_json(getattr(record, field), tensors) for field in fields]}
    return [to_json(item, tensors) for item in record] if isinstance(record, tuple) else record


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(from_json, value)) if isinstance(value, list) else value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return Slot(content)
    return getattr(torch, content) if kind == "dtype" else named(kind)(*from_json(content))


def name_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__name__}"


def named(name: str) -> Any:
    module, _, member = name.rpartition(".")
    __import__(module)
    return getattr(sys.modules[module], member)
