"""The link from a fused layer to the linear layer whose input it writes."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.internals import has_hooks
from ..layers.caster import Caster
from ..layers.linear import Float8Linear


class ProducerModule(nn.Module):
    """A module whose output goes straight into one linear layer."""

    # In a tuple, so that the layer does not become a child of this module.
    _next_layer: tuple[nn.Module, ...] = ()

    def write_for(self, layer: nn.Module) -> None:
        """Makes `layer` the default for `into`. `convert` does this inside an `nn.Sequential`."""
        self._next_layer = (layer,)

    def _caster(self, into: nn.Module | None, x: Tensor) -> Caster | None:
        is_implied = into is None and len(self._next_layer) > 0
        layer = self._next_layer[0] if is_implied else into
        if not isinstance(layer, Float8Linear) or not layer.takes_fp8_operands:
            return None
        # Hooks are owed exact values. Those of FSDP and of plans read none.
        if is_implied and layer.weight_state.mesh is None and (has_hooks(self) or has_hooks(layer)):
            return None
        # PyTorch's own plans read a DTensor to gather it.
        return layer.caster()._replace(is_implied=is_implied and not isinstance(x, DTensor))
