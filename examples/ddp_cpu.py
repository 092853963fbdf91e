"""Data-parallel training on CPUs: torchrun --nproc-per-node 4 examples/ddp_cpu.py"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import braid.torch  # noqa: F401  (needed only where pip has not installed Braid)

dist.init_process_group("braid")
torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(50):
    inputs = torch.randn(32, 8)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks trained to a loss of {loss.item():.4f}")
dist.destroy_process_group()
