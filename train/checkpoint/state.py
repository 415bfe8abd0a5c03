"""Everything that the next step depends on, as flat named tensors. The data order needs only the step."""

from torch import Tensor

import fp8dist

from ..model import LanguageModel
from ..optimizer import Optimizer

_HISTORY = "float8_history."


class TrainingState:
    """These names are part of the checkpoint format. A plain tensor is the same on all ranks."""

    def __init__(self, model: LanguageModel, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.parameters = dict(model.named_parameters())

    def tensors(self) -> dict[str, Tensor]:
        """Collective. To load, write into them and call `restore`."""
        weights = self.model.state_dict()
        tensors = {}
        for name, parameter in self.parameters.items():  # A tied weight appears once here.
            tensors[f"model.{name}"] = weights[name]
            for key, values in self.optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer.{name}.{key}"] = values
        return tensors | {
            _HISTORY + key: values for key, values in fp8dist.history_state_dict(self.model).items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        history = {
            key.removeprefix(_HISTORY): values for key, values in tensors.items() if key.startswith(_HISTORY)
        }
        fp8dist.load_history_state_dict(self.model, history)

    @staticmethod
    def is_optional(name: str) -> bool:
        """A run may change its recipe when it resumes, and then begins a new history."""
        return name.startswith(_HISTORY)
