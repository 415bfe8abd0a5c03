"""Random initial weights that depend on the seed alone, whatever the device and the layout of ranks."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from .model import LanguageModel
from .shards import LocalShard, local_shard

_STD = 0.02
_VALUES_PER_DRAW = 1 << 20


@torch.no_grad()
def initialize_weights(model: LanguageModel, seed: int) -> None:
    """Each band of rows has a generator of its own, so a rank draws only the bands that it holds."""
    norms = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.RMSNorm)}
    writers = {layer.weight for layer in model.residual_writers()}
    next_seed = zlib.crc32(str(seed).encode())
    threads = max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    with ThreadPoolExecutor(min(threads, 16)) as pool:
        draws = []
        for name, parameter in sorted(model.named_parameters()):
            shard = local_shard(parameter)
            if parameter.ndim == 1:
                shard.values.fill_(1 if name in norms else 0)
                continue
            # As in GPT-2, the layers that add to the residual stream start smaller in a deeper model.
            std = _STD / len(writers) ** 0.5 if parameter in writers else _STD
            rows, columns = parameter.shape
            height = max(1, _VALUES_PER_DRAW // columns)
            for top in range(0, rows, height):
                next_seed += 1
                band = range(top, min(top + height, rows))
                draws.append(pool.submit(_draw_band, shard, band, std, next_seed))
        for draw in draws:
            draw.result()


def _draw_band(shard: LocalShard, band: range, std: float, seed: int) -> None:
    rows, columns = shard.slices
    start, stop = max(band.start, rows.start), min(band.stop, rows.stop)
    if start < stop:
        values = torch.empty(len(band), shard.full_shape[1], dtype=torch.float32)
        values.normal_(std=std, generator=torch.Generator().manual_seed(seed))
        mine = values[start - band.start : stop - band.start, columns]
        shard.values[start - rows.start : stop - rows.start].copy_(mine)
