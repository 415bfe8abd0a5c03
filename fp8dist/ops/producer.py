"""The link from a fused layer to the linear layer whose input it writes."""

from torch import nn

from ..layers.caster import Caster
from ..layers.linear import Float8Linear


class ProducerModule(nn.Module):
    """A module whose output goes straight into one linear layer."""

    # In a tuple, so that the layer does not become a child of this module.
    _next_layer: tuple[nn.Module, ...] = ()

    def write_for(self, layer: nn.Module) -> None:
        """Makes `layer` the default for `into`. `convert` does this inside an `nn.Sequential`."""
        self._next_layer = (layer,)

    def _caster(self, into: nn.Module | None) -> Caster | None:
        if into is None and self._next_layer:
            into = self._next_layer[0]
        return into.caster() if isinstance(into, Float8Linear) and into.takes_fp8_operands else None
