"""Takes the delayed recipe's histories into and out of a checkpoint."""

import zlib
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._torch.internals import bookkeeping
from ..scaling.amax import max_across_ranks, mesh_groups
from ..scaling.history import AmaxHistory, roll
from .conversion import float8_layers

_LAYOUT = "layout"


def history_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Plain tensors, the same on every rank; empty if no layer has a history. Call it on every rank."""
    histories = _histories(model)
    if not histories:
        return {}
    state = {_LAYOUT: torch.tensor(_layout(model))}
    with bookkeeping(state[_LAYOUT]):
        # The next forward pass would do the same, and then finds nothing left to do.
        for device in dict.fromkeys(device for _, device in histories.values()):
            roll([history for history, its_device in histories.values() if its_device == device], device)
        # Replicas that never summed their gradients in a backward pass, as in a pipeline, can differ.
        tables = max_across_ranks([(h.amaxes.flatten(), mesh_groups(h.mesh)) for h, _ in histories.values()])
        return state | {key: table.view(2, -1).clone() for key, table in zip(histories, tables, strict=True)}


def load_history_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Loads what `history_state_dict` gave, on any number of ranks."""
    histories = _histories(model)
    expected = {key: (2, history.length) for key, (history, _) in histories.items()}
    if histories:
        expected[_LAYOUT] = ()  # type: ignore[assignment]
    for key in expected.keys() | state.keys():
        shape = tuple(state[key].shape) if key in state else None
        if shape != expected.get(key):
            raise ValueError(
                f"the history does not fit the model: {key!r} should have shape {expected.get(key)}, "
                f"got {shape} (None means absent)"
            )
    # A rank's gradients grow as its share of the batch shrinks, and would saturate under the old scales.
    trusted = not histories or int(state[_LAYOUT]) == _layout(model)
    for key, (history, device) in histories.items():
        with bookkeeping(state[key]):
            history.load(state[key], device, trusted)


def _histories(model: nn.Module) -> dict[str, tuple[AmaxHistory, torch.device]]:
    return {
        f"{name}.amax_history".lstrip("."): (layer.weight_state.history, layer.compute_device)
        for name, layer in float8_layers(model).items()
        if layer.weight_state.history is not None
    }


def _layout(model: nn.Module) -> int:
    """A number that changes with the arrangement of the ranks."""
    meshes = {
        layer.weight_state.mesh
        for layer in float8_layers(model).values()
        if layer.weight_state.history is not None
    }
    shapes = sorted((mesh.shape, mesh.mesh_dim_names or ()) for mesh in meshes if mesh is not None)
    return zlib.crc32(repr((dist.get_world_size() if dist.is_initialized() else 1, shapes)).encode())
