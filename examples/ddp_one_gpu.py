"""Data-parallel training with all ranks on one GPU: braid run -n 4 -- python examples/ddp_one_gpu.py

Nothing here names Braid. `braid run` puts it under PyTorch's "nccl" backend.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

if not torch.cuda.is_available():
    sys.exit("This example needs a GPU; ddp_cpu.py does not.")
os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"  # Share it even if other GPUs are idle.
gpu = torch.device("cuda", 0)
dist.init_process_group("nccl", device_id=gpu)
torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(torch.nn.Linear(8, 1).to(gpu))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(50):
    inputs = torch.randn(32, 8, device=gpu)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks trained to a loss of {loss.item():.4f}")
dist.destroy_process_group()
