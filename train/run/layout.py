"""How a config divides its work over a number of ranks."""

from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..config import Config
from ..errors import UserError
from ..model import family_of


@dataclass(frozen=True)
class Layout:
    dp_replicate: int
    dp_shard: int
    tp: int
    micro_batch: int

    @property
    def dp(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def ranks(self) -> int:
        return self.dp * self.tp

    def dp_rank(self, rank: int) -> int:
        return rank // self.tp

    def build_mesh(self, device: torch.device) -> DeviceMesh:
        shape = (self.dp_replicate, self.dp_shard, self.tp)
        return init_device_mesh(device.type, shape, mesh_dim_names=("dp_replicate", "dp_shard", "tp"))

    def __str__(self) -> str:
        return f"dp_replicate {self.dp_replicate} x dp_shard {self.dp_shard} x tp {self.tp}"


def choose_layout(config: Config, ranks: int) -> Layout:
    """Refuses an impossible mesh, with all the reasons at once."""
    parallelism, training, model = config.parallelism, config.training, config.model
    tp, replicate = parallelism.tp, parallelism.dp_replicate
    shard = parallelism.dp_shard or max(1, ranks // (tp * replicate))
    faults = []
    if replicate * shard * tp != ranks:
        faults.append(
            f"parallelism.dp_replicate ({replicate}) x dp_shard ({shard}) x tp ({tp}) "
            f"is {replicate * shard * tp}, and must equal the number of ranks"
        )
    elif training.global_batch % (replicate * shard):
        faults.append(
            f"training.global_batch ({training.global_batch}) must be a multiple of "
            f"the {replicate * shard} data-parallel ranks"
        )
    split_by_tp = family_of(model).split_sizes(model)
    if parallelism.sequence_parallel:
        split_by_tp["training.seq_len"] = training.seq_len
    faults += [
        f"parallelism.tp ({tp}) must divide {key} ({size})" for key, size in split_by_tp.items() if size % tp
    ]
    if faults:
        raise UserError(f"This config cannot run on {ranks} rank(s):\n  " + "\n  ".join(faults))
    sequences = training.global_batch // (replicate * shard)
    largest = min(sequences, training.micro_batch)
    micro_batch = next(size for size in range(largest, 0, -1) if sequences % size == 0)
    return Layout(replicate, shard, tp, micro_batch)
