"""An ordinary FSDP2 script. The two lines marked FP8 are all that fp8dist adds.

torchrun --standalone --nproc-per-node 2 examples/fsdp_script.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8dist

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
blocks = [
    nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(2)
]
model = nn.Sequential(*blocks, nn.Linear(64, 1))

fp8dist.convert(model, recipe="rowwise", skip=["2"])  # FP8
for module in (*blocks, model):
    fully_shard(module, mesh=mesh)
fp8dist.enable_fp8_reduce_scatter(model)  # FP8, optional

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
torch.manual_seed(1 + dist.get_rank())
for step in range(1, 51):
    x = torch.randn(128, 64, device=device)
    loss = nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step in (1, 25, 50):
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
