"""The backend in a process that also uses a GPU."""

import os
import shutil
import subprocess
import unittest

import torch
import torch.distributed as dist
from job import Case, on_ranks

# Asked of a child, since a process that has started CUDA cannot fork ranks.
HAS_GPU = (
    bool(shutil.which("nvidia-smi")) and b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
)


@unittest.skipUnless(HAS_GPU and dist.is_nccl_available(), "there is no GPU")
class BesideAGpu(Case):
    @on_ranks(2)
    def test_cpu_sums_go_on_beside_gpu_work(self, rank, size):
        total = torch.ones(4, device="cuda").sum().cpu()
        dist.all_reduce(total)
        dist.all_gather_object(names := [None] * size, f"rank {rank}")
        self.assertEqual((total.item(), names), (8, ["rank 0", "rank 1"]))
        self.assertRaisesRegex(ValueError, "CPU tensor", dist.send, total.cuda(), 1 - rank)

    @on_ranks(1, backend="cpu:braid,cuda:nccl")
    def test_cuda_tensors_go_to_pytorchs_nccl(self, rank, size):
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        for device in ("cpu", "cuda"):
            whole, part = torch.zeros(3, device=device), torch.arange(3.0, device=device)
            dist.all_reduce(part, async_op=True).wait()
            dist.all_gather_into_tensor(whole, part)
            self.assertEqual(whole.tolist(), [0, 1, 2])
