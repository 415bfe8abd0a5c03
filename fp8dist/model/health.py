"""How well each layer's values fit FP8, sampled on request."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._torch.internals import bookkeeping, has_no_data
from ..cast import definition
from ..cast.operands import Flattened, Quantized, Source, as_matrix
from ..cast.tiles import refine_scale, tile_amax
from ..recipe import ROLES, WHOLE, Role
from ..scaling.amax import mesh_groups
from .conversion import float8_layers

_AMAX, _ELEMENTS, _NONZERO, _UNDERFLOWED, _SATURATED = range(5)
_BANDS = 32
# In elements. Smaller bands would save little memory and cost launches.
_SMALLEST_BAND = 1 << 21


class Health:
    """Statistics of the casts made inside a `record_health` block."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = float8_layers(model)
        self._totals: dict[tuple[str, Role], Tensor] = {}

    def summary(self) -> dict[str, dict[str, dict[str, float]]]:
        """For each layer and each operand that it cast: `amax`, `underflow` and `saturated`.

        `underflow` is the share of nonzero values that became zero, and `saturated` the share of values
        past the scale's range. NaN counts as an amax of inf. Figures cover all of a layer's ranks, so
        call this on every rank.
        """
        names_by_mesh: dict[tuple[DeviceMesh | None, torch.device], list[str]] = {}
        for name, layer in self.layers.items():
            names_by_mesh.setdefault((layer.weight_state.mesh, layer.compute_device), []).append(name)
        result: dict[str, dict[str, dict[str, float]]] = {name: {} for name in self.layers}
        for (mesh, device), names in names_by_mesh.items():
            keys = [(name, role) for name in names for role in ROLES]
            nothing = torch.zeros(5, dtype=torch.float64, device=device)
            totals = torch.stack([self._totals.get(key, nothing) for key in keys], 1)
            for group in mesh_groups(mesh):
                dist.all_reduce(totals[_AMAX], dist.ReduceOp.MAX, group)
                dist.all_reduce(totals[_ELEMENTS:], group=group)
            for (name, role), total in zip(keys, totals.t().tolist(), strict=True):
                if total[_ELEMENTS]:
                    result[name][role] = {
                        "amax": total[_AMAX],
                        "underflow": total[_UNDERFLOWED] / max(total[_NONZERO], 1),
                        "saturated": total[_SATURATED] / total[_ELEMENTS],
                    }
        return result

    def record(self, name: str, role: Role, source: Source, cast: Quantized) -> None:
        with bookkeeping(cast.data):
            figures = [_figures(*band) for band in _bands(source, cast)]
            if (earlier := self._totals.get((name, role))) is not None:
                figures.append(earlier)
            stacked = torch.stack(figures)
            self._totals[name, role] = torch.cat(
                [stacked[:, :_ELEMENTS].amax(0), stacked[:, _ELEMENTS:].sum(0)]
            )


def _figures(source: Source, cast: Quantized) -> Tensor:
    values = definition.values(source)
    scale = refine_scale(cast.scale, cast.tile, values.shape, (1, 1))
    became_zero = (cast.data.view(torch.uint8) & 0x7F) == 0
    figures = [
        tile_amax(values, WHOLE).squeeze(),
        values.new_full((), values.numel(), dtype=torch.float64),
        values.count_nonzero(),
        (became_zero & (values != 0) & scale.isfinite()).sum(),
        (values.abs().div_(scale) > definition.FP8_MAX[cast.data.dtype]).sum(),
    ]
    return torch.stack([figure.double() for figure in figures])


def _bands(source: Source, cast: Quantized) -> Iterator[tuple[Source, Quantized]]:
    """A few rows at a time, as their figures take several fp32 copies."""
    rows, columns = cast.data.shape
    height = max(-(-rows // _BANDS), _SMALLEST_BAND // max(columns, 1))
    if rows <= height:
        yield source, cast
        return
    # A dry run learns from the first band all that there is to learn: the memory that it takes.
    for start in range(0, height if has_no_data(cast.data) else rows, height):
        band = slice(start, min(start + height, rows))
        yield _rows_of(source, band, rows), _rows_of(cast, band, rows)


def _rows_of(part: Any, band: slice, rows: int) -> Any:
    """Some of the `rows` rows of a source, or what they need of one of its fields."""
    if isinstance(part, Quantized):
        tile = (1, part.tile[1])
        scale = refine_scale(part.scale, part.tile, part.data.shape, tile)
        return Quantized(part.data[band], scale[band], tile)
    if isinstance(part, Flattened):
        return as_matrix(part.data)[band]
    if hasattr(part, "_fields"):
        return part._make(_rows_of(field, band, rows) for field in part)
    if isinstance(part, Tensor) and part.dim() == 3:
        # Tables by position, through which the rows run in turn.
        return part[:, torch.arange(band.start, band.stop, device=part.device) % part.shape[1]]
    is_matrix = isinstance(part, Tensor) and part.dim() == 2 and len(part) == rows
    return part[band] if is_matrix else part


@contextmanager
def record_health(model: nn.Module) -> Iterator[Health]:
    """Measures every cast in the block, where compiled code runs eagerly. Outside it, nothing is measured."""
    health = Health(model)
    earlier = {name: layer.weight_state.probe for name, layer in health.layers.items()}
    for name, layer in health.layers.items():
        layer.weight_state.probe = partial(health.record, name)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield health
    finally:
        for name, layer in health.layers.items():
            layer.weight_state.probe = earlier[name]
